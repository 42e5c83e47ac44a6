"""A file's stored values as floats, with NaN for the pixels that have no data."""

import numpy as np

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.rasters import Raster
from ssl_models.data.pixels.stretching import thinned

LARGEST_VALUE = 1e30
"""Beyond it lie only the markers for no data, such as the lowest float."""


def first_bands(count: int) -> tuple[int, ...]:
    """Return the numbers of the first `count` bands. They count from 1."""
    return tuple(range(1, count + 1))


def bands_without_opacity(stored_bands: int, has_opacity: bool) -> tuple[int, ...]:
    """Return the numbers of all of a file's bands, but for the last one if that is opacity."""
    return first_bands(stored_bands - 1 if has_opacity else stored_bands)


def known_values(raster: Raster, bands: tuple[int, ...], nodata: float | None, has_opacity: bool) -> np.ndarray:
    """Return an (H, W, bands) copy of some bands as floats, with NaN where there are no data.

    Args:
        raster: The file's values.
        bands: Which of its bands, counted from 1.
        nodata: A marker for no data, beside the one that the file declares.
        has_opacity: Whether a 0 in the file's last band marks no data too.
    """
    stored = raster.values
    if bands != first_bands(raster.bands):
        stored = stored[..., np.subtract(bands, 1)]
    values = stored.astype(np.result_type(stored.dtype, np.float32), order="C")
    if raster.kind == "float":
        values[np.abs(values) > LARGEST_VALUE] = np.nan
    for marker in (raster.nodata, nodata):
        if marker is not None and abs(marker) <= LARGEST_VALUE:
            values[values == marker] = np.nan
    if has_opacity:
        values[raster.values[..., -1] == 0] = np.nan
    return values


def thinned_known_values(raster: Raster, mapping: ValueMap) -> np.ndarray:
    """Return the `known_values` of the mapping's bands, at only as many pixels as statistics need."""
    small = raster._replace(values=thinned(raster.values))
    return known_values(small, mapping.bands, mapping.nodata, mapping.has_opacity)
