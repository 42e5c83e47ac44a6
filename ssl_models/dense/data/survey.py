"""A look at a few labels of each task before a run, which shows a wrong declaration at once."""

import logging
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.formats.photos import BrokenImage, open_image
from ssl_models.data.images import MISSING
from ssl_models.dense.data.dense_images import DenseImages, Sample
from ssl_models.dense.labels.files import check_palettes
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.spec import round_up

log = logging.getLogger(__name__)

_LOOKED_AT, _LONGEST, _LARGEST_CROP = 16, 1024, 512
_LEAST_USUAL_DEPTH = 0.5
"""In a task's `unit`, the median depth is from this to ten times as much."""
_MOST_COMPARED, _MOST_BYTES_COMPARED = 2000, 1 << 28


def check_labels(train: DenseImages, evaluation: DenseImages | None) -> None:
    """Refuse labels that nothing can be learned from, or that mean something else in each file."""
    for task, files in train.maps.items():
        if task.has_classes and not task.full_legend.by_colour:
            check_palettes(*(x.maps[task].files for x in (train, evaluation) if x))
        for images in filter(None, (train, evaluation)):
            on_main(partial(_compare_sizes, images, task))
        alone, labelled = replace(train, maps={task: files}), np.flatnonzero(files.places != MISSING)
        seen: set[float] = set()
        for index in labelled[permutation(len(labelled), Purpose.SUBSET)].tolist():
            with suppress(BrokenImage):
                seen |= extremes(alone.sample(index, _LONGEST).labels)
            if len(seen) > 1:
                break
        else:
            raise UserError(constant_labels(task, seen))


def _compare_sizes(images: DenseImages, task: Task) -> None:
    """By the files' headers, for all pairs of a small data set, and an even sample of a large one."""
    labels = images.maps[task]
    labelled = np.flatnonzero(labels.places != MISSING)
    chosen = labelled[:: len(labelled) // _MOST_COMPARED + 1]
    chosen = chosen[:: int(images.store.byte_sizes(images.rows[chosen]).sum()) // _MOST_BYTES_COMPARED + 1]
    stretched = []
    for index in chosen.tolist():
        with suppress(BrokenImage):
            own = _size_in_header(labels.files.read(labels.places[index]))
            if own is None or own != _size_in_header(images.read(index)):
                if own is None and index not in chosen[:: len(chosen) // _LOOKED_AT + 1]:
                    continue
                size = images.decode(index, _LONGEST)[1][::-1]
                if (shape := images.label(task, index, size).shape[:2]) != size:
                    stretched.append(stretching(labels.files.name(labels.places[index]), shape, size))
                    if len(stretched) > _LOOKED_AT:
                        break
    if stretched:
        others = f" So are other labels of {task.name}." if len(stretched) > 1 else ""
        log.info(stretched[0] + others)


def _size_in_header(content: bytes) -> tuple[int, int] | None:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # The decoders say what is wrong.
        return open_image(content).size
    return None


def stretching(name: str, label: tuple[int, ...], image: tuple[int, ...]) -> str:
    """Each size is a height and a width."""
    sizes = f"{label[1]}x{label[0]} pixels, and its image {image[1]}x{image[0]}"
    return f"The label {name} is {sizes}, so it is scaled to fit."


def extremes(labels: np.ndarray) -> set[float]:
    """Of (H, W, channels), in the channel that varies most."""
    if not len(known := labels[~np.isnan(labels[..., 0])]):
        return set()
    return set(max(zip(known.min(0).tolist(), known.max(0).tolist(), strict=True), key=lambda x: x[1] - x[0]))


def stored_value(task: Task, value: float) -> float:
    """What the files hold for a class's index."""
    return task.full_legend.classes[int(value)].value if task.has_classes else value


def constant_labels(task: Task, values: Iterable[float]) -> str:
    held = "".join(f"hold only {stored_value(task, value):g}" for value in values) or "have no known pixel"
    if task.ignore is None or task.kind == "depth":
        return f"The labels of {task.name} {held}, so there is nothing to learn. Check the task's kind and source."
    return (
        f"Apart from the ignored {task.ignore}, the labels of {task.name} {held}, so there is nothing to learn. If "
        f"that value marks an object, declare {task.name}:kind={'edges' if task.kind == 'edges' else 'saliency'} with "
        "no ignore value."
    )


class Survey(NamedTuple):
    image_size: tuple[int, int]
    """A height and a width that suit the images."""
    depth_units: dict[str, float]
    """For each task of depths, the power of ten in which they are near 1."""


def survey(images: DenseImages) -> Survey:
    """Say what each task's labels hold, and return what follows from them."""
    sizes = []
    depth_units = {}
    for task, files in images.maps.items():
        labelled = np.flatnonzero(files.places != MISSING)
        if not len(labelled):
            raise UserError(f"No image to train on has a label for {task.name}. Add some, or leave out that task.")
        samples = _some(replace(images, maps={task: files}), labelled)
        sizes += [(sample.image.height, sample.image.width) for sample in samples]
        values = np.concatenate([sample.labels[..., 0].ravel() for sample in samples])
        _describe(task, len(labelled), len(samples), values)
        if task.kind == "depth" and not np.isnan(values).all():
            depth_units[task.name] = 10.0 ** math.floor(math.log10(np.nanmedian(values) / _LEAST_USUAL_DEPTH))
    height, width = (min(round_up(int(side)), _LARGEST_CROP) for side in np.median(sizes, 0))
    return Survey((height, width), depth_units)


def _some(images: DenseImages, indices: np.ndarray) -> list[Sample]:
    samples: list[Sample] = []
    chosen = indices[np.unique(np.linspace(0, len(indices) - 1, _LOOKED_AT).round().astype(int))].tolist()
    for index in chosen:
        with suppress(BrokenImage):
            samples.append(images.sample(index, _LONGEST))
    if not samples:
        try:
            images.sample(chosen[0], _LONGEST)
        except BrokenImage as error:
            raise UserError(
                f"None of {len(chosen)} images tried can be read: {images.name(chosen[0])}: {error}."
            ) from None
    return samples


def _describe(task: Task, labelled: int, files: int, values: np.ndarray) -> None:
    known = values[~np.isnan(values)]
    span = f", from {known.min():.3g} to {known.max():.3g}" if len(known) else ""
    log.info(
        f"Task {task.name} ({task.kind}, weight {task.weight:g}): {labelled:,} labels. "
        f"In {files} of them, {len(known) / len(values):.0%} of the pixels are known{span}."
    )
