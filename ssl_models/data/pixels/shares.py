"""From one file's stored values to channels in 0..1. Nothing here depends on any other file."""

from dataclasses import replace

import numpy as np

from ssl_models.core.preprocessing import ANY_KIND, ValueMap
from ssl_models.data.formats.rasters import Raster, form
from ssl_models.data.pixels.stretching import (
    USUAL_MARKERS,
    neighbour_correlation,
    own_range,
    thinned,
    undeclared_marker,
)

LARGEST_VALUE = 1e30
"""Beyond it lie only the markers for no data, such as the lowest float."""
LEAST_CORRELATION = 0.1
"""Of neighbouring pixels, in a band that holds more than noise."""
_MARKERS_IN_ONE_FILE = [marker for marker in USUAL_MARKERS if marker < 0]
"""In a single file, the highest value of its type may as well be white."""
_OTHER_UNITS = 100
"""A file of another type whose values are so many times larger or smaller is in other units."""
_WHITES = {"uint8": 255, "uint16": 65535, "float": 1}
_LEAST_SHARE_OF_WHITE = 0.25
_PIXELS_FOR_NOISE = 1 << 14


def known_values(raster: Raster, bands: tuple[int, ...], nodata: float | None, has_opacity: bool) -> np.ndarray:
    """A copy of those bands, counted from 1, as floats with NaN where there are no data."""
    stored = raster.values if bands == _all_bands(raster.bands) else raster.values[..., np.subtract(bands, 1)]
    values = stored.astype(np.result_type(stored.dtype, np.float32), order="C")
    if raster.kind == "float":
        values[np.abs(values) > LARGEST_VALUE] = np.nan
    for marker in (raster.nodata, nodata):
        if marker is not None and abs(marker) <= LARGEST_VALUE:
            values[values == marker] = np.nan
    if has_opacity:
        values[raster.values[..., -1] == 0] = np.nan
    return values


def _all_bands(count: int) -> tuple[int, ...]:
    return tuple(range(1, count + 1))


def shares(raster: Raster, values: ValueMap) -> np.ndarray:
    """(H, W, channels) float32 in 0..1. Where there are no data, it holds the channel's mean."""
    return linear_shares(*for_one_file(raster, values))


def linear_shares(raster: Raster, values: ValueMap, channels: slice = slice(None)) -> np.ndarray:
    """As `shares`, of what `for_one_file` returns."""
    found = known_values(raster, values.bands[channels], values.nodata, values.has_opacity)
    low, high, mean = (np.array(x[channels], found.dtype) for x in (values.low, values.high, values.mean))
    np.copyto(found, mean, where=np.isnan(found))
    found -= low
    found /= high - low
    return found.clip(0, 1, out=found).astype(np.float32, copy=False)


def for_one_file(raster: Raster, values: ValueMap) -> tuple[Raster, ValueMap]:
    """Return the raster with the bands that `values` takes, and the plain linear mapping that this file gets."""
    if values.folds_bands:
        return Raster(_folded(raster, _of_each_band(raster, values))), ValueMap.like_photos((1, 2, 3), 0, 1)
    if not _has_its_bands(raster, values):
        raster = _as_grey_or_colour(raster, values.is_colour)
        values = replace(values, has_opacity=False)
    if values.scales_each_file or has_other_scale(raster, values):
        values = _scaled_to(raster, values)
    return raster, values


def misfit(raster: Raster, values: ValueMap) -> str | None:
    """Continue a sentence about a file that cannot be given the mapping's bands. Grey and colour can be converted."""
    if _has_its_bands(raster, values):
        return None
    if not values.stored_bands:
        return f"has {form(raster.kind, raster.bands)}, and band {max(values.bands)} is asked for"
    takes_pictures = values.bands == ((1, 2, 3) if values.is_colour else (1,))
    if raster.is_picture and takes_pictures and values.stored_bands - values.has_opacity == len(values.bands):
        return None
    return difference(raster, values)


def difference(raster: Raster, values: ValueMap) -> str:
    """Continue a sentence about a file, with its form and the one that the mapping was found for."""
    other = f"{values.example} has" if values.example else "the weights were trained on"
    found = form(raster.kind, raster.bands)
    known = form(values.kind, values.stored_bands)
    if raster.bits and values.bits:
        return f"has {found} with {raster.bits} bits, and {other} {known} with {values.bits} bits"
    return f"has {found}, and {other} {known}"


def is_foreign(raster: Raster, values: ValueMap) -> bool:
    """Whether the file differs in its bands or its scale from those that the mapping was found for."""
    return not _has_its_bands(raster, values) or (not values.scales_each_file and has_other_scale(raster, values))


def _has_its_bands(raster: Raster, values: ValueMap) -> bool:
    if values.stored_bands:
        return raster.bands == values.stored_bands
    return values.folds_bands or raster.bands >= max(values.bands)


def has_other_scale(raster: Raster, values: ValueMap) -> bool:
    """Whether the mapping's range would mean something else in this file, which has its bands."""
    if values.kind == ANY_KIND:
        return False
    if raster.bits and values.bits and raster.bits != values.bits:
        return True
    if raster.kind == values.kind:
        return False
    if "uint8" in (raster.kind, values.kind):
        return True
    level = np.nan_to_num(np.abs(_few_values(raster, values))).max()
    usual_level = np.abs([values.low, values.high]).max()
    return bool(level) and not 1 / _OTHER_UNITS < level / usual_level < _OTHER_UNITS


