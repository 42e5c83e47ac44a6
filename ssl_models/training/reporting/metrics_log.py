"""A run's metrics, in `metrics.jsonl`, TensorBoard and any other trackers."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker
from torch import Tensor

from ssl_models.core.storage import path_in_utf8, write_atomically, writing_to
from ssl_models.training.reporting.trackers import Trackers

FORMAT_VERSION = 1
EVALUATION_PREFIX = "eval/"
_FILE_NAME = "metrics.jsonl"


class MetricsLog:
    """Writes a run's values to all its logs. It forgets what an interrupted run logged after its last checkpoint.

    Args:
        folder: The run's folder.
        step: The step at which the run begins or resumes.
        header: The content of the first line.
        is_step_logged: Whether that step has had its line. If not, the run writes it again.
    """

    def __init__(self, folder: Path, step: int, header: Mapping[str, Any], is_step_logged: bool = True) -> None:
        self._folder = folder
        self._file = folder / _FILE_NAME
        self._is_resumed = step > 0
        self._trackers = Trackers({}, folder, {}, self._is_resumed)

        lines = [json.dumps({"step": 0, "format_version": FORMAT_VERSION, **header})]
        first_stale_step = 0
        if self._is_resumed:
            lines += [line for line in self._earlier_lines()[1:] if _stays(line, step, is_step_logged)]
            first_stale_step = step + 1 if is_step_logged else step
        write_atomically(self._file, "".join(f"{line}\n" for line in lines).encode())

        logging.getLogger("tensorboard").setLevel(logging.ERROR)
        self._links = ExitStack()
        with writing_to(folder / "tensorboard"):
            utf8_folder = self._links.enter_context(path_in_utf8(folder))
            self._tensorboard = TensorBoardTracker("tensorboard", utf8_folder, purge_step=first_stale_step)
            self._tensorboard.start()

    def send_to(self, projects: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        """Also log to the trackers of these names, each in its project."""
        self._trackers = Trackers(projects, self._folder, settings, self._is_resumed)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Log the finite ones of `values`. JSON has no NaN."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        with writing_to(self._file):
            with self._file.open("a") as file:
                file.write(json.dumps({"step": step, **finite}) + "\n")
            self._tensorboard.log(finite, step=step)
        self._trackers.write(step, finite)

    def write_pictures(self, step: int, pictures: Mapping[str, Tensor]) -> None:
        """Log pictures, each (3, H, W) in 0..1."""
        on_host = {name: picture.float().cpu() for name, picture in pictures.items()}
        with writing_to(self._folder / "tensorboard"):
            for name, picture in on_host.items():
                self._tensorboard.writer.add_image(name, picture, step)
            self._tensorboard.writer.flush()
        self._trackers.write_pictures(on_host)

    def close(self) -> None:
        with suppress(OSError):
            self._tensorboard.finish()
        self._trackers.close()
        self._links.close()

    def _earlier_lines(self) -> list[str]:
        if not self._file.exists():
            return []
        return self._file.read_text(errors="replace").splitlines()


def read_lines(folder: Path) -> list[dict[str, Any]]:
    """Return the lines of a run's `metrics.jsonl`."""
    return [json.loads(line) for line in (folder / _FILE_NAME).read_text().splitlines()]


def _stays(line: str, resumed_step: int, is_step_logged: bool) -> bool:
    """Return whether a line survives a resume.

    A step is logged, then saved, then evaluated. So a resume repeats its evaluation, but not its line.
    """
    try:
        record = json.loads(line)
    except ValueError:
        return False  # A kill cut it short.
    if record["step"] != resumed_step:
        return record["step"] < resumed_step
    is_evaluation = any(key.startswith(EVALUATION_PREFIX) for key in record)
    return is_step_logged and not is_evaluation
