"""Groups of stored videos that are copies of each other."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ssl_models.console import with_progress
from ssl_models.evaluation.duplicates import Group, joined, largest_first, members
from ssl_models.methods.tca.copies.collection import Collection
from ssl_models.methods.tca.copies.scores import compare

LEAST_SCORE = 0.35
_SHORTLIST = 32
_MOST, _NEARLY_ALL = 0.5, 0.8


def find_video_duplicates(collection: Collection, threshold: float) -> list[Group]:
    """Two videos are copies if each shows more than half of the other. Blank frames and shared intros do not count.

    An excerpt joins its source, unless that has several different excerpts, as a compilation does, or the excerpt is in
    several different videos.
    """
    videos, seconds, shares = collection.videos, np.zeros(len(collection.videos)), dict[tuple[int, int], float]()
    for index in with_progress(collection.indices.tolist(), len(collection), "Videos compared"):
        query = collection.as_query(index)
        seconds[index] = int(query.views[0].any(1).sum())
        if seconds[index] and len(others := np.setdiff1d(collection.shortlist(query, _SHORTLIST), [index])):
            found = compare(collection, query, others)
            own = ((found.best > threshold).sum(0) / found.counts.sum(0).clamp(min=1)).tolist()
            shares |= {(index, other): x for other, x in zip(others.tolist(), own, strict=True) if x > 0}
    copies = [pair for pair, x in shares.items() if x > _MOST and shares.get(pair[::-1], 0) > _MOST]
    labels = _linked(np.arange(len(videos)), [*copies, *_equal_files(collection)])
    inside = {
        (labels[a], labels[b]): (a, b) for (a, b), x in shares.items() if x >= _NEARLY_ALL and labels[a] != labels[b]
    }
    wholes, parts = (np.bincount([pair[side] for pair in inside], minlength=len(labels)) for side in (0, 1))
    labels = _linked(labels, [pair for (part, whole), pair in inside.items() if wholes[part] == parts[whole] == 1])

    def group(own: np.ndarray) -> Group:
        """The longest is kept and, of those that are about as long, the largest file."""
        sizes = {x: int(size) if (size := videos.stamps[x].partition("-")[0]).isdecimal() else 0 for x in own.tolist()}
        longest = 0.9 * seconds[own].max() - 1
        order = sorted(sizes, key=lambda x: (seconds[x] < longest, -sizes[x], len(videos.ids[x]), videos.ids[x]))
        return Group([videos.ids[x] for x in order], videos.ids[order[0]])

    return largest_first(list(map(group, members(labels))))


def _linked(labels: np.ndarray, pairs: list[tuple[int, int]]) -> np.ndarray:
    return joined(labels, *np.array(pairs, np.int64).reshape(-1, 2).T)


def _equal_files(collection: Collection) -> Iterator[tuple[int, int]]:
    """By their size and ends, and their first frames. It finds blank videos too, and any number of copies."""
    alike = defaultdict(list)
    for index in collection.indices.tolist() if collection.record else ():
        alike[collection.videos.stamps[index]].append(index)
    for first, *others in alike.values():
        frames = collection.videos.frames(first).float()
        for other in others:
            own = collection.videos.frames(other).float()
            if own.shape == frames.shape and (own - frames).norm() < 0.1 * frames.norm():
                yield first, other
