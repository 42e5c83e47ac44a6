"""Whether one image file is a copy of another: the same whole picture, perhaps resized or encoded anew."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ssl_models.data.formats.photos import open_image
from ssl_models.data.formats.rasters import is_photo, read_raster
from ssl_models.data.pixels.levels import decode_as
from ssl_models.evaluation.duplicates.agreement import IMAGE_TOLERANCE, bands_agree, pictures_agree

LONGEST_COMPARED = 1600
"""Pictures are compared at up to this side, in pixels. The print on a whole page is still legible at this size."""
_SHORTEST_COMPARED = 16
"""A thumbnail with a shorter side would agree with too much."""
_LOSSLESS_FORMATS = ("PNG", "BMP", "DIB", "PPM", "QOI", "TGA", "PCX", "SGI", "TIFF")
_DECODER_ROUNDING = 2
"""Levels by which two decoders of one file may differ."""
_PALETTE_SIZE = 256
_LARGE_PALETTE = 128
"""A picture counts as a photo in a palette only if it has more colours than this, greys not counted."""
_PALETTE_ERROR = 6
"""The most levels by which a photo's own palette misses it on average."""
_STRETCH_QUANTILES = (0.001, 0.999)
"""Measurements at these quantiles become black and white."""


@dataclass(frozen=True)
class Picture:
    """What a file shows. It has either `photo` or `values`."""

    size: tuple[int, int]
    """The file's width and height."""
    photo: Image.Image | None = None
    """An 8-bit photo in RGB, which may be smaller than `size`."""
    values: np.ndarray | None = None
    """(H, W, bands) measurements as they are stored, for a file that is no 8-bit photo."""
    is_lossless: bool = True
    has_more_frames: bool = False
    """Whether the file is an animation or has several pages, of which this is only the first."""

    def preview(self) -> Image.Image:
        """Return the photo, or the mean of the bands in stretched greys."""
        if self.photo is not None:
            return self.photo
        assert self.values is not None
        greys = _finite(self.values.astype(np.float64)).mean(2)
        low, high = np.quantile(greys, _STRETCH_QUANTILES)
        return Image.fromarray(_stretch(greys, low, high).clip(0, 255).astype(np.uint8))


def read_picture(content: bytes, longest: int) -> Picture:
    """Decode a file's bytes. A photo may be shrunk to a side of `longest`. Raise `BrokenImage` if that fails."""
    is_lossless = True
    has_more_frames = False
    with suppress(Exception):  # Pillow raises many types, and does not know files of arrays.
        header = open_image(content)
        has_jpeg_inside = "jpeg" in str(header.info.get("compression"))
        is_lossless = header.format in _LOSSLESS_FORMATS and header.mode != "P" and not has_jpeg_inside
        # A phone's MPO file holds a photo and its by-products, such as a depth map.
        has_more_frames = header.format != "MPO" and getattr(header, "is_animated", False)

    if is_photo(content):
        photo, size = decode_as(content, None, longest, exact=longest == LONGEST_COMPARED)
        assert isinstance(photo, Image.Image)
        return Picture(size, photo=photo, is_lossless=is_lossless, has_more_frames=has_more_frames)

    values = read_raster(content).values
    height, width, band_count = values.shape
    # With several bands, the pages of a TIFF are those bands, and all of them have been read.
    return Picture((width, height), values=values, has_more_frames=has_more_frames and band_count <= 1)


def is_copy(copy: Picture, original: Picture) -> bool:
    """Return whether `copy` shows the same as `original`, which has other bytes and at least as many pixels.

    An animation, a file of several pages and a picture of one colour are copies only of files with the same bytes.
    """
    if copy.has_more_frames or original.has_more_frames:
        return False
    if copy.size != original.size and min(copy.size) < _SHORTEST_COMPARED:
        return False
    if copy.values is not None and original.values is not None:
        return _measurements_agree(copy.values, original.values)
    if copy.photo is None or original.photo is None:
        return False

    pixels = np.asarray(copy.photo)
    if _is_one_colour(pixels):
        return False
    if copy.size == original.size and copy.is_lossless and original.is_lossless:
        # Nothing has happened to either that could explain a difference.
        differences = np.abs(pixels.astype(np.int16) - np.asarray(original.photo))
        return bool(differences.max() <= _DECODER_ROUNDING)
    return _photos_agree(copy.photo, original.photo) or _agree_in_a_palette(copy.photo, original.photo)


