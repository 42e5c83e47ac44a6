"""From a label's file to a float32 map (H, W, channels), with NaN where the label is unknown."""

import io
import math
import warnings

import numpy as np
from PIL import Image, ImageOps

from ssl_models.data.decode import FORMATS, MAX_PIXELS, BrokenImage
from ssl_models.errors import UserError
from ssl_models.methods.multitask.tasks import Task

_NPY = b"\x93NUMPY"
_ABOUT_UNIT = (0.5, 1.5)


class _Wrong(Exception):
    """Continues the sentence "The label FILE ..."."""


def decode_label(task: Task, content: bytes, name: str) -> np.ndarray:
    """A file that cannot be read raises `BrokenImage`, and one that does not suit the task `UserError`."""
    try:
        values, is_lossy = _stored(task, content)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's and NumPy's readers raise many types on damaged input.
        reason = (
            "is empty" if not content else f"is damaged, or neither an image nor a .npy array ({type(error).__name__})"
        )
        raise BrokenImage(f"its label {name} {reason}") from None
    try:
        values = _channels_last(values)
        if task.kind == "normals":
            return _normals(task, values)
        if is_lossy and task.has_classes:
            raise _Wrong("is a JPEG, whose compression invents classes. Save it as PNG")
        read = _classes if task.has_classes else _depth if task.kind == "depth" else _shares
        return read(task, _grey(values))[..., None]
    except _Wrong as error:
        raise UserError(f"The {task.name} label {name} {error}.") from None


def _stored(task: Task, content: bytes) -> tuple[np.ndarray, bool]:
    if content.startswith(_NPY):
        stream = io.BytesIO(content)
        header = np.lib.format.read_array_header_1_0
        shape = (header if np.lib.format.read_magic(stream)[0] == 1 else np.lib.format.read_array_header_2_0)(stream)[0]
        if not 0 < math.prod(shape) <= len(content):
            raise ValueError("the header does not describe the file")
        return np.load(io.BytesIO(content), allow_pickle=False), False
    with warnings.catch_warnings(action="ignore"):
        stored = Image.open(io.BytesIO(content), formats=FORMATS)
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(stored)
    if image.mode == "P" and (task.kind == "normals" or (not task.has_classes and _shows_grey(image))):
        image = image.convert("RGB")  # An optimiser has made a palette of its levels.
    return np.asarray(image), stored.format == "JPEG"


def _shows_grey(image: Image.Image) -> bool:
    colours = np.asarray(image.convert("RGB"))
    return bool((colours == colours[..., :1]).all())


def _channels_last(values: np.ndarray) -> np.ndarray:
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise _Wrong(f"is an array of {values.dtype} with the shape {values.shape}, and no map of numbers")
    if values.ndim == 3 and values.shape[2] > 4 >= len(values):
        return values.transpose(1, 2, 0)
    return np.atleast_3d(values)


def _grey(values: np.ndarray) -> np.ndarray:
    if values.shape[2] > 4 or (values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any()):
        raise _Wrong("is in colour. Save one value for each pixel, as a grey or palette PNG or a .npy array")
    return values[..., 0].astype(np.uint8) if values.dtype == bool else values[..., 0]


def _unknown(task: Task, values: np.ndarray) -> np.ndarray:
    return ~np.isfinite(values) | (False if task.ignore is None else values == task.ignore)


def _classes(task: Task, values: np.ndarray) -> np.ndarray:
    classes = np.where(_unknown(task, values), np.float32("nan"), values.astype(np.float32) - task.first)
    if (wrong := (classes < 0) | (classes >= task.classes) | (np.floor(classes) < classes)).any():
        ignored = "nothing" if task.ignore is None else task.ignore
        raise _Wrong(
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
            raise _Wrong("holds both 1 and 255. If 255 marks unlabelled pixels, add ignore=255 to the task")
        scale = 1 / white
    shares = (known * np.float64(scale)).astype(np.float32)
    if shares.min() < 0 or shares.max() > 1.001:
        raise _Wrong(f"holds values from {known.min():g} to {known.max():g}. Give the task a scale or ignore value")
    shares = (shares > 0.5).astype(np.float32) if task.kind == "saliency" else shares.clip(max=1)
    shares[unknown] = np.nan
    return shares


def _normals(task: Task, values: np.ndarray) -> np.ndarray:
    if values.shape[2] not in (3, 4):
        raise _Wrong(f"has {values.shape[2]} channel(s), and normals need x, y and z")
    vectors: np.ndarray = values[..., :3].astype(np.float32)
    if values.dtype.kind == "u":
        vectors = 2 * vectors / np.iinfo(values.dtype).max - 1
    lengths = np.sqrt(np.einsum("hwc,hwc->hw", vectors, vectors))
    known = (lengths > _ABOUT_UNIT[0]) & (lengths < _ABOUT_UNIT[1]) if task.rescale else lengths > 0
    if values.shape[2] == 4:
        known &= values[..., 3] > 0
    return vectors / np.where(known, lengths if task.rescale else np.float32(1), np.float32("nan"))[..., None]
