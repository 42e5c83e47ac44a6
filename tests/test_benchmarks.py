import ctypes
import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import gpu_check
import pytest
import short_runs
import sides
import throughput
import torch
from support.processes import ENVIRONMENT, ROOT
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ssl_models.core.errors import UserError


@pytest.mark.parametrize(
    ("method", "rivals"),
    [
        pytest.param("clove", {"baseline"}, marks=pytest.mark.slow),
        pytest.param("barlow_twins --projector-widths 32 64", {"baseline", "lightly"}, marks=pytest.mark.slow),
        pytest.param("pgt --backbone swin_micro --loader-images 4", {"baseline"}, marks=pytest.mark.slow),
    ],
)
def test_the_throughput_benchmark_reports_every_side(images, tmp_path, method, rivals):
    flags = "--backbone test_resnet --image-size 64 --batch-size 4 --steps 1 --num-workers 0 --rounds 1"
    flags += f" --loader-images 32 --method {method}"
    command = [sys.executable, ROOT / "benchmarks" / "throughput.py", *flags.split()]
    subprocess.run(
        [*command, "--data", images, "--json", tmp_path / "r.json"], env=os.environ | ENVIRONMENT, check=True
    )
    result = json.loads((tmp_path / "r.json").read_text())
    for name in ("samples_per_second", "peak_memory_gib", "worker_cpu_ms_per_image"):
        assert set(result[name]) == {"ours", *rivals}
        assert all(result[name][rival] > 0 for rival in rivals)
    assert result["samples_per_second"]["ours"] > 0
    assert result["hardware"]["cores"] >= 1


def test_the_sides_take_turns_and_a_ratio_has_its_spread(monkeypatch, capsys):
    order, milliseconds = [], iter([100, 200, 330, 110, 100, 150])

    def turn(measure, settings):
        order.append((*measure.args, settings["seed"]))
        return {"ms_per_step": next(milliseconds), "samples_per_second": 1, "peak_memory_gib": 1}

    monkeypatch.setattr(throughput, "apart", turn)
    settings = throughput.Benchmark(loader_images=0, compile=False).settings("pgt")
    throughput.show("pgt", throughput.compare(settings, 3, minutes=9))
    assert order == [("ours", 0), ("baseline", 0), ("baseline", 1), ("ours", 1), ("ours", 2), ("baseline", 2)]
    assert "2.00 (1.50 to 3.00, n=3)" in capsys.readouterr().out
    milliseconds = iter([100, 200])
    assert throughput.compare(settings, 3, minutes=0)["ratios"] == {"baseline": [2]}


def _conditions_of(side, settings, scratch):
    """The dtypes of its linear layers, its threads, and whether a large tensor gets pages of its own."""
    dtypes, found = set(), {}

    def note_dtype(module, _, output):
        if isinstance(module, torch.nn.Linear) and torch.is_grad_enabled():
            dtypes.add(output.dtype)

    def note_step(*_):
        large = torch.empty(2**26)
        found.update(threads=torch.get_num_threads(), on_heap=large.data_ptr() < program_break(0))

    program_break = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_long)(("sbrk", ctypes.CDLL(None)))
    torch.set_num_threads(7)
    with torch.nn.modules.module.register_module_forward_hook(note_dtype), register_optimizer_step_pre_hook(note_step):
        sides.train(side, settings, scratch)
    return {"dtypes": dtypes, **found}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the allocator is set only on a CPU")
