"""Which classes masks have where no table says so: those that their values show."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.workers import in_threads
from ssl_models.dense.classes.legend import MOST_CLASSES, WHITE, Legend, LegendEntry
from ssl_models.dense.labels.files import WrongLabel, read_label

_FEWEST_COUNTED = 32
_MOST_COUNTED = 2000
_MOST_PIXELS_COUNTED = 1 << 29
_MOST_VALUE = 60_000
_SOLID_SHARE = 0.25
"""A value that fills regions has at least this share of its pixels inside them. One that softens edges has fewer."""
_NEAR = 16
"""Levels this close to black or white may be their noise."""
_FEWEST_SOFT_LEVELS = 3
_FEWEST_MIXED_VALUES = 8


class Pixels(NamedTuple):
    """How many have one value."""

    total: int
    inside: int
    """Those whose neighbours to the right and below have it too."""

    @property
    def fill_regions(self) -> bool:
        return self.inside >= _SOLID_SHARE * self.total


Counts = Mapping[float, Pixels]
"""By value, from the lowest."""


def spread(count: int, most: int) -> list[int]:
    """Return at most that many indices below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def stored_classes(content: bytes, name: str) -> np.ndarray:
    """Return a mask's (H, W) numbers as floats, with NaN where the file has no data."""
    label = read_label(content, name)
    values = label.classes()
    return np.where(label.has_no_data(values), np.float32("nan"), values)


def pixels_by_value(maps: Iterable[np.ndarray]) -> Counts:
    """Count the finite values of these (H, W) maps, and stop once there are too many for classes."""
    return _added(map(_count_map, maps))


def _count_map(values: np.ndarray) -> Counts:
    corner = values[:-1, :-1]
    inside = corner[(corner == values[1:, :-1]) & (corner == values[:-1, 1:])]
    of_inside = _histogram(inside)
    return {value: Pixels(total, of_inside.get(value, 0)) for value, total in _histogram(values).items()}


def _histogram(values: np.ndarray) -> dict[float, int]:
    found, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def _added(parts: Iterable[Counts]) -> Counts:
    total: Counter[float] = Counter()
    inside: Counter[float] = Counter()
    for counts in parts:
        for value, pixels in counts.items():
            total[value] += pixels.total
            inside[value] += pixels.inside
        if len(total) > 2 * MOST_CLASSES:
            break
    return {value: Pixels(total[value], inside[value]) for value in sorted(total)}


def count_values(masks: Images, read: Callable[[bytes, str], np.ndarray] = stored_classes) -> Counts:
    """Count the values of all masks, or of an even sample of many. All processes call it."""

    def of_mask(index: int) -> Counts:
        try:
            return _count_map(np.atleast_3d(read(masks.read(index), masks.name(index)))[..., 0])
        except BrokenImage:
            return {}  # A run reports it, when it meets it.
        except WrongLabel as error:
            raise UserError(f"The label {masks.name(index)} {error}.") from None

    def of_all() -> list[tuple[float, Pixels]]:
        largest = max(sum(pixels.total for pixels in of_mask(index).values()) for index in spread(len(masks), 3))
        affordable = _MOST_PIXELS_COUNTED // max(largest, 1)
        chosen = spread(len(masks), min(_MOST_COUNTED, max(_FEWEST_COUNTED, affordable)))
        threads = 4 if affordable > _FEWEST_COUNTED else 0  # Very large masks take turns, to spare memory.
        return list(_added(with_progress(in_threads(of_mask, chosen, threads), len(chosen), "Labels counted")).items())

    return {value: Pixels(*pixels) for value, pixels in on_main(of_all)}


def black_and_white(counts: Counts) -> Legend | None:
    """Return the two classes of masks that are black and white, with or without grey edges. None for other masks."""
    if 0 not in counts or max(counts) != WHITE or min(counts) < 0:
        return None
    greys = {value: pixels for value, pixels in counts.items() if 0 < value < WHITE}
    if greys and not _are_soft_edges(greys, counts[0].total + counts[WHITE].total):
        return None
    return Legend((LegendEntry(0, "0"), LegendEntry(WHITE, str(WHITE))), has_soft_edges=bool(greys))


def _are_soft_edges(greys: Counts, other_pixels: int) -> bool:
    if len(greys) < _FEWEST_SOFT_LEVELS or not min(greys) < WHITE / 2 < max(greys):
        return False
    middle = [pixels for value, pixels in greys.items() if _NEAR <= value <= WHITE - _NEAR]
    fills_regions = any(pixels.fill_regions and pixels.inside > _NEAR for pixels in middle)
    return bool(middle) and not fills_regions and sum(pixels.total for pixels in greys.values()) < other_pixels


def is_white_a_class(counts: Counts) -> bool:
    """255 usually marks unlabelled pixels, but not among a few values that are spread out to be visible."""
    others = [value for value in counts if value != WHITE]
    return WHITE in counts and (len(others) < 2 or 20 * len(others) < others[-1] < WHITE)


def refuse_mixed_values(counts: Counts, example: str, otherwise: str) -> None:
    """Masks of several classes that were resized smoothly have values between those of the classes."""
    solid = [pixels.total for pixels in counts.values() if pixels.fill_regions]
    mixed = [pixels.total for pixels in counts.values() if not pixels.fill_regions]
    if len(mixed) >= max(_FEWEST_MIXED_VALUES, 2 * len(solid)) and 2 * sum(mixed) < sum(solid):
        raise UserError(
            f"The labels such as {example} have {len(mixed):,} values that occur only along edges, as in masks that "
            f"were resized smoothly. Resize them by the nearest neighbour. {otherwise}"
        )


def legend_of_values(counts: Counts, ignore: float | None, first: int | None, example: str) -> Legend:
    """Return every number from the first to the largest, or only those in use where they lie far apart."""
    values = [value for value in counts if value != ignore]
    are_classes = 2 <= len(values) <= MOST_CLASSES and all(x % 1 == 0 and 0 <= x <= _MOST_VALUE for x in values)
    if not are_classes:
        span = f", from {values[0]:g} to {values[-1]:g}" if values else ""
        raise UserError(
            f"The labels such as {example} hold {len(values):,} different value(s){span}. Classes are 2 to "
            f"{MOST_CLASSES:,} whole numbers from 0 up. Check the task's kind, source and ignore value."
        )
    first = int(values[0]) if first is None else first
    if values[-1] - first >= min(4 * len(values), MOST_CLASSES):
        numbers = list(map(int, values))
    else:
        numbers = [number for number in range(first, int(values[-1]) + 1) if number != ignore]
    return Legend(tuple(LegendEntry(number, str(number)) for number in numbers))
