"""Deciding, from a fixed sample of a data set, how its stored values should become a network's input.

The files are read as photos, by the mapping that the weights know, or by a new one from `new_mapping.py`.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ANY_KIND, Preprocessing, ValueMap
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.images import Images
from ssl_models.data.pixels.channel_report import report_input
from ssl_models.data.pixels.given_values import with_given_reading, with_given_settings, with_given_statistics
from ssl_models.data.pixels.new_mapping import find_mapping, shared_value
from ssl_models.data.pixels.pixel_samples import (
    FileSample,
    has_more_than_photos,
    is_readable_as_photo,
    sample_photos,
    sample_values,
)
from ssl_models.data.pixels.refusals import refuse_foreign_files, refuse_lost_content, refuse_unknown_reading
from ssl_models.data.pixels.scales import without_strays
from ssl_models.data.pixels.shares import shares
from ssl_models.data.pixels.true_colour import true_colour_bands
from ssl_models.data.stretching import MIN_CORRELATION, neighbour_correlation

log = logging.getLogger(__name__)


def fit_to_data(
    usual: Preprocessing,
    images: Images,
    config: PixelsConfig,
    *,
    drops_noise: bool = False,
    shows_channels: bool = True,
    has_begun: bool = False,
) -> Preprocessing:
    """Return the preprocessing for these images. All processes call it, and the main one reads the sample.

    Args:
        usual: The preprocessing without regard to the images: the weights' own, or that of a new network.
        images: Those that the network learns from.
        config: The flags.
        drops_noise: Unset --bands leave out those without a picture, which RGB weights cannot learn to ignore.
        shows_channels: Print a line for each channel.
        has_begun: A run is continued, and keeps its mapping even if that clips much.
    """
    start = with_given_reading(usual, config)

    def survey() -> dict[str, Any]:
        fitted, samples = _fit_mapping(start, images, config, drops_noise)
        fitted = with_given_statistics(fitted, usual, config)
        channels = report_input(samples, fitted, shows_channels)
        if not has_begun:
            refuse_lost_content(channels, fitted.values, config)
        # The other processes get the result as JSON, of which these two are no part.
        return {
            "fitted": fitted.to_json(),
            "example": fitted.values.example if fitted.values else None,
            "true_colour": _true_colour(samples, fitted.values, config),
        }

    result = on_main(survey)
    fitted = Preprocessing.from_json(result["fitted"])
    if fitted.values is None:
        return fitted
    values = replace(fitted.values, example=result["example"], true_colour=tuple(result["true_colour"]))
    return replace(fitted, values=values)


def _true_colour(samples: Sequence[FileSample], mapping: ValueMap | None, config: PixelsConfig) -> tuple[int, ...]:
    """Return the red, green and blue among many bands: those of the flag, or those that the files agree on.

    Without the flag, the bands that --bands names all count alike.
    """
    if config.true_colour:
        if mapping is None or len(mapping.bands) <= 3 or not set(config.true_colour) <= set(mapping.bands):
            listed = " ".join(map(str, mapping.bands)) if mapping else "1 2 3"
            raise UserError(f"--true-colour chooses among more than three bands, and the input has the bands {listed}.")
        return config.true_colour
    if mapping is None or len(mapping.bands) <= 3 or config.bands:
        return ()
    bands = shared_true_colour(samples)
    return bands if set(bands) <= set(mapping.bands) else ()


def shared_true_colour(samples: Sequence[FileSample]) -> tuple[int, ...]:
    """Return the red, green and blue band of the files that have such, or nothing unless they agree."""
    known = {true_colour_bands(sample.raster) for sample in samples} - {()}
    return shared_value(known, ())


def _fit_mapping(
    start: Preprocessing, images: Images, config: PixelsConfig, drops_noise: bool
) -> tuple[Preprocessing, list[FileSample]]:
    """Return `start`, with a mapping if the images need one, and samples of the images as they are then read."""
    is_mapping_required = bool(start.values or config.maps_values)
    if is_mapping_required or (not start.as_a_viewer and has_more_than_photos(images)):
        samples = sample_values(images)
        if samples and (is_mapping_required or not _are_read_as_photos(samples, images, start.as_photos)):
            return start.taking(_choose_mapping(samples, start.values, config, drops_noise)), samples
    if start.values:  # None of the sampled files could be read.
        return start, []
    return start, sample_photos(images, start.reading)


def _are_read_as_photos(samples: Sequence[FileSample], images: Images, trained_as_photos: bool) -> bool:
    """Return whether data that hold other files than 8-bit photos are nevertheless best read as photos."""
    are_mostly_photos = sum(sample.is_photo for sample in samples) > len(samples) / 2

    band_counts = {sample.raster.bands for sample in without_strays(samples, nodata=None)}
    are_grey_and_colour = len(band_counts) > 1 and all(sample.raster.is_picture for sample in samples)

    unviewable = [sample for sample in samples if not sample.is_viewable]
    forms = {(sample.raster.kind, sample.raster.bands) for sample in samples}
    are_mixed_but_viewable = len(forms) > 1 and not unviewable

    if are_mostly_photos or are_grey_and_colour or are_mixed_but_viewable:
        if unviewable:
            name = unviewable[0].name
            log.info(f"All files are read as photos. One such as {name} is scaled by its own range for that.")
        return True
    if not trained_as_photos:
        return False
    refuse_unknown_reading(samples, images)
    return is_readable_as_photo(images)


def _choose_mapping(
    samples: Sequence[FileSample], trained_mapping: ValueMap | None, config: PixelsConfig, drops_noise: bool
) -> ValueMap:
    """Return the weights' mapping if they have one for these bands, and otherwise a new one."""
    if config.bands:
        _refuse_missing_bands(samples, config)
    if trained_mapping and config.bands in ((), trained_mapping.bands):
        return _adapt_mapping(samples, trained_mapping, config)

    mapping = find_mapping(samples, config)
    has_flags_per_channel = len(config.value_range) > 2 or len(config.mean) > 1 or len(config.std) > 1
    if not drops_noise or trained_mapping or config.bands or has_flags_per_channel:
        return mapping
    bands = _bands_without_noise(samples, mapping)
    if bands == mapping.bands:
        return mapping
    log.info("Bands that hold only noise or a constant are left out for these RGB weights; --bands overrides.")
    return find_mapping(samples, replace(config, bands=bands))


