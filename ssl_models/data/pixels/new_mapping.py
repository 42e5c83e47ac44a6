"""Finding a new mapping from samples of a data set: its bands, its marker for no data, and each channel's range."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import mode
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ANY_KIND, ValueMap
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.formats.rasters import form
from ssl_models.data.pixels.given_values import given_range, with_given_marker_and_colour
from ssl_models.data.pixels.misfits import misfit
from ssl_models.data.pixels.pixel_samples import FileSample
from ssl_models.data.pixels.scales import why_scales_differ, without_strays
from ssl_models.data.pixels.stored_values import bands_without_opacity, known_values
from ssl_models.data.stretching import NEAR, TAIL, undeclared_marker

log = logging.getLogger(__name__)

T = TypeVar("T")

_FAR = 4
"""How far beyond the tails a range may reach, in units of the distance between them. Colours reach only NEAR."""
_MIN_SHARE_WITH_OPACITY = 0.8
"""The last band is taken for opacity if it looks like that in this share of the files."""
_DIGITS_OF_RANGE = 5
"""Statistics keep so many digits below the first digit of their range's length."""


class _Statistics(NamedTuple):
    """One channel's range, mean and standard deviation, in stored units."""

    low: float
    high: float
    mean: float
    std: float


def find_mapping(samples: Sequence[FileSample], config: PixelsConfig) -> ValueMap:
    """Return the mapping that suits the sampled files. Whatever the flags give is taken from them."""
    typical = without_strays(samples, config.nodata)
    mapping = _choose_bands(typical, config)
    stored = np.concatenate(
        [known_values(sample.raster, mapping.bands, config.nodata, mapping.has_opacity)[:, 0] for sample in typical]
    )
    if config.nodata is None:
        mapping = replace(mapping, nodata=undeclared_marker(stored))
    margin = NEAR if mapping.is_colour or config.colour else _FAR
    mapping = with_given_marker_and_colour(mapping, config)

    # With --bands, a file may have any number of bands that includes those.
    band_counts_differ = any(sample.raster.bands != mapping.stored_bands for sample in samples)
    if config.bands and band_counts_differ and not mapping.has_opacity:
        mapping = replace(mapping, stored_bands=0)
    if any(misfit(sample.raster, mapping) for sample in samples):
        _refuse_different_bands(samples)

    if _should_scale_each_file(typical, config):
        return replace(mapping, scales_each_file=True)
    if config.value_range or config.scale_each_file is False:
        # The user has said that one range holds for all files, so it holds for every type among them.
        mapping = replace(mapping, kind=shared_value({sample.raster.kind for sample in samples}, ANY_KIND))
    else:
        mapping = replace(mapping, bits=shared_value({sample.raster.bits for sample in typical}, None))
    return _with_statistics(mapping, stored, config, margin)


def shared_value(distinct: set[T], otherwise: T) -> T:
    """Return the value that all files have, given the set of their values, or `otherwise` if they differ."""
    return next(iter(distinct)) if len(distinct) == 1 else otherwise


def _choose_bands(samples: Sequence[FileSample], config: PixelsConfig) -> ValueMap:
    """Return a mapping with the files' type and bands, which does not yet have their range."""
    rasters = [sample.raster for sample in samples]
    stored_bands = shared_value({raster.bands for raster in rasters}, 0)
    if not stored_bands and not config.bands:
        _refuse_different_bands(samples)
    looks_like_opacity = np.mean([raster.has_opacity for raster in rasters]) >= _MIN_SHARE_WITH_OPACITY
    is_last_band_asked_for = stored_bands in config.bands
    has_opacity = bool(stored_bands and looks_like_opacity and not is_last_band_asked_for)
    bands = config.bands or bands_without_opacity(stored_bands, has_opacity)
    return replace(
        ValueMap.like_photos(bands, 0, 1),
        kind=mode(raster.kind for raster in rasters),
        stored_bands=stored_bands,
        has_opacity=has_opacity,
        is_colour=bands == (1, 2, 3) and all(raster.is_colour for raster in rasters),
        is_for_volumes=any(raster.volume for raster in rasters),
        example=samples[0].name,
    )


