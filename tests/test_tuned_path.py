"""No host read in a step; precision and compilation change only rounding. test_processes.py compares gradients."""

import json
import signal

import pytest
import torch
from support.files import metrics, stored_state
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


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, "single_gpu", "single_gpu_fp16"])
def test_a_gpu_trains_without_waiting_for_the_host(train, unbroken, tmp_path, config):
    flags, visible = (
        "--log-every-steps 6 --num-workers 2 --gradient-accumulation-steps 2",
        {"CUDA_VISIBLE_DEVICES": "0"},
    )
    launched = train.launch(tmp_path, flags, config=config, environment=visible, host_reads=tmp_path / "reads")
    assert torch.cuda.get_device_name() in launched.wait().succeeded().output
    assert metrics(tmp_path, "loss")[12] == pytest.approx(
        metrics(unbroken, "loss")[9], abs=10 * train.method.bf16_error
    )


@pytest.mark.gpu
def test_deterministic_gpu_runs_are_equal(train, tmp_path):
    for name in "ab":
        train.launch(tmp_path / name, "--deterministic", environment={"CUDA_VISIBLE_DEVICES": "0"}).wait().succeeded()
    assert_close(stored_state(tmp_path / "a"), stored_state(tmp_path / "b"), rtol=0, atol=0)
