"""Counting the values that masks hold, and what the counts say about classes where no table lists them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.workers import in_threads
from ssl_models.dense.classes.legend import MOST_CLASSES, WHITE, Legend, LegendEntry
from ssl_models.dense.labels.files import WrongLabel, read_label

_FEWEST_MASKS_COUNTED = 32
_MOST_MASKS_COUNTED = 2000
_MOST_PIXELS_COUNTED = 1 << 29
_MASKS_MEASURED = 3
_COUNTING_THREADS = 4
_HIGHEST_CLASS_VALUE = 60_000
_SOLID_SHARE = 0.25
"""A value that fills regions has at least this share of its pixels inside them. One that softens edges has fewer."""
_NOISE_LEVELS = 16
"""Levels this close to black or white may be their noise."""
_MOST_STRAY_PIXELS = 16
"""With no more pixels inside its regions, a grey level may fill them by chance."""
_FEWEST_SOFT_LEVELS = 3
_FEWEST_MIXED_VALUES = 8
_VISIBLE_SPACING = 20
"""Values that are further apart than this on average were chosen to be seen."""
_SPARSE_SPACING = 4
"""Where values are this far apart on average, the numbers between them are no classes."""


class Pixels(NamedTuple):
    """How many pixels have one value."""

    total: int
    inside: int
    """The number of them whose neighbours to the right and below have that value too."""

    @property
    def fill_regions(self) -> bool:
        """Whether the value covers areas, and does not only occur along edges."""
        return self.inside >= _SOLID_SHARE * self.total


Counts = Mapping[float, Pixels]
"""The pixels of each value, from the lowest value up."""


def evenly_spaced(count: int, most: int) -> list[int]:
    """Return at most `most` indices below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def stored_classes(content: bytes, name: str) -> np.ndarray:
    """Return a mask's (H, W) numbers as floats, with NaN where the file has no data."""
    label = read_label(content, name)
    values = label.classes()
    return np.where(label.has_no_data(values), np.float32("nan"), values)


def pixels_by_value(maps: Iterable[np.ndarray]) -> Counts:
    """Count the finite values of these (H, W) maps, and stop once there are too many for classes."""
    return _sum_counts(map(_count_map, maps))


def count_values(masks: Images, read: Callable[[bytes, str], np.ndarray] = stored_classes) -> Counts:
    """Count the values of all masks, or of an even sample of many. All processes call it."""

    def count_mask(index: int) -> Counts:
        try:
            values = read(masks.read(index), masks.name(index))
        except BrokenImage:
            return {}  # A run reports the file when it meets it.
        except WrongLabel as error:
            raise UserError(f"The label {masks.name(index)} {error}.") from None
        return _count_map(np.atleast_3d(values)[..., 0])

    def count_sample() -> list[tuple[float, Pixels]]:
        largest_area = max(_area(count_mask(index)) for index in evenly_spaced(len(masks), _MASKS_MEASURED))
        affordable = _MOST_PIXELS_COUNTED // max(largest_area, 1)
        sample_size = min(_MOST_MASKS_COUNTED, max(_FEWEST_MASKS_COUNTED, affordable))
        indices = evenly_spaced(len(masks), sample_size)
        # Very large masks take turns, to spare memory.
        threads = _COUNTING_THREADS if affordable > _FEWEST_MASKS_COUNTED else 0
        counted = with_progress(in_threads(count_mask, indices, threads), len(indices), "Labels counted")
        return list(_sum_counts(counted).items())

    return {value: Pixels(*pixels) for value, pixels in on_main(count_sample)}


def black_and_white(counts: Counts) -> Legend | None:
    """Return the two classes of masks that are black and white, with or without grey edges, and None for others."""
    if 0 not in counts or max(counts) != WHITE or min(counts) < 0:
        return None
    greys = {value: pixels for value, pixels in counts.items() if 0 < value < WHITE}
    if greys and not _are_soft_edges(greys, counts[0].total + counts[WHITE].total):
        return None
    return Legend((LegendEntry(0, "0"), LegendEntry(WHITE, str(WHITE))), has_soft_edges=bool(greys))


