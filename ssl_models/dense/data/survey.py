"""A look at a few labels of each task before a run, which shows a wrong declaration at once."""

import logging
import math
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.formats.photos import BrokenImage, open_image
from ssl_models.data.pixels.levels import decode_as
from ssl_models.dense.classes.values import evenly_spaced
from ssl_models.dense.data.dense_images import DenseImages, Sample
from ssl_models.dense.labels.palettes import check_palettes
from ssl_models.dense.tasks import Task

log = logging.getLogger(__name__)

_SAMPLES_DECODED = 16
_LONGEST_SIDE = 1024
_LARGEST_CROP = 512
_CROP_MULTIPLE = 32
"""The sides of a suggested crop are multiples of this, the stride of a dense network's coarsest feature map."""
_LOWEST_MEDIAN_DEPTH = 0.5
"""In a task's `unit`, the median depth is from this to ten times as much."""
_MOST_SIZES_COMPARED = 2000
_MOST_BYTES_COMPARED = 1 << 28


class Survey(NamedTuple):
    """The settings that follow from the training data."""

    image_size: tuple[int, int]
    """A height and a width that suit the images."""
    depth_units: dict[str, float]
    """For each task of depths, the power of ten in which they are near 1."""


def survey(images: DenseImages, value_map: ValueMap | None) -> Survey:
    """Log what each task's labels hold, and return the settings that follow from them."""
    sizes = []
    depth_units = {}
    for task, files in images.maps.items():
        labelled = files.labelled_images()
        if not len(labelled):
            raise UserError(f"No image to train on has a label for {task.name}. Add some, or leave out that task.")
        samples = _decode_a_few(images.for_task(task), value_map, labelled)
        sizes += [(sample.image.height, sample.image.width) for sample in samples]
        values = np.concatenate([sample.labels[..., 0].ravel() for sample in samples])
        _log_values(task, len(labelled), len(samples), values)
        if task.kind == "depth" and not np.isnan(values).all():
            exponent = math.floor(math.log10(np.nanmedian(values) / _LOWEST_MEDIAN_DEPTH))
            depth_units[task.name] = 10.0**exponent
    height, width = np.median(sizes, 0)
    return Survey((_crop_side(int(height)), _crop_side(int(width))), depth_units)


def check_labels(train: DenseImages, evaluation: DenseImages | None, value_map: ValueMap | None) -> None:
    """Refuse labels that nothing can be learned from, or that mean something else in each file."""
    splits = [images for images in (train, evaluation) if images]
    for task in train.tasks:
        if task.has_classes and not task.full_legend.by_colour:
            check_palettes(*(images.maps[task].files for images in splits))
        for images in splits:
            on_main(partial(_compare_sizes, images, value_map, task))
        _refuse_constant_labels(train, value_map, task)


def extremes(labels: np.ndarray) -> set[float]:
    """Return the lowest and the highest known value of (H, W, channels) labels, in the channel that varies most."""
    known = labels[~np.isnan(labels[..., 0])]  # (pixels, channels)
    if not len(known):
        return set()
    ranges = zip(known.min(0).tolist(), known.max(0).tolist(), strict=True)
    return set(max(ranges, key=lambda low_and_high: low_and_high[1] - low_and_high[0]))


def stored_value(task: Task, value: float) -> float:
    """Return the number that the files hold for a class's index. The values of other tasks stay as they are."""
    return task.full_legend.classes[int(value)].value if task.has_classes else value


def stretched_label_message(name: str, label: tuple[int, ...], image: tuple[int, ...]) -> str:
    """Say that a label has another size than its image. Each size is a height and a width."""
    sizes = f"{label[1]}x{label[0]} pixels, and its image {image[1]}x{image[0]}"
    return f"The label {name} is {sizes}, so it is scaled to fit."


