"""What f9f0c3a offered still exists, and what it stored still gives its results. support/release.py recorded it."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
from support import release
from support.processes import ROOT
from support.scripts import parse

from ssl_models.config.fields import flag, flatten
from ssl_models.weights.files import stable_text

RELEASED = json.loads((release.STORED / "release.json").read_text())
WITHOUT_A_FLAG = {
    "evaluate_backbone": {"streaming", "eval_every_steps", "weights_digest"},
    "import_checkpoint": {"file"},
}
NOW_UNSET = {"export_weights": {"network": "student"}}
"""What they still mean for the runs of that release."""
CORRECTED = {"search_videos": {"similarity": "chamfer"}}
"""Defaults that gave wrong results, and remain as choices. Chamfer ranks a padded clip by its black frames."""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(release.STORED, tmp_path / "stored")


@pytest.mark.parametrize("name", RELEASED["scripts"])
def test_every_flag_choice_default_and_recipe_is_still_there(name, capsys, monkeypatch):
    script, released = ROOT / "scripts" / f"{name}.py", RELEASED["scripts"][name]
    now = release.settings(script)
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        parse(script, ["--help"])
    shown = set(re.findall(r"[\w-]+", capsys.readouterr().out))
    for setting, was in released["settings"].items():
        assert flag(setting) in shown or setting in WITHOUT_A_FLAG.get(name, ()), setting
        assert set(was["choices"]) <= set(now["settings"][setting]["choices"]), setting
    defaults = {setting: was.get("default") for setting, was in released["settings"].items()}
    if not released["recipes"]:
        found = {setting: now["settings"][setting].get("default") for setting in defaults}
        assert found | NOW_UNSET.get(name, {}) | CORRECTED.get(name, {}) == defaults
        return
    for recipe, own in {None: {"data": "x"}, **released["recipes"]}.items():
        config, wanted = parse(script, ["--data", "x", *["--config", recipe] * bool(recipe)]), defaults | own
        # A default that now depends on the optimizer is filled in later.
        later = flatten(config.optimizer.resolved()) | {"freeze_batch_norm": False} if "pre" in name else {}
        found = {
            key: later.get(key) if x is None and wanted.get(key) is not None else x
            for key, x in flatten(config).items()
        }
        assert {key: found[key] for key in wanted} == wanted, recipe


def test_every_public_name_takes_what_it_took():
    now = release.signatures()
    for name, parameters in RELEASED["signatures"].items():
        assert now[name][: len(parameters)] == parameters, name
        assert all(default is not None for _, _, default in now[name][len(parameters) :]), name


@pytest.mark.parametrize("name", release.RUNS)
def test_a_run_resumes_to_the_weights_that_the_release_reached(stored, name):
    wanted = np.array(RELEASED["changes"][name])
    error = np.linalg.norm(release.resumed_change(stored, name) - wanted) / np.linalg.norm(wanted)
    assert error < (1e-3 if name in release.IN_FLOAT32 else 1e-6)


def test_stored_folders_are_still_known_by_their_digests(stored):
    assert release.digests(stored) == RELEASED["digests"]


def test_a_new_field_changes_a_digest_only_when_it_is_used():
    old = dataclasses.make_dataclass("Spec", [("name", str), ("size", tuple)])
    new = dataclasses.make_dataclass("Renamed", [("size", tuple), ("name", str), ("bands", int, 3)])
    assert stable_text(new((1, 2), "a"), "Spec", "name size") == repr(old("a", (1, 2)))
    assert stable_text(new((1, 2), "a", bands=4), "Spec", "name size") == "Spec(name='a', size=(1, 2), bands=4)"
