"""What each channel of a data set holds, and how much of that reaches a network."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mode
from typing import TypedDict

import numpy as np

from ssl_models.core.preprocessing import AS_A_VIEWER, Preprocessing, ValueMap
from ssl_models.data.images import Images
from ssl_models.data.pixels.misfits import is_foreign, misfit
from ssl_models.data.pixels.pixel_samples import FileSample, sample_photos, sample_values
from ssl_models.data.pixels.shares import shares
from ssl_models.data.pixels.stored_values import known_values

log = logging.getLogger(__name__)

_LARGE_RASTER_SIDE = 4096
_LARGE_PHOTO_SIDE = 8192
_ROUNDING_SHARE = 1e-5
"""A value that lies outside a range by less than this share of it does not count as clipped."""


class Channel(TypedDict):
    """One channel of a sample, as check_data's --json holds it. Values are in stored units."""

    band: int
    type: str
    lowest: float
    """The lowest value in the sample."""
    highest: float
    low: float
    """The low end of the mapping's range."""
    high: float
    mean: float
    """What standardisation subtracts."""
    std: float
    """What standardisation divides by."""
    clipped_share: float
    nodata_share: float
    input_std: float
    """The standard deviation of the network's input."""


def describe_channels(images: Images, preprocessing: Preprocessing) -> list[Channel]:
    """Return, for each channel, what a sample of these images holds."""
    samples = sample_values(images) if preprocessing.values else sample_photos(images, preprocessing.reading)
    return measure_channels(samples, preprocessing)


def measure_channels(samples: Sequence[FileSample], preprocessing: Preprocessing) -> list[Channel]:
    """Return what each channel holds, or nothing if none of the files has the mapping's bands."""
    mapping = preprocessing.values or replace(AS_A_VIEWER, kind="uint8")
    samples = [sample for sample in samples if not misfit(sample.raster, mapping)]
    if not samples:
        return []
    kind = mode(sample.raster.kind for sample in samples)
    values = np.concatenate([_in_units_of(mapping, sample) for sample in samples])
    return [_measure_channel(index, column, kind, mapping, preprocessing) for index, column in enumerate(values.T)]


def channel_lines(channels: Sequence[Channel], max_lines: int = 16) -> Iterator[str]:
    """Yield an indented line for each of the first channels, and one that counts the rest."""
    for channel in channels[:max_lines]:
        line = (
            "  band {band}: {type} from {lowest:.6g} to {highest:.6g}; range {low:.6g} to {high:.6g}, "
            "mean {mean:.6g}, standard deviation {std:.4g}; {clipped_share:.1%} clipped"
        ).format_map(channel)
        if channel["nodata_share"]:
            line += f", {channel['nodata_share']:.1%} without data"
        yield line
    if len(channels) > max_lines:
        yield f"  and {len(channels) - max_lines} more, which check_data.py lists"


def report_input(samples: Sequence[FileSample], fitted: Preprocessing, shows_channels: bool = True) -> list[Channel]:
    """Say how the values are mapped, warn of very large images, and return what each channel holds."""
    channels = measure_channels(samples, fitted)
    if not channels:
        return []
    if fitted.values:
        lines = [_describe_mapping(fitted.values, len(samples))]
        if shows_channels:
            lines += channel_lines(channels)
        log.info("\n".join(lines))
    side = int(np.median([sample.side for sample in samples]))
    large_side = _LARGE_RASTER_SIDE if fitted.values else _LARGE_PHOTO_SIDE
    if side > large_side:
        log.warning(
            f"The images are about {side:,} pixels long, and are shrunk. To keep their detail, add --tile-size."
        )
    return channels


def _in_units_of(mapping: ValueMap, sample: FileSample) -> np.ndarray:
    """Return the sample's (N, channels) values in the mapping's units, with NaN where there are no data."""
    is_converted = mapping.scales_each_file or mapping.folds_bands or is_foreign(sample.raster, mapping)
    if is_converted:
        return mapping.low + shares(sample.raster, mapping)[:, 0] * np.subtract(mapping.high, mapping.low)
    return known_values(sample.raster, mapping.bands, mapping.nodata, mapping.has_opacity)[:, 0]


def _measure_channel(
    index: int, values: np.ndarray, kind: str, mapping: ValueMap, preprocessing: Preprocessing
) -> Channel:
    """Describe channel number `index` from its (N,) values, which come from files of the type `kind`."""
    low = mapping.low[index]
    high = mapping.high[index]
    span = high - low
    std = preprocessing.std[index] * span
    known = values[~np.isnan(values)].astype(np.float64)
    nodata_share = 1 - len(known) / len(values)
    if not len(known):
        known = np.array([low])
    slack = span * _ROUNDING_SHARE
    is_clipped = (known < low - slack) | (known > high + slack)
    return Channel(
        band=mapping.bands[index],
        type=kind,
        lowest=known.min().item(),
        highest=known.max().item(),
        low=low,
        high=high,
        mean=low + preprocessing.mean[index] * span,
        std=std,
        clipped_share=float(is_clipped.mean()),
        nodata_share=nodata_share,
        input_std=float(known.clip(low, high).std() / std),
    )


def _describe_mapping(mapping: ValueMap, sample_size: int) -> str:
    origin = f"found from {sample_size} images" if mapping.example else "that the weights and flags give"
    sentences = [f"Input: {len(mapping.bands)} channel(s), by a mapping {origin}."]
    if mapping.scales_each_file:
        sentences.append(f"Each {'volume' if mapping.is_for_volumes else 'file'} is first scaled by its own range.")
    if mapping.nodata is not None:
        sentences.append(f"{mapping.nodata:g} marks no data.")
    if mapping.has_opacity:
        sentences.append("The last band is opacity; --bands overrides that.")
    return " ".join(sentences)
