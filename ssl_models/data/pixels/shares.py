"""From one file's stored values to shares: channels in 0..1. Nothing here depends on any other file."""

from dataclasses import replace

import numpy as np

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.rasters import Raster
from ssl_models.data.pixels.misfits import has_bands_of, has_other_scale
from ssl_models.data.pixels.stored_values import bands_without_opacity, known_values, thinned_known_values
from ssl_models.data.stretching import (
    MIN_CORRELATION,
    USUAL_MARKERS,
    neighbour_correlation,
    robust_range,
    undeclared_marker,
)

_MARKERS_IN_ONE_FILE = [marker for marker in USUAL_MARKERS if marker < 0]
"""In a single file, the highest value of its type may as well be white."""
_PIXELS_FOR_NOISE = 2**14
"""About so many pixels tell a band of noise from one with a picture."""


def shares(raster: Raster, value_map: ValueMap) -> np.ndarray:
    """Return (H, W, channels) float32 in 0..1. Where there are no data, it holds the channel's mean."""
    raster, linear_mapping = for_one_file(raster, value_map)
    return linear_shares(raster, linear_mapping)


def for_one_file(raster: Raster, mapping: ValueMap) -> tuple[Raster, ValueMap]:
    """Return the raster with the bands that `mapping` takes, and the plain linear mapping that this file gets."""
    if mapping.folds_bands:
        folded = fold_bands(raster, mapping_of_all_bands(raster, mapping))
        return Raster(folded), ValueMap.like_photos((1, 2, 3), 0, 1)
    if not has_bands_of(raster, mapping):
        raster = _as_grey_or_colour(raster, mapping.is_colour)
        mapping = replace(mapping, has_opacity=False)
    if mapping.scales_each_file or has_other_scale(raster, mapping):
        mapping = _scaled_to_file(raster, mapping)
    if mapping.has_neighbours and raster.with_neighbours is not None:
        return Raster(raster.with_neighbours), replace(mapping, bands=(1, 2, 3))
    return raster, mapping


def linear_shares(raster: Raster, mapping: ValueMap, channels: slice = slice(None)) -> np.ndarray:
    """Return the `shares` of some channels, for a raster and a mapping that `for_one_file` has returned."""
    values = known_values(raster, mapping.bands[channels], mapping.nodata, mapping.has_opacity)
    low = np.array(mapping.low[channels], values.dtype)
    high = np.array(mapping.high[channels], values.dtype)
    mean = np.array(mapping.mean[channels], values.dtype)
    np.copyto(values, mean, where=np.isnan(values))
    values -= low
    values /= high - low
    return values.clip(0, 1, out=values).astype(np.float32, copy=False)


def mapping_of_all_bands(raster: Raster, folding: ValueMap) -> ValueMap:
    """Return the linear mapping of all this file's bands, from a mapping that folds them."""
    has_opacity = raster.has_opacity
    bands = bands_without_opacity(raster.bands, has_opacity)
    mapping = replace(
        ValueMap.like_photos(bands, folding.low[0], folding.high[0]),
        nodata=folding.nodata,
        has_opacity=has_opacity,
        is_colour=folding.is_colour and raster.is_colour,
    )
    return _scaled_to_file(raster, mapping) if folding.scales_each_file else mapping


def fold_bands(raster: Raster, mapping: ValueMap) -> np.ndarray:
    """Return (H, W, 3) shares that show all the bands of a linear mapping.

    The mean of bands 1, 4, 7 and so on makes the first channel, as in timm's kernels for more bands. Of more than three
    bands, those of noise are left out. A channel that gets no band shows the mean of the others.
    """
    band_count = len(mapping.bands)
    shown_bands = np.flatnonzero(_shows_something(raster, mapping)) if band_count > 3 else np.arange(band_count)
    channels = np.zeros((*raster.values.shape[:2], 3), np.float32)
    for band in shown_bands.tolist():
        channels[..., band % 3] += linear_shares(raster, mapping, slice(band, band + 1))[..., 0]
    bands_per_channel = np.bincount(shown_bands % 3, minlength=3)
    channels /= np.maximum(bands_per_channel, 1)
    has_bands = bands_per_channel > 0
    channels[..., ~has_bands] = channels[..., has_bands].mean(2, keepdims=True)
    return channels


def _as_grey_or_colour(picture: Raster, is_colour: bool) -> Raster:
    """Return a picture without its opacity, in three bands if `is_colour` and otherwise in one."""
    colour_bands = 3 if picture.is_colour else 1
    colours = picture.values[..., :colour_bands]
    if is_colour:
        return picture._replace(values=np.broadcast_to(colours, (*colours.shape[:2], 3)))
    return picture._replace(values=colours.mean(2, keepdims=True).astype(colours.dtype))


def _scaled_to_file(raster: Raster, mapping: ValueMap) -> ValueMap:
    """Return the mapping under which the range of this file, or of a slice's volume, fills `mapping.usual_range`."""
    nodata = mapping.nodata
    if raster.volume is None:
        values = thinned_known_values(raster, mapping)
        nodata = undeclared_marker(values, _MARKERS_IN_ONE_FILE) if nodata is None else nodata
        darkest, brightest = robust_range(np.where(values == nodata, np.nan, values), jointly=mapping.is_colour)
    else:
        darkest = np.array(raster.volume.low)
        brightest = np.array(raster.volume.high)
    usual_start, usual_end = np.array(mapping.usual_range)
    scale = (brightest - darkest) / (usual_end - usual_start)
    low = darkest + (mapping.low - usual_start) * scale
    high = darkest + (mapping.high - usual_start) * scale
    return replace(mapping.stretched_to(tuple(low), tuple(high)), nodata=nodata)


def _shows_something(raster: Raster, mapping: ValueMap) -> np.ndarray:
    """Return, for each band, whether it holds more than noise. If none does, all count."""
    all_bands = np.ones(len(mapping.bands), bool)
    height, width = raster.values.shape[:2]
    if width == 1:
        return all_bands
    row_step = 1 + height * width // _PIXELS_FOR_NOISE
    rows = linear_shares(raster._replace(values=raster.values[::row_step]), mapping)
    neighbours = np.stack([rows[:, :-1], rows[:, 1:]], axis=2).reshape(-1, 2, len(mapping.bands))
    has_picture = neighbour_correlation(neighbours) > MIN_CORRELATION
    return has_picture if has_picture.any() else all_bands
