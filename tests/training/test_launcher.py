"""What is asked of the launcher is done, or refused."""

import re
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest
import yaml
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import TorchDynamoPlugin, write_basic_config
from support.files import assert_same_run
from support.methods import METHODS, Trainer
from support.processes import ROOT, free_port
from support.scripts import parse

from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import RunConfig
from ssl_models.training.machine import compiling, hardware, launcher, launcher_keys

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


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, "--cpu --num_processes 2", "asked for 2 processes.*multi_cpu.yaml --num_processes 2"),
        ({"distributed_type": "MULTI_CPU", "num_processes": 3}, "", "asked for 3 processes.*--gpu_ids=-1,-1,-1"),
        ({"num_machines": 2}, "", "asked for 2 processes"),
        ({"distributed_type": "MULTI_XPU"}, "", "asks for MULTI_XPU"),
        ({"fp8_config": {"backend": "TE"}}, "", "asks for fp8_config"),
        ({"mpirun_config": {"mpirun_hostfile": "hosts"}}, "", "asks for mpirun_config"),
        ({"dynamo_config": {"dynamo_mode": "max-autotune"}}, "", "dynamo_mode without a dynamo_backend"),
        ({"dynamo_config": {"backend": "eager", "options": "x"}}, "", "asks for dynamo_options"),
        ({}, "--fsdp_offload_params true", "asks for fsdp_offload_params"),
        ({}, "--max-restarts 3", "asks for max_restarts"),
    ],
)
def test_what_the_launcher_would_pass_over_is_refused(launched_with, tmp_path, config, flags, words):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    launched_with(f"{flags} --config_file {tmp_path}/config.yaml")
    with pytest.raises(UserError, match=words):
        hardware.make_accelerator(RunConfig())


def test_the_shipped_configs_and_accelerates_own_are_accepted(tmp_path):
    write_basic_config(save_location=tmp_path / "basic.json")
    ClusterConfig(
        "LOCAL_MACHINE", "NO", "no", use_cpu=True, debug=False, num_processes=1, downcast_bf16="no", tpu_env=[]
    ).to_yaml_file(tmp_path / "asked.yaml")
    for file in [*tmp_path.iterdir(), *ROOT.glob("accelerate_configs/*.yaml")]:
        assert launcher._read(["accelerate", "launch", "--config_file", str(file)], {}).refused == [], file


def test_each_setting_that_is_called_honoured_is_one_of_the_launchers():
    known = {action.dest for action in launch_command_parser()._actions} | {
        field.name for field in fields(ClusterConfig)
    }
    assert known >= launcher_keys.HONOURED | launcher_keys.NEED_SEVERAL_PROCESSES


@pytest.mark.parametrize(("variable", "words"), [("DEBUG_MODE", "debug"), ("CPU_AFFINITY", "enable_cpu_affinity")])
def test_what_only_accelerate_or_a_gpu_could_use_is_refused(monkeypatch, variable, words):
    for name, value in {f"ACCELERATE_{variable}": "1", "WORLD_SIZE": "2", "ACCELERATE_USE_CPU": "true"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=f"asks for {words}"):
        hardware.make_accelerator(RunConfig())


def test_use_cpu_holds_under_the_launcher_for_several_processes(launched_with, monkeypatch, tmp_path):
    (tmp_path / "config.yaml").write_text("distributed_type: MULTI_GPU\nuse_cpu: true")
    monkeypatch.setattr(hardware, "has_usable_gpu", lambda or_refuse: True)
    launched_with(f"--config_file {tmp_path}/config.yaml")
    assert hardware.choose_device_type(processes=2) == "cpu"


@pytest.mark.slow
@pytest.mark.distributed
def test_the_command_that_a_refusal_names_starts_the_processes(images, tmp_path):
    train = Trainer(METHODS[0], images)
    refusal = train.launch(tmp_path, launcher_flags=["--cpu", "--num_processes", 3]).wait().output
    named = re.search(r"accelerate launch (.*) \.\.\.", refusal)[1].split()
    flags = [*named, "--main_process_port", free_port()]
    assert (
        "3 process(es)"
        in train.launch(tmp_path, "--max-steps 2 --batch-size 6", launcher_flags=flags).wait().succeeded().output
    )


def test_a_torch_without_the_private_options_costs_only_speed(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.custom_graph_pass", None)
    monkeypatch.setattr(compiling, "_OPTIONS_FOR_SPEED", [("torch._inductor.config", "gone.option", True)])
    for processes, stays_compiled in ((1, True), (2, False)):
        state = SimpleNamespace(dynamo_plugin=TorchDynamoPlugin(backend="inductor"))
        accelerator = SimpleNamespace(state=state, num_processes=processes)
        compiling.configure_compiler(accelerator)
        assert compiling.is_compiled(accelerator) == stays_compiled
