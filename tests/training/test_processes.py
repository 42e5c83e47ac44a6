"""N processes equal one."""

import json
import shutil
import signal
from collections import defaultdict

import pytest
import timm
from safetensors.torch import load_file
from support.files import assert_same_run, metrics, stored_state
from support.methods import quick_on_every_method
from support.processes import free_port
from torch.testing import assert_close

pytestmark = pytest.mark.distributed

SHORT = "--max-steps 3 --gradient-accumulation-steps 2"


def assert_same_gradients(found, expected, atol=1e-10):
    assert_close(load_file(found / "gradients"), load_file(expected / "gradients"), rtol=0, atol=atol)


def assert_same_export(found, expected, atol):
    """Its keys are those of a plain timm network, though every run is channels-last."""
    if "test_resnet" not in (expected / "config.yaml").read_text():
        return assert_close(*(load_file(x / "model.safetensors") for x in (found, expected)), rtol=0, atol=atol)
    exported = [load_file(folder / "backbone" / "model.safetensors") for folder in (found, expected)]
    assert_close(*exported, rtol=0, atol=atol)
    assert set(exported[0]) == set(timm.create_model("test_resnet", num_classes=0).state_dict())


@pytest.fixture(scope="module")
def alone(train, tmp_path_factory):
    """Three float64 steps in one process."""
    folder = tmp_path_factory.mktemp("alone")
    train(folder, SHORT, float64=True, gradients=folder / "gradients").succeeded()
    gradients = load_file(folder / "gradients")
    assert len(gradients) == 3
    assert (gradients["3"].abs() > 1e-8).float().mean() > 0.3
    return folder


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.slow)])
@quick_on_every_method
def test_gradients_rates_and_scores_equal_one_process(train, alone, tmp_path, processes):
    train(tmp_path, SHORT, processes=processes, float64=True, gradients=tmp_path / "gradients").succeeded()
    assert_same_gradients(tmp_path, alone)
    assert_close(stored_state(tmp_path), stored_state(alone), rtol=0, atol=train.method.weight_error)
    assert_same_export(tmp_path, alone, train.method.weight_error)
    for key in ("learning_rate", "loss", *(f"eval/{name}" for name in train.method.scores)):
        assert metrics(tmp_path, key) == pytest.approx(metrics(alone, key), rel=1e-6)


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize(
    ("processes", "backend"),
    [
        pytest.param(1, "inductor", marks=pytest.mark.slow),
        pytest.param(2, "aot_eager", marks=pytest.mark.slow),
        pytest.param(2, "inductor", marks=pytest.mark.slow),
    ],
)
def test_compiled_gradients_equal_eager_ones_without_a_graph_break(train, alone, tmp_path, processes, backend):
    probe = {"float64": True, "gradients": tmp_path / "gradients", "graphs": tmp_path / "graphs"}
    train(tmp_path, SHORT, processes=processes, environment={"ACCELERATE_DYNAMO_BACKEND": backend}, **probe).succeeded()
    assert_same_gradients(tmp_path, alone)
    assert_close(stored_state(tmp_path), stored_state(alone), rtol=0, atol=train.method.weight_error)
    assert_same_export(tmp_path, alone, train.method.weight_error)
    assert json.loads((tmp_path / "graphs").read_text()) == {"breaks": [], "graphs": train.method.step_graphs}


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("processes", "backend"),
    [(2, "aot_eager"), (1, "inductor")],
)
@pytest.mark.slow
def test_compiling_for_cuda_graphs_gives_the_eager_gradients(train, alone, tmp_path, processes, backend):
    environment = {"ACCELERATE_DYNAMO_BACKEND": backend, "ACCELERATE_DYNAMO_MODE": "reduce-overhead"}
    environment |= {"ACCELERATE_DYNAMO_USE_DYNAMIC": "false"}
    probe = {"float64": True, "gradients": tmp_path / "gradients"}
    output = train(tmp_path, SHORT, processes=processes, environment=environment, **probe).succeeded().output
    assert "CUDA graphs are not used" in output
    assert_same_gradients(tmp_path, alone)
    assert_close(stored_state(tmp_path), stored_state(alone), rtol=0, atol=train.method.weight_error)


@pytest.mark.parametrize("backend", ["no", pytest.param("inductor", marks=[pytest.mark.compiled, pytest.mark.slow])])
@pytest.mark.slow
def test_two_machines_on_loopback_equal_one_process(train, alone, tmp_path, backend):
    shared = [
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
        "--mixed_precision",
        "no",
        "--dynamo_backend",
        backend,
    ]
    probe = {"float64": True, "gradients": tmp_path / "gradients"}
    machines = [
        train.launch(tmp_path, SHORT, config="multi_node", launcher_flags=[*shared, "--machine_rank", rank], **probe)
        for rank in (0, 1)
    ]
    outputs = [machine.wait().succeeded().output for machine in machines]
    assert f"float32, {'not compiled' if backend == 'no' else 'compiled'}" in outputs[0]
    assert "2 process(es)" in outputs[0]
    assert_same_gradients(tmp_path, alone)


