"""What the flags for pixel values ask for, whatever the data hold."""

from dataclasses import replace
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import AS_A_VIEWER, Preprocessing, ValueMap
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.formats.rasters import form


def given_range(config: PixelsConfig, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's low end and each one's high end."""
    ends = _for_each_channel(config.value_range, "value_range", channels, each=2)
    return ends[::2], ends[1::2]


def _for_each_channel(given: tuple[float, ...], name: str, channels: int, each: int = 1) -> tuple[float, ...]:
    if len(given) not in (each, each * channels):
        raise UserError(
            f"{flag(name)} has {len(given)} values. Give {each} for all channels, or for each of {channels}."
        )
    return given * (each * channels // len(given))


def with_given_settings(values: ValueMap, config: PixelsConfig) -> ValueMap:
    """Return a mapping that was stored or fixed, as the flags for its scale, its marker and its colours change it."""
    if config.value_range:
        values = replace(values.stretched_to(*given_range(config, len(values.bands))), scales_each_file=False)
    if config.scale_each_file:
        values = replace(values, scales_each_file=True)
    elif config.scale_each_file is False and values.scales_each_file:
        raise UserError("--no-scale-each-file needs the range that all files share here. Give it as --value-range.")
    return with_given_marker_and_colour(values, config)


def with_given_marker_and_colour(values: ValueMap, config: PixelsConfig) -> ValueMap:
    if config.colour and len(values.bands) != 3:
        raise UserError(
            f"--colour needs three bands, and there are {len(values.bands)}. Give red, green and blue as --bands."
        )
    return replace(
        values,
        nodata=values.nodata if config.nodata is None else config.nodata,
        is_colour=values.is_colour if config.colour is None else config.colour,
    )


def with_given_reading(usual: Preprocessing, config: PixelsConfig) -> Preprocessing:
    """Return it with --as-photos, if that is given."""
    if not config.as_photos:
        return usual
    if usual.values:
        taken = form(usual.values.kind, usual.values.stored_bands)
        raise UserError(f"The weights take {taken}. Leave out --as-photos.")
    return replace(usual, as_photos=True, as_a_viewer=True)


def with_given_statistics(fitted: Preprocessing, usual: Preprocessing, config: PixelsConfig) -> Preprocessing:
    """Return `fitted`, which was made from `usual`, with --mean and --std.

    Values within 0..1 are shares of the range, unless the range is so short that they can be meant as stored.
    """
    values = fitted.values or AS_A_VIEWER
    low = np.array(values.low)
    span = np.subtract(values.high, values.low)
    if all(0 <= x <= 1 for x in config.mean + config.std) and span.max() > 2:
        low, span = np.zeros_like(low), np.ones_like(span)
    elif values.scales_each_file and not all(0 <= x <= 1 for x in config.mean + config.std):
        raise UserError("--mean and --std in stored units need a range that all files share. Add --value-range.")
    changes: dict[str, Any] = {}
    for name, given, origin in (("mean", config.mean, low), ("std", config.std, 0)):
        if given:
            changes[name] = tuple(((_for_each_channel(given, name, len(span)) - np.array(origin)) / span).tolist())
    fitted = replace(fitted, **changes)
    if usual.face_name and (fitted.values, fitted.mean, fitted.std) != (None, usual.mean, usual.std):
        raise UserError(f"The preprocessing {usual.face_name} is for 8-bit photos, with its own --mean and --std.")
    return fitted
