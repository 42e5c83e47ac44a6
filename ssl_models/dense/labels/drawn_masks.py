"""Masks that are drawn from their objects' outlines whenever they are read, as COCO's and YOLO's are."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.stores import PackedBytes, Rows
from ssl_models.dense.labels.files import MOST_PIXELS_KEPT

MOST_PIXELS = 1 << 28
"""No larger mask is drawn, as a size in a file of outlines may be damaged."""


class Outlines:
    """A `Store` of each image's outlines, as text."""

    def __init__(self, names: Iterable[str], texts: Iterable[str]) -> None:
        self._names = PackedBytes(name.encode(errors="replace") for name in names)
        self._texts = PackedBytes(text.encode(errors="replace") for text in texts)

    def read(self, row: int) -> bytes:
        return self._texts[row]

    def name(self, row: int) -> str:
        return self._names[row].decode()

    def byte_sizes(self, rows: Rows) -> Rows:
        return np.array([len(self._texts[row]) for row in rows.tolist()], np.int64)


class DrawnMasks:
    """A `Store` of .npy files. Each format has a subclass that draws them, with smaller objects on top."""

    def __init__(self, outlines: Outlines) -> None:
        self.outlines = outlines

    def read(self, row: int) -> bytes:
        """Draw one image's mask, and return it as a .npy file."""
        raise NotImplementedError

    def name(self, row: int) -> str:
        return self.outlines.name(row)

    def byte_sizes(self, rows: Rows) -> Rows:
        return self.outlines.byte_sizes(rows)


def as_stored(labels: Images) -> Images:
    """Return drawn masks as their outlines, which are far quicker to compare, and other labels as they are."""
    if isinstance(labels.store, DrawnMasks):
        return replace(labels, store=labels.store.outlines)
    return labels


def mask_type(height: int, width: int, highest: int) -> type[np.uint8] | type[np.uint16]:
    """Return the type for a mask of that size with values up to `highest`. Raises `BrokenImage` beyond the limit."""
    if min(height, width) < 1 or height * width > MOST_PIXELS:
        raise BrokenImage(f"its size is {width}x{height}, and a mask may have 1 to {MOST_PIXELS:,} pixels")
    is_huge = height * width > MOST_PIXELS_KEPT
    return np.uint8 if is_huge and highest <= np.iinfo(np.uint8).max else np.uint16
