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
from ssl_models.dense.classes.legend import WHITE, Legend, packed

PaletteMeaning = Literal["classes", "levels", "colours"]
"""What the pixels of a palette image stand for: their numbers, their grey levels, or their colours."""

MOST_PIXELS_KEPT = 1 << 25
"""A larger label is subsampled as it is read."""
_NO_CLASS = -1
_WHITE_IS_ZERO = 0
"""One of TIFF's photometric interpretations."""
_STEP_OF_16_BITS = 257
"""An 8-bit level is multiplied by this when it is saved with 16 bits."""
_JPEG_START = b"\xff"


class WrongLabel(Exception):
    """A label can be decoded and does not suit its task. The message continues the sentence "The label FILE ..."."""


class UnusableLabels(UserError):
    """The files are images with dense labels, but these cannot be used as they are."""


class Label(NamedTuple):
    """A decoded label file, before a task says what its values mean."""

    values: np.ndarray
    """(H, W, channels), in the stored type."""
    is_lossy: bool = False
    nodata: float | None = None
    """The value that the file itself gives to pixels without data."""

    @property
    def is_coloured(self) -> bool:
        """Whether it has more than one channel that differs, not counting opacity."""
        channels = self.values.shape[2]
        if channels > 4:
            return True
        return channels > 2 and bool((self.values[..., 1:3] != self.values[..., :1]).any())

    def has_no_data(self, values: np.ndarray) -> np.ndarray:
        """Return where these values of a mask are not finite, are -1 or less, or are the file's own marker."""
        missing = ~np.isfinite(values) | (values <= -1)
        # Programs often copy a marker of 0 or 255 from the image, although the mask has such a class.
        if self.nodata in (None, 0, WHITE):
            return missing
        return missing | (values == self.nodata)

    def is_unlabelled(self, values: np.ndarray, ignore: float | None) -> np.ndarray:
        """Return where these values of a mask have no data, or are the value to `ignore`."""
        missing = self.has_no_data(values)
        return missing if ignore is None else missing | (values == ignore)

    def grey(self) -> np.ndarray:
        """Return the (H, W) values of its one channel. If they are all alike, what is transparent tells them apart."""
        if self.is_coloured:
            raise WrongLabel("is in colour. Save each pixel's class number or value, as a grey PNG or a .npy array")
        grey = self.values[..., 0]
        if grey.dtype == bool:
            grey = grey.astype(np.uint8)
        opacity = self._opacity()
        first_value = grey.flat[0]
        if opacity is None or (grey != first_value).any():
            return grey
        return np.where(opacity > 0, grey, 0) if first_value else opacity

    def coverage(self) -> np.ndarray:
        """Return the (H, W) levels of a mask of one object, which may have any colour on a transparent ground."""
        opacity = self._opacity()
        if opacity is None:
            return self.grey()
        visible = self.values[opacity > 0][:, :-1]  # (pixels, channels without the opacity)
        is_black_and_white = visible.size and visible.min() == 0 < visible.max() and (visible == visible[:, :1]).all()
        return np.where(opacity > 0, self.values[..., 0], 0) if is_black_and_white else opacity

    def classes(self) -> np.ndarray:
        """Return the (H, W) class numbers that it stores."""
        self._refuse_lossy()
        if self.is_coloured:
            raise WrongLabel(
                "is in colour, and no table gives the colours' classes. Put a class_dict.csv with the columns name, r, "
                "g and b among the data, or save each pixel's class number as a grey PNG"
            )
        return self.grey()

    def colours(self) -> tuple[np.ndarray, np.ndarray]:
        """Return its (H, W) colours as 0xRRGGBB, and where they are transparent."""
        self._refuse_lossy()
        values = self.values
        if values.dtype == bool:
            values = values * np.uint8(WHITE)
        if values.dtype == np.uint16 and self.is_coloured and not (values % _STEP_OF_16_BITS).any():
            values = (values // _STEP_OF_16_BITS).astype(np.uint8)
        channels = values.shape[2]
        if values.dtype != np.uint8 or channels > 4:
            raise WrongLabel(f"has {channels} channel(s) of {values.dtype}, and not the 8-bit colours of its table")
        colours = packed(values[..., :3] if channels > 2 else values[..., [0, 0, 0]])
        opacity = self._opacity()
        is_transparent = np.zeros(colours.shape, bool) if opacity is None else opacity == 0
        return colours, is_transparent

    def _opacity(self) -> np.ndarray | None:
        """Return the (H, W) alpha channel, or None if nothing is transparent."""
        last_channel = self.values[..., -1]
        has_alpha = self.values.shape[2] in (2, 4) and last_channel.dtype.kind == "u"
        return last_channel if has_alpha and not last_channel.all() else None

    def _refuse_lossy(self) -> None:
        if self.is_lossy:
            raise WrongLabel(
                "is a JPEG, whose compression invents classes. Save it as PNG, or for one object give the task "
                "kind=saliency"
            )


def read_label(content: bytes, name: str, palette: PaletteMeaning = "classes") -> Label:
    """Decode a label's file. A damaged one raises `BrokenImage`, and an array that is no map `WrongLabel`."""
    try:
        label = Label(read_npy(content)) if content.startswith(NPY) else _decode_image(content, palette)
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
    has_channels_first = values.ndim == 3 and len(values) <= 4 < values.shape[2]
    values = values.transpose(1, 2, 0) if has_channels_first else np.atleast_3d(values)
    return label._replace(values=_subsampled(values))


def read_classes(legend: Legend, content: bytes, name: str, ignore: float | None) -> np.ndarray:
    """Return a mask as (H, W) float32 indices into the legend's classes, with NaN where it is unlabelled.

    It raises as `read_label` does, and `WrongLabel` for a number or a colour that the legend lacks.
    """
    if legend.by_colour:
        stored, is_unlabelled = read_label(content, name, "colours").colours()
    else:
        label = read_label(content, name)
        stored = label.classes()
        is_unlabelled = label.is_unlabelled(stored, ignore)
    classes = _look_up(legend, stored)
    classes[is_unlabelled] = np.nan
    is_unlisted = classes == _NO_CLASS
    if not is_unlisted.any():
        return classes

    row, column = np.unravel_index(is_unlisted.argmax(), is_unlisted.shape)
    value = stored[row, column]
    where = f"at x={column}, y={row}"
    if not legend.by_colour:
        raise WrongLabel(f"holds {value:g} {where}, which is none of the {len(legend.classes):,} classes")
    raise WrongLabel(
        f"has the colour {tuple(int(value).to_bytes(3))} {where}, which the table of classes does not list. Add it "
        "there, with the name void if it is no class. Masks that were resized smoothly have such mixed colours"
    )


def check_shape(label: tuple[int, ...], image: tuple[int, ...], image_name: str) -> None:
    """Raise `WrongLabel` unless a label's (height, width) is that of a scaled copy of its image, up to rounding.

    Any other label may have been cropped, padded or stretched, and each of those puts its pixels in other places.
    """
    smaller, larger = sorted((label, image), key=math.prod)
    # This is 0 for equal aspect ratios, and rounding each of the smaller sides adds at most one of the larger sides.
    mismatch = abs(smaller[0] * larger[1] - smaller[1] * larger[0])
    if mismatch > sum(larger):
        raise WrongLabel(
            f"is {label[1]}x{label[0]} pixels, which is not the shape of its image {image_name}, "
            f"{image[1]}x{image[0]}. Check that they belong together, and that neither is turned or cropped"
        )


def nearest_pixels(length: int, count: int) -> np.ndarray:
    """Return the index of the pixel at the centre of each of `count` equal parts of an axis."""
    return (2 * np.arange(count) + 1) * length // (2 * count)


def is_shown_inverted(file: bytes | str) -> bool:
    """Return whether the content or path is that of a TIFF with white for 0, which the decoders invert.

    A label means the numbers that it stores. tifffile writes every array of booleans as such a file.
    """
    if isinstance(file, bytes) and not is_tiff(file):
        return False
    with suppress(Exception), open_tiff(file) as tiff:  # Pillow may have read a file that tifffile cannot.
        page = tiff.pages.first
        fills_its_type = page.bitspersample in (1, 8, 16, 32) and page.dtype.kind in "bu"
        return fills_its_type and page.photometric == _WHITE_IS_ZERO
    return False


def _subsampled_size(first_side: int, second_side: int) -> tuple[int, int]:
    """Return the two sides of a label once it is subsampled to at most about MOST_PIXELS_KEPT."""
    step = math.ceil(math.sqrt(first_side * second_side / MOST_PIXELS_KEPT))
    return max(1, first_side // step), max(1, second_side // step)


def _subsampled(values: np.ndarray) -> np.ndarray:
    height, width = values.shape[:2]
    if height * width <= MOST_PIXELS_KEPT:
        return values
    rows, columns = _subsampled_size(height, width)
    return values[np.ix_(nearest_pixels(height, rows), nearest_pixels(width, columns))]


def _look_up(legend: Legend, stored: np.ndarray) -> np.ndarray:
    """Return each value's class, NaN for an ignored one, and _NO_CLASS for one that the legend lacks."""
    if stored.dtype in (np.uint8, np.uint16) and stored.size > np.iinfo(stored.dtype).max:
        # One search for each possible value is quicker than one for each pixel.
        class_of_value = _look_up(legend, np.arange(np.iinfo(stored.dtype).max + 1))
        return class_of_value[stored]
    keys, classes = legend.lookup
    indices = keys.searchsorted(stored).clip(max=len(keys) - 1)
    return np.where(keys[indices] == stored, classes[indices], np.float32(_NO_CLASS))


def _decode_image(content: bytes, palette: PaletteMeaning) -> Label:
    """Decode 8-bit pictures with Pillow and the rest with `read_raster`. Only Pillow gives a palette's numbers."""
    if not content.startswith(_JPEG_START):
        content = repaired(content)
    with warnings.catch_warnings(action="ignore"):
        if is_photo(content) or _is_indexed(content):
            try:
                return _decode_with_pillow(content, palette)
            except OSError:
                if not is_tiff(content):  # tifffile knows more layouts and compressions.
                    raise
    raster = read_raster(content)
    return Label(raster.values, nodata=raster.nodata)


def _is_indexed(content: bytes) -> bool:
    with suppress(Exception):  # The decoders say what is wrong.
        return open_image(content).mode in ("P", "1")
    return False


def _decode_with_pillow(content: bytes, palette: PaletteMeaning) -> Label:
    stored = open_image(content)
    size = _subsampled_size(*stored.size)
    image = ImageOps.exif_transpose(stored if size == stored.size else stored.resize(size, Image.Resampling.NEAREST))
    if image.mode == "P" and palette != "classes":
        colours = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        # An optimiser may have made a palette of a grey image's levels.
        if palette == "colours" or (colours[..., :3] == colours[..., :1]).all():
            return Label(colours)
    marker = getattr(stored, "tag_v2", {}).get(GDAL_NODATA)
    nodata = None if marker is None else float(marker)
    return Label(np.asarray(image), is_lossy=stored.format == "JPEG", nodata=nodata)
