"""What the values of a label file mean for each kind of task. NaN marks a pixel whose label is unknown."""

import numpy as np

from ssl_models.dense.classes.legend import WHITE
from ssl_models.dense.labels.files import Label, WrongLabel, read_classes, read_label
from ssl_models.dense.tasks import Task

_UNKNOWN = np.float32("nan")
_WHITE_OF_16_BITS = 65_535
_MID_GREY = 128
_ABOUT_ONE = 1.001
_SHORTEST_NORMAL = 0.5
_LONGEST_NORMAL = 1.5
"""A stored vector outside these lengths, such as black or mid-grey, marks a pixel without a normal."""


def decode_label(task: Task, content: bytes, name: str) -> np.ndarray:
    """Return a label file as (H, W, task.label_channels) float32.

    A file that cannot be read raises `BrokenImage`, and one that does not suit the task `WrongLabel`.
    """
    if task.kind == "normals":
        return _normals(task, read_label(content, name, "colours").values)
    if task.legend is not None:
        values = read_classes(task.legend, content, name, task.ignore)
    elif task.has_classes:
        values = _numbered_classes(task, read_label(content, name))
    elif task.kind == "depth":
        values = _depth(task, read_label(content, name, "levels"))
    else:
        values = _shares(task, read_label(content, name, "levels"))
    return values[..., None]


def _numbered_classes(task: Task, label: Label) -> np.ndarray:
    """Return class indices for a task without a legend, whose classes are the numbers from `first` on."""
    values = label.classes()
    classes = np.where(label.is_unlabelled(values, task.ignore), _UNKNOWN, values.astype(np.float32) - task.first)
    is_wrong = (classes < 0) | (classes >= task.classes) | (np.floor(classes) < classes)
    if is_wrong.any():
        last = task.first + task.classes - 1
        ignored = "nothing" if task.ignore is None else task.ignore
        raise WrongLabel(
            f"holds {values[is_wrong][0]:g}, but the classes are {task.first} to {last} and {ignored} is ignored. "
            "Fix the file, or the task's classes, first or ignore"
        )
    return classes


def _depth(task: Task, label: Label) -> np.ndarray:
    values = label.grey()
    is_unknown = label.is_unlabelled(values, task.ignore) | (values <= 0)
    if label.nodata is not None:
        is_unknown |= values == label.nodata
    return np.where(is_unknown, _UNKNOWN, values.astype(np.float32) * np.float32(task.scale or 1))


def _shares(task: Task, label: Label) -> np.ndarray:
    """Return edges from 0 to 1, or saliency as 0 or 1. Without a scale, the file's values show what "on" is."""
    stored = label.coverage()
    is_unknown = label.is_unlabelled(stored, task.ignore)
    values = np.where(is_unknown, 0, stored)
    if task.scale is not None:
        scale = task.scale
    elif task.kind == "saliency" and _is_instance_mask(values):
        values = values > 0
        scale = 1
    else:
        scale = 1 / _level_of_on(values, stored.dtype)

    shares = (values * np.float64(scale)).astype(np.float32)
    if shares.min() < 0 or shares.max() > _ABOUT_ONE:
        raise WrongLabel(
            f"holds values from {values.min():g} to {values.max():g}. Give the task a scale or ignore value"
        )
    shares = (shares > 0.5).astype(np.float32) if task.kind == "saliency" else shares.clip(max=1)
    shares[is_unknown] = np.nan
    return shares


def _level_of_on(values: np.ndarray, stored_type: np.dtype) -> int:
    """Return the value that means "fully on" in this file: 1, or the white of 8 or 16 bits."""
    highest = values.max()
    if highest <= 1:
        return 1
    if stored_type == np.uint16 and highest > WHITE:
        return _WHITE_OF_16_BITS
    if (values == 1).any() and not ((values > 1) & (values < WHITE)).any():
        raise WrongLabel("holds both 1 and 255. If 255 marks unlabelled pixels, add ignore=255 to the task")
    return WHITE


def _is_instance_mask(values: np.ndarray) -> bool:
    """Return whether the values number objects.

    Such a mask has flat regions of numbers below white, where a faint map of probabilities has slopes.
    """
    highest = values.max()
    if highest < 2 or highest in (WHITE, _WHITE_OF_16_BITS) or (values != values.round()).any():
        return False
    if highest >= _MID_GREY and not (values == 1).any():
        return False
    left = values[:, :-1]
    right = values[:, 1:]
    is_inside = (left > 0) & (right > 0)
    slopes = (is_inside & (left != right)).sum()
    return bool(5 * slopes <= is_inside.sum())  # At most a fifth of the neighbours inside objects differ.


def _normals(task: Task, values: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) vectors. Unsigned values span -1 to 1, and a transparent pixel is unknown."""
    channels = values.shape[2]
    if channels not in (3, 4):
        raise WrongLabel(f"has {channels} channel(s), and normals need x, y and z")
    vectors: np.ndarray = values[..., :3].astype(np.float32)
    if values.dtype.kind == "u":
        vectors = 2 * vectors / np.iinfo(values.dtype).max - 1
    lengths = np.sqrt(np.einsum("hwc,hwc->hw", vectors, vectors))
    is_known = (lengths > _SHORTEST_NORMAL) & (lengths < _LONGEST_NORMAL) if task.rescale else lengths > 0
    if channels == 4:
        is_known &= values[..., 3] > 0
    divisors = lengths if task.rescale else np.float32(1)
    return vectors / np.where(is_known, divisors, _UNKNOWN)[..., None]
