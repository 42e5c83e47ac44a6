"""Drawing COCO's polygons and run lengths, at a cost that grows with the objects' areas and not with their number.

COCO counts pixels down each column in turn. Here an object is its runs: (N, 2) starts and ends in that order.
"""

import json
from typing import Any

import numpy as np

from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import as_npy
from ssl_models.dense.labels.drawn_masks import DrawnMasks, mask_type
from ssl_models.dense.labels.files import MOST_PIXELS_KEPT

_LONGEST_PERIMETER = 1 << 22
"""pycocotools holds several numbers for each fifth of a pixel along a polygon."""
_FARTHEST_CORNER = 10
"""In lengths of the image's longer side."""
_NUMBERS_OF_A_TRIANGLE = 6

# The compressed form of run lengths.
_MOST_CHARACTERS_OF_A_COUNT = 7
_BITS_PER_CHARACTER = 5
_VALUE_BITS = 0b011111
_SIGN_BIT = 0b010000
_MORE_FOLLOW = 0b100000


class CocoMasks(DrawnMasks):
    """A `Store` of masks whose outlines are JSON: a height, a width, and each object's class and segmentation."""

    def read(self, row: int) -> bytes:
        height, width, objects = json.loads(self.outlines.read(row))
        dtype = mask_type(height, width, max((value for value, _ in objects), default=0))
        try:
            drawn = [(value, _runs(outline, height, width)) for value, outline in objects]
        except (ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
            raise BrokenImage(f"an outline is damaged ({error})") from None
        pixels = np.zeros(height * width, dtype)
        largest_first = sorted(drawn, key=lambda value_and_runs: -_area(value_and_runs[1]))
        for value, runs in largest_first:
            for start, end in runs.tolist():
                pixels[start:end] = value
        mask = pixels.reshape(width, height).T
        # A huge mask is subsampled when it is read, so a copy in row order would be wasted.
        return as_npy(mask if mask.size > MOST_PIXELS_KEPT else np.ascontiguousarray(mask))


def polygons_of(outline: Any) -> list[list[float]]:
    """Return an outline's polygons of three or more corners, each as x, y, x, y and so on.

    Some programs write each corner as a pair, or a single polygon without a list around it.
    """
    if not outline:
        return []
    is_one_polygon = not isinstance(outline[0], list) or all(_is_corner(part) for part in outline)
    polygons = []
    for polygon in [outline] if is_one_polygon else outline:
        is_in_pairs = all(map(_is_corner, polygon))
        polygons.append([number for corner in polygon for number in corner] if is_in_pairs else polygon)
    return [polygon for polygon in polygons if len(polygon) >= _NUMBERS_OF_A_TRIANGLE]


def _is_corner(part: Any) -> bool:
    return isinstance(part, list) and len(part) == 2 and not isinstance(part[0], list)


def _runs(outline: Any, height: int, width: int) -> np.ndarray:
    """Return the (N, 2) runs of an outline, which is a mapping with run lengths or a list of polygons."""
    if isinstance(outline, dict):
        if list(map(float, outline["size"])) != [height, width]:
            raise ValueError(f"its size is {outline['size']}, and the image's [{height}, {width}]")
        counts = outline["counts"]
        if isinstance(counts, str):
            counts = _uncompressed(counts.encode())
        return _runs_of_counts(counts, height * width)
    parts = [_runs_of_polygon(polygon, height, width) for polygon in polygons_of(outline)]
    return np.concatenate([np.zeros((0, 2), np.int64), *parts])


def _runs_of_polygon(polygon: list[float], height: int, width: int) -> np.ndarray:
    """Return the runs inside a polygon. It is checked first, as pycocotools trusts its input."""
    from pycocotools.mask import frPyObjects

    if len(polygon) % 2:
        raise ValueError("a polygon has an odd count of numbers")
    corners = np.array(polygon, np.float64).reshape(-1, 2)
    if not (np.abs(corners) <= _FARTHEST_CORNER * max(height, width)).all():
        raise ValueError("a corner lies far outside the image")
    perimeter = np.abs(np.diff(corners, axis=0)).max(axis=1).sum()
    if perimeter > _LONGEST_PERIMETER:
        raise ValueError(f"a polygon is more than {_LONGEST_PERIMETER:,} pixels long")
    (encoded,) = frPyObjects([corners.ravel().tolist()], height, width)
    return _runs_of_counts(_uncompressed(encoded["counts"]), height * width)


def _runs_of_counts(counts: Any, pixels: int) -> np.ndarray:
    """Return an object's runs from `counts`, the lengths of the stretches outside and inside it in turn."""
    lengths = np.array(counts, np.int64)
    if lengths.ndim != 1 or lengths.sum() != pixels or not 0 <= lengths.min() <= lengths.max() <= pixels:
        raise ValueError("its run lengths do not add up to the image")
    run_count = len(lengths) // 2
    return lengths[: 2 * run_count].cumsum().reshape(-1, 2)


def _uncompressed(text: bytes) -> np.ndarray:
    """Return the run lengths of COCO's compressed form. pycocotools can only give them as a whole mask.

    A character, less 48, holds five bits of a signed number, the lowest first, and a sixth bit if more follow. From the
    fourth on, a number is the difference from the length two places before.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > _MORE_FOLLOW | _VALUE_BITS or codes[-1] & _MORE_FOLLOW:
        raise ValueError("its run lengths are not in COCO's compressed form")

    # Each of these has an element for each number.
    last_characters = np.flatnonzero(codes & _MORE_FOLLOW == 0)
    widths = np.diff(last_characters, prepend=-1)
    if widths.max() > _MOST_CHARACTERS_OF_A_COUNT:
        raise ValueError("a run is longer than any image")
    first_characters = last_characters - widths + 1

    positions_in_number = np.arange(len(codes)) - first_characters.repeat(widths)
    shifted = (codes & _VALUE_BITS) << (_BITS_PER_CHARACTER * positions_in_number)
    numbers = np.add.reduceat(shifted, first_characters)
    numbers -= np.where(codes[last_characters] & _SIGN_BIT, 1 << (_BITS_PER_CHARACTER * widths), 0)
    for first in (1, 2):
        numbers[first::2] = numbers[first::2].cumsum()
    return numbers


def _area(runs: np.ndarray) -> int:
    """Return the number of an object's pixels. Those that several of its polygons cover count once."""
    starts, ends = runs[np.argsort(runs[:, 0])].T
    covered_up_to = np.maximum.accumulate(np.append(0, ends))
    new_starts = np.maximum(starts, covered_up_to[:-1])
    return int((covered_up_to[1:] - new_starts).sum())
