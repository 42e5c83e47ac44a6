"""The score above which a hit is a match, found by searching for stored videos in their own store."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from ssl_models.core.progress import with_progress
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.storage import write_atomically
from ssl_models.video.extraction.whitening import FRAMES_PER_VIDEO
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.motion import fit_by_features
from ssl_models.video.search.scores import compare

FORMAT_VERSION = 2
ASSUMED = 0.4
"""The threshold of a store that is too small to calibrate on."""
_LOWEST_THRESHOLD = 0.175
"""A few stored videos may all be unlike each other, and say too little of a new one that resembles one of them."""

_DEFAULT_QUERIES = 100
_TRIES_PER_QUERY = 5
_QUERY_SECONDS = 120
_SHORTLIST = 200
_TYPICAL_RANK = 16
_ROUNDING = 1e-9

# Shares of the way from a store's typical score to that of an exact copy.
_COPY_SHARE = 0.3
"""A score above this is taken for that of a copy, and so for no false alarm."""
_HIGHEST_SHARE = 0.6
"""The allowance for new videos raises the threshold no further."""

# Shares of an exact copy's score.
_POSSIBLE_COPY = 0.35
_CERTAIN_COPY = 0.9
_SAME_MOTION = 0.3
"""A correlation that tells copies from other videos of the same place."""

_LARGE_STORE = 1000
_TOLERATED_GROWTH = 0.1
"""A store of that many videos keeps its calibration until its size has changed by this share."""


class Threshold(NamedTuple):
    """The score that a match must exceed, and how it came about."""

    score: float
    origin: str
    """Continues the sentence "The threshold is X, ..."."""
    among_stored: float = 0
    """What the calibration found, before any allowance for new videos."""


class _Searches(NamedTuple):
    """The scores that stored videos reach with the others. The order of the fields is stored."""

    best: list[float]
    """Each query's best score, apart from its own copies."""
    typical: float
    """The median score of a shortlisted video that is no copy."""
    ceiling: float
    """The median score of an exact copy."""


def calibrate(collection: Collection, false_alarms: float) -> Threshold:
    """Return the threshold at which the share `false_alarms` of queries without a copy gets a match.

    Of the best scores of n such queries, it is the ceil((n + 1)(1 - `false_alarms`))-th smallest.
    """
    needed = math.ceil(1 / false_alarms - _ROUNDING) - 1
    aim = f"{100 * false_alarms:g}% of false alarms"
    if len(collection) < needed:
        return _assumed_threshold(aim, needed, usable=len(collection))
    searches = _cached_searches(collection, max(_DEFAULT_QUERIES, 2 * needed))
    count = len(searches.best)
    if count < needed:
        return _assumed_threshold(aim, needed, usable=count)

    rank = math.ceil((count + 1) * (1 - false_alarms) - _ROUNDING)
    score = sorted(searches.best)[rank - 1]
    gain = _gain_of_new_videos(collection)
    origin = f"calibrated on {count:,} stored videos for {aim}"
    if score < _LOWEST_THRESHOLD:
        origin += ", and then raised to the lowest that is safe"
        return Threshold(round(gain * _LOWEST_THRESHOLD, 4), origin, score)
    highest = searches.typical + _HIGHEST_SHARE * (searches.ceiling - searches.typical)
    return Threshold(round(max(score, min(gain * score, highest)), 4), origin, score)


def _assumed_threshold(aim: str, needed: int, usable: int) -> Threshold:
    return Threshold(
        ASSUMED,
        f"which is assumed: calibrating it for {aim} takes {needed:,} videos that are neither blank nor among many "
        f"copies, and the store has {usable:,}",
    )


def _gain_of_new_videos(collection: Collection) -> float:
    """Return the factor by which a new video scores higher than one that the whitening was fitted on.

    A fit on few frames keeps all of each one, but only a share of a new frame, which is then made a unit vector again.
    """
    record = collection.record
    if record is None or record.components is None or record.fitted_on_videos is None:
        return 1
    assert collection.extractor.whitening is not None
    width = len(collection.extractor.whitening.mean)
    largest_gain = math.sqrt(width / record.components)
    unfitted_share = max(0, 1 - FRAMES_PER_VIDEO * record.fitted_on_videos / width)
    return 1 + (largest_gain - 1) * unfitted_share


def _cached_searches(collection: Collection, count: int) -> _Searches:
    """Return the kept searches for `count` videos, or make and keep them if the store has changed since."""
    file = collection.folder / "calibration.json"
    size = len(collection)
    listing = None
    if size < _LARGE_STORE:
        videos = collection.videos
        listing = [(videos.ids[index], videos.stamps[index]) for index in collection.indices.tolist()]
    content = hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(file.read_bytes())
        is_same = (record["format_version"], record["content"], record["queries"]) == (FORMAT_VERSION, content, count)
        if is_same and abs(size - record["videos"]) <= _TOLERATED_GROWTH * record["videos"]:
            return _Searches(*record["searches"])
    searches = _search_for_stored_videos(collection, count)
    record = {"format_version": FORMAT_VERSION, "content": content, "videos": size, "queries": count}
    write_atomically(file, json.dumps({**record, "searches": searches}).encode())
    return searches


def _search_for_stored_videos(collection: Collection, count: int) -> _Searches:
    shuffled = permutation(len(collection), Purpose.SUBSET)
    candidates = collection.indices[shuffled[: _TRIES_PER_QUERY * count]].tolist()
    searches = islice(_search_each(collection, candidates), count)
    results = list(with_progress(searches, min(count, len(candidates)), "Calibrating"))
    if not results:
        return _Searches(best=[], typical=0, ceiling=1)
    scores_by_query, ceilings = zip(*results, strict=True)
    typical = float(np.median([scores[_typical_rank(len(scores))] for scores in scores_by_query]))
    ceiling = float(np.median(ceilings))
    copy_level = typical + _COPY_SHARE * (ceiling - typical)
    best = [float(scores[scores <= copy_level].max(initial=typical)) for scores in scores_by_query]
    return _Searches(best, typical, ceiling)


def _typical_rank(count: int) -> int:
    """Return the rank, among `count` falling scores, at which a video is taken to be no copy."""
    return min(count // 2, _TYPICAL_RANK)


def _search_each(collection: Collection, indices: list[int]) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each video's falling scores with the others, and that of an exact copy.

    A video with very many copies is passed over. Its scores would make those of copies seem typical.
    """
    for index in indices:
        query = collection.as_query(index).middle(_QUERY_SECONDS)
        others = np.setdiff1d(collection.shortlist(query, _SHORTLIST), [index])
        if not len(others):
            continue
        comparison = compare(collection, query, others)
        if not comparison.counts.any():
            continue
        scores = comparison.scores()
        ceiling = comparison.ceiling()
        order = np.argsort(-scores, kind="stable")
        typical = order[_typical_rank(len(order))]
        share = scores[typical] / ceiling
        if share > _CERTAIN_COPY:
            continue
        if share > _POSSIBLE_COPY and fit_by_features(collection, index, int(others[typical]), _SAME_MOTION):
            continue
        yield scores[order], ceiling