def _refuse_different_bands(samples: Sequence[FileSample]) -> NoReturn:
    commonest_count = mode(sample.raster.bands for sample in samples)
    common = next(sample for sample in samples if sample.raster.bands == commonest_count)
    other = next(sample for sample in samples if sample.raster.bands != commonest_count)
    raise UserError(
        f"The files differ in their bands: {_describe_file(common)}, and {_describe_file(other)}. Choose --bands that "
        "all have, or leave one kind out with --exclude. For pages or frames, --as-photos takes the first of each file."
    )


def _describe_file(sample: FileSample) -> str:
    return f"{sample.name} has {form(sample.raster.kind, sample.raster.bands)}"


def _should_scale_each_file(samples: Sequence[FileSample], config: PixelsConfig) -> bool:
    """Return what the flags say or imply, else what the modality needs, else whether the files' scales differ."""
    if config.scale_each_file is not None:
        return config.scale_each_file
    if config.value_range or config.mean or config.std:
        return False
    by_modality = _scaling_by_modality(samples) if config.scales_by_modality else None
    if by_modality is not None:
        return by_modality
    commonest_count = mode(sample.raster.bands for sample in samples)
    comparable = [sample for sample in samples if sample.raster.bands == commonest_count]
    reason = why_scales_differ(comparable, config.nodata)
    if reason is None:
        return False
    log.info(f"The files are on different scales: {reason}. If that difference matters, add --no-scale-each-file.")
    return True


def _scaling_by_modality(samples: Sequence[FileSample]) -> bool | None:
    """Return whether each scan needs its own scale, and say why. Return None unless most files are scans."""
    rasters = [sample.raster for sample in samples]
    modality = mode(raster.modality for raster in rasters)
    if 2 * sum(raster.has_units for raster in rasters) > len(rasters):
        log.info(
            f"{modality} values have a fixed unit, so all files keep one mapping. --scale-each-file overrides that."
        )
        return False
    if 2 * sum(raster.lacks_units for raster in rasters) > len(rasters):
        reason = f"{modality} values have no fixed unit" if modality else "The values are not CT's Hounsfield units"
        whole = "volume" if any(raster.volume for raster in rasters) else "image"
        log.info(f"{reason}, so each {whole} is scaled by its own range. --no-scale-each-file overrides that.")
        return True
    return None


def _with_statistics(mapping: ValueMap, stored: np.ndarray, config: PixelsConfig, margin: float) -> ValueMap:
    """Return the mapping with the statistics of the (N, channels) `stored` values, within any --value-range."""
    ranges: list[tuple[float, float] | None] = [None] * len(mapping.bands)
    if config.value_range:
        lows, highs = given_range(config, len(mapping.bands))
        ranges = list(zip(lows, highs, strict=True))
    channels = []
    for column, value_range in zip(stored.T, ranges, strict=True):
        has_data = ~np.isnan(column) & (column != mapping.nodata)
        channels.append(_channel_statistics(column[has_data], value_range, margin))
    low, high, mean, std = zip(*channels, strict=True)
    return replace(mapping, low=low, high=high, mean=mean, std=std, is_window=bool(config.value_range))


def _channel_statistics(values: np.ndarray, value_range: tuple[float, float] | None, margin: float) -> _Statistics:
    """Return the statistics of one channel. A few extreme values move none of them.

    Args:
        values: (N,) its values where it has data.
        value_range: Its low and high end, if the user gave them.
        margin: How far beyond the tails a range that is found may reach, in units of the distance between them.
    """
    values = values.astype(np.float64) if len(values) else np.zeros(1)
    if value_range:
        low, high = value_range
        clipped = values.clip(low, high)
    else:
        low_tail, high_tail = np.quantile(values, [TAIL, 1 - TAIL])
        spread = high_tail - low_tail
        if not spread:  # Where nearly all values are the same, the rest is the signal.
            spread = np.ptp(values) / NEAR
        low = max(values.min(), low_tail - margin * spread)
        high = min(values.max(), high_tail + margin * spread)
        clipped = values.clip(low_tail - NEAR * spread, high_tail + NEAR * spread)
    if high <= low:  # Even a constant channel needs a range that can be divided by.
        high = low + max(abs(low), 1)

    # They are rounded so that they print short, and so that no rounding error shows.
    decimals = _DIGITS_OF_RANGE - int(np.floor(np.log10(high - low)))
    low, high, mean, std = (round(float(number), decimals) for number in (low, high, clipped.mean(), clipped.std()))
    return _Statistics(low, high, mean, std or high - low)
