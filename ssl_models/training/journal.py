"""`metrics.jsonl`, TensorBoard and, if asked, Weights & Biases. Only the main process keeps one."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.errors import UserError
from ssl_models.storage import write_atomically, writing_to

FORMAT_VERSION = 1
_FILE_NAME = "metrics.jsonl"
EVALUATION = "eval/"
"""The prefix of an evaluation's scores."""


class Journal:
    """Opens at `step`, and forgets what an interrupted run logged beyond it."""

    def __init__(self, folder: Path, step: int, header: Mapping[str, Any]) -> None:
        self._file, self._resumes = folder / _FILE_NAME, step > 0
        first = json.dumps({"step": 0, "format_version": FORMAT_VERSION, **header})
        kept = [line for line in self._earlier_lines()[1:] if step and _precedes(line, step)]
        write_atomically(self._file, "".join(f"{line}\n" for line in (first, *kept)).encode())
        logging.getLogger("tensorboard").setLevel(logging.ERROR)
        self._tracker = TensorBoardTracker("tensorboard", folder, purge_step=step + 1 if step else 0)
        with writing_to(folder / "tensorboard"):
            self._tracker.start()
        self._wandb: Any = None

    def send_to_wandb(self, project: str, settings: Mapping[str, Any]) -> None:
        """The run has its folder's name there, and a resume continues it."""
        if not find_spec("wandb"):
            raise UserError("--wandb-project needs wandb: pip install wandb")
        import wandb

        folder = self._file.parent
        key = hashlib.sha256(os.fsencode(folder) + json.dumps(settings).encode()).hexdigest()[:16]
        if self._resumes and (latest := folder / "wandb" / "latest-run").is_symlink():
            key = latest.readlink().name.rpartition("-")[2]  # A later release may have more settings.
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


def read_lines(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / _FILE_NAME).read_text().splitlines()]


def _precedes(line: str, step: int) -> bool:
    """A step is logged, then saved, then evaluated. A resume repeats its evaluation but not its line."""
    try:
        record = json.loads(line)
    except ValueError:
        return False  # Cut short by a kill.
    return record["step"] < step or (record["step"] == step and not any(key.startswith(EVALUATION) for key in record))
