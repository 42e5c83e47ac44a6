import json
import os
import subprocess
import sys

import pytest
from support.processes import ENVIRONMENT, ROOT


@pytest.mark.parametrize(
    ("method", "rivals"),
    [
        pytest.param("clove", {"baseline"}, marks=pytest.mark.slow),
        pytest.param("barlow_twins --projector-widths 32 64", {"baseline", "lightly"}, marks=pytest.mark.slow),
        ("pgt --backbone swin_micro --loader-images 4", {"baseline"}),
    ],
)
def test_the_throughput_benchmark_reports_every_side(images, tmp_path, method, rivals):
    flags = "--backbone test_resnet --image-size 64 --batch-size 4 --steps 1 --num-workers 0"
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


@pytest.mark.slow
def test_the_video_benchmarks_run(tmp_path):
    def output(script, flags):
        command = [sys.executable, ROOT / "benchmarks" / script, *flags.split()]
        return subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True)

    flags = f"--method tca --frame-width 16 --stored-videos 64 --steps 1 --num-workers 1 --json {tmp_path / 'r.json'}"
    output("throughput.py", flags)
    assert min(json.loads((tmp_path / "r.json").read_text())["samples_per_second"].values()) > 0
    assert "5 of 5 found" in output("searching.py", "--videos 50")
