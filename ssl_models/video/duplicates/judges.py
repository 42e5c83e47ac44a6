"""The two ways to decide whether a stored video holds all of another, and which of several is the one to keep."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from ssl_models.video.duplicates.containment import Placement, locate
from ssl_models.video.duplicates.footage import Footage
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.motion import fit_by_features

_AS_MANY_PIXELS = 0.85
"""A picture with this share of another's pixels is about as large."""
_LEAST_CORRELATION = 0.5
_AS_LONG = 1.5
"""Seconds."""
_SECONDS_IN_MEMORY = 50_000
"""At 30 frames a second, their tracks take 0.4 GB."""


class Judge(Protocol):
    """For one set of videos that are alike."""

    ranked: list[int]
    """Those that can be judged. A video comes before any that could be its copy."""
    unread: set[int]

    def locate(self, copy: int, keeper: int) -> Placement | None: ...


def body(collection: Collection, index: int) -> tuple[float, float]:
    """Return a video's span without the blank frames and title cards at its ends. Infinity stands for its end."""
    rows, times = collection.frames(index)
    shown = np.flatnonzero(rows.any(1).cpu().numpy())
    if len(shown) < 2:
        return 0, math.inf
    return float(times[shown[0]]), math.inf if shown[-1] == len(times) - 1 else float(times[shown[-1]])


def body_seconds(collection: Collection, index: int) -> float:
    start, end = body(collection, index)
    return min(end, float(collection.videos.times(index)[-1])) - start + 1


class ByFeatures:
    """For features that come without their files, as in an HDF5 file."""

    def __init__(self, collection: Collection, indices: Sequence[int]) -> None:
        self._collection = collection
        ids = collection.videos.ids
        self.ranked = sorted(indices, key=lambda x: (-body_seconds(collection, x), len(ids[x]), ids[x]))
        self.unread: set[int] = set()

    def locate(self, copy: int, keeper: int) -> Placement | None:
        found = fit_by_features(self._collection, copy, keeper, _LEAST_CORRELATION)
        return None if found is None else Placement(*found)


class ByFiles:
    """It reads the files as they are now, so one that has changed is not judged by its stored features."""

    def __init__(self, collection: Collection, indices: Sequence[int]) -> None:
        self._collection = collection
        self._files = {index: file for index in indices if (file := collection.file(index)) is not None}
        kept = max(2, _SECONDS_IN_MEMORY // int(collection.videos.lengths[list(indices)].max()))
        self._footage = lru_cache(kept)(lambda index: Footage(self._files[index]))
        self._pixels: dict[int, int] = {}
        has_sound = {}
        for index in self._each_file_once():
            try:
                has_sound[index] = self._footage(index).has_sound
                self._pixels[index] = self._footage(index).pixel_count
            except BrokenVideo:
                del self._files[index]
        self.unread = set(indices) - set(self._files)

        size_ranks = _ranks({x: math.log(count) for x, count in self._pixels.items()}, -math.log(_AS_MANY_PIXELS))
        length_ranks = _ranks({x: body_seconds(collection, x) for x in self._pixels}, _AS_LONG)

        def worth(index: int) -> tuple[object, ...]:
            file = self._files[index]
            name = collection.videos.ids[index]
            content = size_ranks[index], not has_sound[index], length_ranks[index]
            return *content, file.is_symlink(), -file.stat().st_size, len(name), name

        self.ranked = sorted(self._pixels, key=worth)

    def _each_file_once(self) -> list[int]:
        """Two ids may reach one file through a linked folder. To delete that "copy" would delete the file."""
        by_entry: dict[tuple[str, str], int] = {}
        for index, file in self._files.items():
            by_entry.setdefault((os.path.realpath(file.parent), file.name), index)
        return list(by_entry.values())

    def locate(self, copy: int, keeper: int) -> Placement | None:
        if self._pixels[keeper] < _AS_MANY_PIXELS * self._pixels[copy]:
            return None
        is_unchanged = self._collection.unchanged_file(copy) is not None
        span = body(self._collection, copy) if is_unchanged else (0, math.inf)
        try:
            return locate(self._footage(copy), self._footage(keeper), span)
        except BrokenVideo:
            self.unread.add(copy)
            return None


def _ranks(values: Mapping[int, float], tolerance: float) -> dict[int, int]:
    """Number the values from the highest down. Those within `tolerance` of a rank's first share that rank."""
    ranks = {}
    rank = 0
    top = math.inf
    for key in sorted(values, key=values.__getitem__, reverse=True):
        if values[key] < top - tolerance:
            rank += 1
            top = values[key]
        ranks[key] = rank
    return ranks
