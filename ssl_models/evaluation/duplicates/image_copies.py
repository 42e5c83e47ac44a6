"""Whether one image file is a copy of another: the same bytes, or the same whole picture resized or encoded anew."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ssl_models.data.formats.photos import open_image
from ssl_models.data.formats.rasters import is_photo, read_raster
from ssl_models.data.pixels.levels import decode_as
from ssl_models.evaluation.duplicates.agreement import FOR_IMAGES, bands_agree, pictures_agree

LONGEST_COMPARED = 1600
"""Pixels. The print on a whole page is still legible at this size."""
_SHORTEST_COMPARED = 16
"""A smaller thumbnail would agree with too much."""
_LOSSLESS_FORMATS = ("PNG", "BMP", "DIB", "PPM", "QOI", "TGA", "PCX", "SGI", "TIFF")
_ROUNDING = 2
"""Levels by which two decoders of one file may differ."""
_LARGE_PALETTE = 128
_PALETTE_ERROR = 6
"""The most levels by which a photo's own palette misses it on average."""


@dataclass(frozen=True)
class Picture:
    """What a file shows. It has either `photo` or `values`."""

    size: tuple[int, int]
    """The file's width and height."""
    photo: Image.Image | None = None
    """RGB, and perhaps shrunk."""
    values: np.ndarray | None = None
    """(H, W, bands) as stored, for what is no 8-bit photo."""
    is_lossless: bool = True
    has_more_frames: bool = False

    def preview(self) -> Image.Image:
        """Return the photo, or the mean of the bands in stretched greys."""
        if self.photo is not None:
            return self.photo
        assert self.values is not None
        greys = np.nan_to_num(self.values.astype(np.float64), posinf=0, neginf=0).mean(2)
        low, high = np.quantile(greys, [0.001, 0.999])
        return Image.fromarray((255 * (greys - low) / (high - low or 1)).clip(0, 255).astype(np.uint8))


def read_picture(content: bytes, longest: int) -> Picture:
    """Raises `BrokenImage`."""
    is_lossless = True
    has_more_frames = False
    with suppress(Exception):  # Pillow raises many types, and does not know arrays.
        header = open_image(content)
        is_jpeg_inside = "jpeg" in str(header.info.get("compression"))
        is_lossless = header.format in _LOSSLESS_FORMATS and header.mode != "P" and not is_jpeg_inside
        # A phone's MPO file holds a photo and its by-products, such as a depth map.
        has_more_frames = header.format != "MPO" and getattr(header, "is_animated", False)
    if not is_photo(content):
        values = read_raster(content).values
        is_whole = values.shape[2] > 1  # The pages of a TIFF are then its bands.
        return Picture((values.shape[1], values.shape[0]), None, values, True, has_more_frames and not is_whole)
    photo, size = decode_as(content, None, longest, exact=longest == LONGEST_COMPARED)
    assert isinstance(photo, Image.Image)
    return Picture(size, photo, None, is_lossless, has_more_frames)


def is_copy(copy: Picture, original: Picture) -> bool:
    """For files with different bytes, of which `original` has at least as many pixels.

    An animation, a file of several pages and a picture of one colour are copies only of files with the same bytes.
    """
    if copy.has_more_frames or original.has_more_frames:
        return False
    if copy.size != original.size and min(copy.size) < _SHORTEST_COMPARED:
        return False
    if copy.values is not None and original.values is not None:
        return _values_agree(copy.values, original.values)
    if copy.photo is None or original.photo is None:
        return False
    pixels = np.asarray(copy.photo)
    if (pixels == pixels[0, 0]).all():
        return False
    if copy.size == original.size and copy.is_lossless and original.is_lossless:
        # Nothing has happened to either that could explain a difference.
        return bool(np.abs(pixels.astype(np.int16) - np.asarray(original.photo)).max() <= _ROUNDING)
    return _photos_agree(copy.photo, original.photo) or _agree_in_a_palette(copy.photo, original.photo)


def _photos_agree(copy: Image.Image, original: Image.Image) -> bool:
    size = min(copy.width, original.width), min(copy.height, original.height)
    copy = copy.resize(size, Image.Resampling.BICUBIC)
    return any(pictures_agree(shrunk, copy, FOR_IMAGES) for shrunk in _shrunk(original, size))


def _agree_in_a_palette(first: Image.Image, second: Image.Image) -> bool:
    """A palette, as in a GIF, misses a photo's rare colours by far. So the other picture is given the same palette."""
    for reduced, full in ((first, second), (second, first)):
        colours = np.array([colour for _, colour in reduced.getcolors(256) or []], np.uint8).reshape(-1, 3)
        has_palette = np.count_nonzero(np.ptp(colours, axis=1)) > _LARGE_PALETTE  # Greys do not count.
        if has_palette and reduced.size == full.size and full.getcolors(256) is None:
            palette = Image.new("P", (1, 1))
            palette.putpalette(colours.tobytes())
            mapped = full.quantize(palette=palette, dither=Image.Dither.NONE).convert("RGB")
            is_its_palette = np.abs(np.asarray(mapped, np.int16) - np.asarray(full)).mean() < _PALETTE_ERROR
            return is_its_palette and _photos_agree(reduced, mapped)
    return False


def _shrunk(picture: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """As programs shrink: with antialiasing, and by sampling in two ways that leave patterns of their own."""
    yield picture.resize(size, Image.Resampling.BICUBIC)
    if picture.size != size:
        yield picture.transform(size, Image.Transform.EXTENT, (0, 0, *picture.size), Image.Resampling.BILINEAR)
        yield picture.resize(size, Image.Resampling.NEAREST)


def _values_agree(copy: np.ndarray, original: np.ndarray) -> bool:
    """Measurements are not stored with loss, so at one size they must be equal."""
    if copy.shape[2] != original.shape[2] or (copy == copy[0, 0]).all():
        return False
    if copy.shape == original.shape:
        return np.array_equal(copy, original, equal_nan=True)
    return all(_band_agrees(copy[..., band], original[..., band]) for band in range(copy.shape[2]))


def _band_agrees(copy: np.ndarray, original: np.ndarray) -> bool:
    bands = [np.nan_to_num(band.astype(np.float32), posinf=0, neginf=0) for band in (copy, original)]
    low, high = np.quantile(bands[1], [0.001, 0.999])
    levels = [(255 * (band - low) / (high - low or 1)).astype(np.float32) for band in bands]
    shrunk = _shrunk(Image.fromarray(levels[1]), (copy.shape[1], copy.shape[0]))
    return any(bands_agree(np.asarray(band), levels[0], FOR_IMAGES) for band in shrunk)
