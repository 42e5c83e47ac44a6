"""Finding, from a fixed sample of a data set, how its stored values should become a network's input."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ssl_models.config.fields import flag
from ssl_models.config.pixels import PixelsConfig
from ssl_models.data.channel_report import PHOTO_VALUES, report_input
from ssl_models.data.images import Images
from ssl_models.data.levels import known_values, misfit, shares
from ssl_models.data.pixel_samples import Seen, has_more_than_photos, is_readable_as_photo, sample_photos, sample_values
from ssl_models.data.rasters import form
from ssl_models.distributed import on_main
from ssl_models.errors import UserError
from ssl_models.preprocessing import Preprocessing, ValueMap

log = logging.getLogger(__name__)

_TAIL = 0.005
_NEAR, _FAR = 0.25, 4
"""Beyond the two tails, in units of the distance between them: what counts for the statistics, and what is kept."""
_USUAL_MARKERS = (-999, -9999, -32767, -32768, -99999, 32767, 65535)
_MOSTLY = 0.8
_LEAST_CORRELATION = 0.1


def fit_to_data(
    usual: Preprocessing,
    images: Images,
    config: PixelsConfig,
    *,
    drops_noise: bool = False,
    shows_channels: bool = True,
) -> Preprocessing:
    """`usual`, which the weights know or a new network would take, for these images. All processes call it.

    With `drops_noise`, unset --bands leave out those without a picture, which RGB weights cannot learn to ignore.
    """
    is_asked = bool(usual.values or config.maps_values)
    is_needed = is_asked or (not config.as_photos and on_main(lambda: has_more_than_photos(images)))
    if config.as_photos and usual.values:
        raise UserError(
            f"The weights take {form(usual.values.kind, usual.values.stored_bands)}. Leave out --as-photos."
        )

    def survey() -> dict[str, Any]:
        seen = list(sample_values(images) if is_needed else ())
        is_mapped = bool(seen) and (is_asked or not _are_read_as_photos(seen, images, usual.as_photos))
        fitted = usual.taking(_value_map(seen, usual.values, config)) if is_mapped else usual
        is_free = not (usual.values or config.bands or config.value_range[2:] or config.mean[1:] or config.std[1:])
        if drops_noise and is_free and fitted.values and (bands := _with_a_picture(seen, fitted.values)):
            log.info("Bands that hold only noise or a constant are left out for these RGB weights; --bands overrides.")
            fitted = usual.taking(_value_map(seen, None, replace(config, bands=bands)))
        fitted = _with_given_statistics(fitted, config)
        if fitted != usual and usual.face_name:
            raise UserError(f"The preprocessing {usual.face_name} is for 8-bit photos, with its own --mean and --std.")
        report_input(seen if is_mapped else list(sample_photos(images)), fitted, shows_channels)
        return {"fitted": fitted.to_json(), "example": fitted.values and fitted.values.example}

    found = on_main(survey)
    fitted = Preprocessing.from_json(found["fitted"])
    return replace(fitted, values=fitted.values and replace(fitted.values, example=found["example"]))


def _disagreement(seen: Sequence[Seen]) -> str | None:
    """Names a file of the commonest form, and one of another."""
    forms = [form(x.raster.kind, x.raster.bands) for x in seen]
    usual = forms.index(max(forms, key=forms.count))
    odd = [at for at, own in enumerate(forms) if own != forms[usual]]
    other = next((at for at in odd if not seen[at].is_photo), odd[0]) if odd else None
    return (
        None if other is None else f"{seen[usual].name} has {forms[usual]}, and {seen[other].name} has {forms[other]}"
    )


def _are_read_as_photos(seen: Sequence[Seen], images: Images, trained_as_photos: bool) -> bool:
    problem = _disagreement(seen)
    if 2 * sum(x.is_photo for x in seen) > len(seen) or (problem and all(x.is_viewable for x in seen)):
        if problem:
            log.warning(f"The files differ: {problem}. All are read as 8-bit photos, which can lose content.")
        return True
    if trained_as_photos and is_readable_as_photo(images):
        log.warning(
            f"These weights were trained on files read as 8-bit photos, so {seen[0].name} and the others are read "
            "so too, which can lose their content. To map their values, give --bands or --value-range."
        )
        return True
    return False


def _value_map(seen: Sequence[Seen], known: ValueMap | None, config: PixelsConfig) -> ValueMap:
    if problem := _disagreement(seen):
        raise UserError(
            f"The files differ, so no one mapping of their values suits them: {problem}. Convert or remove one kind, "
            "or add --as-photos to read all as a viewer shows them."
        )
    first, rasters = seen[0].raster, [x.raster for x in seen]
    has_opacity = np.mean([x.has_opacity for x in rasters]) >= _MOSTLY and first.bands not in config.bands
    bands = config.bands or (known.bands if known else tuple(range(1, first.bands + 1 - has_opacity)))
    if config.bands and max(bands) > first.bands:
        raise UserError(f"--bands names band {max(bands)}, and {seen[0].name} has {first.bands}. They count from 1.")
    if known and bands == known.bands:
        found = replace(known, stored_bands=first.bands if config.bands else known.stored_bands, example="")
        found = replace(found, kind=first.kind) if config.value_range else found
        if problem := misfit(first, found):
            raise UserError(f"{seen[0].name} {problem}. Give --bands and --value-range to say how they correspond.")
        if config.value_range:
            found = found.stretched_to(*_given_range(config, len(bands)))
        nodata, is_colour = (found.nodata if config.nodata is None else config.nodata), found.is_colour
    else:
        values = np.concatenate([known_values(x, bands, config.nodata, bool(has_opacity))[:, 0] for x in rasters])
        nodata = _undeclared_marker(values) if config.nodata is None else config.nodata
        is_colour = bands == (1, 2, 3) and all(x.is_colour for x in rasters)
        ranges = zip(*_given_range(config, len(bands)), strict=True) if config.value_range else [None] * len(bands)
        margin = _NEAR if is_colour or config.colour else _FAR
        low, high, mean, std = zip(
            *(
                _statistics(x[~np.isnan(x) & (x != nodata)], given, margin)
                for x, given in zip(values.T, ranges, strict=True)
            ),
            strict=True,
        )
        found = ValueMap(
            kind=first.kind,
            stored_bands=first.bands,
            bands=bands,
            low=low,
            high=high,
            mean=mean,
            std=std,
            has_opacity=bool(has_opacity),
            example=seen[0].name,
        )
    if config.colour and len(bands) != 3:
        raise UserError(f"--colour needs three bands, and there are {len(bands)}. Give red, green and blue as --bands.")
    return replace(found, nodata=nodata, is_colour=is_colour if config.colour is None else config.colour)


def _with_a_picture(seen: Sequence[Seen], values: ValueMap) -> tuple[int, ...]:
    """Of more than three bands, those in which neighbouring pixels are related; none if that is so in all."""
    pairs = np.concatenate([shares(x.raster, values) for x in seen])
    pairs -= pairs.mean((0, 1), dtype=np.float64)
    is_picture = (np.abs(pairs.prod(1).mean(0)) > _LEAST_CORRELATION * pairs.var((0, 1))) & (np.ptp(pairs, (0, 1)) > 0)
    return () if len(values.bands) <= 3 or is_picture.all() else tuple(np.array(values.bands)[is_picture].tolist())


def _for_each_channel(given: tuple[float, ...], name: str, channels: int, each: int = 1) -> tuple[float, ...]:
    if len(given) not in (each, each * channels):
        raise UserError(
            f"{flag(name)} has {len(given)} values. Give {each} for all channels, or for each of {channels}."
        )
    return given * (each * channels // len(given))


def _given_range(config: PixelsConfig, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    ends = _for_each_channel(config.value_range, "value_range", channels, each=2)
    return ends[::2], ends[1::2]


def _undeclared_marker(values: np.ndarray) -> float | None:
    """A usual marker for no data, if it lies far from all other values, and those vary."""
    known = values[~np.isnan(values)]
    for marker in _USUAL_MARKERS:
        if 0 < len(others := known[known != marker]) < len(known):
            low, high = float(others.min()), float(others.max())
            if max(low - marker, marker - high) > high - low > 0:
                return float(marker)
    return None


def _statistics(values: np.ndarray, given: tuple[float, float] | None, margin: float) -> tuple[float, ...]:
    """One channel's low, high, mean and standard deviation. A few extreme values move none of them."""
    values = values.astype(np.float64) if len(values) else np.zeros(1)
    if given:
        (low, high), counted = given, values.clip(*given)
    else:
        first, last = np.quantile(values, [_TAIL, 1 - _TAIL])
        spread = last - first or np.ptp(values) / _NEAR  # Where nearly all values are the same, the rest is the signal.
        low, high = max(values.min(), first - margin * spread), min(values.max(), last + margin * spread)
        counted = values.clip(first - _NEAR * spread, last + _NEAR * spread)
    high = high if high > low else low + max(abs(low), 1)
    digits = 5 - int(np.floor(np.log10(high - low)))  # So that they print short, and no rounding error shows.
    low, high, mean, std = (round(float(x), digits) for x in (low, high, counted.mean(), counted.std()))
    return low, high, mean, std or high - low


def _with_given_statistics(fitted: Preprocessing, config: PixelsConfig) -> Preprocessing:
    """Values within 0..1 are shares of the range, unless the range is so short that they can be meant as stored."""
    values = fitted.values or PHOTO_VALUES
    low, span = np.array(values.low), np.subtract(values.high, values.low)
    if all(0 <= x <= 1 for x in config.mean + config.std) and span.max() > 2:
        low, span = np.zeros_like(low), np.ones_like(span)
    for name, given, origin in (("mean", config.mean, low), ("std", config.std, 0)):
        if given:
            own: dict[str, Any] = {
                name: tuple(((_for_each_channel(given, name, len(span)) - np.array(origin)) / span).tolist())
            }
            fitted = replace(fitted, **own)
    return fitted
