"""Parsing the lines of YOLO's text files, and drawing their polygons as masks.

Each line is an object: its class, and then the x and y of each corner as shares of the image's width and height.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ssl_models.data.formats.rasters import as_npy
from ssl_models.data.images import Images
from ssl_models.data.sources.scenes import Scene
from ssl_models.dense.classes.legend import MOST_CLASSES
from ssl_models.dense.labels.drawn_masks import DrawnMasks, Outlines, mask_type

_OVERSHOOT = 0.01
"""How far a corner may lie outside the image, as a share of its side."""
_NUMBERS_OF_A_BOX = 4
_NUMBERS_OF_A_TRIANGLE = 6


class Polygon(NamedTuple):
    """One object."""

    class_number: int
    """YOLO's number for its class, from 0. A mask stores this plus 1."""
    corners: np.ndarray
    """(N, 2) x and y, from 0 to 1."""


class OnlyABox(ValueError):
    """The line is one of a data set for detection."""


class YoloMasks(DrawnMasks):
    """A `Store` of masks whose outlines are the images' text files."""

    def __init__(self, outlines: Outlines, images: Images) -> None:
        super().__init__(outlines)
        self._images = images

    def read(self, row: int) -> bytes:
        """Draw a mask. As in Ultralytics, a corner is the pixel that it lies in, and a polygon includes its border."""
        height, width = Scene(self._images, row).shape
        lines = self.outlines.read(row).decode().splitlines()
        polygons = [parse_polygon(line) for line in lines if line.strip()]
        highest = max((polygon.class_number + 1 for polygon in polygons), default=0)
        mask = np.zeros((height, width), mask_type(height, width, highest))
        for polygon in sorted(polygons, key=_area, reverse=True):
            corners = (polygon.corners * (width, height)).astype(np.int64)
            _fill(mask, corners, polygon.class_number + 1)
        return as_npy(mask)


def parse_polygon(line: str) -> Polygon:
    """Parse one line, or raise a ValueError that says what is wrong with it."""
    try:
        number, *coordinates = map(float, line.split())
    except ValueError:
        raise ValueError("it must hold only numbers, with spaces between them") from None
    if not number.is_integer() or not 0 <= number < MOST_CLASSES:
        raise ValueError(f"it begins with {number:g}, and a class is a whole number from 0 to {MOST_CLASSES - 1}")
    if len(coordinates) == _NUMBERS_OF_A_BOX:
        raise OnlyABox
    if len(coordinates) < _NUMBERS_OF_A_TRIANGLE or len(coordinates) % 2:
        raise ValueError(f"{len(coordinates)} numbers follow its class, and not an x and y for three or more corners")
    corners = np.array(coordinates).reshape(-1, 2)
    if not -_OVERSHOOT <= corners.min() <= corners.max() <= 1 + _OVERSHOOT:
        raise ValueError("its corners must be shares of the image's width and height, from 0 to 1")
    return Polygon(int(number), corners)


def begins_with_polygon(text: str) -> bool:
    """Return whether the first line of a text file is a polygon."""
    with suppress(ValueError):
        parse_polygon(text.strip().partition("\n")[0])
        return True
    return False


def _area(polygon: Polygon) -> float:
    """Return a polygon's share of the image, by the shoelace formula."""
    x, y = polygon.corners.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _fill(mask: np.ndarray, corners: np.ndarray, value: int) -> None:
    """Draw a polygon of (N, 2) pixels into the mask, within its box alone, so that a small object costs little."""
    left, top = corners.min(axis=0).clip(min=0)
    right, bottom = corners.max(axis=0).clip(min=0) + 1
    window = mask[top:bottom, left:right]
    if window.size:
        is_inside = Image.new("1", window.shape[::-1])
        ImageDraw.Draw(is_inside).polygon((corners - (left, top)).ravel().tolist(), fill=1)
        np.putmask(window, np.asarray(is_inside), value)
