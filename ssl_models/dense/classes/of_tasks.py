"""The classes of a task: where they come from, and how rare each one is."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import Images
from ssl_models.dense.classes.choice import (
    FROM_LABELS,
    Declared,
    choose_table,
    ignored_by,
    is_camvid,
    tell_classes,
    two_tone_legend,
)
from ssl_models.dense.classes.legend import WHITE, Legend
from ssl_models.dense.classes.tables import CAMVID_VOID, FoundTables
from ssl_models.dense.classes.values import (
    black_and_white,
    count_values,
    is_white_a_class,
    legend_of_values,
    refuse_mixed_values,
)
from ssl_models.dense.data.dense_images import DenseImages, decode_label
from ssl_models.dense.tasks import Task

log = logging.getLogger(__name__)

_RAREST_SHARE = 1e-4
"""A class with fewer pixels has the weight of one with this share."""


def with_classes(task: Task, masks: Images, tables: FoundTables) -> Task:
    """The task with its number of classes and, where a table or the labels give one, its legend."""
    declared = Declared(
        how=f"{task.name}:table=",
        how_for_zero=f"Give {task.name}:first=0 to learn it as a background, or {task.name}:first=1 to ignore it.",
        table=task.table,
        count=task.classes or None,
        first=task.first if "first" in task.given else None,
        ignore=task.ignore,
        ignore_is_given="ignore" in task.given,
    )
    found = choose_table(masks, tables, declared)
    origin, legend = found or (FROM_LABELS, _legend_of_labels(task, masks, declared))
    if legend is None:
        return task
    is_plain = not legend.by_colour and all(entry.value == task.ignore for entry in legend.ignored)
    is_plain &= legend.values.tolist() == list(range(task.first, task.first + task.classes))
    tell_classes(f"Task {task.name} has", "its labels" if origin == FROM_LABELS else origin, legend)
    ignore = ignored_by(legend, declared)
    if origin == FROM_LABELS and ignore is not None and "ignore" not in task.given:
        remedy = f"If another value marks unlabelled pixels, add {task.name}:ignore=VALUE."
        log.info(f"{ignore} and values below 0 are ignored. {remedy}")
    table = None if is_plain and task.table is None else origin
    first = int(legend.values[0])
    return replace(task, classes=len(legend.classes), first=first, ignore=ignore, table=table, legend=legend)


def _legend_of_labels(task: Task, masks: Images, declared: Declared) -> Legend | None:
    """Return None where the task's own options say all."""
    if task.classes and task.table != FROM_LABELS:
        return two_tone_legend(masks, declared)
    counts = count_values(masks)
    ignore = None if not declared.ignore_is_given and is_white_a_class(counts) else declared.ignore
    has_two_tones = not declared.first and not (declared.ignore_is_given and declared.ignore in (0, WHITE))
    legend = black_and_white(counts) if has_two_tones else None
    if legend is None:
        refuse_mixed_values(counts, masks.name(0), "For one object give kind=saliency; if all are classes, classes=N.")
        legend = legend_of_values(counts, ignore, declared.first, masks.name(0))
    if legend.values[-1] == CAMVID_VOID and is_camvid(masks):
        raise UserError(
            f"Task {task.name} would learn {CAMVID_VOID} as a class, which in CamVid marks unlabelled pixels. "
            f"Give {task.name}:table=camvid, or {task.name}:classes={CAMVID_VOID + 1} to learn it all the same."
        )
    if declared.count not in (None, len(legend.classes)):
        raise UserError(f"The labels of {task.name} hold {len(legend.classes)} classes, and not {task.classes}.")
    return legend


def find_class_weights(train: DenseImages) -> dict[str, list[float]]:
    """For each task that asks for them: a power of each class's share of the pixels, such that a pixel's mean is 1."""
    found = {}
    for task in (task for task in train.tasks if task.class_weights):
        counts = count_values(train.maps[task].files, partial(decode_label, task))
        pixels = np.array([counts[at].total if at in counts else 0 for at in range(task.classes)])
        shares = pixels / max(pixels.sum(), 1)
        weights = shares.clip(min=_RAREST_SHARE) ** -task.class_weights
        found[task.name] = (weights / ((weights * shares).sum() or 1)).tolist()
        (low, common), *_, (high, rare) = sorted(zip(found[task.name], task.full_legend.names, strict=True))
        log.info(f"The class weights of {task.name} run from {low:.2g} ({common}) to {high:.2g} ({rare}).")
    return found