def _photos_agree(copy: Image.Image, original: Image.Image) -> bool:
    """Return whether two photos agree at the smaller one's size, for any usual way of shrinking the original."""
    size = (min(copy.width, original.width), min(copy.height, original.height))
    copy = copy.resize(size, Image.Resampling.BICUBIC)
    return any(pictures_agree(shrunk, copy, IMAGE_TOLERANCE) for shrunk in _shrunk_versions(original, size))


def _agree_in_a_palette(first: Image.Image, second: Image.Image) -> bool:
    """Return whether one photo is the other, reduced to a palette.

    A palette, as in a GIF, misses a photo's rare colours by far. So the other photo is given the same palette.
    """
    for reduced, full in ((first, second), (second, first)):
        counted_colours = reduced.getcolors(_PALETTE_SIZE) or []
        colours = np.array([colour for _, colour in counted_colours], np.uint8).reshape(-1, 3)
        non_grey_count = np.count_nonzero(np.ptp(colours, axis=1))
        if non_grey_count > _LARGE_PALETTE and reduced.size == full.size and full.getcolors(_PALETTE_SIZE) is None:
            palette = Image.new("P", (1, 1))
            palette.putpalette(colours.tobytes())
            quantized = full.quantize(palette=palette, dither=Image.Dither.NONE).convert("RGB")
            palette_error = np.abs(np.asarray(quantized, np.int16) - np.asarray(full)).mean()
            return palette_error < _PALETTE_ERROR and _photos_agree(reduced, quantized)
    return False


def _shrunk_versions(picture: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """Yield the picture at `size` as programs shrink it: with antialiasing, and by two kinds of plain sampling.

    Each kind of sampling leaves patterns of its own.
    """
    yield picture.resize(size, Image.Resampling.BICUBIC)
    if picture.size != size:
        yield picture.transform(size, Image.Transform.EXTENT, (0, 0, *picture.size), Image.Resampling.BILINEAR)
        yield picture.resize(size, Image.Resampling.NEAREST)


def _measurements_agree(copy: np.ndarray, original: np.ndarray) -> bool:
    """Return whether two (H, W, bands) arrays agree. They are never stored with loss, so at one size they are equal."""
    band_count = copy.shape[2]
    if band_count != original.shape[2] or _is_one_colour(copy):
        return False
    if copy.shape == original.shape:
        return np.array_equal(copy, original, equal_nan=True)
    return all(_is_shrunk_band(copy[..., band], original[..., band]) for band in range(band_count))


def _is_shrunk_band(copy: np.ndarray, original: np.ndarray) -> bool:
    """Return whether one (H, W) band is a smaller version of another. Both are put on the original's scale."""
    copy = _finite(copy.astype(np.float32))
    original = _finite(original.astype(np.float32))
    low, high = np.quantile(original, _STRETCH_QUANTILES)
    copy_levels = _stretch(copy, low, high).astype(np.float32)
    original_levels = _stretch(original, low, high).astype(np.float32)
    height, width = copy.shape
    versions = _shrunk_versions(Image.fromarray(original_levels), (width, height))
    return any(bands_agree(np.asarray(shrunk), copy_levels, IMAGE_TOLERANCE) for shrunk in versions)


def _is_one_colour(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[0, 0]).all())


def _finite(values: np.ndarray) -> np.ndarray:
    """Return the values with 0 in place of each NaN and infinity."""
    return np.nan_to_num(values, posinf=0, neginf=0)


def _stretch(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, without clipping."""
    return 255 * (values - low) / (high - low or 1)
