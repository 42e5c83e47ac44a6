"""A label's file as an array: a mask, or any other map with a value for each pixel."""

import math
import warnings
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage, open_image
from ssl_models.data.formats.rasters import GDAL_NODATA, NPY, is_photo, is_tiff, read_npy, read_raster
from ssl_models.data.formats.repairs import repaired
from ssl_models.data.formats.tiff_pages import open_tiff
from ssl_models.data.images import Images
from ssl_models.dense.classes.legend import WHITE, Legend, packed

MOST_PIXELS_KEPT = 1 << 25
_PALETTES_COMPARED = 32
_NO_CLASS = -1
_WHITE_IS_ZERO = 0
"""One of TIFF's photometric interpretations."""


class WrongLabel(Exception):
    """Continues the sentence "The label FILE ..."."""


class UnusableLabels(UserError):
    """The files are images with dense labels, but these cannot be used as they are."""


class Label(NamedTuple):
    values: np.ndarray
    """(H, W, channels), in the stored type."""
    is_lossy: bool = False
    nodata: float | None = None
    """The value that the file itself gives to pixels without data."""

    def has_no_data(self, values: np.ndarray) -> np.ndarray:
        """Return where these values of a mask are not finite, are -1 or less, or are the file's own marker.

        Programs often copy a marker of 0 or 255 from the image, although the mask has such a class.
        """
        missing = ~np.isfinite(values) | (values <= -1)
        return missing if self.nodata in (None, 0, WHITE) else missing | (values == self.nodata)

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
        if values.dtype == np.uint16 and self.is_coloured and not (values % 257).any():
            values = (values // 257).astype(np.uint8)  # 8-bit colours that were saved with 16.
        if values.dtype != np.uint8 or values.shape[2] > 4:
            raise WrongLabel(
                f"has {values.shape[2]} channel(s) of {values.dtype}, and not the 8-bit colours of its table"
            )
        opacity = self._opacity()
        colours = packed(values[..., :3] if values.shape[2] > 2 else values[..., [0, 0, 0]])
        return colours, np.zeros(colours.shape, bool) if opacity is None else opacity == 0

    def _refuse_lossy(self) -> None:
        if self.is_lossy:
            raise WrongLabel(
                "is a JPEG, whose compression invents classes. Save it as PNG, or for one object give the task "
                "kind=saliency"
            )


def read_label(content: bytes, name: str, palette: Literal["classes", "levels", "colours"] = "classes") -> Label:
    """Raises `BrokenImage` or `WrongLabel`. `palette` says what a palette image's pixels stand for."""
    try:
        label = Label(read_npy(content)) if content.startswith(NPY) else _image(content, palette)
    except MemoryError:
        raise UserError(f"Out of memory while decoding {name}. Shrink it, or lower --num-workers.") from None
    except BrokenImage as error:
        raise BrokenImage(f"its label {name}: {error}") from None
    except Exception as error:  # Pillow's and NumPy's readers raise many types on damaged input.
        reason = f"is damaged, or neither an image nor a .npy array ({type(error).__name__})" if content else "is empty"
        raise BrokenImage(f"its label {name} {reason}") from None
    values = label.values
    if palette != "colours" and is_shown_inverted(content):
        values = np.invert(values)
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise WrongLabel(f"is an array of {values.dtype} with the shape {values.shape}, and no map of numbers")
    is_planar = values.ndim == 3 and values.shape[2] > 4 >= len(values)
    return label._replace(values=_subsampled(values.transpose(1, 2, 0) if is_planar else np.atleast_3d(values)))


def nearest_places(length: int, count: int) -> np.ndarray:
    """Return the pixel of an axis that lies at the centre of each of `count` equal parts."""
    return (2 * np.arange(count) + 1) * length // (2 * count)


def _kept_size(first: int, second: int) -> tuple[int, int]:
    """Return the two sides of a label once it is subsampled to about MOST_PIXELS_KEPT."""
    step = math.ceil(math.sqrt(first * second / MOST_PIXELS_KEPT))
    return max(1, first // step), max(1, second // step)


def _subsampled(values: np.ndarray) -> np.ndarray:
    height, width = values.shape[:2]
    if height * width <= MOST_PIXELS_KEPT:
        return values
    rows, columns = _kept_size(height, width)
    return values[np.ix_(nearest_places(height, rows), nearest_places(width, columns))]


def read_classes(legend: Legend, content: bytes, name: str, ignore: float | None) -> np.ndarray:
    """(H, W) float32 indices into the legend's classes, with NaN where none applies. Raises as `read_label` does."""
    if legend.by_colour:
        stored, unknown = read_label(content, name, "colours").colours()
    else:
        label = read_label(content, name)
        stored = label.classes()
        unknown = label.has_no_data(stored) | (False if ignore is None else stored == ignore)
    classes = _looked_up(legend, stored)
    classes[unknown] = np.nan
    wrong = classes == _NO_CLASS
    if not wrong.any():
        return classes
    row, column = np.unravel_index(wrong.argmax(), wrong.shape)
    value = stored[row, column]
    where = f"at x={column}, y={row}"
    if not legend.by_colour:
        raise WrongLabel(f"holds {value:g} {where}, which is none of the {len(legend.classes):,} classes")
    raise WrongLabel(
        f"has the colour {tuple(int(value).to_bytes(3))} {where}, which the table of classes does not list. Add it "
        "there, with the name void if it is no class. Masks that were resized smoothly have such mixed colours"
    )


def _looked_up(legend: Legend, stored: np.ndarray) -> np.ndarray:
    """Return each value's class, NaN for an ignored one, and _NO_CLASS for one that the legend lacks."""
    if stored.dtype in (np.uint8, np.uint16) and stored.size > np.iinfo(stored.dtype).max:
        return _looked_up(legend, np.arange(np.iinfo(stored.dtype).max + 1))[stored]
    keys, classes = legend.lookup
    places = keys.searchsorted(stored).clip(max=len(keys) - 1)
    return np.where(keys[places] == stored, classes[places], np.float32(_NO_CLASS))


def _image(content: bytes, palette: str) -> Label:
    """As for images, Pillow reads 8-bit pictures and `read_raster` the rest. Only Pillow gives a palette's numbers."""
    content = content if content.startswith(b"\xff") else repaired(content)
    with warnings.catch_warnings(action="ignore"):
        if is_photo(content) or _is_indexed(content):
            try:
                return _picture(content, palette)
            except OSError:
                if not is_tiff(content):  # tifffile knows more layouts and compressions.
                    raise
    raster = read_raster(content)
    return Label(raster.values, nodata=raster.nodata)


def is_shown_inverted(file: bytes | str) -> bool:
    """Whether the content or path is that of a TIFF with white for 0, which the decoders invert.

    A label means the numbers that it stores. tifffile writes every array of booleans as such a file.
    """
    if isinstance(file, bytes) and not is_tiff(file):
        return False
    with suppress(Exception), open_tiff(file) as tiff:  # Pillow may have read a file that tifffile cannot.
        page = tiff.pages.first
        fills_its_type = page.bitspersample in (1, 8, 16, 32) and page.dtype.kind in "bu"
        return fills_its_type and page.photometric == _WHITE_IS_ZERO
    return False


def _is_indexed(content: bytes) -> bool:
    with suppress(Exception):  # The decoders say what is wrong.
        return open_image(content).mode in ("P", "1")
    return False


def _picture(content: bytes, palette: str) -> Label:
    stored = open_image(content)
    size = _kept_size(*stored.size)
    image = ImageOps.exif_transpose(stored if size == stored.size else stored.resize(size, Image.Resampling.NEAREST))
    if image.mode == "P" and palette != "classes":  # An optimiser may have made a palette of its levels.
        colours = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        if palette == "colours" or (colours[..., :3] == colours[..., :1]).all():
            return Label(colours)
    marker = getattr(stored, "tag_v2", {}).get(GDAL_NODATA)
    return Label(np.asarray(image), stored.format == "JPEG", None if marker is None else float(marker))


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
    """Each is a height and a width. One may be a scaled copy of the other, with each side rounded up or down.

    Any other label may have been cropped, padded or stretched, and each of those puts its pixels in other places.
    """
    smaller, larger = sorted((label, image), key=math.prod)
    if abs(smaller[0] * larger[1] - smaller[1] * larger[0]) > sum(larger):
        raise WrongLabel(
            f"is {label[1]}x{label[0]} pixels, which is not the shape of its image {image_name}, "
            f"{image[1]}x{image[0]}. Check that they belong together, and that neither is turned or cropped"
        )
