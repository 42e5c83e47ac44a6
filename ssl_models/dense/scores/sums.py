"""Scores pooled over all images and processes, with their standard errors by the jackknife."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.distributed import all_sum
from ssl_models.core.errors import UserError
from ssl_models.data.loading.loader import Loading
from ssl_models.dense.scores.cases import CaseDice, Cases
from ssl_models.dense.scores.metrics import CONSTANT_MIOU, mask_overlap, task_scores, task_sums
from ssl_models.dense.scores.predicted import Predicted
from ssl_models.dense.tasks import MASK_KINDS, Task
from ssl_models.training.scoring.verdicts import Record

_MIN_PAIRS = 8
"""The paired test finds no change at all among four pairs, and only a very even one among a few more."""


class Sums:
    """Adds up each task's `task_sums`. All processes call `add` with their own images, and then `finish`.

    The sums are kept apart for `groups` of the images, whose differences give each score's standard error. The
    slices of one of the `cases` are in one group, and each case's masks also get a Dice score.
    """

    def __init__(
        self, tasks: Sequence[Task], device: torch.device, groups: int = 1, cases: Cases | None = None
    ) -> None:
        self._image_count = 0
        self._device = device
        self._groups = groups
        self._by_group = {task: torch.stack([_zero_sums(task, device)] * groups) for task in tasks}
        self._cases = cases
        self._by_case = {
            task: torch.stack([mask_overlap(task, _zero_sums(task, device))] * len(cases.names))
            for task in tasks
            if cases and task.kind in MASK_KINDS
        }
        self.dice: dict[Task, CaseDice] = {}
        """After `finish`: the Dice scores of the cases, for each task of masks."""
        self.by_task: dict[Task, Tensor] = {}
        """After `finish`: each task's sums over all images."""
        self.records: dict[str, Record] = {}
        """After `finish`: each score as a mean over the groups, where there are enough of them."""

    def add(self, batch: Predicted) -> None:
        """Add each image of a batch to its group, without reading anything from the device."""
        self._image_count += len(batch.indices)
        for task, sums in self._by_group.items():
            for index, output, label in batch.each_image(task):
                of_image = task_sums(task, output, label)
                case = index if self._cases is None else int(self._cases.codes[index])
                sums[case % self._groups] += of_image
                if task in self._by_case:
                    self._by_case[task][case] += mask_overlap(task, of_image)

    def pool(self) -> dict[Task, dict[str, float]]:
        """Pool the processes' sums, and return each task's scores by metric. Call either this or `finish`, once."""
        self._by_group = {task: all_sum(sums).cpu() for task, sums in self._by_group.items()}
        self.by_task = {task: sums.sum(0) for task, sums in self._by_group.items()}
        self.dice = {task: CaseDice(task, all_sum(overlaps)) for task, overlaps in self._by_case.items()}
        scores = {task: task_scores(task, sums) for task, sums in self.by_task.items()}
        for task, dice in self.dice.items():
            scores[task] |= dice.summary()
        return scores

    def finish(self, loading: Loading, offered: int) -> dict[str, float]:
        """Pool the processes' sums, and report the unreadable ones among the `offered` number of images.

        Returns:
            TASK_METRIC for each task that had a label, any TASK_METRIC_error, and the number of "images".
        """
        loading.broken.report(offered)
        pooled = self.pool()
        image_count = int(all_sum(torch.tensor(self._image_count, device=self._device)))
        if not image_count:
            raise UserError(f"None of the {offered} images to evaluate on can be read.")

        scores = {
            f"{task.name}_{metric}": score for task, of_task in pooled.items() for metric, score in of_task.items()
        }
        if not scores:
            raise UserError("The images to evaluate on have no labelled pixel. Check the tasks' ignore values.")
        for task, sums in self._by_group.items():
            scores |= _standard_errors(task, sums)
            self.records |= _records(task, sums)
        return {**scores, "images": image_count}


def _zero_sums(task: Task, device: torch.device) -> Tensor:
    """Return zeros in the shape and type of the task's sums: those of one unlabelled pixel."""
    output = torch.zeros(1, task.outputs, 1, 1, device=device)
    label = torch.full((1, task.label_channels, 1, 1), torch.nan, device=device)
    return task_sums(task, output, label)


def _named_scores(task: Task, sums: Tensor) -> dict[str, float]:
    return {f"{task.name}_{metric}": score for metric, score in task_scores(task, sums).items()}


def _pseudo_values(task: Task, by_group: Tensor) -> dict[str, Record]:
    """Return each score's pseudo-values by the jackknife, which leaves out one group after another.

    They make a pooled score a mean over the groups.
    """
    total = by_group.sum(0)
    groups = [group for group, sums in enumerate(by_group) if sums.any()]
    scores_without_group = [_named_scores(task, total - by_group[group]) for group in groups]
    if len(groups) < 2 or not all(scores_without_group):
        return {}
    records: dict[str, Record] = {}
    for name, score in _named_scores(task, total).items():
        if name.endswith(CONSTANT_MIOU):
            continue
        left_out = np.array([scores[name] for scores in scores_without_group])
        values = score + (len(groups) - 1) * (left_out.mean() - left_out)
        records[name] = {"samples": groups, "values": values.tolist()}
    return records


def _standard_errors(task: Task, by_group: Tensor) -> dict[str, float]:
    return {
        f"{name}_error": float(np.std(record["values"], ddof=1)) / math.sqrt(len(record["values"]))
        for name, record in _pseudo_values(task, by_group).items()
    }


def _records(task: Task, by_group: Tensor) -> dict[str, Record]:
    """Return the pseudo-values that the paired test can use."""
    return {
        name: record
        for name, record in _pseudo_values(task, by_group).items()
        if len(record["values"]) >= _MIN_PAIRS and np.isfinite(record["values"]).all()
    }
