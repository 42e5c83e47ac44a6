"""Seconds until a compiled run has made its first step: with an empty cache, and again as on a resume.

python benchmarks/compile_time.py --method clove

The networks are the published ones. On a CPU the batch and the crops are small.
"""

import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from sides import MethodName, apart, choose_settings, train

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command.running import run_command


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The flags of this command."""

    method: MethodName = "clove"
    """Whose network is compiled."""
    backend: Literal["inductor", "aot_eager"] = "inductor"
    """aot_eager only traces, which is the same work for any device."""


def main(benchmark: Benchmark) -> None:
    """Start the same run twice with one compilation cache, and print both times."""
    given: dict[str, Any] = {"compile": True, "backend": benchmark.backend, "cuda_graphs": False}
    if not torch.cuda.is_available():
        given |= {"batch_size": 4, "num_workers": 0}
        if benchmark.method in ("clove", "barlow_twins"):
            given["backbone"] = "resnet50"
    with tempfile.TemporaryDirectory() as cache:
        settings = choose_settings(benchmark.method, {**given, "environment": {"TORCHINDUCTOR_CACHE_DIR": cache}})
        cold = apart(partial(train, "ours"), settings)
        warm = apart(partial(train, "ours"), settings)
    print(
        f"{cold['seconds_to_first_step']:.0f} s cold, {warm['seconds_to_first_step']:.0f} s on a resume, "
        f"then {warm['ms_per_step']:,.0f} ms a step"
    )


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Benchmark, sys.argv[1:], __doc__), resumable=False)
