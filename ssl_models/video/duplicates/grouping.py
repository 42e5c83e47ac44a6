"""Groups of stored videos. Each has one video to keep, the keeper, and copies that show nothing more than it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.evaluation.duplicates.groups import Duplicates, as_groups, component_members, merge_components
from ssl_models.video.duplicates.containment import Placement
from ssl_models.video.duplicates.judges import FeatureJudge, FileJudge, Judge, body_seconds
from ssl_models.video.duplicates.proposals import Pair, equal_stamps, similar_features, similar_glimpses
from ssl_models.video.search.alignment import Span
from ssl_models.video.search.calibration import calibrate
from ssl_models.video.search.collection import Collection

_LOWEST_DEFAULT_THRESHOLD = 0.35
_FALSE_ALARM_SHARE = 0.05
_MOST_KEEPERS_TRIED = 8
_EXCERPT_SHARE = 0.8
"""A video with less than this share of another's length is an excerpt of it."""
_SECONDS_AFTER_LAST_FRAME = 0.5
"""A stored video is taken to end this long after its last stored frame."""

_CopiesByKeeper = dict[int, dict[int, Placement]]
"""For each video to keep, its copies and where they lie in it."""


def find_video_duplicates(collection: Collection, threshold: float | None = None) -> tuple[Duplicates, dict[str, Span]]:
    """Return the groups and, by the name of each copy, where it lies in the video to keep.

    With a `threshold`, only equal files and the videos whose features score above it are compared.
    """
    ids = collection.videos.ids
    pairs = _propose_pairs(collection, threshold)
    neighbours = defaultdict(list)
    for first, second in pairs:
        neighbours[first].append(second)
        neighbours[second].append(first)
    firsts, seconds = np.array(pairs, np.int64).reshape(-1, 2).T
    similar_sets = component_members(merge_components(np.arange(len(ids)), firsts, seconds))

    judge_class = FileJudge if collection.record else FeatureJudge
    copies_by_keeper: _CopiesByKeeper = {}
    unread = []
    for indices in with_progress(similar_sets, sum(map(len, similar_sets)), "Similar videos looked at", len):
        judge = judge_class(collection, indices.tolist())
        durations = {index: body_seconds(collection, index) for index in judge.ranked}
        copies_by_keeper |= _assign_to_keepers(judge, neighbours, durations)
        unread += [ids[index] for index in sorted(judge.unread)]

    name_lists = []
    spans = {}
    for keeper, copies in copies_by_keeper.items():
        name_lists.append([ids[index] for index in (keeper, *copies)])
        for copy, placement in copies.items():
            spans[ids[copy]] = _shared_span(collection, copy, placement)
    return Duplicates(as_groups(name_lists), unread), spans


def _propose_pairs(collection: Collection, threshold: float | None) -> list[Pair]:
    """Return the pairs of videos that may be copies, the surest first."""
    pairs: list[Pair] = []
    if collection.record is not None:
        if not any(collection.file(index) for index in collection.indices.tolist()):
            raise UserError(
                f"None of the videos of {collection.videos.location} is where it was extracted from, and only their "
                "files can tell whether they are copies. Mount their disk or, if they have moved, run "
                "extract_video_features.py again with their new place as --data."
            )
        pairs += equal_stamps(collection)
        if threshold is None:
            pairs += similar_glimpses(collection)
    if not threshold:
        threshold = max(_LOWEST_DEFAULT_THRESHOLD, calibrate(collection, _FALSE_ALARM_SHARE).among_stored)
    pairs += similar_features(collection, threshold)
    return pairs


def _assign_to_keepers(
    judge: Judge, neighbours: Mapping[int, Sequence[int]], durations: Mapping[int, float]
) -> _CopiesByKeeper:
    """Give each of the judge's videos to a keeper that holds all of it, or else make it a keeper.

    A copy is compared with the keeper itself, since a chain of copies could lead to other footage.

    Args:
        judge: Decides for one set of similar videos.
        neighbours: For each video, those that it was proposed with.
        durations: The seconds of each video's body.
    """
    copies_by_keeper: _CopiesByKeeper = {}
    keeper_of: dict[int, int] = {}
    sources_of: dict[int, list[int]] = {}
    for video in judge.ranked:
        likeliest = [keeper_of[neighbour] for neighbour in neighbours[video] if neighbour in keeper_of]
        candidates = list(dict.fromkeys([*likeliest, *copies_by_keeper]))[:_MOST_KEEPERS_TRIED]
        longer_sources = []
        for keeper in candidates:
            placement = judge.locate(video, keeper)
            if placement is None:
                continue
            is_about_as_long = durations[video] >= _EXCERPT_SHARE * durations[keeper] - 1
            if is_about_as_long:
                copies_by_keeper[keeper][video] = placement
                keeper_of[video] = keeper
                break
            longer_sources.append(keeper)
        if video not in keeper_of:
            copies_by_keeper[video] = {}
            keeper_of[video] = video
            sources_of[video] = longer_sources
    _merge_excerpts(judge, copies_by_keeper, sources_of)
    return copies_by_keeper


def _merge_excerpts(judge: Judge, copies_by_keeper: _CopiesByKeeper, sources_of: Mapping[int, Sequence[int]]) -> None:
    """Move each excerpt, with its copies, into the group of the longer video that it was cut from.

    An excerpt stays apart if it is in several videos, or if its source has several excerpts, as a compilation does.
    `sources_of` gives for each keeper the longer keepers that hold all of it.
    """
    excerpt_counts = Counter(source for sources in sources_of.values() for source in sources)
    for excerpt, sources in sources_of.items():
        if len(sources) != 1:
            continue
        (source,) = sources
        if excerpt_counts[source] != 1 or source not in copies_by_keeper:
            continue
        group = [excerpt, *copies_by_keeper[excerpt]]
        placements = {video: placement for video in group if (placement := judge.locate(video, source)) is not None}
        if len(placements) == len(group):
            copies_by_keeper[source] |= placements
            del copies_by_keeper[excerpt]


def _shared_span(collection: Collection, copy: int, placement: Placement) -> Span:
    """Return the stretch of a copy that its keeper has, and where that lies in the keeper."""
    start = max(0, -placement.offset)
    end = max(start, float(collection.videos.times(copy)[-1]) + _SECONDS_AFTER_LAST_FRAME)
    in_keeper = (start + placement.offset, end + placement.offset)
    return Span((start, end), in_keeper, placement.correlation)
