"""How stored values become the input of a network that embeds: by the weights and the flags alone.

The images are looked at only to refuse settings under which the network could not see them.
"""

import logging
from dataclasses import replace
from typing import NoReturn

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ANY_KIND, Preprocessing, ValueMap
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.images import Images
from ssl_models.data.pixels.channel_report import report_input
from ssl_models.data.pixels.given_values import with_given_reading, with_given_settings, with_given_statistics
from ssl_models.data.pixels.pixel_samples import has_more_than_photos, sample_photos, sample_values
from ssl_models.data.pixels.refusals import refuse_foreign_files, refuse_lost_content, refuse_unknown_reading
from ssl_models.data.pixels.stored_values import first_bands

log = logging.getLogger(__name__)


def fit_to_flags(usual: Preprocessing, images: Images, config: PixelsConfig) -> Preprocessing:
    """Return `usual`, the preprocessing that the weights know, as the flags change it. All processes call it."""
    if config.true_colour:
        if usual.values or config.bands:
            raise UserError(
                "--true-colour is for RGB weights, which then embed only those bands. Give --bands instead."
            )
        config = replace(config, bands=config.true_colour, colour=config.colour is not False)
    fitted = with_given_reading(usual, config)
    fitted = _with_given_mapping(fitted, config)
    fitted = with_given_statistics(fitted, usual, config)
    on_main(lambda: _check_images(fitted, images, config))
    return fitted


def _with_given_mapping(preprocessing: Preprocessing, config: PixelsConfig) -> Preprocessing:
    """Adjust the weights' own mapping by the flags or, where it does not have their channels, make one from them."""
    mapping = preprocessing.values
    if mapping and len(config.bands) in (0, len(mapping.bands)):
        if config.bands:
            mapping = replace(mapping, bands=config.bands, stored_bands=0, has_opacity=False)
        if config.value_range:
            mapping = replace(mapping, kind=ANY_KIND)
        return replace(preprocessing, values=with_given_settings(mapping, config))
    if not config.maps_values:
        return preprocessing
    bands = config.bands or _implied_bands(config)
    if not bands:
        folding = with_given_settings(ValueMap.folding(), config)
        return replace(preprocessing, values=folding, as_photos=False, as_a_viewer=False)
    mapping = replace(ValueMap.like_photos(bands, 0, 1), scales_each_file=True, is_colour=bands == (1, 2, 3))
    return preprocessing.taking(with_given_settings(mapping, config))


def _implied_bands(config: PixelsConfig) -> tuple[int, ...]:
    """Return the bands that follow from flags with a value for each channel, or none if there are no such flags."""
    colour_channels = 3 if config.colour else 0
    channels = max(len(config.value_range) // 2, len(config.mean), len(config.std), colour_channels)
    return first_bands(channels) if channels > 1 else ()


def _check_images(fitted: Preprocessing, images: Images, config: PixelsConfig) -> None:
    """Say what the network will see of the images, and refuse them if that is too little."""
    if fitted.values:
        samples = sample_values(images)
        refuse_foreign_files(samples, fitted.values)
        if (config.mean or config.std) and fitted.values.scales_each_file and not config.scale_each_file:
            _refuse_unknown_units()
    else:
        if not fitted.as_a_viewer and has_more_than_photos(images):
            _check_files_shown_as_photos(fitted, images, config)
        samples = sample_photos(images, fitted.reading)
    channels = report_input(samples, fitted)
    refuse_lost_content(channels, fitted.values, config)


def _check_files_shown_as_photos(fitted: Preprocessing, images: Images, config: PixelsConfig) -> None:
    """Check data with other files than 8-bit photos, for weights that take only those."""
    if fitted.as_photos:
        refuse_unknown_reading(sample_values(images), images)
    if (config.mean or config.std) and not any(sample.is_viewable for sample in sample_values(images)):
        _refuse_unknown_units()
    log.info("Files that are no 8-bit photos are each scaled by their own range. --value-range gives one for all.")


def _refuse_unknown_units() -> NoReturn:
    raise UserError(
        "Each file is scaled by its own range here, so --mean and --std cannot be in its units. Add the --value-range "
        "that all files share, or --scale-each-file if they are shares of each file's range."
    )
