"""Times any training loop from outside, by its optimizer's steps."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class _Done(BaseException):
    pass


def time_steps(train: Callable[[], None], warmup_steps: int, steps: int) -> dict[str, float]:
    """Call `train`, and interrupt it once `steps` steps have followed the warm-up."""
    began = perf_counter()
    moments: list[float] = []

    def note_step(*_: Any) -> None:
        if torch.cuda.is_available() and len(moments) + 1 in (1, warmup_steps, warmup_steps + steps):
            torch.cuda.synchronize()
            if len(moments) + 1 == warmup_steps:
                torch.cuda.reset_peak_memory_stats()  # cuDNN's search tries workspaces that training never uses.
        moments.append(perf_counter())
        if len(moments) == warmup_steps + steps:
            raise _Done

    with register_optimizer_step_post_hook(note_step), suppress(_Done):
        train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": moments[-1] - moments[warmup_steps - 1],
        "seconds_to_first_step": moments[0] - began,
        "peak_memory_gib": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 2**30,
    }


def worker_cpu_seconds(batches: Iterator[Any], count: int) -> float:
    """User and system time that a loader's one worker spends on `count` batches, once it has warmed up.

    The loop takes batches as fast as they come, so the worker is equally far ahead at both readings.
    """

    def spent() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    for _ in range(2):
        next(batches)
    before = spent()
    for _ in range(count):
        next(batches)
    return spent() - before
