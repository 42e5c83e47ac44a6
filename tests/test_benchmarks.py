import json
import os
import subprocess
import sys

from support.processes import ENVIRONMENT, ROOT


def test_the_throughput_benchmark_reports_both_sides(images, tmp_path):
    flags = "--method clove --backbone test_resnet --image-size 64 --batch-size 4 --steps 1 --num-workers 0"
    command = [sys.executable, ROOT / "benchmarks" / "throughput.py", *flags.split(), "--loader-images", "32"]
    subprocess.run(
        [*command, "--data", images, "--json", tmp_path / "r.json"], env=os.environ | ENVIRONMENT, check=True
    )
    result = json.loads((tmp_path / "r.json").read_text())
    for name in ("samples_per_second", "peak_memory_gib", "worker_cpu_ms_per_image"):
        assert set(result[name]) == {"ours", "baseline"}
        assert result[name]["baseline"] > 0
    assert result["samples_per_second"]["ours"] > 0
    assert result["hardware"]["cores"] >= 1
