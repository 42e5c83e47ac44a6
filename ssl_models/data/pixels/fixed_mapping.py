"""How stored values become the input of a network that embeds: by the weights and the flags alone.

The images are looked at only to refuse settings under which the network could not see them.
"""

import logging
from dataclasses import replace

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ANY_KIND, Preprocessing, ValueMap
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.images import Images
from ssl_models.data.pixels.channel_report import refuse_foreign_files, refuse_unknown_reading, report_input
from ssl_models.data.pixels.given_values import with_given_reading, with_given_settings, with_given_statistics
from ssl_models.data.pixels.pixel_samples import has_more_than_photos, sample_photos, sample_values

log = logging.getLogger(__name__)


def fit_to_flags(usual: Preprocessing, images: Images, config: PixelsConfig) -> Preprocessing:
    """Return `usual`, which the weights know, as the flags change it. All processes call it."""
    fitted = with_given_statistics(_with_values(with_given_reading(usual, config), config), usual, config)
    on_main(lambda: _check(fitted, images, config))
    return fitted


def _with_values(usual: Preprocessing, config: PixelsConfig) -> Preprocessing:
    known = usual.values
    if known and len(config.bands) in (0, len(known.bands)):
        if config.bands:
            known = replace(known, bands=config.bands, stored_bands=0, has_opacity=False)
        if config.value_range:
            known = replace(known, kind=ANY_KIND)
        return replace(usual, values=with_given_settings(known, config))
    if not config.maps_values:
        return usual
    bands = config.bands or _implied_bands(config)
    if not bands:
        values = with_given_settings(ValueMap.folding(), config)
        return replace(usual, values=values, as_photos=False, as_a_viewer=False)
    values = replace(ValueMap.like_photos(bands, 0, 1), scales_each_file=True, is_colour=bands == (1, 2, 3))
    return usual.taking(with_given_settings(values, config))


def _implied_bands(config: PixelsConfig) -> tuple[int, ...]:
    """Flags that have a value for each channel say how many there are."""
    count = max(len(config.value_range) // 2, len(config.mean), len(config.std), 3 if config.colour else 0)
    return tuple(range(1, count + 1)) if count > 1 else ()


def _check(fitted: Preprocessing, images: Images, config: PixelsConfig) -> None:
    has_statistics = bool(config.mean or config.std)
    if fitted.values:
        seen = list(sample_values(images))
        refuse_foreign_files(seen, fitted.values)
        if has_statistics and fitted.values.scales_each_file and not config.scale_each_file:
            _refuse_unknown_units()
        report_input(seen, fitted, config)
        return
    if not fitted.as_a_viewer and has_more_than_photos(images):
        if fitted.as_photos:
            refuse_unknown_reading(list(sample_values(images)), images)
        if has_statistics and not any(sample.is_viewable for sample in sample_values(images)):
            _refuse_unknown_units()
        log.info("Files that are no 8-bit photos are each scaled by their own range. --value-range gives one for all.")
    report_input(list(sample_photos(images.read_as(fitted.reading))), fitted, config)


def _refuse_unknown_units() -> None:
    raise UserError(
        "Each file is scaled by its own range here, so --mean and --std cannot be in its units. Add the --value-range "
        "that all files share, or --scale-each-file if they are shares of each file's range."
    )
