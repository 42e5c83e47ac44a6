"""From a file to what travels to the device: a photo's bytes, or the 15-bit levels that a `ValueMap` gives."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_models.core.preprocessing import AS_A_VIEWER, ValueMap
from ssl_models.data.formats import slices
from ssl_models.data.formats.photos import BrokenImage, decode, fitted_size, prepare
from ssl_models.data.formats.rasters import (
    NPY,
    Raster,
    form,
    is_dicom,
    is_photo,
    is_tiff,
    read_raster,
    require_plain_colours,
)
from ssl_models.data.pixels.misfits import misfit
from ssl_models.data.pixels.pictures import as_picture
from ssl_models.data.pixels.shares import for_one_file, linear_shares

TOP_LEVEL = 32767
"""The level of a share of 1. It is the largest int16, since torch can do little with uint16."""


@dataclass(frozen=True)
class Levels:
    """A decoded image of any number of channels. It has the members that the readers use of a Pillow image."""

    values: np.ndarray
    """(H, W, channels) int16, from 0 to TOP_LEVEL."""

    @property
    def height(self) -> int:
        return self.values.shape[0]

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def crop(self, box: tuple[int, int, int, int]) -> "Levels":
        """Return the part within the left, top, right and bottom edge."""
        left, top, right, bottom = box
        return Levels(self.values[top:bottom, left:right])

    def tobytes(self) -> bytes:
        """Return the values' bytes, row after row."""
        return self.values.tobytes()


Decoded: TypeAlias = Image.Image | Levels


def decode_as(
    content: bytes, value_map: ValueMap | None, longest: int, exact: bool = False
) -> tuple[Decoded, tuple[int, int]]:
    """Return a file's image, and its width and height before it was shrunk, or raise `BrokenImage`.

    Args:
        content: The file's bytes.
        values: How stored values become channels. With None, any file becomes a photo that keeps its content.
        longest: An image with a longer side is shrunk.
        exact: Do not decode a large JPEG at a fraction of its size.
    """
    as_a_viewer = value_map == AS_A_VIEWER
    is_shown_as_stored = as_a_viewer or (value_map is None and is_photo(content))
    if is_shown_as_stored and not content.startswith((NPY, slices.SIGNATURE)) and not is_dicom(content):
        try:
            return decode(content, longest, exact)
        except BrokenImage as pillows_error:
            if not is_tiff(content):
                raise
            raster = _read_unusual_tiff(content, pillows_error)
            if value_map is None:
                require_plain_colours(raster)
    else:
        raster = read_raster(content, first_colour_frame=as_a_viewer)
    return from_raster(raster, value_map, longest), _width_and_height(raster)


def from_raster(raster: Raster, value_map: ValueMap | None, longest: int) -> Decoded:
    """Return the image that `decode_as` gives for a file with these stored values."""
    raster = raster.in_colours()
    if value_map is not None and gives_levels(value_map):
        return _as_levels(raster, value_map, longest)
    if raster.is_photo:
        pixels = raster.values[..., 0] if raster.bands == 1 else raster.values
    elif value_map is None:
        pixels = as_picture(raster)
    else:
        raise BrokenImage(f"it has {form(raster.kind, raster.bands)}, which no viewer shows; give --scale-each-file")
    return prepare(Image.fromarray(pixels), longest)


def gives_levels(value_map: ValueMap | None) -> bool:
    """Return whether files that are decoded by this mapping become `Levels`, and not 8-bit RGB."""
    return value_map not in (None, AS_A_VIEWER)


def array_of(image: Decoded) -> np.ndarray:
    """Return a decoded image's (H, W, channels) bytes or levels."""
    return image.values if isinstance(image, Levels) else np.array(image)


def in_0_to_255(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Return bytes or levels as contiguous floats, on the one scale that the views work in."""
    floats = pixels.to(dtype, memory_format=torch.contiguous_format)
    return floats * (255 / TOP_LEVEL) if pixels.dtype == torch.int16 else floats


def _read_unusual_tiff(content: bytes, pillows_error: BrokenImage) -> Raster:
    """Read a TIFF with tifffile, which knows more layouts and compressions. If it fails too, raise Pillow's error."""
    with suppress(BrokenImage):
        return read_raster(content)
    raise pillows_error from None


def _as_levels(raster: Raster, mapping: ValueMap, longest: int) -> Levels:
    problem = misfit(raster, mapping)
    if problem:
        raise BrokenImage(f"it {problem}")
    raster, mapping = for_one_file(raster, mapping)
    size = _width_and_height(raster)
    if max(size) <= longest:
        shares = linear_shares(raster, mapping)
    else:
        shares = _shrunk_shares(raster, mapping, fitted_size(size, longest))
    return Levels((shares * TOP_LEVEL + 0.5).astype(np.int16))


def _shrunk_shares(raster: Raster, mapping: ValueMap, size: tuple[int, int]) -> np.ndarray:
    """Return the shares at this width and height. Only one channel at a time is held as floats at its full size."""
    channels = []
    for channel in range(len(mapping.bands)):
        full_size = Image.fromarray(linear_shares(raster, mapping, slice(channel, channel + 1))[..., 0])
        channels.append(np.asarray(full_size.resize(size, Image.Resampling.HAMMING, reducing_gap=3)))
    return np.dstack(channels).clip(0, 1)


def _width_and_height(raster: Raster) -> tuple[int, int]:
    height, width = raster.values.shape[:2]
    return width, height
