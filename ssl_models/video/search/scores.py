"""How much a query shares with each of some videos, apart from what says nothing of a video."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.images import Rows
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.common import common_frames
from ssl_models.video.search.pieces import LONG, Piece, cut_into_pieces
from ssl_models.video.search.queries import Query

_STRETCH = 2.0
"""Seconds. A video's score is that of the query's best stretch of this length."""
_BACKGROUND_SHARE, _HIGHEST_BACKGROUND = 0.5, 0.4
_FEWEST_FOR_A_BACKGROUND, _DEEPEST_RANK = 8, 16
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
    pieces: dict[int, list[Piece]]
    """How the query was cut for each long video, by its place in `videos`."""

    def scores(self) -> np.ndarray:
        """Of each video's best stretch."""
        return self._of_best_stretch(self.best).numpy()

    def ceiling(self) -> float:
        """What an exact copy would score."""
        return float(self._of_best_stretch(((1 - self.background) * self.counts.any(1))[:, None]))

    def _of_best_stretch(self, values: Tensor) -> Tensor:
        """A query with less than a stretch of frames that count is scored on those that it has."""
        step = float(np.median(np.diff(self.query.times))) if len(values) > 1 else _STRETCH
        length = max(1, min(round(_STRETCH / max(step, 0.5)), int(self.counts.any(1).sum())))
        return values.unfold(0, length, 1).mean(2).amax(0)

    def matrix(self, at: int, rows: Tensor, piece: Piece) -> np.ndarray:
        """Return the scores of a piece's frames with its columns of `rows`, which are the frames of `videos[at]`."""
        rows = rows[piece.columns]
        cosines = (self.query.views[:, piece.frames] @ rows.T).amax(0).cpu()
        counts = self.counts[piece.frames, at, None] & rows.any(1).cpu()
        return (cosines - self.background[piece.frames, None]).where(counts, -1).numpy()


def compare(collection: Collection, query: Query, videos: Rows) -> Comparison:
    """`query` is prepared, and `videos` is not empty."""
    best, pieces = _best_cosines(collection, query, videos)
    background = collection.blankness(query.views[0]).cpu().clamp(min=0)
    if len(videos) >= _FEWEST_FOR_A_BACKGROUND:  # At a rank below the copies, of which there may be several.
        unrelated = best.topk(min(len(videos) // 4, _DEEPEST_RANK) + 1).values[:, -1]
        background = background.maximum(unrelated.clamp(max=_HIGHEST_BACKGROUND))
    background = _BACKGROUND_SHARE * background
    counts = query.views[0].any(1).cpu()[:, None] & ~common_frames(collection, query.views[0], videos, best)
    return Comparison(query, videos, (best - background[:, None]).where(counts, 0), counts, background, pieces)


def _best_cosines(collection: Collection, query: Query, videos: Rows) -> tuple[Tensor, dict[int, list[Piece]]]:
    """Return (T, videos) on the host, and the pieces for the long videos."""
    best = torch.empty(len(query.times), len(videos))
    pieces = {}
    is_long = collection.videos.lengths[videos] > LONG
    for at in np.flatnonzero(is_long).tolist():
        rows = collection.frames(int(videos[at])).rows
        pieces[at] = list(cut_into_pieces(query, rows, collection.signs))
        for frames, columns in pieces[at]:
            compared = rows if len(columns) == len(rows) else rows[columns]
            best[frames, at] = (query.views[:, frames] @ compared.T).amax((0, 2)).cpu()

    short = np.flatnonzero(~is_long)
    blocks = collection.videos.lengths[videos[short]].cumsum() // _ROWS_AT_ONCE
    for block in np.unique(blocks):
        together = short[blocks == block]
        best[:, together] = _best_in_short_videos(collection, query.views, videos[together])
    return best, pieces


def _best_in_short_videos(collection: Collection, views: Tensor, videos: Rows) -> Tensor:
    rows = collection.rows_of(videos)
    lengths = torch.from_numpy(collection.videos.lengths[videos])
    owners = torch.arange(len(videos)).repeat_interleave(lengths).to(rows.device)
    found = []
    for part in views.split(max(1, _PRODUCTS_AT_ONCE // len(rows) // len(views)), 1):
        cosines = (part @ rows.T).amax(0)
        best = cosines.new_full((len(cosines), len(videos)), -1)
        found.append(best.scatter_reduce_(1, owners.expand_as(cosines), cosines, "amax"))
    return torch.cat(found).cpu()
