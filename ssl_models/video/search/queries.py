"""A query: its frames' features in one or more views, and the time that each frame stands for."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ssl_models.video.extraction.whitening import Whitening


@dataclass(frozen=True)
class Query:
    """The video that is searched for. Once `Collection.prepared` has made it so, its rows are unit or, if blank, 0."""

    views: Tensor
    """(views, T, D): the frames as they are and, from a file, also mirrored and without bars."""
    times: np.ndarray
    """(T,) seconds, rising."""
    edges: np.ndarray
    """(T + 1,) seconds: frame i stands for the time from edge i to the next."""
    turned: tuple["Query", ...] = ()
    """About one frame a second, turned by one, two and three quarters. Empty where there is no file to read."""

    @classmethod
    def of_stored(cls, frames: Tensor, times: Tensor) -> "Query":
        """Return the query with one view of a stored video's (T, D) frames, without any repeated ones."""
        distinct = distinct_times(times)
        seconds = times.numpy()[distinct].astype(np.float64)
        return cls(frames[distinct][None], seconds, edges_of(seconds))

    def part(self, frames: slice) -> "Query":
        """Return the query of some consecutive frames, without the turned ones."""
        return Query(self.views[:, frames], self.times[frames], self.edges[frames.start : frames.stop + 1])

    def middle(self, count: int) -> "Query":
        """Return the query of at most `count` frames from the middle, without the turned ones."""
        first = max(0, (len(self.times) - count) // 2)
        return self.part(slice(first, first + count))

    def whitened(self, whitening: Whitening | None) -> "Query":
        """Return the query with all its views and turns whitened, if there is a whitening."""
        if whitening is None:
            return self
        views = whitening(self.views.flatten(0, 1)).unflatten(0, self.views.shape[:2])
        return replace(self, views=views, turned=tuple(turn.whitened(whitening) for turn in self.turned))


def distinct_times(times: Tensor) -> np.ndarray:
    """Return the numbers of the frames that are later than all before them. A stored video ends on a repeat."""
    latest_so_far = np.maximum.accumulate(times.numpy())
    return np.flatnonzero(np.diff(latest_so_far, prepend=-np.inf) > 0)


def edges_of(times: np.ndarray) -> np.ndarray:
    """Return the (T + 1,) edges of T frames that are about a second apart, in a video whose end is not known."""
    midpoints = (times[1:] + times[:-1]) / 2
    return np.concatenate([times[:1], midpoints, times[-1:] + 0.5])
