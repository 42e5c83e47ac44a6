"""The classes of a task: which they are, and how much each one weighs in its loss."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import Images
from ssl_models.dense.classes.built_in import CAMVID_VOID
from ssl_models.dense.classes.choice import FROM_LABELS, choose_classes, is_camvid, log_classes
from ssl_models.dense.classes.declared import Declared, Remedies
from ssl_models.dense.classes.legend import Legend
from ssl_models.dense.classes.tables import FoundTables
from ssl_models.dense.classes.values import count_values, legend_of_values
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.labels.decoding import decode_label
from ssl_models.dense.tasks import Task

log = logging.getLogger(__name__)

_RAREST_SHARE = 1e-4
"""A class with fewer pixels has the weight of one with this share."""


def with_classes(task: Task, masks: Images, tables: FoundTables) -> Task:
    """Return the task with its number of classes and, where a table or the labels give one, its legend."""
    declared = _declared_by(task)
    chosen = choose_classes(masks, tables, declared)
    legend = chosen.legend
    if chosen.counts is not None:
        legend = legend_of_values(chosen.counts, chosen.ignore, declared.first, masks.name(0))
    if legend is None:
        return task  # Its own options say everything.

    is_from_labels = chosen.origin == FROM_LABELS
    if is_from_labels:
        _check_classes_of_labels(task, legend, masks)
    log_classes(f"Task {task.name} has", "its labels" if is_from_labels else chosen.origin, legend)
    ignore = declared.ignored_with(legend)
    if is_from_labels and ignore is not None and not declared.ignore_is_given:
        remedy = f"If another value marks unlabelled pixels, add {task.name}:ignore=VALUE."
        log.info(f"{ignore} and values below 0 are ignored. {remedy}")

    needs_table = task.table is not None or not _follows_from_options(legend, task)
    return replace(
        task,
        classes=len(legend.classes),
        first=int(legend.values[0]),
        ignore=ignore,
        table=chosen.origin if needs_table else None,
        legend=legend,
    )


def find_class_weights(train: DenseImages) -> dict[str, list[float]]:
    """Return a weight for each class of the tasks that ask for them.

    A weight is a negative power of the class's share of the pixels, scaled so that the mean over pixels is 1.
    """
    return {task.name: _class_weights(task, train.maps[task].files) for task in train.tasks if task.class_weights}


def _declared_by(task: Task) -> Declared:
    name = task.name
    remedies = Remedies(
        table_flag=f"{name}:table=",
        for_unlisted_zero=f"Give {name}:first=0 to learn it as a background, or {name}:first=1 to ignore it.",
        for_mixed_values="For one object give kind=saliency; if all are classes, classes=N.",
    )
    return Declared(
        remedies=remedies,
        table=task.table,
        count=task.classes or None,
        first=task.first if "first" in task.given else None,
        ignore=task.ignore,
        ignore_is_given="ignore" in task.given,
    )


def _check_classes_of_labels(task: Task, legend: Legend, masks: Images) -> None:
    """Refuse classes that were taken from the masks' values, where those are probably not what the user means."""
    if legend.values[-1] == CAMVID_VOID and is_camvid(masks):
        raise UserError(
            f"Task {task.name} would learn {CAMVID_VOID} as a class, which in CamVid marks unlabelled pixels. "
            f"Give {task.name}:table=camvid, or {task.name}:classes={CAMVID_VOID + 1} to learn it all the same."
        )
    if task.classes and task.classes != len(legend.classes):
        raise UserError(f"The labels of {task.name} hold {len(legend.classes)} classes, and not {task.classes}.")


def _follows_from_options(legend: Legend, task: Task) -> bool:
    """Return whether the task's `classes`, `first` and `ignore` read the masks just as the legend does."""
    has_same_numbers = legend.values.tolist() == list(range(task.first, task.first + task.classes))
    ignores_the_same = all(entry.value == task.ignore for entry in legend.ignored)
    return has_same_numbers and ignores_the_same and not legend.by_colour


def _class_weights(task: Task, masks: Images) -> list[float]:
    counts = count_values(masks, partial(decode_label, task))
    pixels = np.array([counts[index].total if index in counts else 0 for index in range(task.classes)])
    shares = pixels / max(pixels.sum(), 1)
    unscaled = shares.clip(min=_RAREST_SHARE) ** -task.class_weights
    mean_over_pixels = (unscaled * shares).sum() or 1
    weights = (unscaled / mean_over_pixels).tolist()

    named_weights = list(zip(weights, task.full_legend.names, strict=True))
    lowest, commonest = min(named_weights)
    highest, rarest = max(named_weights)
    log.info(f"The class weights of {task.name} run from {lowest:.2g} ({commonest}) to {highest:.2g} ({rarest}).")
    return weights
