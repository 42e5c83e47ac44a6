"""The classes of a task: where they come from, and how rare each one is."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ssl_models.data.class_choice import (
    FROM_LABELS,
    Declared,
    choose_table,
    count_values,
    ignored_by,
    legend_of_values,
    tell_classes,
)
from ssl_models.data.class_tables import ClassTable
from ssl_models.data.images import Images
from ssl_models.errors import UserError
from ssl_models.methods.multitask.data.dense_images import DenseImages, decode_label
from ssl_models.methods.multitask.tasks import Task

log = logging.getLogger(__name__)

_RAREST_SHARE = 1e-4
"""A class with fewer pixels has the weight of one with this share."""


def with_classes(task: Task, masks: Images, tables: Mapping[str, ClassTable]) -> Task:
    """The task with its number of classes and, where a table or the labels give one, its legend."""
    declared = Declared(
        how=f"{task.name}:table=",
        table=task.table,
        count=task.classes or None,
        first=task.first if "first" in task.given else None,
        ignore=task.ignore,
        ignore_is_given="ignore" in task.given,
        needs_table=not task.classes,
    )
    if found := choose_table(masks, tables, declared):
        origin, legend = found
    elif not task.classes or task.table == FROM_LABELS:
        origin, legend = FROM_LABELS, legend_of_values(masks, declared)
        if declared.count not in (None, len(legend.classes)):
            raise UserError(f"The labels of {task.name} hold {len(legend.classes)} classes, and not {task.classes}.")
    else:
        return task
    is_plain = not legend.by_colour and all(entry.value == task.ignore for entry in legend.ignored)
    is_plain &= legend.values.tolist() == list(range(task.first, task.first + task.classes))
    tell_classes(f"Task {task.name} has", "its labels" if origin == FROM_LABELS else origin, legend)
    ignore = ignored_by(legend, declared)
    if origin == FROM_LABELS and ignore is not None and "ignore" not in task.given:
        log.info(f"Only {ignore} is ignored. If another value marks unlabelled pixels, add {task.name}:ignore=VALUE.")
    table = task.table if is_plain and task.table is None else origin
    first = int(legend.values[0])
    return replace(task, classes=len(legend.classes), first=first, ignore=ignore, table=table, legend=legend)


def find_class_weights(train: DenseImages) -> dict[str, list[float]]:
    """For each task that asks for them: a power of each class's share of the pixels, such that a pixel's mean is 1."""
    found = {}
    for task in (task for task in train.tasks if task.class_weights):
        counts = count_values(train.maps[task].files, partial(decode_label, task))
        shares = np.array([counts.get(at, 0) for at in range(task.classes)]) / max(sum(counts.values()), 1)
        weights = shares.clip(min=_RAREST_SHARE) ** -task.class_weights
        found[task.name] = (weights / ((weights * shares).sum() or 1)).tolist()
        (low, common), *_, (high, rare) = sorted(zip(found[task.name], task.full_legend.names, strict=True))
        log.info(f"The class weights of {task.name} run from {low:.2g} ({common}) to {high:.2g} ({rare}).")
    return found
