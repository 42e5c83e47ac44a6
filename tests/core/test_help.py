"""--help, --help-all, and the settings of a user's copy of a script."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.processes import ROOT, run_python
from support.scripts import SCRIPTS, config_class

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_config
from ssl_models.core.settings.fields import flag, flag_types
from ssl_models.core.settings.help_page import COMMON_SETTINGS
from ssl_models.core.settings.training import TrainingConfig

BY_SCRIPT = pytest.mark.parametrize("script", SCRIPTS, ids=lambda file: file.stem)

PRINT_PAGES = f"""
import contextlib, io, json, runpy, sys

pages = {{}}
for script in {[str(script) for script in SCRIPTS]}:
    for option in ("--help", "--help-all"):
        sys.argv = [script, option]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                runpy.run_path(script, run_name="__main__")
            except SystemExit as stop:
                assert not stop.code
        pages[f"{{script}} {{option}}"] = output.getvalue()
assert "torch" not in sys.modules
print(json.dumps(pages))
"""

COPIED_SCRIPT = '''
"""My own method."""

import json
import sys
from dataclasses import dataclass, field
from typing import Literal

from ssl_models.core.settings.command_line import parse_config
from ssl_models.core.settings.fields import flatten
from ssl_models.core.settings.pretraining import MonitorConfig
from ssl_models.methods.vicreg.config import RECIPES, VicregConfig


@dataclass(frozen=True, kw_only=True)
class MyMonitorConfig(MonitorConfig):
    probe_depth: Literal[1, 2] = 1
    """Layers of the probe."""


@dataclass(frozen=True, kw_only=True)
class MyConfig(VicregConfig):
    monitor: MyMonitorConfig = field(default_factory=MyMonitorConfig)

    noise_level: float = 0.1
    """Noise that is added
    to each view, 10% at first."""


print(json.dumps(flatten(parse_config(MyConfig, sys.argv[1:], RECIPES, __doc__))))
'''


@pytest.fixture(scope="module")
def pages():
    """Both pages of every script at 100 columns, from one process that has not imported torch."""
    return json.loads(run_python(PRINT_PAGES, environment={"COLUMNS": "100"}))


def listed_flags(page):
    return re.findall(r"^  (--[\w-]+|[A-Z]+)", page, re.MULTILINE)


@BY_SCRIPT
def test_help_fits_two_screens_and_names_help_all(pages, script):
    lines = pages[f"{script} --help"].splitlines()
    assert lines[0].startswith("usage:")
    assert lines[-1].endswith("--help-all")
    assert sum(max(1, -(-len(line) // 100)) for line in lines) <= 48
    most_needed = {"data", "weights", "output_dir", "epochs", "batch_size"} & set(flag_types(config_class(script)))
    assert set(map(flag, most_needed)) <= set(listed_flags(pages[f"{script} --help"]))


@BY_SCRIPT
def test_help_all_lists_every_setting_once(pages, script):
    cls = config_class(script)
    wanted = ["FILE" if name == "file" else flag(name) for name in flag_types(cls)]
    if issubclass(cls, TrainingConfig):
        wanted.append("--config")
    assert sorted(listed_flags(pages[f"{script} --help-all"])) == sorted(wanted)


def test_help_shows_no_line_break_or_none(pages):
    assert "or a Hub id. Unset: the built-in demo." in " ".join(" ".join(pages.values()).split())
    text = "".join(pages.values())
    assert not re.search(r"\n\n {3}", text)  # A docstring's own line breaks would leave gaps in an explanation.
    assert "--small-stem, --no-small-stem" in text
    assert "(default: 25.0)" in " ".join(text.split())
    assert "{None" not in text
    assert "default: None" not in " ".join(text.split())


def test_every_common_setting_is_one_of_some_script():
    settings = {name for script in SCRIPTS for name in flag_types(config_class(script))}
    assert set(COMMON_SETTINGS) - settings == {"config"}


def test_a_setting_of_a_copied_script_has_a_flag_a_help_text_and_a_key(tmp_path):
    def run(*flags):
        command = [sys.executable, tmp_path / "mine.py", *flags]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    (tmp_path / "mine.py").write_text(COPIED_SCRIPT)
    (tmp_path / "mine.yaml").write_text("noise_level: 1e-2\nprobe_depth: 2")
    page = " ".join(run("--help").split())
    assert "--noise-level FLOAT Noise that is added to each view, 10% at first. (default: 0.1)" in page
    assert "--probe-depth {1,2} Layers of the probe." in page
    assert "--knn-bank-size" not in page
    from_file = json.loads(run("--config", tmp_path / "mine.yaml"))
    assert (from_file["noise_level"], from_file["probe_depth"]) == (0.01, 2)
    assert json.loads(run("--config", tmp_path / "mine.yaml", "--noise-level", "0.5"))["noise_level"] == 0.5


def test_a_setting_that_a_run_could_not_store_is_refused_at_once():
    @dataclass(frozen=True, kw_only=True)
    class WithPath(TrainingConfig):
        table: Path | None = None

    with pytest.raises(UserError, match=r"table is declared as .*Path.* Declare it as str"):
        parse_config(WithPath, [], None, "")
