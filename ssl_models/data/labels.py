"""A label's file as an array: a mask, or any other map with a value for each pixel."""

import math
import warnings
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ssl_models.data.decode import BrokenImage, open_image
from ssl_models.data.images import Images
from ssl_models.data.rasters import NPY, read_npy
from ssl_models.data.repairs import repaired
from ssl_models.errors import UserError
from ssl_models.legend import Legend, packed

_ASPECT_TOLERANCE = 0.05
_PALETTES_COMPARED = 32
_MOST_PIXELS_KEPT = 1 << 25


class WrongLabel(Exception):
    """Continues the sentence "The label FILE ..."."""


class Label(NamedTuple):
    values: np.ndarray
    """(H, W, channels), in the stored type."""
    is_lossy: bool

    @property
    def is_coloured(self) -> bool:
        values = self.values
        return values.shape[2] > 4 or (values.shape[2] > 2 and bool((values[..., 1:3] != values[..., :1]).any()))

    def grey(self) -> np.ndarray:
        """(H, W). What is transparent is 0, unless the values beneath tell it apart."""
        values = self.values
        if self.is_coloured:
            raise WrongLabel("is in colour. Save each pixel's class number or value, as a grey PNG or a .npy array")
        grey = values[..., 0].astype(np.uint8) if values.dtype == bool else values[..., 0]
        if (opacity := self._opacity()) is None or (grey != grey.flat[0]).any():
            return grey
        return np.where(opacity > 0, grey, 0) if grey.flat[0] else opacity

    def coverage(self) -> np.ndarray:
        """(H, W), for a mask of one object, which may be drawn in any colour on a transparent ground."""
        if (opacity := self._opacity()) is None:
            return self.grey()
        shown = self.values[opacity > 0][:, :-1]
        is_black_and_white = shown.size and shown.min() == 0 < shown.max() and (shown == shown[:, :1]).all()
        return np.where(opacity > 0, self.values[..., 0], 0) if is_black_and_white else opacity

    def _opacity(self) -> np.ndarray | None:
        """None where nothing is transparent."""
        last = self.values[..., -1]
        return last if self.values.shape[2] in (2, 4) and last.dtype.kind == "u" and not last.all() else None

    def classes(self) -> np.ndarray:
        """(H, W)."""
        self._refuse_lossy()
        if self.is_coloured:
            raise WrongLabel(
                "is in colour, and no table gives the colours' classes. Put a class_dict.csv with the columns name, r, "
                "g and b among the data, or save each pixel's class number as a grey PNG"
            )
        return self.grey()

    def colours(self) -> tuple[np.ndarray, np.ndarray]:
        """Each (H, W): the colours as 0xRRGGBB, and where they are transparent."""
        self._refuse_lossy()
        values = self.values * np.uint8(255) if self.values.dtype == bool else self.values
        if values.dtype != np.uint8 or values.shape[2] > 4:
            raise WrongLabel(
                f"has {values.shape[2]} channel(s) of {values.dtype}, and not the 8-bit colours of its table"
            )
        opacity = self._opacity()
        colours = packed(values[..., :3] if values.shape[2] > 2 else values[..., [0, 0, 0]])
        return colours, np.zeros(colours.shape, bool) if opacity is None else opacity == 0

    def _refuse_lossy(self) -> None:
        if self.is_lossy:
            raise WrongLabel("is a JPEG, whose compression invents classes. Save it as PNG")


def read_label(content: bytes, name: str, palette: Literal["classes", "levels", "colours"] = "classes") -> Label:
    """Raises `BrokenImage` or `WrongLabel`. `palette` says what a palette image's pixels stand for."""
    try:
        values, is_lossy = (read_npy(content), False) if content.startswith(NPY) else _image(content, palette)
    except MemoryError:
        raise UserError(f"Out of memory while decoding {name}. Shrink it, or lower --num-workers.") from None
    except BrokenImage as error:
        raise BrokenImage(f"its label {name}: {error}") from None
    except Exception as error:  # Pillow's and NumPy's readers raise many types on damaged input.
        reason = f"is damaged, or neither an image nor a .npy array ({type(error).__name__})" if content else "is empty"
        raise BrokenImage(f"its label {name} {reason}") from None
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise WrongLabel(f"is an array of {values.dtype} with the shape {values.shape}, and no map of numbers")
    is_planar = values.ndim == 3 and values.shape[2] > 4 >= len(values)
    return Label(values.transpose(1, 2, 0) if is_planar else np.atleast_3d(values), is_lossy)


