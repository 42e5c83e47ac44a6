"""A network's outputs for a set of images, each process taking its share, and their scores."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import all_sum, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.loader import Loading, load_batches
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.reader import DenseReader
from ssl_models.dense.data.views import DenseViews, View
from ssl_models.dense.scores.metrics import CONSTANT, task_scores, task_sums
from ssl_models.dense.tasks import Task
from ssl_models.evaluation.passes import evaluating
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.training.monitor import Record

_FEWEST_PAIRS = 8
"""The paired test finds no change at all among four pairs, and only a very even one among a few more."""


@dataclass(frozen=True)
class Predicted:
    """Images that share a padded size."""

    indices: list[int]
    shapes: list[tuple[int, int]]
    view: View
    outputs: dict[str, Tensor]

    def unpadded(self, maps: Tensor, member: int) -> Tensor:
        """One image's (C, h, w) out of (B, C, H, W)."""
        height, width = self.shapes[member]
        top, left = (maps.shape[2] - height) // 2, (maps.shape[3] - width) // 2
        return maps[member, :, top : top + height, left : left + width]


def predictions(
    network: MultiTaskNetwork,
    images: DenseImages,
    preprocessing: Preprocessing,
    loading: Loading,
    batch_size: int,
    canvas_size: int,
    shared: bool = True,
) -> Iterator[Predicted]:
    """Of this process's share or, if not `shared`, of all. An image's padding does not depend on its batch."""
    own = np.arange(len(images))[process_index() :: process_count()] if shared else np.arange(len(images))
    requests = [(own[at : at + batch_size],) * 2 for at in range(0, len(own), batch_size)]
    views = DenseViews(images.tasks, preprocessing, network.spec.image_size).to(loading.device)
    tasks = [name for name in network.tasks if name in {task.name for task in images.tasks}]
    reader, workers = DenseReader(images, canvas_size, cropping=None), min(loading.workers, len(requests[1:]))
    with closing(load_batches(reader, requests, workers, loading.device)) as batches:
        for batch in with_progress(batches, len(requests), "Batches evaluated") if shared else batches:
            loading.broken.note(batch.broken)
            by_frame = defaultdict(list)
            for member, shape in enumerate(batch.shapes):
                by_frame[network.spec.frame(*shape)].append(member)
            for frame, members in by_frame.items():
                view = views.whole(batch, members, frame)
                with evaluating(network), loading.autocast():
                    outputs = network.predict(view.images, tasks)
                yield Predicted([batch.indices[x] for x in members], [batch.shapes[x] for x in members], view, outputs)


class Sums:
    """Kept apart for `groups` of the images, whose differences give each score's standard error."""

    def __init__(self, tasks: Sequence[Task], device: torch.device, groups: int = 1) -> None:
        self._images, self._device, self._groups = 0, device, groups
        self._by_group = {task: torch.stack([task_sums(task, *_unlabelled(task, device))] * groups) for task in tasks}
        self.by_task: dict[Task, Tensor] = {}
        """Once it has finished."""
        self.records: dict[str, Record] = {}
        """Once it has finished: each score as a mean over the groups, where there are enough of them."""

    def add(self, predicted: Predicted) -> None:
        self._images += len(predicted.indices)
        for task, sums in self._by_group.items():
            outputs, labels = predicted.outputs[task.name].split(1), predicted.view.labels[task.name].split(1)
            for index, output, label in zip(predicted.indices, outputs, labels, strict=True):
                sums[index % self._groups] += task_sums(task, output, label)

    def finish(self, loading: Loading, offered: int) -> dict[str, float]:
        """Pools the processes' sums. Gives TASK_METRIC for each task that had a label, and the number of "images"."""
        loading.broken.report(offered)
        by_group = {task: all_sum(sums).cpu() for task, sums in self._by_group.items()}
        self.by_task = {task: sums.sum(0) for task, sums in by_group.items()}
        if not (images := int(all_sum(torch.tensor(self._images, device=self._device)))):
            raise UserError(f"None of the {offered} images to evaluate on can be read.")
        if not (scores := named_scores(self.by_task)):
            raise UserError("The images to evaluate on have no labelled pixel. Check the tasks' ignore values.")
        errors = {name: x for task, sums in by_group.items() for name, x in _standard_errors(task, sums).items()}
        self.records = {name: x for task, sums in by_group.items() for name, x in _records(task, sums).items()}
        return {**scores, **errors, "images": images}


def _unlabelled(task: Task, device: torch.device) -> tuple[Tensor, Tensor]:
    output = torch.zeros(1, task.outputs, 1, 1, device=device)
    return output, torch.full((1, task.label_channels, 1, 1), torch.nan, device=device)


def _pseudo_values(task: Task, by_group: Tensor) -> dict[str, Record]:
    """The jackknife's, which leaves out one group after another. They make a pooled score a mean over the groups."""
    total = by_group.sum(0)
    groups = [group for group, sums in enumerate(by_group) if sums.any()]
    without_one = [named_scores({task: total - by_group[group]}) for group in groups]
    if len(groups) < 2 or not all(without_one):
        return {}
    found: dict[str, Record] = {}
    for name, score in named_scores({task: total}).items():
        if not name.endswith(CONSTANT):
            others = np.array([scores[name] for scores in without_one])
            values = score + (len(groups) - 1) * (others.mean() - others)
            found[name] = {"samples": groups, "values": values.tolist()}
    return found


def _standard_errors(task: Task, by_group: Tensor) -> dict[str, float]:
    return {
        f"{name}_error": float(np.std(record["values"], ddof=1)) / math.sqrt(len(record["values"]))
        for name, record in _pseudo_values(task, by_group).items()
    }


def _records(task: Task, by_group: Tensor) -> dict[str, Record]:
    return {
        name: record
        for name, record in _pseudo_values(task, by_group).items()
        if len(record["values"]) >= _FEWEST_PAIRS and np.isfinite(record["values"]).all()
    }


def named_scores(by_task: Mapping[Task, Tensor]) -> dict[str, float]:
    return {f"{task.name}_{name}": x for task, sums in by_task.items() for name, x in task_scores(task, sums).items()}
