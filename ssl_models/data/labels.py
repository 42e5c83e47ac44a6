"""A label's file as an array: a mask, or any other map with a value for each pixel."""

import io
import math
import warnings
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ssl_models.data.decode import FORMATS, MAX_PIXELS, BrokenImage

_NPY = b"\x93NUMPY"
_ASPECT_TOLERANCE = 0.05


class WrongLabel(Exception):
    """Continues the sentence "The label FILE ..."."""


class Label(NamedTuple):
    values: np.ndarray
    """(H, W, channels), in the stored type."""
    is_lossy: bool

    def grey(self) -> np.ndarray:
        """(H, W)."""
        values = self.values
        if values.shape[2] > 4 or (values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any()):
            raise WrongLabel("is in colour. Save one value for each pixel, as a grey or palette PNG or a .npy array")
        return values[..., 0].astype(np.uint8) if values.dtype == bool else values[..., 0]

    def classes(self) -> np.ndarray:
        """(H, W)."""
        if self.is_lossy:
            raise WrongLabel("is a JPEG, whose compression invents classes. Save it as PNG")
        return self.grey()


def read_label(content: bytes, name: str, palette: Literal["classes", "levels", "colours"] = "classes") -> Label:
    """Raises `BrokenImage` or `WrongLabel`. `palette` says what a palette image's pixels stand for."""
    try:
        values, is_lossy = (_array(content), False) if content.startswith(_NPY) else _image(content, palette)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's and NumPy's readers raise many types on damaged input.
        reason = f"is damaged, or neither an image nor a .npy array ({type(error).__name__})" if content else "is empty"
        raise BrokenImage(f"its label {name} {reason}") from None
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise WrongLabel(f"is an array of {values.dtype} with the shape {values.shape}, and no map of numbers")
    is_planar = values.ndim == 3 and values.shape[2] > 4 >= len(values)
    return Label(values.transpose(1, 2, 0) if is_planar else np.atleast_3d(values), is_lossy)


def _array(content: bytes) -> np.ndarray:
    stream, header = io.BytesIO(content), np.lib.format.read_array_header_1_0
    shape = (header if np.lib.format.read_magic(stream)[0] == 1 else np.lib.format.read_array_header_2_0)(stream)[0]
    if not 0 < math.prod(shape) <= len(content):
        raise ValueError("the header does not describe the file")
    return np.load(io.BytesIO(content), allow_pickle=False)


def _image(content: bytes, palette: str) -> tuple[np.ndarray, bool]:
    with warnings.catch_warnings(action="ignore"):
        stored = Image.open(io.BytesIO(content), formats=FORMATS)
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(stored)
    if image.mode == "P" and palette != "classes":  # An optimiser may have made a palette of its levels.
        colours = np.asarray(image.convert("RGB"))
        if palette == "colours" or (colours == colours[..., :1]).all():
            return colours, False
    return np.asarray(image), stored.format == "JPEG"


def check_shape(label: tuple[int, ...], image: tuple[int, ...], image_name: str) -> None:
    """Each is a height and a width. A label may have another size than its image, but not another shape."""
    scale = max(image) / max(label)
    if np.abs(np.multiply(label, scale) - image).max() > 1 + _ASPECT_TOLERANCE * min(image):
        raise WrongLabel(
            f"is {label[1]}x{label[0]} pixels, which is not the shape of its image {image_name}. "
            "Check that they belong together, and that neither is turned"
        )
