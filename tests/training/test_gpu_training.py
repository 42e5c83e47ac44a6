"""Every training method on a GPU: the CPU's values, and a step that neither waits for the host nor compiles again."""

import pytest
from safetensors.torch import load_file
from support.files import metrics, stored_state
from torch.testing import assert_close

COMPILED = pytest.mark.gpu(real="compiled kernels have no values on the stub")


@pytest.mark.slow
@pytest.mark.gpu
def test_gradients_weights_and_scores_equal_the_cpus(train, tmp_path):
    cpu, gpu, flags = tmp_path / "cpu", tmp_path / "gpu", "--max-steps 2 --gradient-accumulation-steps 2"
    train(cpu, flags, float64=True, gradients=cpu / "gradients").succeeded()
    train.on_gpu(gpu, f"{flags} --num-workers 1", precision="no", float64=True, gradients=gpu / "gradients").succeeded()
    assert_close(load_file(gpu / "gradients"), load_file(cpu / "gradients"), rtol=0, atol=1e-10)
    assert_close(stored_state(gpu), stored_state(cpu), rtol=0, atol=train.method.weight_error)
    for key in ("loss", *(f"eval/{name}" for name in train.method.scores)):
        assert metrics(gpu, key) == pytest.approx(metrics(cpu, key), rel=1e-6)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "precision",
    [None, pytest.param("fp16", marks=pytest.mark.slow)],
)
def test_half_precision_changes_the_first_loss_only_by_rounding(train, unbroken, tmp_path, precision):
    train.on_gpu(tmp_path, "--max-steps 1 --eval-samples 4", precision=precision, loss_scale=64).succeeded()
    found, exact = (metrics(folder, "loss")[1] for folder in (tmp_path, unbroken))
    assert found != exact
    assert found == pytest.approx(exact, rel=0.01, abs=train.method.bf16_error)


@pytest.mark.stub
@pytest.mark.parametrize("card", ["h100", pytest.param("t4", marks=pytest.mark.slow)])
def test_an_eager_step_of_two_micro_batches_has_no_host_sync(train, tmp_path, card):
    counts = train.counts(tmp_path, f"{train.method.dropout} --gradient-accumulation-steps 2", f"--card {card}")
    assert counts["syncs"] == {}
    assert counts["launches"] > 100


@pytest.mark.stub
def test_the_stub_sees_the_syncs_of_a_step_that_logs(train, tmp_path):
    assert train.counts(tmp_path, "--log-every-steps 1")["syncs"]


@pytest.mark.slow
@pytest.mark.stub
@pytest.mark.compiled
def test_a_traced_step_has_no_host_sync_or_recompile(train, tmp_path):
    counts = train.counts(tmp_path, train.method.dropout, "--compile trace")
    assert (counts["syncs"], counts["recompiles_by_step"]) == ({}, [train.method.more_views, 0, 0, 0])


@pytest.mark.stub
@pytest.mark.compiled
@pytest.mark.slow
def test_a_step_that_inductor_compiles_has_no_host_sync_or_recompile_and_replays_its_graphs(train, tmp_path):
    counts = train.counts(tmp_path, train.method.dropout, "--compile reduce-overhead --steps 6")
    assert counts["syncs"] == {}
    assert counts["recompiles_by_step"] == [train.method.more_views, *[0] * 5]
    assert any(kernel["name"].startswith("triton") for kernel in counts["other_kernels"])
    if train.method.takes_images:
        assert counts["graph_replays"] == 2  # Forward and backward.
        assert counts["graphs_recorded"] == 3  # torch records an empty one too, which keeps its memory pool alive.
        # DINOv2 draws its masks outside the graphs too, as all methods draw their views.
        assert counts["launches"] <= (450 if train.method.script == "pretrain_dinov2" else 400)
    else:  # A batch of videos has a new size each time, and each size would need graphs of its own.
        assert counts["graphs_recorded"] == 0


@COMPILED
@pytest.mark.parametrize(
    ("config", "parts"),
    [
        pytest.param(None, 2, marks=pytest.mark.slow),
        pytest.param("single_gpu_fp16", 2, marks=pytest.mark.slow),
        ("single_gpu", 2),
        ("single_gpu_small", 1),
    ],
)
def test_a_gpu_trains_without_waiting_for_the_host(train, tmp_path, config, parts):
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    flags = f"--max-steps 5 --log-every-steps 5 --num-workers 2 --gradient-accumulation-steps {parts}"
    train(cpu, flags).succeeded()
    options = {"environment": {"CUDA_VISIBLE_DEVICES": "0"}, "host_reads": tmp_path / "reads", "loss_scale": 64}
    train.launch(gpu, flags, config=config, uses_gpu=True, **options).wait().succeeded()
    assert metrics(gpu, "loss") == pytest.approx(metrics(cpu, "loss"), rel=0.01, abs=train.method.bf16_error)


@COMPILED
def test_a_gpu_recomputes_and_profiles(train, unbroken, tmp_path):
    options = {"config": "single_gpu", "environment": {"CUDA_VISIBLE_DEVICES": "0"}}
    output = train.launch(tmp_path, "--activation-checkpointing --profile", **options).wait().succeeded().output
    assert "The GPU works for" in output
    assert metrics(tmp_path, "loss")[3] == pytest.approx(metrics(unbroken, "loss")[3], abs=2 * train.method.bf16_error)


@pytest.mark.slow
@pytest.mark.gpu
def test_deterministic_gpu_runs_are_equal(train, tmp_path):
    for name in "ab":
        train.on_gpu(tmp_path / name, f"{train.method.dropout} --max-steps 2 --deterministic").succeeded()
    assert_close(stored_state(tmp_path / "a"), stored_state(tmp_path / "b"), rtol=0, atol=0)