@pytest.mark.slow
def test_stopping_twice_in_the_second_epoch_loses_and_repeats_no_sample(train, tmp_path):
    def samples(folder):
        by_step = defaultdict(list)
        for file in sorted(folder.glob("?.jsonl")):
            for step, indices in map(json.loads, file.read_text().splitlines()):
                by_step[step] += indices
        return by_step

    whole, parts, flags = tmp_path / "whole", tmp_path / "parts", f"--max-steps 16 {train.method.dropout}"
    train(whole, flags, processes=2, samples=whole).succeeded()
    for step in (10, 13):
        assert train(parts, flags, processes=2, samples=parts, signal=[step, signal.SIGTERM]).status == 143
    train(parts, flags, processes=2, samples=parts).succeeded()
    assert samples(parts) == samples(whole)
    assert sorted(index for step in range(9, 17) for index in samples(parts)[step]) == list(range(64))
    assert_same_run(parts, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "flags"), [pytest.param(4, "", marks=pytest.mark.slow), (2, "--gradient-compression powersgd")]
)
def test_resuming_is_exact_with_more_processes_and_with_powersgd(train, tmp_path, processes, flags):
    flags += " --max-steps 5"
    train(tmp_path / "whole", flags, processes=processes).succeeded()
    train(tmp_path / "parts", flags, processes=processes, signal=[3, signal.SIGTERM])
    train(tmp_path / "parts", flags, processes=processes).succeeded()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_resuming_on_another_number_of_processes(train, alone, tmp_path):
    train(tmp_path, SHORT, processes=2, float64=True, signal=[1, signal.SIGTERM])
    train(tmp_path, "--max-steps 3", float64=True, signal=[2, signal.SIGTERM])
    train(tmp_path, "--max-steps 3", processes=4, float64=True).succeeded()
    assert_close(stored_state(tmp_path), stored_state(alone), rtol=0, atol=train.method.weight_error)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "least", "most"), [("fp16", 1e-5, 2e-3), ("bf16", 5e-4, 1e-2)])
def test_half_precision_exchange_rounds_the_gradient(train, alone, tmp_path, kind, least, most):
    flags = f"{SHORT} --gradient-compression {kind}"
    train(tmp_path, flags, processes=2, float64=True, gradients=tmp_path / "gradients").succeeded()
    found, exact = (load_file(folder / "gradients")["1"] for folder in (tmp_path, alone))
    assert least < (found - exact).norm() / exact.norm() < most


@pytest.mark.slow
def test_powersgd_is_the_same_on_one_and_two_processes(train, alone, tmp_path):
    for count in (1, 2):
        folder, flags = tmp_path / str(count), f"{SHORT} --gradient-compression powersgd --powersgd-rank 2"
        train(folder, flags, processes=count, float64=True, gradients=folder / "gradients").succeeded()
    assert_same_gradients(tmp_path / "2", tmp_path / "1", atol=1e-8)
    found, exact = (load_file(folder / "gradients")["1"] for folder in (tmp_path / "2", alone))
    assert 0.1 < found @ exact / (exact @ exact) < 1 - 1e-6  # Compression loses at least 0.1% of the gradient.


@pytest.mark.slow
@pytest.mark.parametrize("count", [21, 1])
@pytest.mark.on_images
def test_every_evaluation_image_counts_once(train, tmp_path, count):
    held = train.method.write_data(tmp_path / "held", count, first_seed=100)
    flags = f"--max-steps 1 --eval-data {held} --eval-samples 99"
    train(tmp_path / "two", f"{flags} --eval-batch-size 4", processes=2, float64=True).succeeded()
    train(tmp_path / "one", flags, float64=True).succeeded()
    assert metrics(tmp_path / "two", "eval/images") == {0: count, 1: count}
    for key in (f"eval/{name}" for name in train.method.scores):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(tmp_path / "one", key))


@pytest.mark.on_images
@pytest.mark.slow
def test_broken_files_are_named_once_also_across_a_resume(train, tmp_path):
    data = shutil.copytree(train.data, tmp_path / "data")
    cats = train.method.image_folder(data) / "cat"
    (cats / "002.jpg").write_bytes(b"")
    (cats / "004.jpg").write_bytes((cats / "000.jpg").read_bytes()[:700])
    (cats / "._x.jpg").write_bytes(b"\0\5\26\7")
    flags = f"--data {data} --max-steps 24 --num-workers 1 --holdout-share 0"
    output = train(tmp_path / "run", flags, processes=2, signal=[9, signal.SIGTERM]).output
    output += train(tmp_path / "run", flags, processes=2).succeeded().output
    assert [output.count(name) for name in ("002.jpg", "004.jpg", "._x.jpg")] == [1, 1, 0]


@pytest.mark.slow
def test_a_batch_that_the_processes_cannot_share(train, tmp_path):
    train(tmp_path, "--batch-size 9", processes=2).refused("--batch-size is 9", "2 processes")