def read_classes(legend: Legend, content: bytes, name: str, ignore: float | None) -> np.ndarray:
    """(H, W) float32 indices into the legend's classes, with NaN where none applies. Raises as `read_label` does."""
    if legend.by_colour:
        stored, unknown = read_label(content, name, "colours").colours()
    else:
        stored = read_label(content, name).classes()
        unknown = ~np.isfinite(stored) | (False if ignore is None else stored == ignore)
    keys, classes = legend.lookup
    places = keys.searchsorted(stored).clip(max=len(keys) - 1)
    if (wrong := (keys[places] != stored) & ~unknown).any():
        row, column = np.argwhere(wrong)[0]
        value, where = stored[row, column], f"at x={column}, y={row}"
        if not legend.by_colour:
            raise WrongLabel(f"holds {value:g} {where}, which is none of the {len(legend.classes):,} classes")
        raise WrongLabel(
            f"has the colour {tuple(int(value).to_bytes(3))} {where}, which the table of classes does not list. Add it "
            "there, with the name void if it is no class. Masks that were resized smoothly have such mixed colours"
        )
    return np.where(unknown, np.float32("nan"), classes[places])


def _image(content: bytes, palette: str) -> tuple[np.ndarray, bool]:
    with warnings.catch_warnings(action="ignore"):
        stored = open_image(content if content.startswith(b"\xff") else repaired(content))
        step = math.ceil(math.sqrt(stored.width * stored.height / _MOST_PIXELS_KEPT))
        size = max(1, stored.width // step), max(1, stored.height // step)
        image = ImageOps.exif_transpose(stored.resize(size, Image.Resampling.NEAREST) if step > 1 else stored)
    if image.mode == "P" and palette != "classes":  # An optimiser may have made a palette of its levels.
        colours = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        if palette == "colours" or (colours[..., :3] == colours[..., :1]).all():
            return colours, False
    return np.asarray(image), stored.format == "JPEG"


def check_palettes(*sets: Images) -> None:
    """A class is read from a pixel's number in its palette. Refuses masks in which that differs for one colour."""
    numbers: dict[bytes, tuple[int, str]] = {}
    for masks in sets:
        for index in np.unique(np.linspace(0, len(masks) - 1, min(len(masks), _PALETTES_COMPARED)).astype(int)):
            for colour, number in _palette(masks, index).items():
                first, where = numbers.setdefault(colour, (number, masks.name(index)))
                if first != number:
                    raise UserError(
                        f"The colour {tuple(colour)} is number {first} in the palette of {where}, and {number} in that "
                        f"of {masks.name(index)}, so the classes would differ between files. Save each pixel's class "
                        "number in a grey PNG, or give all masks one palette."
                    )


def _palette(masks: Images, index: int) -> dict[bytes, int]:
    """The colours that only one of its numbers has."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # `read_label` says what is wrong.
        if (image := open_image(masks.read(index))).mode == "P":
            palette, used = bytes(image.getpalette() or ()), np.flatnonzero(image.histogram()).tolist()
            colours = [palette[3 * number : 3 * number + 3] for number in used]
            return {colour: number for colour, number in zip(colours, used, strict=True) if colours.count(colour) == 1}
    return {}


def check_shape(label: tuple[int, ...], image: tuple[int, ...], image_name: str) -> None:
    """Each is a height and a width. A label may have another size than its image, but not another shape."""
    scale = max(image) / max(label)
    if np.abs(np.multiply(label, scale) - image).max() > 1 + _ASPECT_TOLERANCE * min(image):
        raise WrongLabel(
            f"is {label[1]}x{label[0]} pixels, which is not the shape of its image {image_name}. "
            "Check that they belong together, and that neither is turned"
        )
