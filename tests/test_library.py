"""ssl_models.train, embed and evaluate."""

import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import warnings

import nbformat
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from nbclient import NotebookClient
from safetensors.torch import load_file
from support.files import assert_same_run, checkpoint_steps, metrics, read_embeddings
from support.methods import METHODS, Trainer, unseen_beside
from support.processes import ENVIRONMENT, ROOT, Forked, call_apart, free_port
from support.scripts import config_class, module_of, parse
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ssl_models
from ssl_models.core.settings.keywords import config_from_keywords


def keywords(train, output, extra=""):
    """The flags of a tiny run, as a Python caller would write them."""
    settings = {}
    for flag in " ".join(map(str, train.flags(output, extra))).split("--")[1:]:
        name, *values = flag.split()
        name = name.replace("-", "_")
        settings[name if values else name.removeprefix("no_")] = (
            values if values[1:] else values[0] if values else not name.startswith("no_")
        )
    settings = {name: None if value == "None" else value for name, value in settings.items()}
    return settings | {"data": train.data, "output_dir": output, "cpu": True, "mixed_precision": "no"}


def _train(method, settings):
    result = ssl_models.train(method, **settings)
    summary = json.loads((settings["output_dir"] / "summary.json").read_text())
    assert result == ssl_models.TrainingResult(
        settings["output_dir"], summary["verdict"], summary["scores"], summary["weights_step"]
    )
    assert ssl_models.train(method, **settings) == result


def test_train_gives_the_scripts_weights_and_its_summary(train, unbroken, tmp_path):
    result = call_apart(_train, train.method.script.split("_", 1)[-1], keywords(train, tmp_path)).succeeded()
    assert "step 12/12" in result.output
    assert "already finished" in result.output
    assert_same_run(tmp_path, unbroken)


def _embed_and_evaluate(weights, images, folder):
    names, rows = ssl_models.embed(weights, images, shard_size=40)
    wanted_names, wanted_rows = read_embeddings(folder / "embeddings")
    assert names == wanted_names
    assert torch.equal(rows, wanted_rows)
    assert ssl_models.evaluate(weights, images, eval_data=unseen_beside(images)) == json.loads(
        (folder / "knn.json").read_text()
    )


def test_embed_and_evaluate_give_the_scripts_results(twins_run, images, tmp_path):
    flags = ["--weights", twins_run, "--data", images]
    Forked("embed_images", [*flags, "--shard-size", 40, "--output-dir", tmp_path / "embeddings"]).wait().succeeded()
    Forked(
        "evaluate_backbone", [*flags, "--eval-data", unseen_beside(images), "--json", tmp_path / "knn.json"]
    ).wait().succeeded()
    call_apart(_embed_and_evaluate, twins_run, images, tmp_path).succeeded()


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "ssl_models", "accelerate", "tensorboard", "datasets")]
    backends = torch.backends
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "loggers": [(x.level, x.propagate, list(x.handlers)) for x in loggers],
        "warnings": list(warnings.filters),
        "process": (dict(os.environ), list(sys.argv), sys.stdout.errors),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "kernels": (backends.cudnn.benchmark, backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()),
        "random": torch.get_rng_state().tolist(),
        "compiler": (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy()),
    }


def _call_in_a_busy_process(settings, folder):
    del os.environ["ACCELERATE_MIXED_PRECISION"], os.environ["OMP_NUM_THREADS"]
    ssl_models.train("vicreg", **settings | {"output_dir": folder / "imports", "max_steps": 1})
    own = Accelerator(cpu=True, mixed_precision="bf16")
    signal.signal(signal.SIGTERM, print)
    torch.set_grad_enabled(False)
    torch.set_num_threads(3)
    torch.set_float32_matmul_precision("high")
    before = process_state()
    for name, more in {"bf16": {"mixed_precision": "bf16", "deterministic": True}, "float32": {}}.items():
        ssl_models.train("vicreg", **settings | {"output_dir": folder / name, "max_steps": 2, **more})
        assert json.loads((folder / name / "environment.json").read_text())["hardware"]["precision"] == name
    ssl_models.embed(folder / "bf16", settings["data"], dynamo_backend="eager", cpu=True)
    with pytest.raises(ssl_models.UserError):
        ssl_models.train("vicreg", data=folder / "absent")
    after = process_state()
    assert [name for name in before if before[name] != after[name]] == []
    assert own.mixed_precision == "bf16"
    assert "bf16" not in (folder / "float32/train.log").read_text().replace(str(folder), "")


@pytest.mark.slow
def test_calls_in_two_precisions_leave_the_process_as_it_was(images, tmp_path):
    vicreg = Trainer(next(x for x in METHODS if x.script == "pretrain_vicreg"), images)
    call_apart(_call_in_a_busy_process, keywords(vicreg, tmp_path), tmp_path).succeeded()
    assert metrics(tmp_path / "bf16", "loss")[1] != metrics(tmp_path / "float32", "loss")[1]


