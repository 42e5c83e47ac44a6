"""A query's frames. A file is sampled more closely than a stored video, at its cuts too, and in several views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError
from ssl_models.video.extraction.decoding import Damage, centre, decode_frames, duration, frames_at
from ssl_models.video.extraction.extractor import FrameFeatures, warn_of_damage
from ssl_models.video.extraction.whitening import Whitening
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.search.bars import without_bars

_STEP, _SHORTEST_SHOT = 0.5, 0.2
"""Seconds."""
_CUT_LEVELS, _CUT_RATIO = 12, 3
_SAMPLES_AT_ONCE = 8
_TURNED_STEP = 0.9
"""The fewest seconds between two frames that are also turned."""


@dataclass(frozen=True)
class Query:
    views: Tensor
    """(views, T, D)."""
    times: np.ndarray
    """(T,) seconds, rising."""
    edges: np.ndarray
    """(T + 1,): frame i stands for the time from edge i to the next."""
    turned: tuple["Query", ...] = ()
    """About one frame a second, turned by one, two and three quarters. Empty where there is no file to read."""

    @classmethod
    def of_stored(cls, frames: Tensor, times: Tensor) -> "Query":
        kept = distinct_times(times)
        seconds = times.numpy()[kept].astype(np.float64)
        return cls(frames[kept][None], seconds, edges_of(seconds))

    def part(self, frames: slice) -> "Query":
        """Consecutive frames, without the turned ones."""
        return Query(self.views[:, frames], self.times[frames], self.edges[frames.start : frames.stop + 1])

    def middle(self, count: int) -> "Query":
        """At most so many frames."""
        first = max(0, (len(self.times) - count) // 2)
        return self.part(slice(first, first + count))

    def whitened(self, whitening: Whitening | None) -> "Query":
        if whitening is None:
            return self
        views = whitening(self.views.flatten(0, 1)).unflatten(0, self.views.shape[:2])
        return replace(self, views=views, turned=tuple(query.whitened(whitening) for query in self.turned))


def distinct_times(times: Tensor) -> np.ndarray:
    """The places of the frames that are later than all before them. A stored video ends on a repeat."""
    seconds = times.numpy()
    return np.flatnonzero(np.diff(np.maximum.accumulate(seconds), prepend=-np.inf) > 0)


def edges_of(times: np.ndarray) -> np.ndarray:
    """For frames about a second apart, of a video whose end is not known."""
    return np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:] + 0.5])


def read_file(file: Path, features: FrameFeatures, device: torch.device) -> Query:
    """Not yet whitened. The views are the frame, its mirror image, and both without any bars around the picture."""
    features = features.to(device)
    ends: list[float] = []
    damage = Damage()
    times: list[float] = []
    rows: list[Tensor] = []
    turned_times: list[float] = []
    turned_rows: list[Tensor] = []
    try:
        samples = _samples(str(file.absolute()), damage, ends)
        samples = with_progress(samples, round(duration(str(file.absolute())) / _STEP) + 1, "Query frames")
        while batch := [(time, _views(pixels, features.size)) for time, pixels in islice(samples, _SAMPLES_AT_ONCE)]:
            times += [time for time, _ in batch]
            rows += [row.repeat(4 // len(row), 1) for row in _features([views for _, views in batch], features, device)]
            turns = []
            for time, views in batch:
                if not turned_times or time - turned_times[-1] >= _TURNED_STEP:
                    turned_times.append(time)
                    turns.append(_turns(views[-2]))
            turned_rows += _features(turns, features, device)
    except BrokenVideo as error:
        raise UserError(f"Cannot read {file}: {error}.") from None
    warn_of_damage({str(file): str(damage)} if str(damage) else {})
    views = torch.stack(rows, 1)
    if not views.isfinite().all():
        raise UserError(f"Cannot read {file}: the backbone gives features that are not finite.")
    views = views[:2] if torch.equal(views[:2], views[2:]) else views
    turned = _turned_queries(turned_rows, np.array(turned_times), np.array([*turned_times, *ends]))
    return Query(views, np.array(times), np.array([*times, *ends]), turned)


def read_turned(file: Path, query: Query, features: FrameFeatures, device: torch.device) -> tuple[Query, ...]:
    """Return the frames of `query` in each turn, read again from its file and not yet whitened."""
    features = features.to(device)
    rows = []
    try:
        for start in range(0, len(query.times), _SAMPLES_AT_ONCE):
            frames = frames_at(str(file.absolute()), query.times[start : start + _SAMPLES_AT_ONCE].tolist())
            rows += _features([_turns(centre(without_bars(x), features.size)) for x in frames], features, device)
    except BrokenVideo as error:
        raise UserError(f"Cannot read {file}: {error}.") from None
    return _turned_queries(rows, query.times, query.edges)


def _features(frames: Sequence[Tensor], features: FrameFeatures, device: torch.device) -> list[Tensor]:
    """For each frame's (views, 3, S, S) pixels, its (views, D) features on the host."""
    if not frames:
        return []
    pixels = torch.cat(list(frames)).to(device, memory_format=torch.channels_last)
    return list(features(pixels).cpu().half().split([len(views) for views in frames]))


def _turns(square: Tensor) -> Tensor:
    return torch.stack([square.rot90(quarters, (1, 2)) for quarters in (1, 2, 3)])


def _turned_queries(rows: list[Tensor], times: np.ndarray, edges: np.ndarray) -> tuple[Query, ...]:
    return tuple(Query(turn[None], times, edges) for turn in torch.stack(rows, 1))


def _samples(file: str, damage: Damage, ends: list[float]) -> Iterator[tuple[float, Tensor]]:
    """A frame after each cut, and then at each step. Adds the video's end to `ends`."""
    last, time, interval, before, change = -np.inf, 0.0, 0.04, None, 0.0
    for frame in decode_frames(file, damage):
        small, earlier = frame.thumbnail(32).astype(np.int16), change
        change, before = 0 if before is None else float(np.abs(small - before).mean()), small
        is_cut = change > max(_CUT_LEVELS, _CUT_RATIO * earlier)
        interval, time = frame.time - time if frame.time > time else interval, max(time, frame.time)
        if frame.time - last > (_SHORTEST_SHOT * (earlier > _CUT_LEVELS) if is_cut else _STEP - interval / 2):
            last = frame.time
            yield last, frame.pixels()
    ends.append(time + min(interval, 1))


def _views(pixels: Tensor, size: int) -> Tensor:
    inner = without_bars(pixels)
    squares = [centre(x, size) for x in ([pixels] if inner.shape == pixels.shape else [pixels, inner])]
    return torch.stack([view for square in squares for view in (square, square.flip(2))])
