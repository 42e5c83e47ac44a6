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


class _StopTraining(BaseException):
    """Ends the timed loop. It is no `Exception`, so that the loop's own handlers let it through."""


def time_steps(train: Callable[[], None], warmup_steps: int, steps: int, seconds: float) -> dict[str, float]:
    """Call `train`, and interrupt it once `steps` steps, or those that take `seconds`, have followed the warm-up."""
    began = perf_counter()
    step_ends: list[float] = []

    def note_step(*_: Any) -> None:
        step = len(step_ends) + 1
        is_late = step > warmup_steps and perf_counter() - step_ends[warmup_steps - 1] > seconds
        is_last = is_late or step == warmup_steps + steps
        # Only the steps whose times are used wait for the GPU, so the others overlap as in a real run.
        if torch.cuda.is_available() and (is_last or step in (1, warmup_steps)):
            torch.cuda.synchronize()
            if step == warmup_steps:
                torch.cuda.reset_peak_memory_stats()  # cuDNN's search tries workspaces that training never uses.
        step_ends.append(perf_counter())
        if is_last:
            raise _StopTraining

    with register_optimizer_step_post_hook(note_step), suppress(_StopTraining):
        train()
    timed_seconds = step_ends[-1] - step_ends[warmup_steps - 1]
    timed_steps = len(step_ends) - warmup_steps
    return {
        "ms_per_step": 1000 * timed_seconds / timed_steps,
        "seconds_to_first_step": step_ends[0] - began,
        "peak_memory_gib": _peak_memory_bytes() / 2**30,
    }


def _peak_memory_bytes() -> int:
    """Return the peak of the GPU's allocated memory, or without a GPU that of this process's resident memory."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def worker_cpu_seconds(batches: Iterator[Any], count: int) -> float:
    """Return the user and system time that a loader's one worker spends on `count` batches, once it has warmed up.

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
