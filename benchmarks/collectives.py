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
    """An assumed number of GPUs and the network between them."""

    gpus: int
    microseconds: float
    """For a collective of no bytes."""
    gigabytes_per_second: float
    """The bus bandwidth, as nccl-tests defines it."""


class Collective(NamedTuple):
    """One exchange between the processes, with the bytes that this process gave to it."""

    name: str
    size_bytes: int

    @property
    def is_gather(self) -> bool:
        """Return whether it gathers values. All others count as sums."""
        return "gather" in self.name


CLUSTERS = {
    "8, NVLink": Cluster(8, 20, 300),
    "64, InfiniBand": Cluster(64, 60, 150),
    "64, 100 Gbit Ethernet": Cluster(64, 200, 10),
}
ONE_GPU_MS = {"clove": 171, "barlow_twins": 94, "pgt": 65, "tit": 65, "tca": 34}
"""Assumed: the steps of plain PyTorch prototypes on an H100, and for PGT and TIT our target."""
_PUBLISHED_BATCH_SIZES = {"clove": 256, "barlow_twins": 256, "pgt": 2, "tit": 2, "tca": 128}
_METHODS_THAT_GATHER_SAMPLES = ("barlow_twins", "tca")
_BYTES_PER_ELEMENT = {"float": 4, "double": 8, "long int": 8, "long": 8}


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The flags of this command."""

    method: Literal["clove", "barlow_twins", "pgt", "tit", "tca"] | None = None
    """Unset: all of these."""
    backbone: str | None = None
    """Unset: ResNet-50 or Swin-T."""


class _StopTraining(BaseException):
    """Ends the traced run. It is no `Exception`, so that the script's own handlers let it through."""


def collectives_in(trace: profile) -> list[Collective]:
    """Return the collectives that the profiler recorded."""
    profiler: Any = trace.profiler  # Its raw events: `trace.events()` is slow for so many.
    collectives = []
    for event in profiler.kineto_results.events():
        if event.name().startswith("gloo:"):
            size_bytes = math.prod(event.shapes()[0]) * _BYTES_PER_ELEMENT[event.dtypes()[0]]
            collectives.append(Collective(event.name().removeprefix("gloo:"), size_bytes))
    return collectives


def trace_a_step(settings: dict[str, Any], scratch: Path) -> list[Collective]:
    """Return the collectives of the third step, by when DDP has settled its buckets."""
    trace = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
    steps = itertools.count(1)

    def after_step(*_: Any) -> None:
        step = next(steps)
        if step == 2:
            trace.start()
        if step == 3:
            trace.stop()
            torch.distributed.barrier()
            raise _StopTraining

    with register_optimizer_step_post_hook(after_step), suppress(_StopTraining):
        run_ours(settings, scratch)()
    return collectives_in(trace)


def trace_two_processes(method: str, backbone: str | None, batch_size_per_process: int) -> list[Collective]:
    """Train on two CPU processes, and return the first one's collectives in one step."""
    launch = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
        "KINETO_LOG_LEVEL": "6",
    }
    batch_size = 2 * batch_size_per_process
    given = {"batch_size": batch_size, "num_workers": 0, "compile": False, "precision": "no", "image_size": 64}
    if method == "tca":
        given["stored_videos"] = 64
    else:
        given["backbone"] = backbone or _published_backbone(method)

    def trace_process(rank: str) -> list[Collective]:
        environment = {**launch, "RANK": rank, "LOCAL_RANK": rank}
        return apart(trace_a_step, choose_settings(method, {**given, "environment": environment}))

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(trace_process, ["0", "1"])
    return first


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _published_backbone(method: str) -> str:
    return METHODS[method].settings.get("backbone", "resnet50")


def exchange_ms(calls: int, summed_bytes: float, gathered_bytes: float, cluster: Cluster) -> float:
    """Return the milliseconds that a step's collectives would take on `cluster`.

    A ring sends summed bytes twice, less a process's own share, and brings every other process's gathered ones.
    """
    others = cluster.gpus - 1
    sent_bytes = 2 * summed_bytes * others / cluster.gpus + gathered_bytes * others
    return calls * cluster.microseconds / 1e3 + sent_bytes / cluster.gigabytes_per_second / 1e6


def table_row(method: str, backbone: str | None) -> str:
    """Return a Markdown row: the method's counts, and the share of one GPU's speed that each cluster keeps."""
    collectives = trace_two_processes(method, backbone, batch_size_per_process=2)
    sums = [call.size_bytes for call in collectives if not call.is_gather]
    gathers = [call.size_bytes for call in collectives if call.is_gather]
    gathered_bytes: float = sum(gathers)
    if method in _METHODS_THAT_GATHER_SAMPLES:
        at_four = trace_two_processes(method, backbone, batch_size_per_process=4)
        bytes_at_four = sum(call.size_bytes for call in at_four if call.is_gather)
        bytes_per_sample = (bytes_at_four - gathered_bytes) / 2
        gathered_bytes += bytes_per_sample * (_PUBLISHED_BATCH_SIZES[method] - 2)

    cells = [method, str(len(sums)), f"{sum(sums) / 1e6:.0f}", str(len(gathers)), f"{gathered_bytes / 1e6:.2f}"]
    for cluster in CLUSTERS.values():
        step_ms = ONE_GPU_MS[method] + exchange_ms(len(collectives), sum(sums), gathered_bytes, cluster)
        cells.append(f"{ONE_GPU_MS[method] / step_ms:.0%}")
    return f"| {' | '.join(cells)} |"


def main(benchmark: Benchmark) -> None:
    """Print a row for each method."""
    print(f"| | sums | MB | gathers | MB from each | {' | '.join(CLUSTERS)} |")
    methods = [benchmark.method] if benchmark.method else ONE_GPU_MS
    for method in methods:
        print(table_row(method, benchmark.backbone), flush=True)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Benchmark, sys.argv[1:], __doc__), resumable=False)
