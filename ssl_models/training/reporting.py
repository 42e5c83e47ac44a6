"""What a run reports as it goes: its progress, and its metrics in `metrics.jsonl`, TensorBoard and Weights & Biases."""

import json
import logging
import math
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.core.console import NOT_BESIDE_A_BAR, Bar
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import path_in_utf8
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE_NAME = "metrics.jsonl"
EVALUATION = "eval/"
"""The prefix of an evaluation's scores."""
_SECONDS_BEFORE_ESTIMATE = 5
_SHOWN = ("val_loss", "val_top1", "val_top5")


class MetricsLog:
    """Opens at `step`, and forgets what an interrupted run logged beyond it, or at it unless it `is_logged`."""

    def __init__(self, folder: Path, step: int, header: Mapping[str, Any], is_logged: bool = True) -> None:
        self._file, self._resumes = folder / _FILE_NAME, step > 0
        first = json.dumps({"step": 0, "format_version": FORMAT_VERSION, **header})
        kept = [line for line in self._earlier_lines()[1:] if step and _precedes(line, step, is_logged)]
        write_atomically(self._file, "".join(f"{line}\n" for line in (first, *kept)).encode())
        logging.getLogger("tensorboard").setLevel(logging.ERROR)
        self._links = ExitStack()
        with writing_to(folder / "tensorboard"):
            place = self._links.enter_context(path_in_utf8(folder))
            self._tracker = TensorBoardTracker("tensorboard", place, purge_step=step + is_logged if step else 0)
            self._tracker.start()
        self._wandb: Any = None

    def send_to_wandb(self, project: str, settings: Mapping[str, Any]) -> None:
        """The run has its folder's name there, and only a resume continues it."""
        if not find_spec("wandb"):
            raise UserError("--wandb-project needs wandb: pip install wandb")
        import wandb

        folder = self._file.parent
        key = secrets.token_hex(8)
        if self._resumes and (latest := folder / "wandb" / "latest-run").is_symlink():
            key = latest.readlink().name.rpartition("-")[2]
        tracker = WandBTracker(project, id=key, name=folder.name, dir=folder, config=dict(settings), resume="allow")
        try:
            tracker.start()
        except wandb.Error as error:
            raise UserError(f"wandb could not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        # wandb's own step may never go back, and ours does after a kill.
        tracker.run.define_metric("*", step_metric="step")
        self._wandb = tracker

    def _earlier_lines(self) -> list[str]:
        return self._file.read_text(errors="replace").splitlines() if self._file.exists() else []

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN.
        with writing_to(self._file):
            with self._file.open("a") as file:
                file.write(json.dumps({"step": step, **finite}) + "\n")
            self._tracker.log(finite, step=step)
        if self._wandb is not None:
            self._wandb.log({"step": step, **finite})

    def write_pictures(self, step: int, pictures: Mapping[str, Tensor]) -> None:
        """Each is (3, H, W) in 0..1."""
        with writing_to(self._file.with_name("tensorboard")):
            for name, picture in pictures.items():
                self._tracker.writer.add_image(name, picture.float().cpu(), step)
            self._tracker.writer.flush()
        if self._wandb is not None:
            self._wandb.log_images({name: [to_pil_image(x.float().cpu())] for name, x in pictures.items()})

    def close(self) -> None:
        with suppress(OSError):
            self._tracker.finish()
        if self._wandb is not None:
            self._wandb.finish()
        self._links.close()


def read_lines(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / _FILE_NAME).read_text().splitlines()]


def _precedes(line: str, step: int, is_logged: bool) -> bool:
    """A step is logged, then saved, then evaluated. A resume repeats its evaluation but not its line."""
    try:
        record = json.loads(line)
    except ValueError:
        return False  # Cut short by a kill.
    if record["step"] == step:
        return is_logged and not any(key.startswith(EVALUATION) for key in record)
    return record["step"] < step


class RunProgress:
    """Times steps by the host's clock, which runs at most about a step ahead of the device.

    A process's first step, which compiles and warms up, is left out of the speed, as are saves and evaluations.
    """

    def __init__(self, plan: Plan, first_step: int, unit: str) -> None:
        self._plan, self._step, self._first_step = plan, first_step, first_step
        self._window, self._whole, self._estimated = _Timing(), _Timing(), False
        self._began = self.waited_seconds = 0.0
        self.step_seconds = 0.0
        """How long the last step took."""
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
        self.step_seconds = perf_counter() - self._began
        if self._step == self._first_step + 2:
            self._window, self._whole = _Timing(), _Timing()
        for timing in (self._window, self._whole):
            timing.add(self.step_seconds, self.waited_seconds)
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
        shown = _SHOWN if means.get("val_classes", math.inf) > 5 else _SHOWN[:-1]
        validation = "".join(f"{name} {means[name]:.5g}, " for name in shown if name in means)
        line = f"step {self._step:,}/{self._plan.total_steps:,}, epoch {epoch:.1f}, {self._loss}{validation}"
        if not window.steps:  # The step was taken before a resume.
            log.info(line.removesuffix(", "), extra=NOT_BESIDE_A_BAR)
            return {}
        log.info(line + self._speed(window), extra=NOT_BESIDE_A_BAR)
        return {
            "samples_per_second": window.steps * self._plan.batch_size / window.seconds,
            "data_wait_share": window.waited / window.seconds,
            "seconds": round(perf_counter() - self._started),
        }

    def _speed(self, timing: "_Timing") -> str:
        speed = timing.steps * self._plan.batch_size / timing.seconds
        left = timedelta(seconds=round(self._seconds_left()))
        waiting = timing.waited / timing.seconds
        return f"{speed:,.{int(speed < 100)}f} {self._unit}/s, {left} left, {waiting:.0%} waiting for data"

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
