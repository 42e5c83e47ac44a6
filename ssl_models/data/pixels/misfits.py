"""Whether a file has the bands and the scale that a mapping was made for, and the words for how it differs."""

import numpy as np

from ssl_models.core.preprocessing import ANY_KIND, ValueMap
from ssl_models.data.formats.rasters import Raster, form
from ssl_models.data.pixels.stored_values import bands_without_opacity, thinned_known_values

_OTHER_UNITS = 100
"""A file of another type whose values are so many times larger or smaller is in other units."""


def has_bands_of(raster: Raster, mapping: ValueMap) -> bool:
    """Return whether the mapping can take its bands from the file as it is."""
    if mapping.stored_bands:
        return raster.bands == mapping.stored_bands
    return mapping.folds_bands or raster.bands >= max(mapping.bands)


def has_other_scale(raster: Raster, mapping: ValueMap) -> bool:
    """Return whether the mapping's range would mean something else in this file, which has its bands."""
    if mapping.kind == ANY_KIND:
        return False
    if raster.bits and mapping.bits and raster.bits != mapping.bits:
        return True
    if raster.kind == mapping.kind:
        return False
    if "uint8" in (raster.kind, mapping.kind):
        return True
    file_magnitude = np.nan_to_num(np.abs(thinned_known_values(raster, mapping))).max()
    if not file_magnitude:
        return False
    mapping_magnitude = np.abs([mapping.low, mapping.high]).max()
    return not 1 / _OTHER_UNITS < file_magnitude / mapping_magnitude < _OTHER_UNITS


def is_foreign(raster: Raster, mapping: ValueMap) -> bool:
    """Return whether the file differs in its bands or its scale from those that the mapping was found for."""
    if not has_bands_of(raster, mapping):
        return True
    return not mapping.scales_each_file and has_other_scale(raster, mapping)


def misfit(raster: Raster, mapping: ValueMap) -> str | None:
    """Return why the file cannot be given the mapping's bands, in words that follow its name, or None if it can.

    A grey picture can be converted to colour, and one in colour to grey.
    """
    if has_bands_of(raster, mapping):
        return None
    if not mapping.stored_bands:
        return f"has {form(raster.kind, raster.bands)}, and band {max(mapping.bands)} is asked for"
    picture_bands = (1, 2, 3) if mapping.is_colour else (1,)
    stored_bands = bands_without_opacity(mapping.stored_bands, mapping.has_opacity)
    is_for_whole_pictures = mapping.bands == picture_bands and stored_bands == picture_bands
    if raster.is_picture and is_for_whole_pictures:
        return None
    return difference(raster, mapping)


def difference(raster: Raster, mapping: ValueMap) -> str:
    """Return the file's form and the one that the mapping was found for, in words that follow the file's name."""
    file_form = form(raster.kind, raster.bands)
    mapping_form = form(mapping.kind, mapping.stored_bands)
    if raster.bits and mapping.bits:
        file_form += f" with {raster.bits} bits"
        mapping_form += f" with {mapping.bits} bits"
    origin = f"{mapping.example} has" if mapping.example else "the weights were trained on"
    return f"has {file_form}, and {origin} {mapping_form}"