def _interrupt_and_continue(settings):
    steps = iter(range(1, 99))
    with (
        register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGINT) if next(steps) == 5 else None),
        pytest.raises(KeyboardInterrupt),
    ):
        ssl_models.train("clove", **settings)
    assert checkpoint_steps(settings["output_dir"]) == [5]
    ssl_models.train("clove", **settings)


@pytest.mark.parametrize("train", METHODS[:1], indirect=True)
def test_ctrl_c_saves_and_the_same_call_continues(train, unbroken, tmp_path):
    result = call_apart(_interrupt_and_continue, keywords(train, tmp_path, "--num-workers 1")).succeeded()
    assert "Resuming at step 5" in result.output
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("script", "flags", "settings"),
    [
        ("pretrain_clove", "", {"data": None}),
        (
            "pretrain_clove",
            "--config cifar10 --data x --max-steps 3",
            {"config": "cifar10", "data": "x", "max_steps": 3},
        ),
        ("pretrain_vicreg", "--crop-area 0.2 1 --seed 4", {"crop_area": np.array([0.2, 1]), "seed": np.int64(4)}),
        ("pretrain_vicreg", "--projector-widths 8 --canvas-size None", {"projector_widths": 8, "canvas_size": None}),
        ("train_multitask", "--tasks depth:max_depth=9 edges", {"tasks": "depth:max_depth=9 edges"}),
        ("train_multitask", "--adapter none --learning-rate 1e-4", {"adapter": "none", "learning_rate": 1e-4}),
        (
            "evaluate_backbone",
            "--protocol identities --data x --gallery",
            {"protocol": "identities", "data": "x", "gallery": True},
        ),
        ("train_tca", "--no-mlp --output-dir /a", {"mlp": False, "output_dir": ROOT / "/a"}),
    ],
)
def test_keywords_mean_what_flags_mean(script, flags, settings):
    file = ROOT / "scripts" / f"{script}.py"
    assert config_from_keywords(config_class(file), settings, getattr(module_of(file), "RECIPES", None)) == parse(
        file, flags.split()
    )


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("clov", {}, "Did you mean clove"),
        ("clove", {"epoch": 3}, "Did you mean epochs"),
        ("clove", {"epochs": 2.5}, "epochs must be a whole number"),
        ("clove", {"epochs": True}, "epochs must be a number"),
        ("clove", {"epochs": 0}, "--epochs is 0"),
        ("clove", {"seed": None}, "not None"),
        ("clove", {"data": ["a", "b"]}, "one value, not a list"),
        ("clove", {"data": {"a": 1}}, "not dict"),
        ("clove", {"optimizer": "lion"}, "one of muon"),
        ("clove", {"config": "nothing"}, "neither a file nor a recipe"),
        ("clove", {"mixed_precision": "fp8"}, "mixed_precision is 'fp8'"),
        ("clove", {"dynamo_mode": "default"}, "only applies with dynamo_backend"),
        ("multitask", {"streaming": True}, "streaming is not a setting"),
    ],
)
def test_a_bad_setting_is_a_user_error(method, settings, message):
    with pytest.raises(ssl_models.UserError, match=message):
        ssl_models.train(method, **settings)


@pytest.mark.distributed
@pytest.mark.slow
def test_a_launched_file_of_calls_uses_every_process(images, tmp_path):
    settings = {name: str(x) for name, x in keywords(Trainer(METHODS[0], images), tmp_path / "run").items()}
    (tmp_path / "calls.py").write_text(
        "import os, ssl_models, safetensors.torch\n"
        f"run = ssl_models.train('clove', **{settings | {'cpu': True, 'max_steps': 2}})\n"
        f"names, rows = ssl_models.embed(run.output_dir, {str(images)!r})\n"
        "safetensors.torch.save_file({name: x.clone() for name, x in zip(names, rows)}, os.environ['RANK'])\n"
    )
    launcher = f"-m accelerate.commands.launch --main_process_port {free_port()} --config_file"
    command = [sys.executable, *shlex.split(launcher), ROOT / "accelerate_configs/multi_cpu.yaml", "calls.py"]
    ran = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.count("Hardware: 2 process(es)")) == (0, 2), ran.stderr
    first, second = load_file(tmp_path / "0"), load_file(tmp_path / "1")
    assert len(first) == 64
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_its_progress(tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    notebook, bars = nbformat.read(ROOT / "examples/quick_start.ipynb", 4), []
    notebook.cells[1].source += "\nepochs = 1"
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    process = client.process_message
    client.process_message = lambda message, *rest: bars.append(str(message["content"])) or process(message, *rest)
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert any("<progress" in bar and "images/s" in bar for bar in bars)
    assert "Verdict: " in printed
    assert "\x1b[?25" not in printed  # A terminal's bar hides the cursor.
    warned = [output["text"] for output in outputs if output.get("name") == "stderr"]
    assert [text for text in warned if "tqdm" not in text] == []  # On import, tqdm asks for ipywidgets.
    assert outputs[-2]["data"]["text/plain"].startswith("['digit 1197'")