def is_white_a_class(counts: Counts) -> bool:
    """Return whether 255 is a class.

    It usually marks unlabelled pixels, but not among a few values that are spread out to be visible.
    """
    if WHITE not in counts:
        return False
    others = [value for value in counts if value != WHITE]
    return len(others) < 2 or _VISIBLE_SPACING * len(others) < others[-1] < WHITE


def refuse_mixed_values(counts: Counts, example: str, other_remedy: str) -> None:
    """Refuse masks of several classes that were resized smoothly, and so have values between those of the classes."""
    solid = [pixels.total for pixels in counts.values() if pixels.fill_regions]
    mixed = [pixels.total for pixels in counts.values() if not pixels.fill_regions]
    has_many_mixed_values = len(mixed) >= max(_FEWEST_MIXED_VALUES, 2 * len(solid))
    is_mostly_solid = 2 * sum(mixed) < sum(solid)
    if has_many_mixed_values and is_mostly_solid:
        raise UserError(
            f"The labels such as {example} have {len(mixed):,} values that occur only along edges, as in masks that "
            f"were resized smoothly. Resize them by the nearest neighbour. {other_remedy}"
        )


def legend_of_values(counts: Counts, ignore: float | None, first: int | None, example: str) -> Legend:
    """Return a legend of every number from the first to the largest, or only of those in use if they lie far apart."""
    values = [value for value in counts if value != ignore]
    are_whole = all(value % 1 == 0 and 0 <= value <= _HIGHEST_CLASS_VALUE for value in values)
    if not are_whole or not 2 <= len(values) <= MOST_CLASSES:
        span = f", from {values[0]:g} to {values[-1]:g}" if values else ""
        raise UserError(
            f"The labels such as {example} hold {len(values):,} different value(s){span}. Classes are 2 to "
            f"{MOST_CLASSES:,} whole numbers from 0 up. Check the task's kind, source and ignore value."
        )
    if first is None:
        first = int(values[0])
    last = int(values[-1])
    are_far_apart = last - first >= min(_SPARSE_SPACING * len(values), MOST_CLASSES)
    if are_far_apart:
        numbers = [int(value) for value in values]
    else:
        numbers = [number for number in range(first, last + 1) if number != ignore]
    return Legend(tuple(LegendEntry(number, str(number)) for number in numbers))


def _count_map(values: np.ndarray) -> Counts:
    top_left = values[:-1, :-1]
    is_inside = (top_left == values[1:, :-1]) & (top_left == values[:-1, 1:])
    inside = _histogram(top_left[is_inside])
    return {value: Pixels(total, inside.get(value, 0)) for value, total in _histogram(values).items()}


def _histogram(values: np.ndarray) -> dict[float, int]:
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _sum_counts(parts: Iterable[Counts]) -> Counts:
    """Add up the counts of several masks, and stop once there are too many values for classes."""
    total: Counter[float] = Counter()
    inside: Counter[float] = Counter()
    for counts in parts:
        for value, pixels in counts.items():
            total[value] += pixels.total
            inside[value] += pixels.inside
        if len(total) > 2 * MOST_CLASSES:
            break
    return {value: Pixels(total[value], inside[value]) for value in sorted(total)}


def _area(counts: Counts) -> int:
    return sum(pixels.total for pixels in counts.values())


def _are_soft_edges(greys: Counts, black_and_white_pixels: int) -> bool:
    """Return whether the grey levels are a thin ramp from black to white, and no classes themselves."""
    if len(greys) < _FEWEST_SOFT_LEVELS or not min(greys) < WHITE / 2 < max(greys):
        return False
    middle = [pixels for value, pixels in greys.items() if _NOISE_LEVELS <= value <= WHITE - _NOISE_LEVELS]
    fills_regions = any(pixels.fill_regions and pixels.inside > _MOST_STRAY_PIXELS for pixels in middle)
    return bool(middle) and not fills_regions and _area(greys) < black_and_white_pixels
