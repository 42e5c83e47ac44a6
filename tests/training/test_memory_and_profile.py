import gzip
import json
import signal

import pytest
from support.files import stored_state
from torch.testing import assert_close

from ssl_models.training.plan import Plan
from ssl_models.training.reporting.profiling import name_the_limit


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.distributed)])
def test_a_batch_that_does_not_fit_is_split_until_it_does(train, tmp_path, processes):
    found, asked, flags = tmp_path / "found", tmp_path / "asked", "--max-steps 3"
    stopped = train(found, flags, processes=processes, fits=2, signal=[2, signal.SIGTERM])
    assert "Starting again with --max-batch-per-device 2" in stopped.output
    assert "Out of memory" not in train(found, flags, processes=processes, fits=2).succeeded().output
    train(asked, f"{flags} --gradient-accumulation-steps {4 // processes}", processes=processes).succeeded()
    assert_close(stored_state(found), stored_state(asked), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "probe"),
    [
        ("", {"fits": 1}),
        ("--gradient-accumulation-steps 2", {"fits": 2}),
        ("", {"fail": [5, "CUDA out of memory. Tried to allocate 2.00 GiB."]}),
    ],
    ids=["nothing fits", "the parts are fixed", "the run was under way"],
)
def test_running_out_of_memory_for_good(train, tmp_path, flags, probe):
    train(tmp_path, flags, **probe).refused("--max-batch-per-device", "--activation-checkpointing")


@pytest.mark.parametrize(("batch", "processes", "smaller"), [(256, 1, 128), (75, 1, 25), (7, 1, None), (14, 2, 1)])
def test_the_next_part_divides_the_step(batch, processes, smaller):
    plan = Plan(batch_size=batch, accumulation_steps=1, processes=processes, steps_per_epoch=1, total_steps=1)
    assert plan.smaller_micro_batch == smaller


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "backend"),
    [
        (1, "no"),
        pytest.param(2, "no", marks=[pytest.mark.distributed, pytest.mark.slow]),
        pytest.param(2, "aot_eager", marks=[pytest.mark.distributed, pytest.mark.compiled, pytest.mark.slow]),
    ],
)
def test_activation_checkpointing_changes_no_result(train, tmp_path, processes, backend):
    flags = f"{train.method.dropout} --max-steps 2 --gradient-accumulation-steps 2"
    if train.method.variant == "nextvlad":
        train(tmp_path, f"{flags} --activation-checkpointing").refused(
            "--activation-checkpointing", "no trained blocks"
        )
        return
    options = {"processes": processes, "float64": True, "environment": {"ACCELERATE_DYNAMO_BACKEND": backend}}
    train(tmp_path / "plain", flags, **options).succeeded()
    train(tmp_path / "lean", f"{flags} --activation-checkpointing", **options).succeeded()
    assert_close(
        stored_state(tmp_path / "lean"), stored_state(tmp_path / "plain"), rtol=0, atol=train.method.weight_error
    )


@pytest.mark.slow
def test_a_profile_names_the_limit_and_changes_no_weight(train, unbroken, tmp_path):
    output = train(tmp_path, "--profile").succeeded().output
    assert "is the limit" in output
    assert " ms  aten::" in output
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 2
    assert_close(stored_state(tmp_path), stored_state(unbroken), rtol=0, atol=0)
    assert "profile: false" in (tmp_path / "config.yaml").read_text()


def test_a_profile_needs_some_steps(train, tmp_path):
    train(tmp_path, "--profile --max-steps 2").refused("--profile needs 9 steps")


@pytest.mark.parametrize(
    ("waiting", "workers", "gpu_busy", "words"),
    [
        (0.2, 8, 0.5, "Data is the limit. Raise --num-workers from 8"),
        (0.2, 0, None, "Compute is the limit."),
        (0.6, 0, None, "Data"),
        (0.01, 8, 0.3, "Compute is the limit, in launching"),
        (0.01, 8, 0.95, "Compute is the limit."),
    ],
)
def test_what_counts_as_the_limit(waiting, workers, gpu_busy, words):
    assert name_the_limit(waiting, workers, gpu_busy).startswith(words)
