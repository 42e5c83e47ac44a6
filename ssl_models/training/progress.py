"""A run's speed and the time that it has left, on a progress bar or as plain lines."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from time import perf_counter

from ssl_models.console import NOT_BESIDE_A_BAR, Bar
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

_SECONDS_BEFORE_ESTIMATE = 5
_SHOWN = ("val_loss", "val_top1", "val_top5")


class RunProgress:
    """Times steps by the host's clock, which runs at most about a step ahead of the device.

    A process's first step, which compiles and warms up, is left out of the speed, as are saves and evaluations.
    """

    def __init__(self, plan: Plan, first_step: int, unit: str) -> None:
        self._plan, self._step, self._first_step = plan, first_step, first_step
        self._window, self._whole, self._estimated = _Timing(), _Timing(), False
        self._began = self.waited_seconds = 0.0
        self._loss, self._unit, self._started = "", unit, perf_counter()
        self.bar = Bar(plan.total_steps, first_step, "starting")

    def tell(self, activity: str) -> None:
        """On the bar, and as a line where there is none."""
        self.bar.update(activity)
        log.info(f"{activity.capitalize()}.", extra=NOT_BESIDE_A_BAR)

    def begin_step(self) -> None:
        self._began, self.waited_seconds = perf_counter(), 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What happens inside does not count as the step's time."""
        began = perf_counter()
        yield
        self._began += perf_counter() - began

    def waited(self, seconds: float) -> None:
        self.waited_seconds += seconds

    def end_step(self) -> None:
        self._step += 1
        seconds = perf_counter() - self._began
        if self._step == self._first_step + 2:
            self._window, self._whole = _Timing(), _Timing()
        for timing in (self._window, self._whole):
            timing.add(seconds, self.waited_seconds)
        if (
            not self._estimated
            and self._step >= self._first_step + 2
            and self._whole.seconds > _SECONDS_BEFORE_ESTIMATE
        ):
            self._estimated = True
            if left := self._plan.total_steps - self._step:
                log.info(f"At this speed the remaining {left:,} steps will take about {_spoken(self._seconds_left())}.")
        self.bar.update(self._loss + self._speed(self._whole), self._step)

    def report(self, means: Mapping[str, float]) -> dict[str, float]:
        """Print a line, and return the speed since the last one."""
        window, self._window = self._window, _Timing()
        self._loss = f"loss {means['loss']:.4f}, " if "loss" in means else ""
        epoch = self._step / self._plan.steps_per_epoch
        validation = "".join(f"{name} {means[name]:.5g}, " for name in _SHOWN if name in means)
        line = f"step {self._step:,}/{self._plan.total_steps:,}, epoch {epoch:.1f}, {self._loss}{validation}"
        log.info(line + self._speed(window), extra=NOT_BESIDE_A_BAR)
        return {
            "samples_per_second": window.steps * self._plan.batch_size / window.seconds,
            "data_wait_share": window.waited / window.seconds,
            "seconds": round(perf_counter() - self._started),
        }

    def _speed(self, timing: "_Timing") -> str:
        rate = timing.steps * self._plan.batch_size / timing.seconds
        left = timedelta(seconds=round(self._seconds_left()))
        waiting = timing.waited / timing.seconds
        return f"{rate:,.{int(rate < 100)}f} {self._unit}/s, {left} left, {waiting:.0%} waiting for data"

    def _seconds_left(self) -> float:
        return (self._plan.total_steps - self._step) * self._whole.seconds / self._whole.steps


@dataclass
class _Timing:
    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def add(self, seconds: float, waited: float) -> None:
        self.steps, self.seconds, self.waited = self.steps + 1, self.seconds + seconds, self.waited + waited


def _spoken(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
