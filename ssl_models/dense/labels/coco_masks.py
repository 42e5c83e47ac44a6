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
_MOST_CHARACTERS_OF_A_COUNT = 7


class CocoMasks(DrawnMasks):
    """The outlines of an image are JSON: its height, its width, and each object's class and segmentation."""

    def read(self, row: int) -> bytes:
        height, width, objects = json.loads(self.outlines.read(row))
        dtype = mask_type(height, width, max((value for value, _ in objects), default=0))
        try:
            drawn = [(value, _runs(outline, height, width)) for value, outline in objects]
        except (ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
            raise BrokenImage(f"an outline is damaged ({error})") from None
        pixels = np.zeros(height * width, dtype)
        for value, runs in sorted(drawn, key=lambda pair: -_area(pair[1])):
            for start, end in runs.tolist():
                pixels[start:end] = value
        mask = pixels.reshape(width, height).T
        return as_npy(mask if mask.size > MOST_PIXELS_KEPT else np.ascontiguousarray(mask))


def polygons_of(outline: Any) -> list[list[float]]:
    """Return those of three or more corners as x, y, x, y and so on. Some programs write each corner as a pair."""
    if not outline:
        return []
    is_one_polygon = not isinstance(outline[0], list) or all(_is_corner(part) for part in outline)
    polygons = []
    for polygon in [outline] if is_one_polygon else outline:
        is_in_pairs = all(map(_is_corner, polygon))
        polygons.append([number for corner in polygon for number in corner] if is_in_pairs else polygon)
    return [polygon for polygon in polygons if len(polygon) >= 6]


def _is_corner(part: Any) -> bool:
    return isinstance(part, list) and len(part) == 2 and not isinstance(part[0], list)


def _runs(outline: Any, height: int, width: int) -> np.ndarray:
    if isinstance(outline, dict):
        if list(map(float, outline["size"])) != [height, width]:
            raise ValueError(f"its size is {outline['size']}, and the image's [{height}, {width}]")
        counts = outline["counts"]
        return _runs_of_counts(_uncompressed(counts.encode()) if isinstance(counts, str) else counts, height * width)
    parts = [_runs_of_polygon(polygon, height, width) for polygon in polygons_of(outline)]
    return np.concatenate([np.zeros((0, 2), np.int64), *parts])


def _runs_of_polygon(polygon: list[float], height: int, width: int) -> np.ndarray:
    """It is checked first, as pycocotools trusts its input."""
    from pycocotools.mask import frPyObjects

    if len(polygon) % 2:
        raise ValueError("a polygon has an odd count of numbers")
    corners = np.array(polygon, np.float64).reshape(-1, 2)
    if not (np.abs(corners) <= 10 * max(height, width)).all():
        raise ValueError("a corner lies far outside the image")
    if np.abs(np.diff(corners, axis=0)).max(axis=1).sum() > _LONGEST_PERIMETER:
        raise ValueError(f"a polygon is more than {_LONGEST_PERIMETER:,} pixels long")
    (encoded,) = frPyObjects([corners.ravel().tolist()], height, width)
    return _runs_of_counts(_uncompressed(encoded["counts"]), height * width)


def _runs_of_counts(counts: Any, pixels: int) -> np.ndarray:
    """`counts` are the lengths of the runs outside and inside the object in turn."""
    lengths = np.array(counts, np.int64)
    if lengths.ndim != 1 or lengths.sum() != pixels or not 0 <= lengths.min() <= lengths.max() <= pixels:
        raise ValueError("its run lengths do not add up to the image")
    return lengths[: len(lengths) // 2 * 2].cumsum().reshape(-1, 2)


def _uncompressed(text: bytes) -> np.ndarray:
    """Return the run lengths of COCO's compressed form. pycocotools can only give them as a whole mask.

    A character, less 48, holds five bits of a signed number, the lowest first, and a sixth bit if more follow. From the
    fourth on, a number is the difference from the length two places before.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its run lengths are not in COCO's compressed form")
    lasts = np.flatnonzero(codes & 32 == 0)
    widths = np.diff(lasts, prepend=-1)
    if widths.max() > _MOST_CHARACTERS_OF_A_COUNT:
        raise ValueError("a run is longer than any image")
    firsts = lasts - widths + 1
    places = np.arange(len(codes)) - firsts.repeat(widths)
    numbers = np.add.reduceat((codes & 31) << 5 * places, firsts)
    numbers -= np.where(codes[lasts] & 16, 1 << 5 * widths, 0)
    for first in (1, 2):
        numbers[first::2] = numbers[first::2].cumsum()
    return numbers


def _area(runs: np.ndarray) -> int:
    """Pixels that several of an object's polygons cover count once."""
    starts, ends = runs[np.argsort(runs[:, 0])].T
    reached = np.maximum.accumulate(np.append(0, ends))
    return int((reached[1:] - np.maximum(starts, reached[:-1])).sum())
