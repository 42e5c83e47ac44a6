import json
import os
import subprocess
import sys

import pytest
import throughput
from support.processes import ENVIRONMENT, ROOT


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("gpu_check.py --rehearse --only cold_tca device_jpeg stem", "folded_ms"),
        ("collectives.py --method barlow_twins --backbone test_resnet", "| barlow_twins |"),
        ("compile_time.py --method tca --backend aot_eager --regional", "on a resume"),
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
    assert "5 of 5 found" in output("searching.py", "--videos 50")
