"""The Dice score of each case, which is one volume, from the pixels of all its slices."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ssl_models.data.images import Images
from ssl_models.data.index import numbered
from ssl_models.data.stores import Rows
from ssl_models.data.volumes.names import are_slices, file_name_of
from ssl_models.dense.scores.metrics import mask_classes
from ssl_models.dense.tasks import Task


class Cases(NamedTuple):
    """The volumes that some slices belong to."""

    codes: Rows
    """For each slice, an index into `names`."""
    names: Sequence[str]
    """Their paths below the folder that all share."""

    @classmethod
    def of(cls, images: Images) -> "Cases | None":
        """Return the cases of slices, or None for other images."""
        if not are_slices(images):
            return None
        codes, paths = numbered(file_name_of(images.name(index)).rstrip("/") for index in range(len(images)))
        shared_length = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
        return cls(codes, [path[shared_length:] for path in paths])


class CaseDice:
    """A task's Dice in percent, for each case and each class but the background, which is the class stored as 0.

    A class that is in neither a case's labels nor its prediction has no score there, and counts in no mean.

    Args:
        task: One of masks.
        overlaps: (cases, 3, classes), each case's `count_overlap`.
    """

    def __init__(self, task: Task, overlaps: Tensor) -> None:
        entries = mask_classes(task)
        foreground = [index for index, entry in enumerate(entries) if entry.value != 0]
        correct, predicted, true = overlaps.cpu().double()[:, :, foreground].unbind(1)
        self._class_names = [entries[index].name for index in foreground]
        self._dice = (200 * correct / (predicted + true)).numpy()  # (cases, classes), with NaN for no score.

    def summary(self) -> dict[str, float]:
        """Return "Dice", the mean over the classes of their means over the cases, and its standard error."""
        of_cases = _means(self._dice, axis=1)
        of_cases = of_cases[~np.isnan(of_cases)]
        if not len(of_cases):
            return {}
        scores = {"Dice": float(_means(_means(self._dice, axis=0), axis=0))}
        if len(of_cases) > 1:
            scores["Dice_error"] = float(of_cases.std(ddof=1)) / math.sqrt(len(of_cases))
        return scores

    def by_class(self) -> dict[str, float]:
        """Return each class's mean over the cases."""
        means = zip(self._class_names, _means(self._dice, axis=0).tolist(), strict=True)
        return {name: mean for name, mean in means if not math.isnan(mean)}

    def table(self, case_names: Sequence[str]) -> dict[str, dict[str, float | None]]:
        """Return a row for each case, with its mean and each class's score. None stands for no score."""
        columns = ["Dice", *(f"class {name} Dice" for name in self._class_names)]
        rows = np.column_stack([_means(self._dice, axis=1), self._dice]).tolist()
        return {
            case: {column: None if math.isnan(dice) else dice for column, dice in zip(columns, row, strict=True)}
            for case, row in zip(case_names, rows, strict=True)
        }


def _means(scores: np.ndarray, axis: int) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # There may be no score at all.
        return np.nanmean(scores, axis)
