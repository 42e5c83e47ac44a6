"""A query's frames. A file is sampled more closely than a stored video, at its cuts too, and in several views."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssl_models.console import with_progress
from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.decoding import Damage, centre, decode_frames, duration
from ssl_models.methods.tca.extraction.extractor import FrameFeatures, warn_of_damage
from ssl_models.methods.tca.extraction.whitening import Whitening
from ssl_models.methods.tca.features.videos import BrokenVideo

_STEP, _SHORTEST_SHOT = 0.5, 0.2
"""Seconds."""
_CUT_LEVELS, _CUT_RATIO = 12, 3
_BAR_LEVELS, _THINNEST_BAR, _LEAST_LEFT = 12, 0.03, 0.25
_SAMPLES_AT_ONCE = 8


@dataclass(frozen=True)
class Query:
    views: Tensor
    """(views, T, D)."""
    times: np.ndarray
    """(T,) seconds, rising."""
    edges: np.ndarray
    """(T + 1,): frame i stands for the time from edge i to the next."""

    @classmethod
    def of_stored(cls, frames: Tensor, times: Tensor) -> "Query":
        kept = distinct_times(times)
        seconds = times.numpy()[kept].astype(np.float64)
        return cls(frames[kept][None], seconds, edges_of(seconds))

    def middle(self, count: int) -> "Query":
        """At most so many frames."""
        first = max(0, (len(self.times) - count) // 2)
        return Query(
            self.views[:, first : first + count], self.times[first : first + count], self.edges[first:][: count + 1]
        )

    def whitened(self, whitening: Whitening | None) -> "Query":
        if whitening is None:
            return self
        return replace(self, views=whitening(self.views.flatten(0, 1)).unflatten(0, self.views.shape[:2]))


def distinct_times(times: Tensor) -> np.ndarray:
    """The places of the frames that are later than all before them. A stored video ends on a repeat."""
    seconds = times.numpy()
    return np.flatnonzero(np.diff(np.maximum.accumulate(seconds), prepend=-np.inf) > 0)


def edges_of(times: np.ndarray) -> np.ndarray:
    """For frames about a second apart, of a video whose end is not known."""
    return np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:] + 0.5])


def read_file(file: Path, features: FrameFeatures, device: torch.device) -> Query:
    """Not yet whitened. The views are the frame, its mirror image, and both without any bars around the picture."""
    ends: list[float] = []
    rows, times, damage = [], [], Damage()
    try:
        samples = _samples(str(file.absolute()), damage, ends)
        samples = with_progress(samples, round(duration(str(file.absolute())) / _STEP) + 1, "Query frames")
        while batch := [(time, _views(pixels, features.size)) for time, pixels in islice(samples, _SAMPLES_AT_ONCE)]:
            pixels = torch.cat([own for _, own in batch]).to(device, memory_format=torch.channels_last)
            found = features.to(device)(pixels).cpu().half().split([len(own) for _, own in batch])
            rows += [own.repeat(4 // len(own), 1) for own in found]
            times += [time for time, _ in batch]
    except BrokenVideo as error:
        raise UserError(f"Cannot read {file}: {error}.") from None
    warn_of_damage({str(file): str(damage)} if str(damage) else {})
    views = torch.stack(rows, 1)
    if not views.isfinite().all():
        raise UserError(f"Cannot read {file}: the backbone gives features that are not finite.")
    return Query(views[:2] if torch.equal(views[:2], views[2:]) else views, np.array(times), np.array([*times, *ends]))


def _samples(file: str, damage: Damage, ends: list[float]) -> Iterator[tuple[float, Tensor]]:
    """A frame after each cut, and then at each step. Adds the video's end to `ends`."""
    last, time, interval, before, change = -np.inf, 0.0, 0.04, None, 0.0
    for frame in decode_frames(file, damage):
        small, earlier = frame.thumbnail().astype(np.int16), change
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


def without_bars(pixels: Tensor) -> Tensor:
    """(3, H, W) less the lines of one colour that lie on both sides of it."""
    for axis in (1, 2):
        lines = pixels.movedim(axis, 0)[:, :, :: max(1, pixels.shape[3 - axis] // 64)].float()
        is_picture = (lines - lines[0].mean(1, keepdim=True)).abs().mean((1, 2)) > _BAR_LEVELS / 2
        if is_picture.any():
            first, last = is_picture.nonzero()[[0, -1], 0].tolist()
            bar = min(first, len(lines) - 1 - last)
            if bar >= _THINNEST_BAR * len(lines) and len(lines) - 2 * bar >= _LEAST_LEFT * len(lines):
                pixels = pixels.narrow(axis, bar, len(lines) - 2 * bar)
    return pixels
