"""Which of a file's many bands are red, green and blue."""

import re

from ssl_models.data.formats.rasters import Raster

_COLOUR_NAMES = (("red", "green", "blue"), ("r", "g", "b"), ("b4", "b3", "b2"))
"""The last are the names of Sentinel-2 and of Landsat 8 and 9."""
_BANDS_OF_SENTINEL_2 = (12, 13)
_TRUE_COLOUR_OF_SENTINEL_2 = (4, 3, 2)
_NUMBERED_NAME = re.compile(r"(?:\w+_)?b0*(\d+)")
"""Such as b04 and sr_b4."""


def true_colour_bands(raster: Raster) -> tuple[int, ...]:
    """Return the numbers of the red, the green and the blue band, counted from 1, or nothing if they are unknown."""
    names = [_plain(name) for name in raster.band_names]
    for colours in _COLOUR_NAMES:
        if all(names.count(colour) == 1 for colour in colours):
            return tuple(names.index(colour) + 1 for colour in colours)
    if raster.is_colour:
        return (1, 2, 3)
    if not names and raster.bands in _BANDS_OF_SENTINEL_2 and raster.kind in ("uint16", "int16"):
        return _TRUE_COLOUR_OF_SENTINEL_2
    return ()


def _plain(name: str) -> str:
    name = name.strip().casefold()
    numbered = _NUMBERED_NAME.fullmatch(name)
    return f"b{numbered[1]}" if numbered else name
