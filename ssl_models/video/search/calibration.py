"""The score above which a hit is a match, from searching stored videos in their own store."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.storage import write_atomically
from ssl_models.video.extraction.whitening import ROWS_OF_A_VIDEO
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.motion import fit_by_features
from ssl_models.video.search.scores import compare

FORMAT_VERSION = 2
ASSUMED, _LOWEST = 0.4, 0.175
"""A few stored videos may all be unlike each other, and say too little of a new one that resembles one of them."""
_USUAL_QUERIES, _MOST_SECONDS, _SHORTLIST = 100, 120, 200
_COPY_SHARE, _HIGHEST_SHARE = 0.3, 0.6
"""Of the way from a store's usual score to that of an exact copy."""
_LARGE, _GROWTH = 1000, 0.1
_USUAL_RANK = 16
_CROWDED, _EQUAL = 0.35, 0.9
"""Shares of an exact copy's score. From the first a video may be a copy, and from the second it is one."""
_SAME_MOTION = 0.3
"""A correlation that tells copies from other videos of the same place."""
_TRIES_FOR_A_QUERY = 5


class Threshold(NamedTuple):
    score: float
    origin: str
    """Continues "The threshold is X, ..."."""
    among_stored: float = 0
    """What the calibration found, before any allowance for new videos."""


class _Searches(NamedTuple):
    best: list[float]
    """Each query's best score, apart from its own copies."""
    usual: float
    ceiling: float


def calibrate(collection: Collection, false_alarms: float) -> Threshold:
    """Of n queries without a copy, the ceil((n + 1)(1 - `false_alarms`))-th smallest best score."""
    needed, aim = math.ceil(1 / false_alarms - 1e-9) - 1, f"{100 * false_alarms:g}% of false alarms"
    found = _searches(collection, max(_USUAL_QUERIES, 2 * needed)) if len(collection) >= needed else None
    if found is None or len(found.best) < needed:
        usable = len(found.best) if found else len(collection)
        wanted = f"{needed:,} videos that are neither blank nor among many copies"
        reason = f"calibrating it for {aim} takes {wanted}, and the store has {usable:,}"
        return Threshold(ASSUMED, f"which is assumed: {reason}")
    score = sorted(found.best)[math.ceil((len(found.best) + 1) * (1 - false_alarms) - 1e-9) - 1]
    gain, origin = _unseen_gain(collection), f"calibrated on {len(found.best):,} stored videos for {aim}"
    if score < _LOWEST:
        return Threshold(round(gain * _LOWEST, 4), f"{origin}, and then raised to the lowest that is safe", score)
    highest = found.usual + _HIGHEST_SHARE * (found.ceiling - found.usual)
    return Threshold(round(max(score, min(gain * score, highest)), 4), origin, score)


def _unseen_gain(collection: Collection) -> float:
    """How much higher a new video scores than one that the whitening was fitted on.

    A fit on few frames keeps all of each one, but only a share of a new frame, which is then made a unit vector again.
    """
    record = collection.record
    if record is None or record.components is None or record.fitted_on_videos is None:
        return 1
    assert collection.extractor.whitening is not None
    width = len(collection.extractor.whitening.mean)
    return 1 + (math.sqrt(width / record.components) - 1) * max(
        0, 1 - ROWS_OF_A_VIDEO * record.fitted_on_videos / width
    )


def _searches(collection: Collection, count: int) -> _Searches:
    """Kept until the store changes or, for a large one, until its size has changed by a tenth."""
    videos, file, size = collection.videos, collection.folder / "calibration.json", len(collection)
    named = [(videos.ids[x], videos.stamps[x]) for x in collection.indices.tolist()] if size < _LARGE else None
    content = hashlib.sha256(json.dumps(named).encode()).hexdigest()[:16]
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(file.read_bytes())
        is_current = (kept["format_version"], kept["content"], kept["queries"]) == (FORMAT_VERSION, content, count)
        if is_current and abs(size - kept["videos"]) <= _GROWTH * kept["videos"]:
            return _Searches(*kept["searches"])
    found = _search_own(collection, count)
    record = {"format_version": FORMAT_VERSION, "content": content, "videos": size, "queries": count}
    write_atomically(file, json.dumps({**record, "searches": found}).encode())
    return found


def _search_own(collection: Collection, count: int) -> _Searches:
    chosen = collection.indices[permutation(len(collection), Purpose.SUBSET)[: _TRIES_FOR_A_QUERY * count]].tolist()
    searches = with_progress(islice(_search_each(collection, chosen), count), min(count, len(chosen)), "Calibrating")
    scores = []
    ceilings = []
    for falling, ceiling in searches:
        scores.append(falling)
        ceilings.append(ceiling)
    if not scores:
        return _Searches([], 0, 1)
    usual, ceiling = float(np.median([x[_usual_rank(len(x))] for x in scores])), float(np.median(ceilings))
    copy = usual + _COPY_SHARE * (ceiling - usual)
    return _Searches([float(x[x <= copy].max(initial=usual)) for x in scores], usual, ceiling)


def _usual_rank(count: int) -> int:
    """Of a video that is no copy, among so many falling scores."""
    return min(count // 2, _USUAL_RANK)


def _search_each(collection: Collection, indices: list[int]) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each video's falling scores with the others, and that of an exact copy.

    A video with very many copies is passed over. Its scores would make those of copies seem usual.
    """
    for index in indices:
        query = collection.as_query(index).middle(_MOST_SECONDS)
        others = np.setdiff1d(collection.shortlist(query, _SHORTLIST), [index])
        if not len(others):
            continue
        found = compare(collection, query, others)
        if not found.counts.any():
            continue
        scores = found.scores()
        order = np.argsort(-scores, kind="stable")
        usual = order[_usual_rank(len(order))]
        share = scores[usual] / found.ceiling()
        if share > _EQUAL or (
            share > _CROWDED and fit_by_features(collection, index, int(others[usual]), _SAME_MOTION)
        ):
            continue
        yield scores[order], found.ceiling()
