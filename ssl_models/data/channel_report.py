"""What each channel of a data set holds, and whether a network can see it."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ssl_models.data.images import Images
from ssl_models.data.levels import known_values, misfit
from ssl_models.data.pixel_samples import Seen, sample_photos, sample_values
from ssl_models.preprocessing import Preprocessing, ValueMap

log = logging.getLogger(__name__)

_MOST_CLIPPED, _LEAST_SPREAD, _LARGE_SIDE = 0.2, 0.02, 4096
PHOTO_VALUES = ValueMap(
    kind="uint8", stored_bands=3, bands=(1, 2, 3), low=(0,) * 3, high=(255,) * 3, mean=(0,) * 3, std=(1,) * 3
)


def describe_channels(images: Images, preprocessing: Preprocessing) -> list[dict[str, Any]]:
    """For each channel, what a sample of these images holds."""
    values = preprocessing.values
    seen = [x for x in sample_values(images) if not misfit(x.raster, values)] if values else list(sample_photos(images))
    return _channels(seen, preprocessing) if seen else []


def _channels(seen: Sequence[Seen], preprocessing: Preprocessing) -> list[dict[str, Any]]:
    own, rows = preprocessing.values or PHOTO_VALUES, []
    values = np.concatenate([known_values(x.raster, own.bands, own.nodata, own.has_opacity)[:, 0] for x in seen])
    for at, (band, low, high) in enumerate(zip(own.bands, own.low, own.high, strict=True)):
        known = values[~np.isnan(values[:, at]), at].astype(np.float64)
        missing, known = 1 - len(known) / len(values), known if len(known) else np.array([low])
        slack, std = (high - low) * 1e-5, preprocessing.std[at] * (high - low)
        rows.append(
            {"band": band, "type": seen[0].raster.kind, "lowest": known.min(), "highest": known.max()}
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


def report_input(seen: Sequence[Seen], fitted: Preprocessing, shows_channels: bool) -> None:
    if not seen:
        return
    channels = _channels(seen, fitted)
    if values := fitted.values:
        origin = f"found from {len(seen)} images" if values.example else "kept with the weights"
        notes = f" {values.nodata:g} marks no data." if values.nodata is not None else ""
        notes += " The last band is opacity; --bands overrides that." * values.has_opacity
        log.info(
            "\n".join(
                [
                    f"Input: {len(channels)} channel(s), by a mapping {origin}.{notes}",
                    *channel_lines(channels * shows_channels),
                ]
            )
        )
    if (side := int(np.median([x.side for x in seen]))) > (_LARGE_SIDE if values else 2 * _LARGE_SIDE):
        log.warning(
            f"The images are about {side:,} pixels long, and are shrunk. To keep their detail, add --tile-size."
        )
    if clipped := [x for x in channels if x["clipped_share"] > _MOST_CLIPPED]:
        log.warning(
            f"The inputs are heavily clipped: {clipped[0]['clipped_share']:.0%} of band {clipped[0]['band']} lies "
            "outside its range. Unless you mean that, give another --value-range."
        )
    if all(x["input_std"] < _LEAST_SPREAD for x in channels):
        log.warning(
            "The inputs are nearly constant, so the network can see little in them. Check --value-range, --bands and "
            "--std, and look at them with check_data.py --contact-sheet FILE.png."
        )
