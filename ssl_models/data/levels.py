"""From a file to what travels to the device: a photo's bytes, or the 15-bit levels that a `ValueMap` gives."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_models.data.decode import BrokenImage, decode, fitted_size, prepare
from ssl_models.data.rasters import NPY, Raster, form, is_dicom, is_tiff, read_raster
from ssl_models.preprocessing import ValueMap

TOP_LEVEL = 32767
"""The largest int16. torch can do little with uint16."""
LARGEST_VALUE = 1e30
"""Beyond it lie only the markers for no data, such as the lowest float."""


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


def decode_as(
    content: bytes, values: ValueMap | None, longest: int, exact: bool = False
) -> tuple[Decoded, tuple[int, int]]:
    """As `decode`. Without `values`, the file is read as a photo."""
    if values is None and not content.startswith(NPY) and not is_dicom(content):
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
    else:
        raster = read_raster(content)
    return from_raster(raster, values, longest), (raster.values.shape[1], raster.values.shape[0])


def from_raster(raster: Raster, values: ValueMap | None, longest: int) -> Decoded:
    if values is None:
        if not raster.is_photo:
            raise BrokenImage(f"it has {form(raster.kind, raster.bands)}, and 8-bit photos are expected")
        return prepare(Image.fromarray(raster.values[..., 0] if raster.bands == 1 else raster.values), longest)
    if problem := misfit(raster, values):
        raise BrokenImage(f"it {problem}")
    size = raster.values.shape[1], raster.values.shape[0]
    if max(size) <= longest:
        return Levels((shares(raster, values) * TOP_LEVEL + 0.5).astype(np.int16))
    bands = (Image.fromarray(shares(raster, values, slice(at, at + 1))[..., 0]) for at in range(len(values.bands)))
    small = [x.resize(fitted_size(size, longest), Image.Resampling.HAMMING, reducing_gap=3) for x in bands]
    return Levels((np.dstack(list(map(np.asarray, small))).clip(0, 1) * TOP_LEVEL + 0.5).astype(np.int16))


def misfit(raster: Raster, values: ValueMap) -> str | None:
    """Continues a sentence about the file. Trained weights take any type, unless only one of the two is 8-bit."""
    is_same_scale = (
        raster.kind == values.kind if values.example else (raster.kind == "uint8") == (values.kind == "uint8")
    )
    if is_same_scale and raster.bands == values.stored_bands:
        return None
    other = f"{values.example} has" if values.example else "the weights were trained on"
    return f"has {form(raster.kind, raster.bands)}, and {other} {form(values.kind, values.stored_bands)}"


def known_values(raster: Raster, bands: tuple[int, ...], nodata: float | None, has_opacity: bool) -> np.ndarray:
    """A copy of those bands, counted from 1, as floats with NaN where there are no data."""
    stored = raster.values if bands == tuple(range(1, raster.bands + 1)) else raster.values[..., np.subtract(bands, 1)]
    values = stored.astype(np.result_type(stored.dtype, np.float32), order="C")
    if raster.kind == "float":
        values[np.abs(values) > LARGEST_VALUE] = np.nan
    for marker in (raster.nodata, nodata):
        if marker is not None and abs(marker) <= LARGEST_VALUE:
            values[values == marker] = np.nan
    if has_opacity:
        values[raster.values[..., -1] == 0] = np.nan
    return values


def shares(raster: Raster, values: ValueMap, channels: slice = slice(None)) -> np.ndarray:
    """(H, W, channels) float32 in 0..1. Where there are no data, it holds the channel's mean."""
    found = known_values(raster, values.bands[channels], values.nodata, values.has_opacity)
    low, high, mean = (np.array(x[channels], found.dtype) for x in (values.low, values.high, values.mean))
    np.copyto(found, mean, where=np.isnan(found))
    found -= low
    found /= high - low
    return found.clip(0, 1, out=found).astype(np.float32, copy=False)
