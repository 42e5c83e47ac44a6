"""What is read of a video's file in order to compare it with another.

Bars are the plain borders of a letterboxed video. A glimpse is one of a few frames that are taken at the same shares of
any video's length.
"""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_models.video.extraction.decoding import decode_frames, duration, frames_at, open_video
from ssl_models.video.search.bars import Bars, bars_of

TRACK_SIDE = 16
"""A track keeps each frame as a square of so many grey cells each way."""
_DECODED_SIDE = 64
_GLIMPSE_SHARES = (0.25, 0.5, 0.75)
_BLANK_STD = 1
"""A frame whose levels vary no more than this is blank, and says nothing of the bars."""
_MICROSECONDS = 1e6
_ROUNDING_SECONDS = 1e-6


class Track(NamedTuple):
    """Every frame of a video, as a tiny grey picture of what lies within some bars."""

    bars: Bars
    times: np.ndarray
    """(T,) seconds, rising."""
    greys: Tensor
    """(T, TRACK_SIDE * TRACK_SIDE) uint8."""
    end: float
    """When the last frame ends, in seconds."""

    def frames_shown_at(self, times: np.ndarray) -> np.ndarray:
        """Return the index of the frame that is on screen at each time. Before the start, that is the first."""
        return (self.times.searchsorted(times + _ROUNDING_SECONDS) - 1).clip(min=0)


class _Layout(NamedTuple):
    """The size of a video's frames in pixels, and the bars that all its glimpses have."""

    height: int
    width: int
    bars: Bars


class Footage:
    """A video's file. Each property is read when it is first needed, and may then raise `BrokenVideo`."""

    def __init__(self, file: Path) -> None:
        self.file = str(file.absolute())

    @property
    def pixel_count(self) -> int:
        """The number of pixels in a frame, without any bars."""
        height, width, bars = self._layout
        return (height - bars.top - bars.bottom) * (width - bars.left - bars.right)

    @cached_property
    def has_sound(self) -> bool:
        """Whether the file has a sound track, which may be silent."""
        with open_video(self.file) as (container, _):
            return bool(container.streams.audio)

    @cached_property
    def checksum(self) -> str:
        """A digest of the encoded frames, sound and subtitles. Files that differ only in their tags share it."""
        with open_video(self.file) as (container, _):
            digests = [hashlib.sha256() for _ in container.streams]
            for packet in container.demux():
                if packet.size and packet.stream.index < len(digests):
                    digests[packet.stream.index].update(packet)
        return "".join(sorted(digest.hexdigest() for digest in digests))

    @cached_property
    def tracks(self) -> list[Track]:
        """A track of the whole frames and, if the video has bars, a second one of what lies within them."""
        height, width, bars = self._layout
        crops = [Bars()] if bars == Bars() else [Bars(), bars]
        row_weights = [_cell_weights(crop.top, crop.bottom, height) for crop in crops]
        column_weights = [_cell_weights(crop.left, crop.right, width) for crop in crops]
        buffers = [bytearray() for _ in crops]
        frame_times: list[float] = []
        for frame in decode_frames(self.file):
            frame_times.append(frame.time)
            thumbnail = frame.thumbnail(_DECODED_SIDE).astype(np.float32)
            for buffer, rows, columns in zip(buffers, row_weights, column_weights, strict=True):
                cells = rows @ thumbnail @ columns.T
                buffer.extend((cells + 0.5).astype(np.uint8).tobytes())

        # Some containers give the frames their times in the order of decoding.
        times = np.sort(frame_times)
        frame_seconds = np.median(np.diff(times)) if len(times) > 1 else 0
        end = float(times[-1] + frame_seconds)
        return [
            Track(crop, times, torch.frombuffer(buffer, dtype=torch.uint8).view(len(times), -1), end)
            for crop, buffer in zip(crops, buffers, strict=True)
        ]

    @cached_property
    def _layout(self) -> _Layout:
        frames = glimpses(self.file)
        _, height, width = frames[0].shape
        bars_of_each = [bars_of(frame) for frame in frames if frame.float().std() > _BLANK_STD]
        shared_bars = Bars(*np.min(bars_of_each, axis=0).tolist()) if bars_of_each else Bars()
        return _Layout(height, width, shared_bars)


def glimpses(file: str) -> list[Tensor]:
    """Return the (3, H, W) frames at a quarter, half and three quarters of a video. May raise `BrokenVideo`."""
    with open_video(file) as (container, stream):
        if stream.duration:
            declared_seconds = float(stream.duration * stream.time_base)
        else:
            declared_seconds = (container.duration or 0) / _MICROSECONDS
    seconds = declared_seconds or duration(file)
    return frames_at(file, [share * seconds for share in _GLIMPSE_SHARES])


def oriented(pixels: Tensor, orientation: int) -> Tensor:
    """Return (..., H, W) in one of the eight ways in which it can be turned and mirrored. 0 leaves it as it is."""
    is_mirrored, quarter_turns = divmod(orientation, 4)
    turned = pixels.rot90(quarter_turns, (-2, -1))
    return turned.flip(-1) if is_mirrored else turned


def orientations(side: int) -> Tensor:
    """Return (8, side * side) indices that put the cells of a flattened square into each orientation."""
    cells = torch.arange(side * side).view(side, side)
    return torch.stack([oriented(cells, orientation).flatten() for orientation in range(8)])


def _cell_weights(first_bar: int, last_bar: int, length: int) -> np.ndarray:
    """Return (TRACK_SIDE, _DECODED_SIDE) weights that average a thumbnail's lines into cells, leaving out the bars.

    The arguments are in pixels, along one side of the full frame.
    """
    edges = np.linspace(first_bar, length - last_bar, TRACK_SIDE + 1)[:, None] * _DECODED_SIDE / length
    lines = np.arange(_DECODED_SIDE)
    overlaps = (np.minimum(edges[1:], lines + 1) - np.maximum(edges[:-1], lines)).clip(min=0)
    return (overlaps / overlaps.sum(1, keepdims=True)).astype(np.float32)
