"""How much a query shares with each of some videos, apart from what says nothing of a video."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.images import Rows
from ssl_models.methods.tca.copies.collection import Collection
from ssl_models.methods.tca.copies.queries import Query

_STRETCH = 2.0
"""Seconds. A video's score is that of the query's best stretch of this length."""
_BACKGROUND_SHARE, _HIGHEST_BACKGROUND = 0.5, 0.4
_FEWEST_FOR_A_BACKGROUND, _DEEPEST_RANK = 8, 16
_SAME, _ALIKE = 0.7, 0.5
"""The cosines from which two frames are the same, and from which one may be an edit of the other."""
_MANY, _MOST_COMPARED, _FRAMES_COMPARED = 3, 12, 64
_OWN_SHARE, _WHOLE_SHARE = 0.3, 0.8
_ROWS_AT_ONCE, _PRODUCTS_AT_ONCE = 1 << 11, 1 << 24


@dataclass(frozen=True)
class Comparison:
    """A frame's score is its cosine, less half of what it reaches with unrelated frames (Pizzi et al. 2023)."""

    query: Query
    videos: Rows
    best: Tensor
    """(T, videos): each query frame's best score in each, and 0 where it does not count."""
    counts: Tensor
    """(T, videos): false for a blank frame, and for one that many different videos have."""
    background: Tensor
    """(T,), to subtract from cosines."""

    def scores(self) -> np.ndarray:
        """Of each video's best stretch."""
        return self._of_best_stretch(self.best).numpy()

    def ceiling(self) -> float:
        """What an exact copy would score."""
        return float(self._of_best_stretch(((1 - self.background) * self.counts.any(1))[:, None]))

    def _of_best_stretch(self, values: Tensor) -> Tensor:
        step = float(np.median(np.diff(self.query.times))) if len(values) > 1 else _STRETCH
        length = max(1, min(round(_STRETCH / max(step, 0.5)), int(self.query.views[0].any(1).sum())))
        return values.unfold(0, length, 1).mean(2).amax(0)

    def matrix(self, at: int, rows: Tensor) -> np.ndarray:
        """(T, len(rows)) scores, for the frames of `videos[at]`."""
        cosines = (self.query.views @ rows.T).amax(0).cpu()
        return (cosines - self.background[:, None]).where(self.counts[:, at, None] & rows.any(1).cpu(), -1).numpy()


def compare(collection: Collection, query: Query, videos: Rows) -> Comparison:
    """`query` is prepared, and `videos` is not empty."""
    best = _best_cosines(collection, query.views, videos)
    background = collection.blankness(query.views[0]).cpu().clamp(min=0)
    if len(videos) >= _FEWEST_FOR_A_BACKGROUND:  # At a rank below the copies, of which there may be several.
        unrelated = best.topk(min(len(videos) // 4, _DEEPEST_RANK) + 1).values[:, -1]
        background = background.maximum(unrelated.clamp(max=_HIGHEST_BACKGROUND))
    background = _BACKGROUND_SHARE * background
    counts = query.views[0].any(1).cpu()[:, None] & ~_common(collection, query, videos, best)
    return Comparison(query, videos, (best - background[:, None]).where(counts, 0), counts, background)


def _best_cosines(collection: Collection, views: Tensor, videos: Rows) -> Tensor:
    """(T, videos), on the host."""
    lengths, columns = collection.videos.lengths[videos], []
    for part in np.split(np.arange(len(videos)), np.flatnonzero(np.diff(lengths.cumsum() // _ROWS_AT_ONCE)) + 1):
        rows, found = collection.rows_of(videos[part]), []
        owners = torch.arange(len(part)).repeat_interleave(torch.from_numpy(lengths[part])).to(rows.device)
        for own in views.split(max(1, _PRODUCTS_AT_ONCE // len(rows) // len(views)), 1):
            cosines = (own @ rows.T).amax(0)
            best = cosines.new_full((len(cosines), len(part)), -1)
            found.append(best.scatter_reduce_(1, owners.expand_as(cosines), cosines, "amax"))
        columns.append(torch.cat(found).cpu())
    return torch.cat(columns, 1)


def _common(collection: Collection, query: Query, videos: Rows, best: Tensor) -> Tensor:
    """(T, videos): the frames that at least three videos have which are otherwise different, such as an intro.

    They still count for a video that shows little else, since that is their source.
    """
    holders, found = (best > _SAME).numpy(), torch.zeros(best.shape, dtype=torch.bool)

    @cache
    def shown(at: int) -> Tensor:
        rows = collection.frames(int(videos[at])).rows
        return rows[rows.any(1)]

    def share_in(at: int, others: Tensor) -> float:
        rows = shown(at)[:: len(shown(at)) // _FRAMES_COMPARED + 1]
        return float(((rows @ others.T).amax(1) > _ALIKE).float().mean())

    is_apart = cache(lambda at, other: share_in(at, shown(other)) < 1 - _OWN_SHARE)

    @cache
    def are_many(places: Sequence[int]) -> bool:
        different: list[int] = []
        for at in sorted(places[:: len(places) // _MOST_COMPARED + 1], key=lambda at: -len(shown(at))):
            different += [at] * all(is_apart(at, other) for other in different)
            if len(different) == _MANY:
                return True
        return False

    crowded = np.flatnonzero(holders.sum(1) >= _MANY)
    if rows := [row for row in crowded.tolist() if are_many(tuple(np.flatnonzero(holders[row]).tolist()))]:
        found[rows] = True
        shared, having = query.views[0, rows], np.flatnonzero(holders[rows].any(0))
        # A source cannot be much longer than the stretch.
        having = having[collection.videos.lengths[videos[having]] <= 2 * len(rows) + 2]
        found[:, [at for at in having.tolist() if share_in(at, shared) > _WHOLE_SHARE]] = False
    return found
