"""A long query is compared piece by piece, and each piece only with the likely parts of a long video.

Comparing all frames with all frames would cost the product of the two lengths. Here only the sketches do, which takes
a fiftieth of the arithmetic.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ssl_models.video.search.queries import Query
from ssl_models.video.search.sketches import WINDOW, sketch_query, sketch_stored

LONG_VIDEO_FRAMES = 256
"""Up to so many frames, a query is one piece, and a stored video is compared whole."""
_PIECE_FRAMES = 64
_STRIDE_SECONDS = 2
"""The time between the query's windows."""
_WINDOWS_AT_ONCE = 128


class Piece(NamedTuple):
    """A part of a query, and what it is compared with in one stored video."""

    frames: slice
    """The query's frames."""
    columns: np.ndarray
    """The stored video's frames to compare them with, rising."""


def cut_into_pieces(query: Query, rows: Tensor, projection: Tensor) -> Iterator[Piece]:
    """Cut a prepared query for the stored video with these unit `rows`. `projection` is the collection's."""
    count = len(query.times)
    size = count if count <= LONG_VIDEO_FRAMES else _PIECE_FRAMES
    are_both_long = min(count, len(rows)) > LONG_VIDEO_FRAMES
    likeliest = _likeliest_frames(query, rows, projection) if are_both_long else None
    for start in range(0, count, size):
        frames = slice(start, min(start + size, count))
        if likeliest is None:
            yield Piece(frames, np.arange(len(rows)))
        else:
            # The windows that begin just before the piece reach into it.
            window_starts = likeliest[max(start - 2 * WINDOW, 0) : frames.stop]
            around = window_starts[:, None] + np.arange(-WINDOW, 2 * WINDOW)
            yield Piece(frames, np.unique(around.clip(0, len(rows) - 1)))


def _likeliest_frames(query: Query, rows: Tensor, projection: Tensor) -> np.ndarray:
    """Return, for each frame of the query, where the stored window begins that is most like one around it."""
    stored = sketch_stored(rows, projection)
    windows = sketch_query(query.views.sum(0), query.times, projection)[::_STRIDE_SECONDS]
    # NumPy finds the place of a maximum several times faster than torch does on a CPU.
    best = np.concatenate([(part @ stored.T).cpu().numpy().argmax(1) for part in windows.split(_WINDOWS_AT_ONCE)])
    _, second_of_frame = np.unique(np.floor(query.times), return_inverse=True)
    return WINDOW * best[second_of_frame // _STRIDE_SECONDS]
