"""A file's stored values as floats, with NaN for the pixels that have no data."""

import numpy as np

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.rasters import Raster
from ssl_models.data.stretching import thinned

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


def pixels_without_data(raster: Raster, mapping: ValueMap | None) -> np.ndarray:
    """Return the (H, W) pixels in which none of the bands that a network gets has data."""
    if mapping is None or mapping.folds_bands or raster.palette is not None:
        mapping = ValueMap.like_photos(bands_without_opacity(raster.bands, raster.has_opacity), 0, 1)
    has_opacity = mapping.has_opacity or (raster.has_opacity and raster.bands not in mapping.bands)
    return np.isnan(known_values(raster, mapping.bands, mapping.nodata, has_opacity)).all(2)


def thinned_known_values(raster: Raster, mapping: ValueMap) -> np.ndarray:
    """Return the `known_values` of the mapping's bands, at only as many pixels as statistics need."""
    small = raster._replace(values=thinned(raster.values))
    return known_values(small, mapping.bands, mapping.nodata, mapping.has_opacity)
