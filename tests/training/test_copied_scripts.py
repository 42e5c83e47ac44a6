"""A user's copy of a script depends only on documented names, and keeps every promise of a run."""

import ast
import json
import re
import shutil
import signal
from importlib import import_module

import pytest
from safetensors.torch import load_file
from support.files import assert_same_run, metrics
from support.methods import method_named
from support.processes import ROOT, Forked
from torch.testing import assert_close

import ssl_models
from ssl_models.training.resuming.script_identity import identify_script, is_upgrade

EXAMPLE = ROOT / "examples" / "custom_vicreg.py"
TRAINING_SCRIPTS = [file for file in sorted(ROOT.glob("scripts/*.py")) if "with Run(" in file.read_text()]
SIMCLR = sorted(ROOT.glob("ssl_models/methods/simclr/[a-z]*.py"))
"""This method is written against the public names alone."""
PUBLIC_PACKAGES = [
    ".".join(stub.parent.relative_to(ROOT).parts) for stub in sorted(ROOT.glob("ssl_models/*/**/__init__.pyi"))
]


def documented_names():
    """The names in the tables of python.md, by the package that their heading names."""
    names = {}
    for section in re.split(r"^#### ", (ROOT / "docs" / "python.md").read_text(), flags=re.M)[1:]:
        first_cells = " ".join(re.findall(r"^\| (`[^|]*)\|", section, re.M))
        names[section.split("`")[1]] = set(re.findall(r"`(\w+)", first_cells))
    return names


def test_the_public_names_exist_and_are_those_of_the_manual():
    documented = documented_names()
    assert sorted(documented) == PUBLIC_PACKAGES
    for package, names in documented.items():
        module = import_module(package)
        assert names == set(module.__all__), package
        assert all(getattr(module, name) for name in names)


@pytest.mark.parametrize("script", [*TRAINING_SCRIPTS, EXAMPLE, *SIMCLR], ids=lambda file: file.stem)
def test_a_training_script_imports_only_documented_names(script):
    assert len(TRAINING_SCRIPTS) >= 7
    documented = documented_names() | {"ssl_models": set(ssl_models.__all__)}
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("ssl_models.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ssl_models"):
            if script in SIMCLR and node.module.startswith("ssl_models.methods.simclr."):
                continue
            assert {alias.name for alias in node.names} <= documented.get(node.module, set()), node.module


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "project").mkdir()
    return shutil.copy(EXAMPLE, tmp_path / "project" / "mine.py")


@pytest.fixture
def run(copy, images):
    def run(folder, flags="", **options):
        usual = "--batch-size 8 --max-steps 4 --log-every-steps 1 --num-workers 0 --eval-samples 8 --holdout-share 0"
        words = f"{method_named('pretrain_vicreg').tiny} {usual} --data {images} --output-dir {folder} {flags}".split()
        return Forked(str(copy.with_suffix("")), words, **options).wait()

    return run


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_example_has_its_own_loss_augmentation_and_flag_and_resumes(run, tmp_path):
    run(tmp_path / "whole").succeeded()
    assert min(metrics(tmp_path / "whole", "alignment_loss").values()) > 0
    assert "erased_side: 0.25" in (tmp_path / "whole" / "config.yaml").read_text()
    assert ssl_models.load(tmp_path / "whole").preprocess

    run(tmp_path / "plain", "--erased-side 0").succeeded()
    assert metrics(tmp_path / "plain", "loss")[1] != metrics(tmp_path / "whole", "loss")[1]

    assert run(tmp_path / "stopped", signal=[2, signal.SIGTERM]).status == 143
    run(tmp_path / "stopped", "--erased-side 0.5").refused("--erased-side", "was 0.25")
    run(tmp_path / "stopped").succeeded()
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.distributed
@pytest.mark.slow
def test_the_example_gives_the_same_gradients_on_two_processes(run, tmp_path):
    for processes in (1, 2):
        gradients = tmp_path / f"gradients-{processes}"
        run(tmp_path / str(processes), processes=processes, float64=True, gradients=gradients).succeeded()
    assert_close(load_file(tmp_path / "gradients-1"), load_file(tmp_path / "gradients-2"), rtol=0, atol=1e-9)


def test_a_changed_script_does_not_take_over_the_earlier_run(run, copy, tmp_path):
    folder = tmp_path / "run"
    run(folder).succeeded()
    edit(copy, "# All first views", "# The first views")
    edit(copy, "VICReg with one more term", "VICReg with another term")
    assert "has already finished" in run(folder).succeeded().output

    edit(copy, 'terms["loss"] + alignment', 'terms["loss"] + 2 * alignment')
    resume = f"--resume {folder}/checkpoints/step-4"
    output = run(folder).refused("mine.py", "other code", "--output-dir", resume).output
    assert "Trained:" not in output

    flags = f"{resume} --max-steps 5 --extend"
    assert "mine.py has changed since this run began" in run(folder, flags).succeeded().output
    assert json.loads((folder / "summary.json").read_text())["step"] == 5


def test_a_module_beside_the_script_is_a_part_of_it(tmp_path, monkeypatch):
    script = tmp_path / "mine.py"
    script.write_text("import my_loss_module")
    (tmp_path / "my_loss_module.py").write_text("WEIGHT = 1")
    monkeypatch.syspath_prepend(tmp_path)
    import_module("my_loss_module")
    before = identify_script(str(script))
    (tmp_path / "notes.py").write_text("NOT_IMPORTED = 1")
    assert identify_script(str(script)) == before
    (tmp_path / "my_loss_module.py").write_text("WEIGHT = 2")
    assert identify_script(str(script)) != before


def test_only_a_shipped_script_may_change_and_only_together_with_the_package():
    shipped = identify_script(str(ROOT / "scripts" / "pretrain_vicreg.py"))
    edited = shipped | {"digest": "another"}
    of_another_release = edited | {"package_digest": "another"}
    assert is_upgrade(of_another_release, shipped)
    assert not is_upgrade(edited, shipped)
    assert not is_upgrade(of_another_release | {"name": "pretrain_clove.py"}, shipped)
    assert not is_upgrade(of_another_release, identify_script(str(EXAMPLE)))
