"""What is asked of the launcher is done, or refused."""

import pytest
import yaml
from support.files import assert_same_run
from support.methods import METHODS, Trainer
from support.processes import ROOT
from support.scripts import parse

from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import RunConfig
from ssl_models.training.machine import hardware, launcher

ACCUMULATION = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


@pytest.fixture
def launched_with(monkeypatch):
    def pretend(flags):
        launch = launcher._read(["accelerate", "launch", *flags.split()], {})
        monkeypatch.setattr(launcher, "_from_the_process", lambda: launch)

    return pretend


def run_settings(flags=""):
    return launcher.with_launcher_settings(parse(ROOT / "scripts/pretrain_dinov2.py", flags.split())).run


@pytest.mark.parametrize("flag", ["--gradient_accumulation_steps 4", "--gradient-accumulation-steps=4 -m"])
def test_the_launchers_accumulation_and_clipping_become_the_runs(launched_with, flag):
    launched_with(f"--cpu --gradient_clipping 0.5 {flag}")
    for flags in ("", "--gradient-accumulation-steps 4"):
        assert (run_settings(flags).gradient_accumulation_steps, run_settings(flags).max_gradient_norm) == (4, 0.5)
    with pytest.raises(UserError, match="is 4, and the script's --gradient-accumulation-steps is 2"):
        run_settings("--gradient-accumulation-steps 2")


def test_so_does_its_variable(monkeypatch):
    monkeypatch.setenv(ACCUMULATION, "4")
    assert run_settings().gradient_accumulation_steps == 4
    monkeypatch.setenv(ACCUMULATION, "auto")
    with pytest.raises(UserError, match=f"{ACCUMULATION}.*is auto"):
        run_settings()


@pytest.mark.slow
def test_accumulation_through_the_real_launcher_equals_the_scripts_own(train, tmp_path):
    flags = ["--gradient_accumulation_steps", 2]
    train.launch(tmp_path / "launcher", "--max-steps 2", config="cpu", launcher_flags=flags).wait().succeeded()
    train(tmp_path / "script", "--max-steps 2 --gradient-accumulation-steps 2").succeeded()
    assert_same_run(tmp_path / "launcher", tmp_path / "script")


@pytest.mark.parametrize("kind", ["FSDP", "DEEPSPEED", "MEGATRON_LM"])
def test_a_sharded_config_is_refused_on_a_cpu(launched_with, monkeypatch, tmp_path, kind):
    monkeypatch.setenv(f"ACCELERATE_USE_{kind}", "true")
    with pytest.raises(UserError, match=f"asks for {kind}"):
        hardware.make_accelerator(RunConfig())
    monkeypatch.delenv(f"ACCELERATE_USE_{kind}")
    (tmp_path / "sharded.yaml").write_text(yaml.safe_dump({"distributed_type": kind}))
    launched_with(f"--cpu --config_file {tmp_path}/sharded.yaml")
    with pytest.raises(UserError, match=f"asks for {kind}"):
        hardware.make_accelerator(RunConfig())


def test_regional_compilation_is_refused(images, tmp_path):
    environment = {"ACCELERATE_DYNAMO_BACKEND": "eager", "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "true"}
    Trainer(METHODS[0], images)(tmp_path, environment=environment).refused("regional compilation", "compiled whole")
