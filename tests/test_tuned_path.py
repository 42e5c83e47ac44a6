"""No host read in a step; precision and compilation change only rounding. test_processes.py compares gradients."""

import json
import signal

import pytest
import torch
from support.files import metrics, stored_state
from support.processes import Launched
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("precision", "processes"),
    [
        ("no", 1),
        pytest.param("bf16", 1, marks=pytest.mark.every_variant),
        ("fp16", 1),
        pytest.param("no", 2, marks=pytest.mark.distributed),
    ],
)
def test_nothing_is_read_from_the_device_between_log_steps(train, tmp_path, precision, processes):
    flags = "--max-steps 5 --log-every-steps 5 --gradient-accumulation-steps 2"
    environment = {"ACCELERATE_MIXED_PRECISION": precision}
    train(tmp_path, flags, processes=processes, environment=environment, host_reads=tmp_path / "reads").succeeded()
    # Several processes agree once a step on whether to stop, in a tensor that never was on the device.
    assert json.loads((tmp_path / "reads").read_text()) == ["tolist"] * 2 * (processes > 1)


def test_the_watch_for_reads_sees_those_of_a_log_step(train, tmp_path):
    train(tmp_path, "--max-steps 5", host_reads=tmp_path / "reads").succeeded()
    assert {"tolist", "__int__"} <= set(json.loads((tmp_path / "reads").read_text()))


def test_bf16_really_rounds(train, unbroken, tmp_path):
    train(tmp_path, environment={"ACCELERATE_MIXED_PRECISION": "bf16"}, signal=[1, signal.SIGTERM])
    assert 0 < abs(metrics(tmp_path, "loss")[1] - metrics(unbroken, "loss")[1]) < train.method.bf16_error
    assert {tensor.dtype for tensor in stored_state(tmp_path).values()} == {torch.float32, torch.int64}


@pytest.mark.compiled
@pytest.mark.slow_repeat
def test_a_compiled_run_resumes_uncompiled(train, unbroken, tmp_path):
    compiled = train(tmp_path, environment={"ACCELERATE_DYNAMO_BACKEND": "AOT_EAGER"}, signal=[2, signal.SIGTERM])
    assert "float32, compiled" in compiled.output
    train(tmp_path, signal=[3, signal.SIGTERM])
    assert_close(stored_state(tmp_path), stored_state(unbroken, 3), rtol=1e-3, atol=1e-3)


@pytest.mark.compiled
def test_autocast_dropout_and_evaluation_cause_no_further_graph(train, tmp_path):
    environment = {"ACCELERATE_DYNAMO_BACKEND": "EAGER", "ACCELERATE_MIXED_PRECISION": "bf16"}
    flags = f"{train.method.dropout} --max-steps 3 --eval-every-steps 1"
    train(tmp_path, flags, environment=environment, graphs=tmp_path / "graphs").succeeded()
    assert json.loads((tmp_path / "graphs").read_text()) == {"breaks": [], "graphs": 2}


@pytest.mark.pretraining
@pytest.mark.slow_repeat
def test_decoding_on_the_device_trains_on_the_same_pixels(train, unbroken, tmp_path):
    train(tmp_path, "--decode-on-device --num-workers 1", signal=[2, signal.SIGTERM])
    assert metrics(tmp_path, "loss")[2] == pytest.approx(metrics(unbroken, "loss")[2], rel=1e-4)


@pytest.mark.parametrize(
    "gpu",
    [pytest.param(False, marks=[pytest.mark.compiled, pytest.mark.slow]), pytest.param(True, marks=pytest.mark.gpu)],
)
def test_the_tuned_path_learns_as_eager_float32_does(tmp_path, gpu):
    """The demo scores 600 images, so a run's sampling error is about 1.3 points."""
    visible = {"CUDA_VISIBLE_DEVICES": "0" if gpu else ""}
    ways = {"plain": {"launcher_flags": ["--mixed_precision", "no"]}, "tuned": {"config": "single_gpu"}}
    ways["tuned"] |= {} if gpu else {"like_a_gpu": True}
    runs = [Launched("pretrain_clove", ["--output-dir", tmp_path / x], environment=visible, **ways[x]) for x in ways]
    assert ["bf16, compiled" in run.wait().succeeded().output for run in runs] == [False, True]
    (first, plain), (_, tuned) = (metrics(tmp_path / name, "eval/knn_top1").values() for name in ways)
    assert tuned > first + 5
    assert tuned == pytest.approx(plain, abs=4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "parts"),
    [
        pytest.param(None, 2, marks=pytest.mark.slow_repeat),
        pytest.param("single_gpu_fp16", 2, marks=pytest.mark.slow_repeat),
        ("single_gpu", 2),
        pytest.param("single_gpu_small", 1, marks=pytest.mark.every_variant),
    ],
)
def test_a_gpu_trains_without_waiting_for_the_host(train, unbroken, tmp_path, config, parts):
    flags = f"--log-every-steps 6 --num-workers 2 --gradient-accumulation-steps {parts}"
    visible = {"CUDA_VISIBLE_DEVICES": "0"}
    launched = train.launch(tmp_path, flags, config=config, environment=visible, host_reads=tmp_path / "reads")
    assert torch.cuda.get_device_name() in launched.wait().succeeded().output
    assert metrics(tmp_path, "loss")[12] == pytest.approx(
        metrics(unbroken, "loss")[9], abs=10 * train.method.bf16_error
    )


@pytest.mark.gpu
@pytest.mark.slow_repeat
@pytest.mark.parametrize(
    ("flags", "launcher_flags"),
    [("--activation-checkpointing --profile", []), ("", ["--dynamo_use_regional_compilation"])],
)
def test_a_gpu_recomputes_profiles_and_compiles_by_regions(train, unbroken, tmp_path, flags, launcher_flags):
    options = {"config": "single_gpu", "launcher_flags": launcher_flags, "environment": {"CUDA_VISIBLE_DEVICES": "0"}}
    output = train.launch(tmp_path, flags, **options).wait().succeeded().output
    assert ("The GPU works for" in output) == bool(flags)
    assert metrics(tmp_path, "loss")[3] == pytest.approx(metrics(unbroken, "loss")[3], abs=2 * train.method.bf16_error)


@pytest.mark.gpu
@pytest.mark.slow_repeat
def test_deterministic_gpu_runs_are_equal(train, tmp_path):
    for name in "ab":
        train.launch(tmp_path / name, "--deterministic", environment={"CUDA_VISIBLE_DEVICES": "0"}).wait().succeeded()
    assert_close(stored_state(tmp_path / "a"), stored_state(tmp_path / "b"), rtol=0, atol=0)