def test_every_side_gets_the_same_precision_threads_and_allocator(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    given = {"backbone": "test_resnet", "image_size": 32, "batch_size": 4, "projector_widths": (8, 8), "steps": 1}
    settings = sides.choose_settings("barlow_twins", {**given, "num_workers": 0, "precision": "bf16"})
    ours, lightly = (sides.apart(partial(_conditions_of, side), settings) for side in ("ours", "lightly"))
    assert ours == lightly
    assert (ours["dtypes"], ours["on_heap"]) == ({torch.bfloat16}, True)


@pytest.fixture
def check(monkeypatch, tmp_path):
    """A call of gpu_check.py with made jobs, of the given seconds, on a made clock. It returns the jobs that ran."""
    state = SimpleNamespace(now=0, ran=[], seconds={}, broken=set())

    def run(name, limit):
        state.ran.append(name)
        state.now += min(limit, state.seconds[name])
        if state.seconds[name] > limit:
            raise TimeoutError
        if name in state.broken:
            raise UserError("it | broke")
        return {"ms_per_step": 12.0}

    def call(**flags):
        state.ran, began = [], state.now
        gpu_check.main(gpu_check.Check(json=tmp_path / "r.json", rehearse=not torch.cuda.is_available(), **flags))
        assert state.now - began < 540
        return state.ran

    monkeypatch.setattr(gpu_check, "monotonic", lambda: state.now)
    monkeypatch.setattr(
        gpu_check, "list_jobs", lambda _: {x: gpu_check.Job(partial(run, x), 50) for x in state.seconds}
    )
    state.call = call
    return state


def test_the_gpu_check_does_what_is_left_at_each_call(check, capsys):
    check.seconds = {"a": 300, "b": 300, "c": 200, "d": 10}
    assert check.call() == ["a", "b"]
    assert "| a | 12 ms a step |  |\n| b | left |" in capsys.readouterr().out
    assert check.call() == ["b", "c"]
    assert check.call() == ["d"]
    assert check.call() == []
    assert check.call(only=("c",)) == ["c"]


def test_a_failed_or_endless_job_keeps_no_other_waiting_and_is_tried_again_last(check, capsys):
    check.seconds, check.broken = {"endless": 600, "broken": 1, "sound": 1}, {"broken"}
    for ran in (["endless"], ["broken", "sound", "endless"]):
        with pytest.raises(UserError, match=r"failed: (endless|broken)"):
            check.call()
        assert check.ran == ran
    assert "| broken | FAILED: it / broke |" in capsys.readouterr().out
    check.seconds["endless"], check.broken = 1, set()
    assert check.call() == ["endless", "broken"]


def test_results_from_other_hardware_are_kept_apart_and_another_file_is_left_alone(check, tmp_path):
    check.seconds, file = {"a": 1}, tmp_path / "r.json"
    earlier = {"a": {"ms_per_step": 99}, "hardware": {**sides.hardware(), "gpu": "another"}}
    file.write_text(json.dumps(earlier))
    assert check.call() == ["a"]
    assert json.loads(file.read_text())["earlier"] == [earlier]
    file.write_text("[1]")
    with pytest.raises(UserError, match="another file"):
        check.call()
    assert file.read_text() == "[1]"


@pytest.mark.parametrize("method", sides.METHODS)
def test_every_method_accepts_the_rehearsals_settings(method, images, tmp_path):
    settings = gpu_check.job_settings(gpu_check.Check(data=images, rehearse=True), method)
    assert sides.files_and_config(settings, tmp_path)[1].run.batch_size == 2


@pytest.mark.slow
def test_the_first_job_covers_every_script_and_gives_a_broken_ones_own_error(tmp_path):
    assert next(iter(gpu_check.list_jobs(gpu_check.Check()))) == "scripts"
    covered = {command.split()[0] for chain in short_runs.CHAINS for command in chain.values()}
    assert covered == {file.stem for file in ROOT.glob("scripts/[a-z]*.py")}
    chains = [{"sound": "check_data --data photos"}, {"broken": "check_data --data nowhere"}]
    outcomes = short_runs.run_scripts(tmp_path, 200, chains)
    assert outcomes["sound"] == "ok"
    assert outcomes["broken"].startswith("Error: ")
    assert "nowhere" in outcomes["broken"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("gpu_check.py --rehearse --only scripts", "| scripts | ok |"),
        ("gpu_check.py --rehearse --only cold_tca baseline_dinov2 device_jpeg stem", "folded_ms"),
        pytest.param("gpu_counts.py --rows pgt:eager", "host-bound |", marks=pytest.mark.stub),
        ("collectives.py --method barlow_twins --backbone test_resnet", "| barlow_twins |"),
        ("compile_time.py --method tca --backend aot_eager", "on a resume"),
    ],
)
def test_the_other_speed_benchmarks_run(command, words):
    script, *flags = command.split()
    command = [sys.executable, ROOT / "benchmarks" / script, *flags]
    assert words in subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True)


@pytest.mark.slow
def test_the_video_benchmarks_run(tmp_path):
    def output(script, flags):
        command = [sys.executable, ROOT / "benchmarks" / script, *flags.split()]
        return subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True)

    flags = f"--method tca --frame-width 16 --stored-videos 64 --steps 1 --num-workers 1 --json {tmp_path / 'r.json'}"
    output("throughput.py", flags)
    assert min(json.loads((tmp_path / "r.json").read_text())["samples_per_second"].values()) > 0
    assert "10 of 10 found" in output("searching.py", "--videos 600 --duplicate-videos 40 --duplicate-images 40")