def _as_grey_or_colour(picture: Raster, is_colour: bool) -> Raster:
    colours = picture.values[..., : 3 if picture.is_colour else 1]
    if is_colour:
        return picture._replace(values=np.broadcast_to(colours, (*colours.shape[:2], 3)))
    return picture._replace(values=colours.mean(2, keepdims=True).astype(colours.dtype))


def _few_values(raster: Raster, values: ValueMap) -> np.ndarray:
    few = raster._replace(values=thinned(raster.values))
    return known_values(few, values.bands, values.nodata, values.has_opacity)


def _scaled_to(raster: Raster, values: ValueMap) -> ValueMap:
    """Return the mapping under which this file's own range fills the usual range of `values`."""
    few = _few_values(raster, values)
    nodata = undeclared_marker(few, _MARKERS_IN_ONE_FILE) if values.nodata is None else values.nodata
    darkest, brightest = own_range(np.where(few == nodata, np.nan, few), jointly=values.is_colour)
    start, end = np.array(values.usual_range)
    scale = (brightest - darkest) / (end - start)
    low = darkest + (values.low - start) * scale
    high = darkest + (values.high - start) * scale
    return replace(values.stretched_to(tuple(low), tuple(high)), nodata=nodata)


def _of_each_band(raster: Raster, values: ValueMap) -> ValueMap:
    """Return the linear mapping of all this file's bands, from one that folds them."""
    has_opacity = raster.has_opacity
    each = ValueMap.like_photos(_all_bands(raster.bands - has_opacity), values.low[0], values.high[0])
    each = replace(each, nodata=values.nodata, has_opacity=has_opacity, is_colour=values.is_colour and raster.is_colour)
    return _scaled_to(raster, each) if values.scales_each_file else each


def _folded(raster: Raster, values: ValueMap) -> np.ndarray:
    """Return (H, W, 3) shares. Bands 1, 4, 7 and so on make the first channel, as in timm's kernels for more bands.

    Of more than three bands, those of noise are left out. A channel that gets no band shows the mean of the others.
    """
    count = len(values.bands)
    kept = np.flatnonzero(_shows_something(raster, values)) if count > 3 else np.arange(count)
    sums = np.zeros((*raster.values.shape[:2], 3), np.float32)
    for band in kept.tolist():
        sums[..., band % 3] += linear_shares(raster, values, slice(band, band + 1))[..., 0]
    counts = np.bincount(kept % 3, minlength=3)
    sums /= np.maximum(counts, 1)
    sums[..., counts == 0] = sums[..., counts > 0].mean(2, keepdims=True)
    return sums


def _shows_something(raster: Raster, values: ValueMap) -> np.ndarray:
    """For each band. If none does, all count."""
    height, width = raster.values.shape[:2]
    if width == 1:
        return np.ones(len(values.bands), bool)
    rows = linear_shares(raster._replace(values=raster.values[:: 1 + height * width // _PIXELS_FOR_NOISE]), values)
    pairs = np.stack([rows[:, :-1], rows[:, 1:]], axis=2).reshape(-1, 2, len(values.bands))
    shows = neighbour_correlation(pairs) > LEAST_CORRELATION
    return shows | (not shows.any())


def as_picture(raster: Raster) -> np.ndarray:
    """Return (H, W, 3) bytes that show any file's content, for a network that knows 8-bit photos."""
    if raster.kind == "uint8":
        raster = _as_shown(raster)
    values = _of_each_band(raster, ValueMap.folding())
    if is_shown_well(raster, values):
        full = ValueMap.like_photos(values.bands, 0, _WHITES[raster.kind])
        values = replace(full, has_opacity=values.has_opacity)
    colours = _folded(raster, replace(values, has_opacity=False))
    if values.has_opacity:
        white = 1 if raster.kind == "float" else np.iinfo(raster.kind).max
        opacity = np.nan_to_num(raster.values[..., -1:] / np.float32(white)).clip(0, 1)
        colours = 1 + (colours - 1) * opacity
    return (colours * 255 + 0.5).astype(np.uint8)


def _as_shown(raster: Raster) -> Raster:
    """Bytes are shown as they are, also those that mark no data. An array does not say that a band is opacity."""
    may_be_opacity = raster.bands == 4 and raster.values[..., -1].max() == 255
    return raster._replace(nodata=None, has_alpha=raster.has_alpha or may_be_opacity)


def is_shown_well(raster: Raster, scaled: ValueMap | None = None) -> bool:
    """Whether it uses enough of the range from its type's black to its white. `scaled` saves finding its own range."""
    if raster.kind == "uint8":
        return True
    if raster.kind not in _WHITES or raster.bands - raster.has_opacity not in (1, 3):
        return False
    scaled = scaled or _of_each_band(raster, ValueMap.folding())
    white = _WHITES[raster.kind]
    low = min(scaled.low)
    high = max(scaled.high)
    spread = np.subtract(scaled.high, scaled.low).max()
    is_constant = np.ptp(thinned(raster.values)[..., : len(scaled.bands)], axis=(0, 1)).max() == 0
    if is_constant:
        return bool(low >= 0 and max(scaled.low) <= white)
    return bool(low >= 0 and high <= white * 1.001 and spread > _LEAST_SHARE_OF_WHITE * white)
