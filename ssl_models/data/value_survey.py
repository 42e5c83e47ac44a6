"""Finding, from a fixed sample of a data set, how its stored values should become a network's input."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ssl_models.compatibility import correction
from ssl_models.config.fields import flag
from ssl_models.config.shared import PixelsConfig
from ssl_models.data.decode import BrokenImage, decode
from ssl_models.data.images import Images
from ssl_models.data.levels import array_of, decode_as, known_values, misfit
from ssl_models.data.randomness import Purpose, hash_keys, permutation
from ssl_models.data.rasters import Raster, form, is_photo, read_raster
from ssl_models.distributed import on_main
from ssl_models.errors import UserError
from ssl_models.preprocessing import Preprocessing, ValueMap

log = logging.getLogger(__name__)

_GLANCED_AT, _FEWEST_FILES, _MOST_FILES = 64, 8, 256
_MOST_VALUES_READ, _MOST_VALUES_KEPT, _PIXELS_OF_A_FILE = 1 << 28, 1 << 23, 4096
_TAIL = 0.005
_NEAR, _FAR = 0.25, 4
"""Beyond the two tails, in units of the distance between them: what counts for the statistics, and what is kept."""
_USUAL_MARKERS = (-999, -9999, -32767, -32768, -99999, 32767, 65535)
_MOST_CLIPPED, _LEAST_SPREAD, _MOSTLY = 0.2, 0.02, 0.8
_LARGE_SIDE = 4096
_PHOTO = ValueMap(
    kind="uint8", stored_bands=3, bands=(1, 2, 3), low=(0,) * 3, high=(255,) * 3, mean=(0,) * 3, std=(1,) * 3
)


class _Seen(NamedTuple):
    name: str
    raster: Raster
    """A column of a few of its pixels."""
    side: int
    is_photo: bool
    is_viewable: bool
    """Whether a viewer shows it well, as it does a 16-bit picture that uses the whole range."""


def fit_to_data(
    usual: Preprocessing, images: Images, config: PixelsConfig, keeps_photos: bool = False, shows_channels: bool = True
) -> Preprocessing:
    """`usual`, which the weights know or a new network would take, for these images. All processes call it.

    With `keeps_photos`, files are read as photos wherever they can be, as the first release read them.
    """
    is_asked = bool(usual.values or config.maps_values)
    is_needed = is_asked or (not config.as_photos and correction(on_main(lambda: _has_more_than_photos(images))))
    if config.as_photos and usual.values:
        raise UserError(
            f"The weights take {form(usual.values.kind, usual.values.stored_bands)}. Leave out --as-photos."
        )

    def survey() -> dict[str, Any]:
        seen = list(_sample(images) if is_needed else ())
        is_mapped = bool(seen) and (is_asked or not _are_read_as_photos(seen, images, keeps_photos))
        fitted = usual.taking(_value_map(seen, usual.values, config)) if is_mapped else usual
        fitted = _with_given_statistics(fitted, config)
        if fitted != usual and usual.face_name:
            raise UserError(f"The preprocessing {usual.face_name} is for 8-bit photos, with its own --mean and --std.")
        _report(seen if is_mapped else list(_photos(images)), fitted, shows_channels)
        return {"fitted": fitted.to_json(), "example": fitted.values and fitted.values.example}

    found = on_main(survey)
    fitted = Preprocessing.from_json(found["fitted"])
    return replace(fitted, values=fitted.values and replace(fitted.values, example=found["example"]))


def _contents(images: Images, most: int) -> Iterator[tuple[int, bytes]]:
    for index in permutation(len(images), Purpose.SUBSET)[:most].tolist():
        with suppress(BrokenImage):
            yield index, images.read(index)


def _has_more_than_photos(images: Images) -> bool:
    return not all(is_photo(content) for _, content in _contents(images, _GLANCED_AT))


def _sample(images: Images) -> Iterator[_Seen]:
    files, read = 0, 0
    for index, content in _contents(images, _MOST_FILES):
        with suppress(BrokenImage):
            whole, photo = read_raster(content), is_photo(content)
            few = whole._replace(values=_some_pixels(whole.values, index))
            yield _Seen(images.name(index), few, max(whole.values.shape[:2]), photo, photo or _fills_its_type(few))
            files, read = files + 1, read + whole.values.size
        if files >= _FEWEST_FILES and read > _MOST_VALUES_READ:
            return


def _photos(images: Images) -> Iterator[_Seen]:
    for index, content in _contents(images, 2 * _FEWEST_FILES):
        with suppress(BrokenImage):
            image, size = decode_as(content, None, 64)
            yield _Seen(images.name(index), Raster(_some_pixels(array_of(image), index)), max(size), True, True)


def _some_pixels(values: np.ndarray, index: int) -> np.ndarray:
    height, width, bands = values.shape
    count = min(_PIXELS_OF_A_FILE, _MOST_VALUES_KEPT // (_MOST_FILES * bands))
    places = np.arange(height * width) if height * width <= count else hash_keys(index, np.arange(count))
    return values[places // width % height, places % width][:, None]


def _fills_its_type(raster: Raster) -> bool:
    low, high = raster.values.min(), raster.values.max()
    if raster.kind == "float":
        return raster.bands == 1 and bool(low >= 0 and 0.25 < high <= 1)
    is_picture = raster.bands - raster.has_opacity == (3 if raster.is_colour else 1)
    return is_picture and raster.kind in ("uint8", "uint16") and bool(4 * int(high) > np.iinfo(raster.kind).max)


def _disagreement(seen: Sequence[_Seen]) -> str | None:
    """Names a file of the commonest form, and one of another."""
    forms = [form(x.raster.kind, x.raster.bands) for x in seen]
    usual = forms.index(max(forms, key=forms.count))
    odd = [at for at, own in enumerate(forms) if own != forms[usual]]
    other = next((at for at in odd if not seen[at].is_photo), odd[0]) if odd else None
    return (
        None if other is None else f"{seen[usual].name} has {forms[usual]}, and {seen[other].name} has {forms[other]}"
    )


def _are_read_as_photos(seen: Sequence[_Seen], images: Images, keeps_photos: bool) -> bool:
    problem = _disagreement(seen)
    if sum(x.is_photo for x in seen) >= _MOSTLY * len(seen) or (problem and all(x.is_viewable for x in seen)):
        if problem:
            log.warning(f"The files differ: {problem}. All are read as 8-bit photos.")
        return True
    if keeps_photos:
        with suppress(BrokenImage):
            decode(next(_contents(images, _MOST_FILES))[1], 8)
            log.warning(
                f"These weights were trained on files read as 8-bit photos, so {seen[0].name} and the others are read "
                "so too, which can lose their content. To map their values, give --bands or --value-range."
            )
            return True
    return False


def _value_map(seen: Sequence[_Seen], known: ValueMap | None, config: PixelsConfig) -> ValueMap:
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
    values = fitted.values or _PHOTO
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


def describe_channels(images: Images, preprocessing: Preprocessing) -> list[dict[str, Any]]:
    """For each channel, what a sample of these images holds."""
    values = preprocessing.values
    seen = [x for x in _sample(images) if not misfit(x.raster, values)] if values else list(_photos(images))
    return _channels(seen, preprocessing) if seen else []


def _channels(seen: Sequence[_Seen], preprocessing: Preprocessing) -> list[dict[str, Any]]:
    own, rows = preprocessing.values or _PHOTO, []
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


def _report(seen: Sequence[_Seen], fitted: Preprocessing, shows_channels: bool) -> None:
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
