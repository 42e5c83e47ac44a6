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

_SIMILAR_PIXEL_SHARE = 0.85
"""A picture with this share of another's pixels is about as large."""
_SIMILAR_LENGTH_SECONDS = 1.5
"""Videos whose lengths differ by no more than this are about as long."""
_LEAST_CORRELATION = 0.5
_SECONDS_IN_MEMORY = 50_000
"""At 30 frames a second, the tracks of so much footage take 0.4 GB."""
_WHOLE_VIDEO = (0, math.inf)


class Judge(Protocol):
    """Decides which videos are copies of which, within one set of similar videos."""

    ranked: list[int]
    """The videos that can be judged. A video comes before any that could be its copy."""
    unread: set[int]
    """The videos whose files are gone or cannot be read."""

    def locate(self, copy: int, keeper: int) -> Placement | None:
        """Return where `keeper` has all of `copy`, or None if it does not."""


class FeatureJudge:
    """A `Judge` for features that come without their files, as in an HDF5 file."""

    def __init__(self, collection: Collection, indices: Sequence[int]) -> None:
        self._collection = collection
        self.ranked = sorted(indices, key=self._keep_order)
        self.unread: set[int] = set()

    def locate(self, copy: int, keeper: int) -> Placement | None:
        """Return where the features of `keeper` match all of those of `copy`, or None if they do not."""
        fit = fit_by_features(self._collection, copy, keeper, _LEAST_CORRELATION)
        return None if fit is None else Placement(*fit)

    def _keep_order(self, index: int) -> tuple[float, int, str]:
        """Sort the video to keep first: the longest, then the one with the shortest name."""
        name = self._collection.videos.ids[index]
        return -body_seconds(self._collection, index), len(name), name


class FileJudge:
    """A `Judge` that reads the files as they are now, so that a changed one is not judged by its stored features."""

    def __init__(self, collection: Collection, indices: Sequence[int]) -> None:
        self._collection = collection
        self._files = {index: file for index in indices if (file := collection.file(index)) is not None}
        longest = int(collection.videos.lengths[list(indices)].max())
        self._footage = lru_cache(max(2, _SECONDS_IN_MEMORY // longest))(self._open_footage)

        self._has_sound: dict[int, bool] = {}
        self._pixel_counts: dict[int, int] = {}
        for index in self._each_file_once():
            try:
                self._has_sound[index] = self._footage(index).has_sound
                self._pixel_counts[index] = self._footage(index).pixel_count
            except BrokenVideo:
                del self._files[index]
        self.unread = set(indices) - set(self._files)
        self.ranked = self._rank()

    def locate(self, copy: int, keeper: int) -> Placement | None:
        """Return where the file of `keeper` has all of `copy`, in about as many pixels or more. Else return None."""
        if self._pixel_counts[keeper] < _SIMILAR_PIXEL_SHARE * self._pixel_counts[copy]:
            return None
        is_unchanged = self._collection.unchanged_file(copy) is not None
        body = body_span(self._collection, copy) if is_unchanged else _WHOLE_VIDEO
        try:
            return locate(self._footage(copy), self._footage(keeper), body)
        except BrokenVideo:
            self.unread.add(copy)
            return None

    def _open_footage(self, index: int) -> Footage:
        return Footage(self._files[index])

    def _each_file_once(self) -> list[int]:
        """Return one video for each file.

        Two ids may reach one file through a linked folder. To delete that "copy" would delete the file.
        """
        index_by_real_path: dict[tuple[str, str], int] = {}
        for index, file in self._files.items():
            index_by_real_path.setdefault((os.path.realpath(file.parent), file.name), index)
        return list(index_by_real_path.values())

    def _rank(self) -> list[int]:
        """Return the readable videos, the best one to keep first.

        The content decides: more pixels, then sound, then length. Among equals, a real file comes before a link, then
        the larger file, then the shorter name.
        """
        log_pixel_counts = {index: math.log(count) for index, count in self._pixel_counts.items()}
        size_ranks = _tolerant_ranks(log_pixel_counts, -math.log(_SIMILAR_PIXEL_SHARE))
        durations = {index: body_seconds(self._collection, index) for index in self._pixel_counts}
        length_ranks = _tolerant_ranks(durations, _SIMILAR_LENGTH_SECONDS)

        def keep_order(index: int) -> tuple[object, ...]:
            file = self._files[index]
            name = self._collection.videos.ids[index]
            by_content = (size_ranks[index], not self._has_sound[index], length_ranks[index])
            by_file = (file.is_symlink(), -file.stat().st_size, len(name), name)
            return by_content + by_file

        return sorted(self._pixel_counts, key=keep_order)


def body_span(collection: Collection, index: int) -> tuple[float, float]:
    """Return the start and end, in seconds, of a video without the blank frames and title cards at its ends.

    The end is infinite if the body lasts until the video ends.
    """
    rows, times = collection.frames(index)
    with_content = np.flatnonzero(rows.any(1).cpu().numpy())
    if len(with_content) < 2:
        return _WHOLE_VIDEO
    start = float(times[with_content[0]])
    if with_content[-1] == len(times) - 1:
        return start, math.inf
    return start, float(times[with_content[-1]])


def body_seconds(collection: Collection, index: int) -> float:
    """Return how long a video's `body_span` lasts. Its last frame counts for one second."""
    start, end = body_span(collection, index)
    last_frame_time = float(collection.videos.times(index)[-1])
    return min(end, last_frame_time) - start + 1


def _tolerant_ranks(values: Mapping[int, float], tolerance: float) -> dict[int, int]:
    """Number the values from the highest down. Those within `tolerance` of a rank's highest share that rank."""
    ranks = {}
    rank = 0
    highest_of_rank = math.inf
    for key in sorted(values, key=values.__getitem__, reverse=True):
        if values[key] < highest_of_rank - tolerance:
            rank += 1
            highest_of_rank = values[key]
        ranks[key] = rank
    return ranks