def _refuse_missing_bands(samples: Sequence[FileSample], config: PixelsConfig) -> None:
    narrowest = min(without_strays(samples, config.nodata), key=lambda sample: sample.raster.bands)
    if max(config.bands) > narrowest.raster.bands:
        raise UserError(
            f"--bands names band {max(config.bands)}, and {narrowest.name} has {narrowest.raster.bands}. They "
            "count from 1."
        )


def _adapt_mapping(samples: Sequence[FileSample], trained_mapping: ValueMap, config: PixelsConfig) -> ValueMap:
    """Return the weights' mapping as the flags change it. --bands and --value-range also make it fit other files."""
    are_slices = any(sample.raster.volume for sample in samples)
    mapping = replace(trained_mapping, example="", is_for_volumes=trained_mapping.is_for_volumes or are_slices)
    if config.bands:
        mapping = replace(mapping, stored_bands=shared_value({sample.raster.bands for sample in samples}, 0))
    if config.value_range:
        mapping = replace(mapping, kind=shared_value({sample.raster.kind for sample in samples}, ANY_KIND), bits=None)
    mapping = with_given_settings(mapping, config)
    refuse_foreign_files(samples, mapping)
    return mapping


def _bands_without_noise(samples: Sequence[FileSample], mapping: ValueMap) -> tuple[int, ...]:
    """Return the mapping's bands in which neighbouring pixels are related.

    All bands stay if there are at most three, or if none holds a picture.
    """
    if len(mapping.bands) <= 3:
        return mapping.bands
    pairs = np.concatenate([shares(sample.raster, mapping) for sample in samples])
    has_picture = neighbour_correlation(pairs) > MIN_CORRELATION
    if not has_picture.any():
        return mapping.bands
    return tuple(np.array(mapping.bands)[has_picture].tolist())
