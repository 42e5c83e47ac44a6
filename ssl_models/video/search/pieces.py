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

LONG = 256
"""Frames. Up to here a query is one piece, and a stored video is compared whole."""
_PIECE_FRAMES = 64
_STRIDE = 2
"""Seconds between the query's windows."""
_WINDOWS_AT_ONCE = 128


class Piece(NamedTuple):
    frames: slice
    """Of the query."""
    columns: np.ndarray
    """The stored video's frames to compare them with, rising."""


def cut_into_pieces(query: Query, rows: Tensor, signs: Tensor) -> Iterator[Piece]:
    """Cut a prepared query for the stored video with these unit `rows`. `signs` is the sketches' projection."""
    count = len(query.times)
    size = count if count <= LONG else _PIECE_FRAMES
    likeliest = _likeliest_frames(query, rows, signs) if min(count, len(rows)) > LONG else None
    for start in range(0, count, size):
        frames = slice(start, min(start + size, count))
        if likeliest is None:
            yield Piece(frames, np.arange(len(rows)))
        else:
            # The windows that begin just before the piece reach into it.
            firsts = likeliest[max(start - 2 * WINDOW, 0) : frames.stop]
            around = firsts[:, None] + np.arange(-WINDOW, 2 * WINDOW)
            yield Piece(frames, np.unique(around.clip(0, len(rows) - 1)))


def _likeliest_frames(query: Query, rows: Tensor, signs: Tensor) -> np.ndarray:
    """For each frame of the query: where the stored window begins that is most like a window around that frame."""
    stored = sketch_stored(rows, signs)
    windows = sketch_query(query.views.sum(0), query.times, signs)[::_STRIDE]
    # NumPy finds the place of a maximum several times faster than torch does on a CPU.
    best = np.concatenate([(part @ stored.T).cpu().numpy().argmax(1) for part in windows.split(_WINDOWS_AT_ONCE)])
    seconds = np.unique(np.floor(query.times), return_inverse=True)[1]
    return WINDOW * best[seconds // _STRIDE]
