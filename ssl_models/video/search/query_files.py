"""Reading a query from a file. It is sampled more closely than a stored video, at its cuts too, in several views."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.video.extraction.crops import centre_crop
from ssl_models.video.extraction.decoding import Damage, decode_frames, duration, frames_at
from ssl_models.video.extraction.extractor import warn_of_damage
from ssl_models.video.extraction.frame_features import FrameFeatures
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.search.bars import without_bars
from ssl_models.video.search.queries import Query

_STEP_SECONDS = 0.5
_SHORTEST_SHOT_SECONDS = 0.2
_TURNED_STEP_SECONDS = 0.9
"""The least time between two frames that are also turned."""
_CUT_GREY_LEVELS = 12
_CUT_RATIO = 3
"""At a cut, the thumbnail changes by more than those levels on average, and this many times more than just before."""
_THUMBNAIL_SIDE = 32
_ASSUMED_FRAME_SECONDS = 0.04
_SAMPLES_AT_ONCE = 8
_VIEWS = 4


def read_file(file: Path, features: FrameFeatures, device: torch.device) -> Query:
    """Return a file's query, not yet whitened.

    Its views are the frame and its mirror image and, if any frame has bars around the picture, both without those.
    """
    features = features.to(device)
    sampler = _Sampler(str(file.absolute()))
    times: list[float] = []
    rows: list[Tensor] = []
    turned_times: list[float] = []
    turned_rows: list[Tensor] = []
    try:
        expected = round(duration(sampler.file) / _STEP_SECONDS) + 1
        samples = with_progress(iter(sampler), expected, "Query frames")
        while batch := [(time, _views(pixels, features.size)) for time, pixels in islice(samples, _SAMPLES_AT_ONCE)]:
            times += [time for time, _ in batch]
            for view_rows in _features([views for _, views in batch], features, device):
                rows.append(view_rows.repeat(_VIEWS // len(view_rows), 1))  # A frame without bars has only two.
            turns = []
            for time, views in batch:
                if not turned_times or time - turned_times[-1] >= _TURNED_STEP_SECONDS:
                    turned_times.append(time)
                    unmirrored_without_bars = views[-2]
                    turns.append(_turns(unmirrored_without_bars))
            turned_rows += _features(turns, features, device)
    except BrokenVideo as error:
        raise UserError(f"Cannot read {file}: {error}.") from None
    if str(sampler.damage):
        warn_of_damage({str(file): str(sampler.damage)})

    views = torch.stack(rows, 1)
    if not views.isfinite().all():
        raise UserError(f"Cannot read {file}: the backbone gives features that are not finite.")
    if torch.equal(views[:2], views[2:]):
        views = views[:2]
    turned = _turned_queries(turned_rows, np.array(turned_times), np.array([*turned_times, sampler.end]))
    return Query(views, np.array(times), np.array([*times, sampler.end]), turned)


def read_turned(file: Path, query: Query, features: FrameFeatures, device: torch.device) -> tuple[Query, ...]:
    """Return the frames of `query` in each turn, read again from its file and not yet whitened."""
    features = features.to(device)
    rows = []
    try:
        for start in range(0, len(query.times), _SAMPLES_AT_ONCE):
            frames = frames_at(str(file.absolute()), query.times[start : start + _SAMPLES_AT_ONCE].tolist())
            turns = [_turns(centre_crop(without_bars(frame), features.size)) for frame in frames]
            rows += _features(turns, features, device)
    except BrokenVideo as error:
        raise UserError(f"Cannot read {file}: {error}.") from None
    return _turned_queries(rows, query.times, query.edges)


class _Sampler:
    """Yields the time and the pixels of a frame after each cut, and then of one at each step.

    Afterwards `end` is the video's length in seconds, and `damage` what it lost.
    """

    def __init__(self, file: str) -> None:
        self.file = file
        self.damage = Damage()
        self.end = 0.0

    def __iter__(self) -> Iterator[tuple[float, Tensor]]:
        last_sample_time = -np.inf
        latest_time = 0.0
        frame_seconds = _ASSUMED_FRAME_SECONDS
        previous_thumbnail = None
        previous_change = 0.0
        for frame in decode_frames(self.file, self.damage):
            if frame.time > latest_time:
                frame_seconds = frame.time - latest_time
                latest_time = frame.time
            thumbnail = frame.thumbnail(_THUMBNAIL_SIDE).astype(np.int16)
            change = 0 if previous_thumbnail is None else float(np.abs(thumbnail - previous_thumbnail).mean())
            if frame.time - last_sample_time > _least_gap(change, previous_change, frame_seconds):
                last_sample_time = frame.time
                yield frame.time, frame.pixels()
            previous_thumbnail = thumbnail
            previous_change = change
        self.end = latest_time + min(frame_seconds, 1)


def _least_gap(change: float, previous_change: float, frame_seconds: float) -> float:
    """Return the seconds that must have passed since the last sample for a frame with this change to be the next."""
    is_cut = change > max(_CUT_GREY_LEVELS, _CUT_RATIO * previous_change)
    if not is_cut:
        return _STEP_SECONDS - frame_seconds / 2
    was_calm = previous_change <= _CUT_GREY_LEVELS
    return 0 if was_calm else _SHORTEST_SHOT_SECONDS


def _views(pixels: Tensor, size: int) -> Tensor:
    """Return (2 or 4, 3, size, size): the frame and its mirror image, and then both without bars if it has any."""
    squares = [centre_crop(pixels, size)]
    picture = without_bars(pixels)
    if picture.shape != pixels.shape:
        squares.append(centre_crop(picture, size))
    return torch.stack([view for square in squares for view in (square, square.flip(2))])


def _turns(square: Tensor) -> Tensor:
    return torch.stack([square.rot90(quarters, (1, 2)) for quarters in (1, 2, 3)])


def _features(frames: Sequence[Tensor], features: FrameFeatures, device: torch.device) -> list[Tensor]:
    """Return, for each frame's (views, 3, S, S) pixels, its (views, D) features on the host."""
    if not frames:
        return []
    pixels = torch.cat(list(frames)).to(device, memory_format=torch.channels_last)
    return list(features(pixels).cpu().half().split([len(views) for views in frames]))


def _turned_queries(rows: list[Tensor], times: np.ndarray, edges: np.ndarray) -> tuple[Query, ...]:
    """Return a query for each turn, given each frame's (turns, D) features."""
    return tuple(Query(turn[None], times, edges) for turn in torch.stack(rows, 1))
