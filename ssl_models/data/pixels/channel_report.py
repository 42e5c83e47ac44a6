"""What each channel of a data set holds, and whether a network can see it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mode
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import AS_A_VIEWER, Preprocessing, ValueMap
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.data.images import Images
from ssl_models.data.pixels.pixel_samples import Seen, is_readable_as_photo, sample_photos, sample_values
from ssl_models.data.pixels.shares import difference, is_foreign, known_values, misfit, shares

log = logging.getLogger(__name__)

_MOST_CLIPPED = 0.2
_LEAST_SPREAD = 0.02
_LARGE_SIDE = 4096


def describe_channels(images: Images, preprocessing: Preprocessing) -> list[dict[str, Any]]:
    """For each channel, what a sample of these images holds."""
    seen = sample_values(images) if preprocessing.values else sample_photos(images.read_as(preprocessing.reading))
    return _channels(list(seen), preprocessing)


def _in_units_of(values: ValueMap, sample: Seen) -> np.ndarray:
    """(N, channels), with NaN where there are no data."""
    if values.scales_each_file or values.folds_bands or is_foreign(sample.raster, values):
        return values.low + shares(sample.raster, values)[:, 0] * np.subtract(values.high, values.low)
    return known_values(sample.raster, values.bands, values.nodata, values.has_opacity)[:, 0]


def _channels(seen: Sequence[Seen], preprocessing: Preprocessing) -> list[dict[str, Any]]:
    mapping = preprocessing.values or replace(AS_A_VIEWER, kind="uint8")
    seen = [sample for sample in seen if not misfit(sample.raster, mapping)]
    if not seen:
        return []
    kind = mode(sample.raster.kind for sample in seen)
    values = np.concatenate([_in_units_of(mapping, sample) for sample in seen])
    rows = []
    for at, (band, low, high) in enumerate(zip(mapping.bands, mapping.low, mapping.high, strict=True)):
        known = values[~np.isnan(values[:, at]), at].astype(np.float64)
        missing = 1 - len(known) / len(values)
        known = known if len(known) else np.array([low])
        slack = (high - low) * 1e-5
        std = preprocessing.std[at] * (high - low)
        rows.append(
            {"band": band, "type": kind, "lowest": known.min(), "highest": known.max()}
            | {"low": low, "high": high, "mean": low + preprocessing.mean[at] * (high - low), "std": std}
            | {"clipped_share": np.mean((known < low - slack) | (known > high + slack)), "nodata_share": missing}
            | {"input_std": known.clip(low, high).std() / std}
        )
    return [{name: x.item() if isinstance(x, np.generic) else x for name, x in row.items()} for row in rows]


def channel_lines(channels: Sequence[dict[str, Any]], most: int = 16) -> Iterator[str]:
    for x in channels[:most]:
        yield (
            f"  band {x['band']}: {x['type']} from {x['lowest']:.6g} to {x['highest']:.6g}; range {x['low']:.6g} to "
            f"{x['high']:.6g}, mean {x['mean']:.6g}, standard deviation {x['std']:.4g}; "
            f"{x['clipped_share']:.1%} clipped" + f", {x['nodata_share']:.1%} without data" * bool(x["nodata_share"])
        )
    if len(channels) > most:
        yield f"  and {len(channels) - most} more, which check_data.py lists"


def report_input(
    seen: Sequence[Seen], fitted: Preprocessing, config: PixelsConfig, shows_channels: bool = True, refuses: bool = True
) -> None:
    """Say how the values are mapped. With `refuses`, stop if the network could see little of them."""
    channels = _channels(seen, fitted)
    if not channels:
        return
    values = fitted.values
    if values:
        lines = channel_lines(channels) if shows_channels else ()
        log.info("\n".join([_summary(values, len(seen)), *lines]))
    side = int(np.median([sample.side for sample in seen]))
    if side > (_LARGE_SIDE if values else 2 * _LARGE_SIDE):
        log.warning(
            f"The images are about {side:,} pixels long, and are shrunk. To keep their detail, add --tile-size."
        )
    if refuses and (values or config.std):
        _refuse_lost_content(channels, values, config)


def _summary(values: ValueMap, sample_size: int) -> str:
    origin = f"found from {sample_size} images" if values.example else "that the weights and flags give"
    sentences = [f"Input: {len(values.bands)} channel(s), by a mapping {origin}."]
    if values.scales_each_file:
        sentences.append("Each file is first scaled by its own range.")
    if values.nodata is not None:
        sentences.append(f"{values.nodata:g} marks no data.")
    if values.has_opacity:
        sentences.append("The last band is opacity; --bands overrides that.")
    return " ".join(sentences)


def _refuse_lost_content(channels: Sequence[dict[str, Any]], values: ValueMap | None, config: PixelsConfig) -> None:
    """A range that the user gives may clip much on purpose, as a window on CT does."""
    is_flattened = all(channel["input_std"] < _LEAST_SPREAD for channel in channels)
    varying = [channel for channel in channels if channel["highest"] > channel["lowest"]]
    clipped = [channel for channel in channels if channel["clipped_share"] > _MOST_CLIPPED]
    if clipped and not config.value_range:
        channel = clipped[0]
        problem = f"heavily clipped: {channel['clipped_share']:.0%} of band {channel['band']} lies outside its range"
    elif is_flattened and varying and (clipped or config.std or not config.value_range):
        channel = varying[0]
        problem = f"nearly constant: band {channel['band']} varies by {channel['input_std']:.2g} of its deviation"
    else:
        return
    remedy = "Give a smaller --std, or leave it out"
    if values and not config.std:
        remedy = (
            "Give the --value-range that stands for the same in these files, even if it is that very range, or else "
            "--scale-each-file"
        )
    raise UserError(
        f"The inputs would be {problem}. It holds values from {channel['lowest']:.6g} to {channel['highest']:.6g}, and "
        f"the range is {channel['low']:.6g} to {channel['high']:.6g}. {remedy}."
    )


def refuse_foreign_files(seen: Sequence[Seen], values: ValueMap) -> None:
    """Refuse data of which no file has the form that a given mapping is for."""
    if not seen:
        return
    first = seen[0]
    if all(misfit(sample.raster, values) for sample in seen):
        raise UserError(f"{first.name} {misfit(first.raster, values)}. Give --bands to say how they correspond.")
    if not values.scales_each_file and all(is_foreign(sample.raster, values) for sample in seen):
        raise UserError(
            f"{first.name} {difference(first.raster, values)}. Give --bands and --value-range to say how they "
            "correspond, or --scale-each-file."
        )


def refuse_unknown_reading(seen: Sequence[Seen], images: Images) -> None:
    """For weights that took every file as a viewer shows it, and do not say whether they were trained on such files."""
    dark = [sample for sample in seen if not sample.is_viewable]
    if 2 * len(dark) > len(seen) and is_readable_as_photo(images):
        raise UserError(
            f"These weights read every file as the 8-bit photo that a viewer shows, and that loses the content of "
            f"{dark[0].name}. If they were trained on such files, add --as-photos. Otherwise add --scale-each-file, or "
            "give a --value-range."
        )
