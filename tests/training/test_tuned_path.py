"""No host read in a step; precision and compilation change only rounding."""

import json
import signal

import pytest
import torch
from support.files import metrics, stored_state
from support.processes import Launched
from torch.testing import assert_close


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "processes"),
    [
        ("no", 1),
        ("bf16", 1),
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
    assert {tensor.dtype for tensor in stored_state(tmp_path).values()} - {torch.int64} == {torch.float32}


NO_CONFIG = {"ACCELERATE_MIXED_PRECISION": None}


@pytest.mark.parametrize(
    ("capability", "precision"), [("avx512_bf16", "bf16"), ("amx_bf16", "bf16"), ("avx2", "float32")]
)
def test_without_a_config_a_cpu_takes_bf16_if_it_has_it_also_on_a_resume(train_tca, tmp_path, capability, precision):
    for step in (1, 2):
        ran = train_tca(tmp_path, environment=NO_CONFIG, cpu_has=capability, signal=[step, signal.SIGTERM])
        assert f"each, {precision}, not compiled (chosen here" in ran.output


@pytest.mark.compiled
@pytest.mark.slow
def test_a_compiled_run_resumes_uncompiled(train, tmp_path):
    """In float64, since in float32 a rounding can cross a ReLU's corner and change a gradient by a tenth."""
    whole, parts, stop = tmp_path / "whole", tmp_path / "parts", [2, signal.SIGTERM]
    compiled = train(parts, environment={"ACCELERATE_DYNAMO_BACKEND": "AOT_EAGER"}, float64=True, signal=stop)
    assert ", compiled" in compiled.output
    for folder in (whole, parts):
        train(folder, float64=True, signal=[3, signal.SIGTERM])
    assert_close(stored_state(parts, 3), stored_state(whole, 3), rtol=0, atol=train.method.weight_error)


@pytest.mark.slow
@pytest.mark.compiled
def test_autocast_dropout_and_evaluation_cause_no_further_graph(train, tmp_path):
    environment = {"ACCELERATE_DYNAMO_BACKEND": "EAGER", "ACCELERATE_MIXED_PRECISION": "bf16"}
    flags = f"{train.method.dropout} --max-steps 3 --eval-every-steps 1"
    train(tmp_path, flags, environment=environment, graphs=tmp_path / "graphs").succeeded()
    graphs = 4 if train.method.script == "distill" else 2  # The teacher and its view have their own.
    assert json.loads((tmp_path / "graphs").read_text()) == {"breaks": [], "graphs": graphs}


@pytest.mark.pretraining
def test_decoding_on_the_device_trains_on_the_same_pixels(train, unbroken, tmp_path):
    train(tmp_path, "--decode-on-device --num-workers 1", signal=[2, signal.SIGTERM])
    assert metrics(tmp_path, "loss")[2] == pytest.approx(metrics(unbroken, "loss")[2], rel=1e-4)


@pytest.mark.parametrize(
    "gpu",
    [
        pytest.param(False, marks=[pytest.mark.compiled, pytest.mark.slow]),
        pytest.param(True, marks=pytest.mark.gpu(real="compiled kernels have no values on the stub")),
    ],
)
def test_the_tuned_path_learns_as_eager_float32_does(tmp_path, gpu):
    """The demo scores 600 images, so a run's sampling error is about 1.3 points."""
    visible = {"CUDA_VISIBLE_DEVICES": "0" if gpu else ""}
    ways = {"plain": {"launcher_flags": ["--mixed_precision", "no"]}, "tuned": {"config": "single_gpu"}}
    ways["tuned"] |= {} if gpu else {"like_a_gpu": True}
    runs = [Launched("pretrain_clove", ["--output-dir", tmp_path / x], environment=visible, **ways[x]) for x in ways]
    assert ["bf16, compiled" in run.wait().succeeded().output for run in runs] == [False, True]
    (first, plain), (_, tuned) = (metrics(tmp_path / name, "eval/knn_top1").values() for name in ways)
    print(f"k-NN accuracy: {first:.1f} untrained, {plain:.1f} eager in float32, {tuned:.1f} compiled in bf16")
    assert tuned > first + 5
    assert tuned == pytest.approx(plain, abs=4)