def constant_labels_message(task: Task, values: Collection[float]) -> str:
    """Say that nothing can be learned from labels whose known `values` are a single one, or none."""
    problem = f"hold only {stored_value(task, min(values)):g}" if values else "have no known pixel"
    if task.ignore is None or task.kind == "depth":
        return f"The labels of {task.name} {problem}, so there is nothing to learn. Check the task's kind and source."
    kind = "edges" if task.kind == "edges" else "saliency"
    return (
        f"Apart from the ignored {task.ignore}, the labels of {task.name} {problem}, so there is nothing to learn. If "
        f"that value marks an object, declare {task.name}:kind={kind} with no ignore value."
    )


def _crop_side(image_side: int) -> int:
    return min(math.ceil(image_side / _CROP_MULTIPLE) * _CROP_MULTIPLE, _LARGEST_CROP)


def _decode_a_few(images: DenseImages, value_map: ValueMap | None, indices: np.ndarray) -> list[Sample]:
    """Return the readable ones among a few of the samples with these indices, or refuse if there is none."""
    chosen = indices[evenly_spaced(len(indices), _SAMPLES_DECODED)].tolist()
    samples = []
    problems = []
    for index in chosen:
        try:
            samples.append(images.sample(index, value_map, _LONGEST_SIDE))
        except BrokenImage as error:
            problems.append(f"{images.name(index)}: {error}")
    if not samples:
        raise UserError(f"None of {len(chosen)} images tried can be read: {problems[0]}. check_data.py lists all.")
    return samples


def _log_values(task: Task, label_count: int, sample_count: int, values: np.ndarray) -> None:
    known = values[~np.isnan(values)]
    span = f", from {known.min():.3g} to {known.max():.3g}" if len(known) else ""
    log.info(
        f"Task {task.name} ({task.kind}, weight {task.weight:g}): {label_count:,} labels. "
        f"In {sample_count} of them, {len(known) / len(values):.0%} of the pixels are known{span}."
    )


def _refuse_constant_labels(train: DenseImages, value_map: ValueMap | None, task: Task) -> None:
    """Decode a task's labels in a random order until they show two values, and refuse them if they never do."""
    images = train.for_task(task)
    labelled = train.maps[task].labelled_images()
    values: set[float] = set()
    for index in labelled[permutation(len(labelled), Purpose.SUBSET)].tolist():
        with suppress(BrokenImage):
            values |= extremes(images.sample(index, value_map, _LONGEST_SIDE).labels)
        if len(values) > 1:
            return
    raise UserError(constant_labels_message(task, values))


def _compare_sizes(images: DenseImages, value_map: ValueMap | None, task: Task) -> None:
    """Log if labels are scaled to fit their images, and refuse those of another shape.

    It compares the files' headers, for all pairs of a small data set and an even sample of a large one.
    """
    labels = images.maps[task]
    chosen = labels.labelled_images()
    chosen = chosen[:: len(chosen) // _MOST_SIZES_COMPARED + 1]
    total_bytes = int(images.store.byte_sizes(images.rows[chosen]).sum())
    chosen = chosen[:: total_bytes // _MOST_BYTES_COMPARED + 1]
    # A label without such a header, as a .npy file is, must be decoded, so fewer of those are compared.
    chosen_without_header = chosen[:: len(chosen) // _SAMPLES_DECODED + 1]

    messages = []
    for index in chosen.tolist():
        with suppress(BrokenImage):
            label_size = _size_in_header(labels.read(index))
            if label_size is None and index not in chosen_without_header:
                continue
            if label_size is not None and label_size == _size_in_header(images.read(index)):
                continue
            _, (width, height) = decode_as(images.read(index), value_map, _LONGEST_SIDE)
            label_shape = images.label(task, index, (height, width)).shape[:2]
            if label_shape != (height, width):
                messages.append(stretched_label_message(labels.name(index), label_shape, (height, width)))
        if len(messages) > _SAMPLES_DECODED:
            break
    if messages:
        others = f" So are other labels of {task.name}." if len(messages) > 1 else ""
        log.info(messages[0] + others)


def _size_in_header(content: bytes) -> tuple[int, int] | None:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # The decoders say what is wrong.
        return open_image(content).size
    return None
