"""Groups of stored videos that are copies of each other."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from ssl_models.console import with_progress
from ssl_models.evaluation.duplicates import Group, joined, largest_first, members
from ssl_models.methods.tca.copies.collection import Collection
from ssl_models.methods.tca.copies.queries import Query, edges_of, without_bars
from ssl_models.methods.tca.copies.scores import Comparison, compare
from ssl_models.methods.tca.extraction.decoding import centre, frames_at
from ssl_models.methods.tca.features.videos import BrokenVideo

LEAST_SCORE = 0.35
_SHORTLIST, _FRAMES_READ = 32, 8
_NEAR = 0.5
"""Of the threshold. A video that scores this with another is checked for bars."""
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
        for pair, share in _shares(collection, index, query, threshold) if seconds[index] else ():
            shares[pair] = max(share, shares.get(pair, 0))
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


def _shares(
    collection: Collection, index: int, query: Query, threshold: float
) -> Iterator[tuple[tuple[int, int], float]]:
    """For each video that matches this one: the pair, and the share of the first that the second shows."""
    if not len(others := np.setdiff1d(collection.shortlist(query, _SHORTLIST), [index])):
        return
    found = compare(collection, query, others)
    scores = found.scores()
    for at in np.flatnonzero(scores > threshold).tolist():
        yield (index, int(others[at])), _share(found, at, scores[at])
    is_near = (scores > _NEAR * threshold) & (scores <= threshold)
    if is_near.any() and (inner := _without_bars(collection, index, query)) is not None:
        found = compare(collection, inner, others)
        for at in np.flatnonzero(is_near & ((scores := found.scores()) > threshold)).tolist():
            share, lengths = _share(found, at, scores[at]), collection.videos.lengths
            yield (index, int(others[at])), share
            yield (int(others[at]), index), min(1, share * lengths[index] / lengths[others[at]])


def _share(found: Comparison, at: int, score: float) -> float:
    """Where one stretch matches, the rest need only score half as well."""
    return float((found.best[:, at] > score / 2).sum() / found.counts[:, at].sum().clamp(min=1))


def _without_bars(collection: Collection, index: int, query: Query) -> Query | None:
    """A few frames, read again from the file, if it is still there and has bars. The stored features include those."""
    if (file := collection.record and collection.record.file_of(collection.videos.ids[index])) is None:
        return None
    times = query.times[query.views[0].any(1).cpu().numpy()]
    times = times[:: len(times) // _FRAMES_READ + 1]
    with suppress(BrokenVideo):
        (middle,) = frames_at(str(file), [times[len(times) // 2]])
        if without_bars(middle).shape != middle.shape:
            features, whitening = collection.extractor.features.to(collection.device), collection.extractor.whitening
            pixels = torch.stack([centre(without_bars(x), features.size) for x in frames_at(str(file), times.tolist())])
            rows = features(pixels.to(collection.device))[None]
            return collection.prepared(Query(rows, times, edges_of(times)).whitened(whitening))
    return None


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
