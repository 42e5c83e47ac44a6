"""From a file to what travels to the device: a photo's bytes, or the 15-bit levels that a `ValueMap` gives."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_models.core.preprocessing import AS_A_VIEWER, ValueMap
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
from ssl_models.data.pixels.shares import as_picture, for_one_file, linear_shares, misfit

TOP_LEVEL = 32767
"""The largest int16. torch can do little with uint16."""


@dataclass(frozen=True)
class Levels:
    """It has what the readers ask of a Pillow image."""

    values: np.ndarray
    """(H, W, channels) int16."""

    @property
    def height(self) -> int:
        return self.values.shape[0]

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def crop(self, box: tuple[int, int, int, int]) -> "Levels":
        return Levels(self.values[box[1] : box[3], box[0] : box[2]])

    def tobytes(self) -> bytes:
        return self.values.tobytes()


Decoded: TypeAlias = Image.Image | Levels


def array_of(image: Decoded) -> np.ndarray:
    return image.values if isinstance(image, Levels) else np.array(image)


def in_0_to_255(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes or levels as contiguous floats on the one scale that the views work in."""
    floats = pixels.to(dtype, memory_format=torch.contiguous_format)
    return floats * (255 / TOP_LEVEL) if pixels.dtype == torch.int16 else floats


def gives_levels(values: ValueMap | None) -> bool:
    """Whether files that are read so become `Levels`, and not 8-bit RGB."""
    return values not in (None, AS_A_VIEWER)


def decode_as(
    content: bytes, values: ValueMap | None, longest: int, exact: bool = False
) -> tuple[Decoded, tuple[int, int]]:
    """As `decode`. Without `values`, any file becomes a photo that keeps its content."""
    is_viewed = values == AS_A_VIEWER or (values is None and is_photo(content))
    if is_viewed and not content.startswith(NPY) and not is_dicom(content):
        try:
            return decode(content, longest, exact)
        except BrokenImage as error:
            if not is_tiff(content):
                raise
            raster = None
            with suppress(BrokenImage):  # tifffile knows more layouts and compressions.
                raster = read_raster(content)
            if raster is None:
                raise error from None
            if values is None:
                require_plain_colours(raster)
    else:
        raster = read_raster(content, first_colour_frame=values == AS_A_VIEWER)
    return from_raster(raster, values, longest), (raster.values.shape[1], raster.values.shape[0])


def from_raster(raster: Raster, values: ValueMap | None, longest: int) -> Decoded:
    raster = raster.in_colours()
    if values is None or not gives_levels(values):
        if raster.is_photo:
            return prepare(Image.fromarray(raster.values[..., 0] if raster.bands == 1 else raster.values), longest)
        if values is None:
            return prepare(Image.fromarray(as_picture(raster)), longest)
        raise BrokenImage(f"it has {form(raster.kind, raster.bands)}, which no viewer shows; give --scale-each-file")
    if problem := misfit(raster, values):
        raise BrokenImage(f"it {problem}")
    raster, values = for_one_file(raster, values)
    size = raster.values.shape[1], raster.values.shape[0]
    if max(size) <= longest:
        return Levels((linear_shares(raster, values) * TOP_LEVEL + 0.5).astype(np.int16))
    bands = (linear_shares(raster, values, slice(at, at + 1))[..., 0] for at in range(len(values.bands)))
    small_size = fitted_size(size, longest)
    small = [Image.fromarray(band).resize(small_size, Image.Resampling.HAMMING, reducing_gap=3) for band in bands]
    return Levels((np.dstack(list(map(np.asarray, small))).clip(0, 1) * TOP_LEVEL + 0.5).astype(np.int16))
