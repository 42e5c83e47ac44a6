"""Showing any file as an 8-bit RGB picture, for a network that knows only photos."""

from dataclasses import replace

import numpy as np

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.rasters import Raster
from ssl_models.data.pixels.shares import fold_bands, mapping_of_all_bands
from ssl_models.data.pixels.stored_values import bands_without_opacity
from ssl_models.data.stretching import thinned

_WHITES = {"uint8": 255, "uint16": 65535, "float": 1}
"""The value that a viewer shows as white, in each type that viewers show."""
_MIN_SHARE_OF_WHITE = 0.25
"""A file whose values span less of the range from black to white would look nearly blank."""
_WHITE_TOLERANCE = 1.001


def as_picture(raster: Raster) -> np.ndarray:
    """Return (H, W, 3) bytes that show a file's content. Transparent parts become white.

    A file that a viewer shows well keeps its brightness. Any other is scaled by its own range.
    """
    if raster.kind == "uint8":
        raster = _bytes_as_shown(raster)
    mapping = mapping_of_all_bands(raster, ValueMap.folding())
    has_opacity = mapping.has_opacity
    if is_shown_well(raster, mapping):
        mapping = ValueMap.like_photos(mapping.bands, 0, _WHITES[raster.kind])
    colours = fold_bands(raster, replace(mapping, has_opacity=False))
    if has_opacity:
        opaque = 1 if raster.kind == "float" else np.iinfo(raster.kind).max
        opacity = np.nan_to_num(raster.values[..., -1:] / np.float32(opaque)).clip(0, 1)
        colours = 1 + (colours - 1) * opacity
    return (colours * 255 + 0.5).astype(np.uint8)


def is_shown_well(raster: Raster, scaled: ValueMap | None = None) -> bool:
    """Return whether the file uses enough of the range from its type's black to its white.

    Args:
        raster: The file's values.
        scaled: The mapping of all its bands by their own range, if that is already known.
    """
    if raster.kind == "uint8":
        return True
    if raster.kind not in _WHITES or len(bands_without_opacity(raster.bands, raster.has_opacity)) not in (1, 3):
        return False
    scaled = scaled or mapping_of_all_bands(raster, ValueMap.folding())
    white = _WHITES[raster.kind]
    is_above_black = min(scaled.low) >= 0
    colours = thinned(raster.values)[..., : len(scaled.bands)]
    is_constant = np.ptp(colours, axis=(0, 1)).max() == 0
    if is_constant:
        return bool(is_above_black and max(scaled.low) <= white)
    is_below_white = max(scaled.high) <= white * _WHITE_TOLERANCE
    widest_range = np.subtract(scaled.high, scaled.low).max()
    return bool(is_above_black and is_below_white and widest_range > _MIN_SHARE_OF_WHITE * white)


def _bytes_as_shown(raster: Raster) -> Raster:
    """Return a raster of bytes as a viewer takes it, which also shows the values that mark no data."""
    # An array does not say that a band is opacity.
    may_be_opacity = raster.bands == 4 and raster.values[..., -1].max() == 255
    return raster._replace(nodata=None, has_alpha=raster.has_alpha or may_be_opacity)
