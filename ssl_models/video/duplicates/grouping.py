"""Groups of stored videos, each of one to keep and of others that show nothing more than it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError
from ssl_models.evaluation.duplicates.groups import Duplicates, as_groups, joined, members
from ssl_models.video.duplicates.containment import Placement
from ssl_models.video.duplicates.judges import ByFeatures, ByFiles, Judge, body_seconds
from ssl_models.video.duplicates.proposals import Pair, equal_stamps, similar_features, similar_glimpses
from ssl_models.video.search.alignment import Span
from ssl_models.video.search.calibration import calibrate
from ssl_models.video.search.collection import Collection

_LEAST_SCORE = 0.35
_MOST_TRIED = 8
_WHOLE = 0.8
"""A video with less than this share of another's length is an excerpt of it."""

_Copies = dict[int, dict[int, Placement]]
"""For each video to keep, its copies and where they lie in it."""


def find_video_duplicates(collection: Collection, threshold: float | None = None) -> tuple[Duplicates, dict[str, Span]]:
    """Return the groups and, for each copy, where it lies in the video to keep.

    With a `threshold`, only equal files and the videos whose features score above it are compared.
    """
    ids = collection.videos.ids
    pairs = _proposed(collection, threshold)
    neighbours = defaultdict(list)
    for first, second in pairs:
        neighbours[first].append(second)
        neighbours[second].append(first)
    alike = members(joined(np.arange(len(ids)), *np.array(pairs, np.int64).reshape(-1, 2).T))

    copies: _Copies = {}
    unread = []
    for indices in with_progress(alike, sum(map(len, alike)), "Similar videos looked at", len):
        judge = (ByFiles if collection.record else ByFeatures)(collection, indices.tolist())
        seconds = {index: body_seconds(collection, index) for index in judge.ranked}
        copies |= _sort_out(judge, neighbours, seconds)
        unread += [ids[index] for index in sorted(judge.unread)]
    groups = as_groups([ids[index] for index in (keeper, *found)] for keeper, found in copies.items())
    spans = {ids[copy]: _span(collection, copy, where) for found in copies.values() for copy, where in found.items()}
    return Duplicates(groups, unread), spans


def _proposed(collection: Collection, threshold: float | None) -> list[Pair]:
    """The surest come first."""
    pairs: list[Pair] = []
    if collection.record is not None:
        if not any(map(collection.file, collection.indices.tolist())):
            raise UserError(
                f"None of the videos of {collection.videos.location} is where it was extracted from, and only their "
                "files can tell whether they are copies. Mount their disk or, if they have moved, run "
                "extract_video_features.py again with their new place as --data."
            )
        pairs += equal_stamps(collection)
        if threshold is None:
            pairs += similar_glimpses(collection)
    threshold = threshold or max(_LEAST_SCORE, calibrate(collection, 0.05).among_stored)
    return [*pairs, *similar_features(collection, threshold)]


def _sort_out(judge: Judge, neighbours: Mapping[int, Sequence[int]], seconds: Mapping[int, float]) -> _Copies:
    """Give each video to one that holds all of it, or else make it one to keep.

    A copy is compared with that video itself, since a chain of copies could lead to other footage.
    """
    copies: _Copies = {}
    keeper_of: dict[int, int] = {}
    sources: dict[int, list[int]] = {}
    for index in judge.ranked:
        likeliest = [keeper_of[other] for other in neighbours[index] if other in keeper_of]
        candidates = list(dict.fromkeys([*likeliest, *copies]))[:_MOST_TRIED]
        longer = []
        for keeper in candidates:
            placement = judge.locate(index, keeper)
            if placement is not None and seconds[index] >= _WHOLE * seconds[keeper] - 1:
                copies[keeper][index] = placement
                keeper_of[index] = keeper
                break
            if placement is not None:
                longer.append(keeper)
        else:
            copies[index] = {}
            keeper_of[index] = index
            sources[index] = longer
    _add_excerpts(judge, copies, sources)
    return copies


def _add_excerpts(judge: Judge, copies: _Copies, sources: Mapping[int, Sequence[int]]) -> None:
    """An excerpt joins its source, unless it is in several videos, or that has several, as a compilation does."""
    excerpts_of = Counter(source for found in sources.values() for source in found)
    for excerpt, found in sources.items():
        if len(found) != 1 or excerpts_of[found[0]] != 1 or found[0] not in copies:
            continue
        group = [excerpt, *copies[excerpt]]
        placements = {index: where for index in group if (where := judge.locate(index, found[0])) is not None}
        if len(placements) == len(group):
            copies[found[0]] |= placements
            del copies[excerpt]


def _span(collection: Collection, copy: int, placement: Placement) -> Span:
    start = max(0, -placement.offset)
    end = max(start, float(collection.videos.times(copy)[-1]) + 0.5)
    return Span((start, end), (start + placement.offset, end + placement.offset), placement.correlation)
