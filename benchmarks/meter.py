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


def time_steps(train: Callable[[], None], warmup_steps: int, steps: int, seconds: float) -> dict[str, float]:
    """Call `train`, and interrupt it once `steps` steps, or those that take `seconds`, have followed the warm-up."""
    began = perf_counter()
    moments: list[float] = []

    def note_step(*_: Any) -> None:
        is_late = len(moments) >= warmup_steps and perf_counter() - moments[warmup_steps - 1] > seconds
        is_last = is_late or len(moments) + 1 == warmup_steps + steps
        if torch.cuda.is_available() and (is_last or len(moments) + 1 in (1, warmup_steps)):
            torch.cuda.synchronize()
            if len(moments) + 1 == warmup_steps:
                torch.cuda.reset_peak_memory_stats()  # cuDNN's search tries workspaces that training never uses.
        moments.append(perf_counter())
        if is_last:
            raise _Done

    with register_optimizer_step_post_hook(note_step), suppress(_Done):
        train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "ms_per_step": 1000 * (moments[-1] - moments[warmup_steps - 1]) / (len(moments) - warmup_steps),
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
