"""How much a query shares with each of some videos, apart from what says nothing of a video."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.stores import Rows
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.common import common_frames
from ssl_models.video.search.pieces import LONG_VIDEO_FRAMES, Piece, cut_into_pieces
from ssl_models.video.search.queries import Query

_STRETCH_SECONDS = 2.0
"""A video's score is that of the query's best stretch of this length."""
_SHORTEST_STEP_SECONDS = 0.5
_BACKGROUND_SHARE = 0.5
_HIGHEST_BACKGROUND = 0.4
_FEWEST_VIDEOS_FOR_A_BACKGROUND = 8
_DEEPEST_BACKGROUND_RANK = 16
_ROWS_AT_ONCE = 1 << 11
_PRODUCTS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Comparison:
    """A query's T frames against some videos.

    A frame's score is its cosine, less half of what it reaches with unrelated frames (Pizzi et al. 2023).
    """

    query: Query
    videos: Rows
    best: Tensor
    """(T, videos): each query frame's best score in each, and 0 where it does not count."""
    counts: Tensor
    """(T, videos): whether the frame counts. A blank one does not, nor one that many different videos have."""
    background: Tensor
    """(T,): what is subtracted from each frame's cosines."""
    pieces: dict[int, list[Piece]]
    """How the query was cut for each long video, by the video's position in `videos`."""

    def scores(self) -> np.ndarray:
        """Return the score of each video's best stretch."""
        return self._best_stretch(self.best).numpy()

    def ceiling(self) -> float:
        """Return what an exact copy would score."""
        frame_scores = (1 - self.background) * self.counts.any(1)
        return float(self._best_stretch(frame_scores[:, None]))

    def matrix(self, column: int, rows: Tensor, piece: Piece) -> np.ndarray:
        """Return the scores of a piece's frames with its columns of `rows`, which are those of `videos[column]`."""
        rows = rows[piece.columns]
        cosines = (self.query.views[:, piece.frames] @ rows.T).amax(0).cpu()
        counts = self.counts[piece.frames, column, None] & rows.any(1).cpu()
        return (cosines - self.background[piece.frames, None]).where(counts, -1).numpy()

    def _best_stretch(self, frame_scores: Tensor) -> Tensor:
        """Return the highest mean over a stretch in each column of (T, videos).

        A query with less than a stretch of frames that count is scored on those that it has.
        """
        step = float(np.median(np.diff(self.query.times))) if len(frame_scores) > 1 else _STRETCH_SECONDS
        frames_in_stretch = round(_STRETCH_SECONDS / max(step, _SHORTEST_STEP_SECONDS))
        frames_that_count = int(self.counts.any(1).sum())
        length = max(1, min(frames_in_stretch, frames_that_count))
        return frame_scores.unfold(0, length, 1).mean(2).amax(0)


def compare(collection: Collection, query: Query, videos: Rows) -> Comparison:
    """Compare a prepared query with one or more videos, frame by frame."""
    cosines, pieces = _best_cosines(collection, query, videos)
    background = _BACKGROUND_SHARE * _cosines_with_unrelated(collection, query, cosines)
    is_informative = query.views[0].any(1).cpu()
    counts = is_informative[:, None] & ~common_frames(collection, query.views[0], videos, cosines)
    best = (cosines - background[:, None]).where(counts, 0)
    return Comparison(query, videos, best, counts, background, pieces)


def _cosines_with_unrelated(collection: Collection, query: Query, cosines: Tensor) -> Tensor:
    """Return (T,): what each frame reaches with a drawn card or, if that is more, with a video that is no copy."""
    with_cards = collection.blankness(query.views[0]).cpu().clamp(min=0)
    video_count = cosines.shape[1]
    if video_count < _FEWEST_VIDEOS_FOR_A_BACKGROUND:
        return with_cards
    rank = min(video_count // 4, _DEEPEST_BACKGROUND_RANK)  # Below the copies, of which there may be several.
    with_videos = cosines.topk(rank + 1).values[:, -1]
    return with_cards.maximum(with_videos.clamp(max=_HIGHEST_BACKGROUND))


def _best_cosines(collection: Collection, query: Query, videos: Rows) -> tuple[Tensor, dict[int, list[Piece]]]:
    """Return each frame's highest cosine in each video, as (T, videos) on the host, and the long videos' pieces."""
    best = torch.empty(len(query.times), len(videos))
    pieces = {}
    is_long = collection.videos.lengths[videos] > LONG_VIDEO_FRAMES
    for column in np.flatnonzero(is_long).tolist():
        rows = collection.frames(int(videos[column])).rows
        pieces[column] = list(cut_into_pieces(query, rows, collection.projection))
        for piece in pieces[column]:
            compared = rows if len(piece.columns) == len(rows) else rows[piece.columns]
            best[piece.frames, column] = (query.views[:, piece.frames] @ compared.T).amax((0, 2)).cpu()

    short_columns = np.flatnonzero(~is_long)
    block_of_column = collection.videos.lengths[videos[short_columns]].cumsum() // _ROWS_AT_ONCE
    for block in np.unique(block_of_column):
        columns = short_columns[block_of_column == block]
        best[:, columns] = _best_in_short_videos(collection, query.views, videos[columns])
    return best, pieces


def _best_in_short_videos(collection: Collection, views: Tensor, videos: Rows) -> Tensor:
    """Return (T, videos) highest cosines over all views, from one product with the frames of all these videos."""
    rows = collection.rows_of(videos)
    lengths = torch.from_numpy(collection.videos.lengths[videos])
    video_of_row = torch.arange(len(videos)).repeat_interleave(lengths).to(rows.device)
    frames_at_once = max(1, _PRODUCTS_AT_ONCE // len(rows) // len(views))
    results = []
    for part in views.split(frames_at_once, 1):
        cosines = (part @ rows.T).amax(0)
        best = cosines.new_full((len(cosines), len(videos)), -1)
        results.append(best.scatter_reduce_(1, video_of_row.expand_as(cosines), cosines, "amax"))
    return torch.cat(results).cpu()
