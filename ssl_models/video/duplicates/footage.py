"""What is read of a video's file to compare it with another."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_models.video.extraction.decoding import decode_frames, duration, frames_at, open_video
from ssl_models.video.search.bars import Bars, bars_of

SIDE = 16
"""Each frame is kept as so many grey levels each way."""
_DECODED_SIDE = 64
_MOMENTS = (0.25, 0.5, 0.75)
"""Shares of a video's length."""


class Track(NamedTuple):
    """Every frame of a video, within some bars."""

    bars: Bars
    times: np.ndarray
    """(T,) seconds, rising."""
    greys: Tensor
    """(T, SIDE * SIDE) uint8."""
    end: float


def glimpses(file: str) -> list[Tensor]:
    """Return the frames at the same few shares of any video's length. Raises `BrokenVideo`."""
    with open_video(file) as (container, stream):
        declared = stream.duration and float(stream.duration * stream.time_base)
        declared = declared or (container.duration or 0) / 1e6
    seconds = declared or duration(file)
    return frames_at(file, [share * seconds for share in _MOMENTS])


def oriented(pixels: Tensor, orientation: int) -> Tensor:
    """Return (..., H, W) in one of the eight ways in which it can be turned and mirrored. 0 leaves it as it is."""
    is_mirrored, quarters = divmod(orientation, 4)
    turned = pixels.rot90(quarters, (-2, -1))
    return turned.flip(-1) if is_mirrored else turned


def orientations(side: int) -> Tensor:
    """Return (8, side * side): for each orientation, the order of a flat square's cells."""
    cells = torch.arange(side * side).view(side, side)
    return torch.stack([oriented(cells, orientation).flatten() for orientation in range(8)])


class Footage:
    """A video's file. Each part is read when it is first needed, and may then raise `BrokenVideo`."""

    def __init__(self, file: Path) -> None:
        self.file = str(file.absolute())

    @cached_property
    def _layout(self) -> tuple[int, int, Bars]:
        """The height and width, and the bars that all glimpses have."""
        frames = glimpses(self.file)
        _, height, width = frames[0].shape
        bars = [bars_of(frame) for frame in frames if frame.float().std() > 1] or [Bars()]
        return height, width, Bars(*np.min(bars, axis=0).tolist())

    @property
    def pixel_count(self) -> int:
        """Of the picture, without any bars."""
        height, width, bars = self._layout
        return (height - bars.top - bars.bottom) * (width - bars.left - bars.right)

    @cached_property
    def has_sound(self) -> bool:
        with open_video(self.file) as (container, _):
            return bool(container.streams.audio)

    @cached_property
    def checksum(self) -> str:
        """Of the encoded frames, sound and subtitles. It is the same for files that differ only in their tags."""
        with open_video(self.file) as (container, _):
            digests = [hashlib.sha256() for _ in container.streams]
            for packet in container.demux():
                if packet.size and packet.stream.index < len(digests):
                    digests[packet.stream.index].update(packet)
        return "".join(sorted(digest.hexdigest() for digest in digests))

    @cached_property
    def tracks(self) -> list[Track]:
        """Of the whole frames and, if the video has bars, of what lies within them."""
        height, width, bars = self._layout
        crops = list(dict.fromkeys([Bars(), bars]))
        weights = [(_cell_weights(x.top, x.bottom, height), _cell_weights(x.left, x.right, width)) for x in crops]
        cells = [bytearray() for _ in crops]
        times: list[float] = []
        for frame in decode_frames(self.file):
            times.append(frame.time)
            greys = frame.thumbnail(_DECODED_SIDE).astype(np.float32)
            for kept, (down, across) in zip(cells, weights, strict=True):
                kept += (down @ greys @ across.T + 0.5).astype(np.uint8).tobytes()
        # Some containers give the frames their times in the order of decoding.
        rising = np.sort(times)
        end = float(rising[-1] + (np.median(np.diff(rising)) if len(rising) > 1 else 0))
        return [
            Track(crop, rising, torch.frombuffer(kept, dtype=torch.uint8).view(len(times), -1), end)
            for crop, kept in zip(crops, cells, strict=True)
        ]


def _cell_weights(before: int, after: int, length: int) -> np.ndarray:
    """Return (SIDE, _DECODED_SIDE), which averages lines into cells, leaving out the bars of a side of `length`."""
    edges = np.linspace(before, length - after, SIDE + 1)[:, None] * _DECODED_SIDE / length
    lines = np.arange(_DECODED_SIDE)
    overlaps = (np.minimum(edges[1:], lines + 1) - np.maximum(edges[:-1], lines)).clip(min=0)
    return (overlaps / overlaps.sum(1, keepdims=True)).astype(np.float32)
