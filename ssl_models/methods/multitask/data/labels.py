"""What a label means for its task: a float32 map (H, W, channels), with NaN where the label is unknown."""

import numpy as np

from ssl_models.data.labels import WrongLabel, read_label
from ssl_models.methods.multitask.tasks import Task

_ABOUT_UNIT = (0.5, 1.5)


def decode_label(task: Task, content: bytes, name: str) -> np.ndarray:
    """A file that cannot be read raises `BrokenImage`, and one that does not suit the task `WrongLabel`."""
    if task.kind == "normals":
        return _normals(task, read_label(content, name, "colours").values)
    if task.has_classes:
        return _classes(task, read_label(content, name).classes())[..., None]
    return (_depth if task.kind == "depth" else _shares)(task, read_label(content, name, "levels").grey())[..., None]


def _unknown(task: Task, values: np.ndarray) -> np.ndarray:
    return ~np.isfinite(values) | (False if task.ignore is None else values == task.ignore)


def _classes(task: Task, values: np.ndarray) -> np.ndarray:
    classes = np.where(_unknown(task, values), np.float32("nan"), values.astype(np.float32) - task.first)
    if (wrong := (classes < 0) | (classes >= task.classes) | (np.floor(classes) < classes)).any():
        ignored = "nothing" if task.ignore is None else task.ignore
        raise WrongLabel(
            f"holds {values[wrong][0]:g}, but the classes are {task.first} to {task.first + task.classes - 1} "
            f"and {ignored} is ignored. Mend the file, or the task's classes, first or ignore"
        )
    return classes


def _depth(task: Task, values: np.ndarray) -> np.ndarray:
    unknown = _unknown(task, values) | (values <= 0)
    return np.where(unknown, np.float32("nan"), values.astype(np.float32) * np.float32(task.scale or 1))


def _shares(task: Task, values: np.ndarray) -> np.ndarray:
    """Edges and saliency, from 0 to 1. Without a scale, a file's own values show whether 1 or white means "on"."""
    unknown = _unknown(task, values)
    known, scale = np.where(unknown, 0, values), task.scale
    if scale is None:
        white = 1 if known.max() <= 1 else 65535 if values.dtype == np.uint16 and known.max() > 255 else 255
        if white == 255 and (known == 1).any() and not ((known > 1) & (known < 255)).any():
            raise WrongLabel("holds both 1 and 255. If 255 marks unlabelled pixels, add ignore=255 to the task")
        scale = 1 / white
    shares = (known * np.float64(scale)).astype(np.float32)
    if shares.min() < 0 or shares.max() > 1.001:
        raise WrongLabel(f"holds values from {known.min():g} to {known.max():g}. Give the task a scale or ignore value")
    shares = (shares > 0.5).astype(np.float32) if task.kind == "saliency" else shares.clip(max=1)
    shares[unknown] = np.nan
    return shares


def _normals(task: Task, values: np.ndarray) -> np.ndarray:
    if values.shape[2] not in (3, 4):
        raise WrongLabel(f"has {values.shape[2]} channel(s), and normals need x, y and z")
    vectors: np.ndarray = values[..., :3].astype(np.float32)
    if values.dtype.kind == "u":
        vectors = 2 * vectors / np.iinfo(values.dtype).max - 1
    lengths = np.sqrt(np.einsum("hwc,hwc->hw", vectors, vectors))
    known = (lengths > _ABOUT_UNIT[0]) & (lengths < _ABOUT_UNIT[1]) if task.rescale else lengths > 0
    if values.shape[2] == 4:
        known &= values[..., 3] > 0
    return vectors / np.where(known, lengths if task.rescale else np.float32(1), np.float32("nan"))[..., None]
