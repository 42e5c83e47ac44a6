"""Finding, from a fixed sample of a data set, how its stored values should become a network's input."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import mode
from typing import Any

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ANY_KIND, Preprocessing, ValueMap
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.formats.rasters import form
from ssl_models.data.images import Images
from ssl_models.data.pixels.channel_report import refuse_foreign_files, refuse_unknown_reading, report_input
from ssl_models.data.pixels.given_values import (
    given_range,
    with_given_marker_and_colour,
    with_given_reading,
    with_given_settings,
    with_given_statistics,
)
from ssl_models.data.pixels.pixel_samples import (
    Seen,
    has_more_than_photos,
    is_readable_as_photo,
    sample_photos,
    sample_values,
)
from ssl_models.data.pixels.scales import why_scales_differ, without_strays
from ssl_models.data.pixels.shares import LEAST_CORRELATION, known_values, misfit, shares
from ssl_models.data.pixels.stretching import NEAR, TAIL, neighbour_correlation, undeclared_marker

log = logging.getLogger(__name__)

_FAR = 4
"""How far beyond the tails a range may reach, in units of the distance between them."""
_MOSTLY = 0.8


def fit_to_data(
    usual: Preprocessing,
    images: Images,
    config: PixelsConfig,
    *,
    drops_noise: bool = False,
    shows_channels: bool = True,
    has_begun: bool = False,
) -> Preprocessing:
    """Return `usual`, which the weights know or a new network would take, for these images. All processes call it.

    Args:
        usual: The preprocessing without regard to the images.
        images: Those that the network learns from.
        config: The flags.
        drops_noise: Unset --bands leave out those without a picture, which RGB weights cannot learn to ignore.
        shows_channels: Print a line for each channel.
        has_begun: A run is continued, and keeps its mapping even if that clips much.
    """
    start = with_given_reading(usual, config)

    def survey() -> dict[str, Any]:
        is_asked = bool(start.values or config.maps_values)
        is_needed = is_asked or (not start.as_a_viewer and has_more_than_photos(images))
        seen = list(sample_values(images)) if is_needed else []
        if seen and (is_asked or not _are_read_as_photos(seen, images, start.as_photos)):
            fitted = start.taking(_mapping(seen, start.values, config, drops_noise))
        else:
            fitted = start
            seen = [] if start.values else list(sample_photos(images.read_as(start.reading)))
        fitted = with_given_statistics(fitted, usual, config)
        report_input(seen, fitted, config, shows_channels, refuses=not has_begun)
        return {"fitted": fitted.to_json(), "example": fitted.values and fitted.values.example}

    found = on_main(survey)
    fitted = Preprocessing.from_json(found["fitted"])
    return replace(fitted, values=fitted.values and replace(fitted.values, example=found["example"]))


def _are_read_as_photos(seen: Sequence[Seen], images: Images, trained_as_photos: bool) -> bool:
    is_mixed = len({(sample.raster.kind, sample.raster.bands) for sample in seen}) > 1
    are_mostly_photos = 2 * sum(sample.is_photo for sample in seen) > len(seen)
    are_grey_and_colour = len({sample.raster.bands for sample in without_strays(seen, None)}) > 1 and all(
        sample.raster.is_picture for sample in seen
    )
    if are_mostly_photos or are_grey_and_colour or (is_mixed and all(sample.is_viewable for sample in seen)):
        other = next((sample for sample in seen if not sample.is_viewable), None)
        if other is not None:
            log.info(f"All files are read as photos. One such as {other.name} is scaled by its own range for that.")
        return True
    if trained_as_photos:
        refuse_unknown_reading(seen, images)
    return trained_as_photos and is_readable_as_photo(images)


def _mapping(seen: Sequence[Seen], known: ValueMap | None, config: PixelsConfig, drops_noise: bool) -> ValueMap:
    if config.bands:
        narrowest = min(without_strays(seen, config.nodata), key=lambda sample: sample.raster.bands)
        if max(config.bands) > narrowest.raster.bands:
            raise UserError(
                f"--bands names band {max(config.bands)}, and {narrowest.name} has {narrowest.raster.bands}. They "
                "count from 1."
            )
    if known and config.bands in ((), known.bands):
        return _known_mapping(seen, known, config)
    found = _found_mapping(seen, config)
    is_free = not (known or config.bands or config.value_range[2:] or config.mean[1:] or config.std[1:])
    bands = _with_a_picture(seen, found) if drops_noise and is_free else ()
    if not bands:
        return found
    log.info("Bands that hold only noise or a constant are left out for these RGB weights; --bands overrides.")
    return _found_mapping(seen, replace(config, bands=bands))


def _known_mapping(seen: Sequence[Seen], known: ValueMap, config: PixelsConfig) -> ValueMap:
    values = replace(known, example="")
    if config.bands:
        values = replace(values, stored_bands=_common({sample.raster.bands for sample in seen}, 0))
    if config.value_range:
        values = replace(values, kind=_common({sample.raster.kind for sample in seen}, ANY_KIND), bits=None)
    values = with_given_settings(values, config)
    refuse_foreign_files(seen, values)
    return values


def _common(found: set[Any], otherwise: Any) -> Any:
    """Return the value that all files have, if there is one."""
    return next(iter(found)) if len(found) == 1 else otherwise


def _found_mapping(everything: Sequence[Seen], config: PixelsConfig) -> ValueMap:
    seen = without_strays(everything, config.nodata)
    rasters = [sample.raster for sample in seen]
    stored_bands = _common({raster.bands for raster in rasters}, 0)
    if not stored_bands and not config.bands:
        _refuse_other_bands(seen)
    is_mostly_opaque = np.mean([raster.has_opacity for raster in rasters]) >= _MOSTLY
    has_opacity = bool(stored_bands and is_mostly_opaque and stored_bands not in config.bands)
    bands = config.bands or tuple(range(1, stored_bands + 1 - has_opacity))
    is_colour = bands == (1, 2, 3) and all(raster.is_colour for raster in rasters)
    stored = np.concatenate([known_values(raster, bands, config.nodata, has_opacity)[:, 0] for raster in rasters])
    nodata = undeclared_marker(stored) if config.nodata is None else config.nodata
    values = replace(
        ValueMap.like_photos(bands, 0, 1),
        kind=mode(raster.kind for raster in rasters),
        stored_bands=stored_bands,
        nodata=nodata,
        has_opacity=has_opacity,
        is_colour=is_colour,
        example=seen[0].name,
    )
    values = with_given_marker_and_colour(values, config)
    if config.bands and any(sample.raster.bands != stored_bands for sample in everything) and not has_opacity:
        values = replace(values, stored_bands=0)
    if any(misfit(sample.raster, values) for sample in everything):
        _refuse_other_bands(everything)
    if _scales_each_file(seen, config):
        return replace(values, scales_each_file=True)

    if config.value_range or config.scale_each_file is False:
        values = replace(values, kind=_common({sample.raster.kind for sample in everything}, ANY_KIND))
    else:
        values = replace(values, bits=_common({raster.bits for raster in rasters}, None))
    ranges = zip(*given_range(config, len(bands)), strict=True) if config.value_range else [None] * len(bands)
    margin = NEAR if is_colour or config.colour else _FAR
    channels = [
        _statistics(column[~np.isnan(column) & (column != nodata)], given, margin)
        for column, given in zip(stored.T, ranges, strict=True)
    ]
    low, high, mean, std = zip(*channels, strict=True)
    return replace(values, low=low, high=high, mean=mean, std=std)


def _refuse_other_bands(seen: Sequence[Seen]) -> None:
    usual_count = mode(sample.raster.bands for sample in seen)
    usual = next(sample for sample in seen if sample.raster.bands == usual_count)
    other = next(sample for sample in seen if sample.raster.bands != usual_count)
    first, second = (f"{sample.name} has {form(sample.raster.kind, sample.raster.bands)}" for sample in (usual, other))
    raise UserError(
        f"The files differ in their bands: {first}, and {second}. Choose --bands that all have, or leave one kind out "
        "with --exclude. For pages or frames, --as-photos takes the first of each file."
    )


def _scales_each_file(seen: Sequence[Seen], config: PixelsConfig) -> bool:
    if config.scale_each_file is not None:
        return config.scale_each_file
    if config.value_range or config.mean or config.std:
        return False
    usual_count = mode(sample.raster.bands for sample in seen)
    reason = why_scales_differ([sample for sample in seen if sample.raster.bands == usual_count], config.nodata)
    if reason is not None:
        log.info(f"The files are on different scales: {reason}. If that difference matters, add --no-scale-each-file.")
    return reason is not None


def _with_a_picture(seen: Sequence[Seen], values: ValueMap) -> tuple[int, ...]:
    """Of more than three bands, those in which neighbouring pixels are related; none if that is so in all."""
    if len(values.bands) <= 3:
        return ()
    pairs = np.concatenate([shares(sample.raster, values) for sample in seen])
    is_picture = neighbour_correlation(pairs) > LEAST_CORRELATION
    return () if is_picture.all() else tuple(np.array(values.bands)[is_picture].tolist())


def _statistics(values: np.ndarray, given: tuple[float, float] | None, margin: float) -> tuple[float, ...]:
    """One channel's low, high, mean and standard deviation. A few extreme values move none of them."""
    values = values.astype(np.float64) if len(values) else np.zeros(1)
    if given:
        (low, high), counted = given, values.clip(*given)
    else:
        first, last = np.quantile(values, [TAIL, 1 - TAIL])
        spread = last - first or np.ptp(values) / NEAR  # Where nearly all values are the same, the rest is the signal.
        low, high = max(values.min(), first - margin * spread), min(values.max(), last + margin * spread)
        counted = values.clip(first - NEAR * spread, last + NEAR * spread)
    high = high if high > low else low + max(abs(low), 1)
    digits = 5 - int(np.floor(np.log10(high - low)))  # So that they print short, and no rounding error shows.
    low, high, mean, std = (round(float(x), digits) for x in (low, high, counted.mean(), counted.std()))
    return low, high, mean, std or high - low
