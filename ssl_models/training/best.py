"""`best/`: the weights with the lowest validation loss or the highest overall score. The main process keeps them."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssl_models.training.monitor import Best
from ssl_models.weights.export import export_run
from ssl_models.weights.files import FILE_NAME, Description, on_cpu, read_metadata

BEST_FOLDER = "best"


def read_best(run_folder: Path) -> Description | None:
    file = run_folder / BEST_FOLDER / FILE_NAME
    return Description.from_metadata(read_metadata(file), file) if file.is_file() else None


class BestWeights:
    """A new best waits in memory for the next checkpoint, so that short epochs do not each pay for a write.

    The figure to beat is stored with the weights themselves, so no crash can set the two apart.
    """

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._leader: Description | None = None
        self._waiting: dict[str, Tensor] | None = None

    def restore(self) -> None:
        self._leader = read_best(self._run_folder)

    def offer(self, model: nn.Module, description: Description, by: Best, score: float) -> None:
        record = self._leader and getattr(self._leader, by.name)
        if by.sign * score > (-math.inf if record is None else by.sign * record):
            filled: dict[str, Any] = {by.name: score}
            self._leader, self._waiting = replace(description, **filled), on_cpu(model.state_dict())

    def write(self) -> None:
        if self._waiting is not None and self._leader is not None:
            export_run(self._run_folder / BEST_FOLDER, self._waiting, self._leader)
            self._waiting = None
