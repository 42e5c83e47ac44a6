"""Where a sample's training view lies. This is drawn in the workers, so that only that part travels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SLOTS = 24
"""The random numbers that a crop takes."""
_REDRAWS = 10


class Span(NamedTuple):
    """One axis of a view: `source` pixels become `zoomed`, and the view is `length` of those from `offset` on."""

    source: int
    zoomed: int
    offset: int
    length: int

    def nearest(self) -> np.ndarray:
        """The source of each of the view's pixels, rounded down as OpenCV does."""
        return np.arange(self.offset, self.offset + self.length) * self.source // self.zoomed

    def needed(self) -> tuple[int, int]:
        """The source pixels that interpolation may touch."""
        start, end = (place * self.source // self.zoomed for place in (self.offset, self.offset + self.length))
        return max(start - 1, 0), min(end + 2, self.source)


class Crop(NamedTuple):
    rows: Span
    columns: Span
    zoom: float = 1.0
    flipped: bool = False

    @classmethod
    def whole(cls, height: int, width: int) -> "Crop":
        return cls(Span(height, height, 0, height), Span(width, width, 0, width))


@dataclass(frozen=True, kw_only=True)
class Cropping:
    size: tuple[int, int]
    zoom_range: tuple[float, float]
    flip_probability: float
    largest_class_share: float

    def draw(self, shape: tuple[int, int], classes: np.ndarray | None, numbers: Sequence[float]) -> Crop:
        """`numbers` are SLOTS draws from 0..1. A crop that one of `classes`, (H, W), dominates is drawn again."""
        zoom = self.zoom_range[0] + numbers[0] * (self.zoom_range[1] - self.zoom_range[0])
        for attempt in range(_REDRAWS + 1):
            rows, columns = (
                _span(shape[axis], zoom, self.size[axis], numbers[2 + 2 * attempt + axis]) for axis in (0, 1)
            )
            is_whole = (rows.length, columns.length) == (rows.zoomed, columns.zoomed)
            if classes is None or is_whole or self._is_mixed(classes[rows.nearest()][:, columns.nearest()]):
                break
        return Crop(rows, columns, zoom, numbers[1] < self.flip_probability)

    def _is_mixed(self, classes: np.ndarray) -> bool:
        if self.largest_class_share == 1:
            return True
        counts = np.bincount(classes[~np.isnan(classes)].astype(np.intp), minlength=1)
        return bool(counts.max() < self.largest_class_share * counts.sum())


def _span(source: int, zoom: float, size: int, number: float) -> Span:
    zoomed = max(1, int(source * zoom))
    length = min(zoomed, size)
    return Span(source, zoomed, int(number * (zoomed - length + 1)), length)
