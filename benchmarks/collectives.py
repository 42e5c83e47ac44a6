"""What the processes exchange in one step of each published network, and the speed that this projects for many GPUs.

python benchmarks/collectives.py

The counts are measured, on two CPU processes with small images, whose size changes none of them. Gathered bytes
are extended from two small batches to the published one. The rest is a projection from assumed networks, in which no
exchange overlaps any work.
"""

import itertools
import math
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from sides import METHODS, apart, choose_settings, run_ours
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command.running import run_command


class Cluster(NamedTuple):
    gpus: int
    microseconds: float
    """For a collective of no bytes."""
    gigabytes_per_second: float
    """The bus bandwidth, as nccl-tests defines it."""


CLUSTERS = {
    "8, NVLink": Cluster(8, 20, 300),
    "64, InfiniBand": Cluster(64, 60, 150),
    "64, 100 Gbit Ethernet": Cluster(64, 200, 10),
}
ONE_GPU_MS = {"clove": 171, "barlow_twins": 94, "pgt": 65, "tit": 65, "tca": 34}
"""Assumed; docs/performance.md says from what."""
_BATCHES = {"clove": 256, "barlow_twins": 256, "pgt": 2, "tit": 2, "tca": 128}
_GATHER_SAMPLES = ("barlow_twins", "tca")
_BYTES = {"float": 4, "double": 8, "long int": 8, "long": 8}


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    method: Literal["clove", "barlow_twins", "pgt", "tit", "tca"] | None = None
    """Unset: all of these."""
    backbone: str | None = None
    """Unset: ResNet-50 or Swin-T."""


class _Done(BaseException):
    pass


def exchanged(trace: profile) -> list[tuple[str, int]]:
    """Each collective's name, and the bytes that this process gave to it."""
    recorded: Any = trace.profiler  # Its raw events: `trace.events()` is slow for so many.
    return [
        (event.name().removeprefix("gloo:"), math.prod(event.shapes()[0]) * _BYTES[event.dtypes()[0]])
        for event in recorded.kineto_results.events()
        if event.name().startswith("gloo:")
    ]


def trace_a_step(settings: dict[str, Any], scratch: Path) -> list[tuple[str, int]]:
    """The third, by when DDP has settled its buckets."""
    trace, steps = profile(activities=[ProfilerActivity.CPU], record_shapes=True), itertools.count(1)

    def after_step(*_: Any) -> None:
        if (step := next(steps)) == 2:
            trace.start()
        if step == 3:
            trace.stop()
            torch.distributed.barrier()
            raise _Done

    with register_optimizer_step_post_hook(after_step), suppress(_Done):
        run_ours(settings, scratch)()
    return exchanged(trace)


def count(method: str, backbone: str | None, batch: int) -> list[tuple[str, int]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"}
    given = {"batch_size": 2 * batch, "num_workers": 0, "compile": False, "precision": "no", "image_size": 64}
    given |= {"stored_videos": 64} if method == "tca" else {"backbone": backbone or _published_backbone(method)}
    each = [
        choose_settings(method, {**given, "environment": {**shared, "RANK": rank, "LOCAL_RANK": rank}}) for rank in "01"
    ]
    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(lambda settings: apart(trace_a_step, settings), each)
    return first


def _published_backbone(method: str) -> str:
    return METHODS[method].settings.get("backbone", "resnet50")


def exchange_ms(calls: int, summed: float, gathered: float, cluster: Cluster) -> float:
    """A ring sends summed bytes twice, less a process's own share, and brings every other process's gathered ones."""
    sent = 2 * summed * (cluster.gpus - 1) / cluster.gpus + gathered * (cluster.gpus - 1)
    return calls * cluster.microseconds / 1e3 + sent / cluster.gigabytes_per_second / 1e6


def main(benchmark: Benchmark) -> None:
    print(f"| | sums | MB | gathers | MB from each | {' | '.join(CLUSTERS)} |")
    for method in [benchmark.method] if benchmark.method else ONE_GPU_MS:
        calls = count(method, benchmark.backbone, 2)
        with_four = count(method, benchmark.backbone, 4) if method in _GATHER_SAMPLES else calls
        sums, gathers = ([size for name, size in calls if ("gather" in name) == kind] for kind in (False, True))
        for_a_sample = (sum(size for name, size in with_four if "gather" in name) - sum(gathers)) / 2
        gathered = sum(gathers) + for_a_sample * (_BATCHES[method] - 2)
        shares = (
            ONE_GPU_MS[method] / (ONE_GPU_MS[method] + exchange_ms(len(calls), sum(sums), gathered, cluster))
            for cluster in CLUSTERS.values()
        )
        counted = f"{len(sums)} | {sum(sums) / 1e6:.0f} | {len(gathers)} | {gathered / 1e6:.2f}"
        print(f"| {method} | {counted} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Benchmark, sys.argv[1:], __doc__), resumable=False)
