"""Choosing a training view of a sample on the host: its turn, its flips, its zoom and its crop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from ssl_models.data.pixels.levels import Levels, array_of
from ssl_models.dense.data.dense_images import Sample
from ssl_models.dense.tasks import Task

_ATTEMPTS = 11
"""A crop that one class dominates is drawn again, up to ten times."""
SLOTS = 2 + 2 * _ATTEMPTS
"""The random numbers that a crop takes: its zoom, its flip, and the row and column of each attempt."""
ORIENTATION_SLOTS = 3
"""The random numbers that reorienting takes: the vertical flip, the turn, and the turn's direction."""


class CropSpan(NamedTuple):
    """One axis of a view: `source` pixels become `zoomed`, and the view is `length` of those from `offset` on."""

    source: int
    zoomed: int
    offset: int
    length: int
    is_centred: bool = False
    """Whether a pixel's label is the one under its centre. OpenCV takes the one under its corner, half a pixel off."""

    def nearest(self) -> np.ndarray:
        """Return the source pixel whose label each of the view's pixels gets."""
        in_half_pixels = 2 * np.arange(self.offset, self.offset + self.length) + self.is_centred
        return in_half_pixels * self.source // (2 * self.zoomed)

    def needed(self) -> tuple[int, int]:
        """Return the start and the end of the source pixels that interpolation may touch."""
        start = self.offset * self.source // self.zoomed
        end = (self.offset + self.length) * self.source // self.zoomed
        return max(start - 1, 0), min(end + 2, self.source)


class Crop(NamedTuple):
    """Which part of a zoomed image a view shows, and whether it is mirrored left to right."""

    rows: CropSpan
    columns: CropSpan
    zoom: float = 1.0
    flipped: bool = False

    @classmethod
    def whole(cls, height: int, width: int) -> "Crop":
        """Return the crop that shows all of an image as it is."""
        return cls(CropSpan(height, height, 0, height), CropSpan(width, width, 0, width))


@dataclass(frozen=True, kw_only=True)
class Cropping:
    """How training views are drawn."""

    size: tuple[int, int]
    """The height and width of a view."""
    zoom_range: tuple[float, float]
    flip_probability: float
    largest_class_share: float
    """A crop is drawn again if one class has at least this share of its labelled pixels."""
    vertical_flip_probability: float = 0
    turn_probability: float = 0
    """The probability of a quarter turn, to either side."""
    is_y_up: bool = False
    """Whether the y of the normals points up in the image."""
    centres_labels: bool = False
    """See `CropSpan.is_centred`."""
    partners: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each task with a left and a right class, the class that each of its classes is in a mirror image."""

    def reorient(self, sample: Sample, tasks: Sequence[Task], numbers: Sequence[float]) -> Sample:
        """Return the whole sample, flipped top to bottom and turned as ORIENTATION_SLOTS draws from 0..1 say."""
        flip_draw, turn_draw, direction_draw = numbers
        is_flipped = flip_draw < self.vertical_flip_probability
        left_turns = 0
        if turn_draw < self.turn_probability:
            left_turns = 1 if direction_draw < 0.5 else -1
        if not is_flipped and not left_turns:
            return sample

        def reoriented(values: np.ndarray) -> np.ndarray:
            return np.rot90(values[::-1] if is_flipped else values, left_turns)

        pixels = reoriented(array_of(sample.image))
        labels = reoriented(sample.labels).copy()
        for task, channel in zip(tasks, first_channels(tasks), strict=True):
            if task.kind == "normals":
                self._reorient_normals(labels[..., channel : channel + 2], is_flipped, left_turns)
        if is_flipped:  # That is a mirror image too, turned by a half.
            labels = self.with_sides_swapped(labels, tasks)
        image = Levels(pixels) if isinstance(sample.image, Levels) else Image.fromarray(pixels)
        return Sample(image, labels)

    def draw(self, shape: tuple[int, int], classes: np.ndarray | None, numbers: Sequence[float]) -> Crop:
        """Return a crop of an image with this height and width, as SLOTS draws from 0..1 say.

        A crop that one of the (H, W) `classes` dominates is drawn again.
        """
        lowest_zoom, highest_zoom = self.zoom_range
        zoom = lowest_zoom + numbers[0] * (highest_zoom - lowest_zoom)
        is_flipped = numbers[1] < self.flip_probability
        for attempt in range(_ATTEMPTS):
            slot = 2 + 2 * attempt
            rows = _draw_span(shape[0], zoom, self.size[0], numbers[slot], self.centres_labels)
            columns = _draw_span(shape[1], zoom, self.size[1], numbers[slot + 1], self.centres_labels)
            shows_everything = rows.length == rows.zoomed and columns.length == columns.zoomed
            if classes is None or shows_everything or self._is_mixed(classes[rows.nearest()][:, columns.nearest()]):
                break
        return Crop(rows, columns, zoom, is_flipped)

    def with_sides_swapped(self, labels: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        """Return (H, W, L) labels with the classes that a mirror image of them has."""
        if not self.partners:
            return labels
        labels = labels.copy()
        for task, channel in zip(tasks, first_channels(tasks), strict=True):
            if task.name in self.partners:
                classes = labels[..., channel]
                is_known = ~np.isnan(classes)
                classes[is_known] = np.take(self.partners[task.name], classes[is_known].astype(np.intp))
        return labels

    def _reorient_normals(self, xy: np.ndarray, is_flipped: bool, left_turns: int) -> None:
        """Flip and turn the (H, W, 2) x and y of normals, in place."""
        if is_flipped:
            xy[..., 1] *= -1
        if left_turns:
            sign = left_turns if self.is_y_up else -left_turns
            xy[...] = xy[..., [1, 0]] * (-sign, sign)

    def _is_mixed(self, classes: np.ndarray) -> bool:
        if self.largest_class_share == 1:
            return True
        counts = np.bincount(classes[~np.isnan(classes)].astype(np.intp), minlength=1)
        return bool(counts.max() < self.largest_class_share * counts.sum())


def first_channels(tasks: Sequence[Task]) -> list[int]:
    """Return where each task's channels begin in a sample's labels."""
    starts = []
    channel = 0
    for task in tasks:
        starts.append(channel)
        channel += task.label_channels
    return starts


def _draw_span(source: int, zoom: float, view_length: int, draw: float, is_centred: bool) -> CropSpan:
    zoomed = max(1, int(source * zoom))
    length = min(zoomed, view_length)
    offset = int(draw * (zoomed - length + 1))
    return CropSpan(source, zoomed, offset, length, is_centred)
