"""`best/`: the weights with the lowest validation loss or the highest overall score. The main process keeps them."""

import math
from pathlib import Path

from torch import Tensor, nn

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
        self._run_folder, self._lowest = run_folder, math.inf
        self._waiting: tuple[dict[str, Tensor], Description] | None = None

    def restore(self) -> None:
        stored = read_best(self._run_folder)
        self._lowest = math.inf if stored is None else _cost(stored)

    def offer(self, model: nn.Module, description: Description) -> None:
        if _cost(description) < self._lowest:
            self._lowest, self._waiting = _cost(description), (on_cpu(model.state_dict()), description)

    def write(self) -> None:
        if self._waiting is not None:
            export_run(self._run_folder / BEST_FOLDER, *self._waiting)
            self._waiting = None


def _cost(description: Description) -> float:
    if description.overall is not None:
        return -description.overall
    return math.inf if description.val_loss is None else description.val_loss
