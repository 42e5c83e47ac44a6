"""From a video file to about one upright frame a second. PyAV is imported where it is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.methods.tca.features.videos import BrokenVideo

CONTAINERS = "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,ogg,gif,h264,hevc,m4v"
"""A file's content decides its format, and only among these: FFmpeg's playlists would open other files and hosts."""
MOST_SECONDS = 24 * 3600
_MOST_PIXELS = 8192 * 8192
_FALLBACK_RATE, _HIGHEST_RATE, _CROP_SHARE = 25, 144, 0.875


class Frame(NamedTuple):
    time: float
    """Seconds since the first frame."""
    is_kept: bool
    pixels: Callable[[], Tensor]
    """(3, H, W) uint8, upright. Converting costs more than decoding, so it is done on request."""


class FrameSampler:
    """The authors' rule: with r the rounded rate, keep frame 0 and each frame i with r dividing i + 1.

    Where the rate varies, a frame's number comes from its time, so that the kept ones stay a second apart.
    """

    def __init__(self, rate: float | None) -> None:
        self._is_timed = bool(rate and 0 < rate <= _HIGHEST_RATE)
        self._rate = rate if rate and self._is_timed else _FALLBACK_RATE
        self._every, self._due, self._count = max(1, round(self._rate)), 0, 0

    def __call__(self, time: float | None) -> tuple[float, bool]:
        """For the next frame: its time, and whether to keep it."""
        time = self._count / self._rate if time is None else time
        number = round(time * self._rate) if self._is_timed else self._count
        self._count += 1
        if is_kept := number >= self._due:
            self._due = ((number + 1) // self._every + 1) * self._every - 1
        return time, is_kept


@contextmanager
def _opened(file: str) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        with av.open(f"file:{file}", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as container:
            covers = av.stream.Disposition.attached_pic
            stream = next((x for x in container.streams.video if not x.disposition & covers), None)
            if stream is None or stream.codec_context is None:
                raise BrokenVideo("it has no video track that can be decoded")
            stream.codec_context.options = {"max_pixels": str(_MOST_PIXELS)}
            stream.codec_context.thread_count = 1  # The workers fill the cores.
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise BrokenVideo(f"it is damaged, or no video ({error.strerror})") from None


def duration(file: str) -> float:
    """From the packets, as a header may lack it. Nothing is decoded."""
    with _opened(file) as (container, stream):
        stamps = [x.dts if x.pts is None else x.pts for x in container.demux(stream) if x.size]
        known = [stamp for stamp in stamps if stamp is not None]
        return float((max(known) - min(known)) * stream.time_base) if known else len(stamps) / _FALLBACK_RATE


def decode_frames(file: str) -> Iterator[Frame]:
    """Every frame. Raises `BrokenVideo`."""
    with _opened(file) as (container, stream):
        rate, stretch = stream.average_rate or stream.guessed_rate, float(stream.sample_aspect_ratio or 1)
        sampler, origin, latest = FrameSampler(float(rate) if rate else None), None, None
        for frame in container.decode(stream):
            stamp = frame.time
            if stamp is not None:
                # Joined recordings start their clock anew.
                origin = (
                    stamp if origin is None else stamp - latest if latest and stamp - origin < latest - 1 else origin
                )
            latest, is_kept = sampler(None if stamp is None or origin is None else stamp - origin)
            if latest > MOST_SECONDS:
                raise BrokenVideo(f"it is longer than {MOST_SECONDS // 3600} hours; cut it into parts")
            yield Frame(latest, is_kept, lambda frame=frame: _upright(frame, stretch))  # type: ignore[misc]
        if latest is None:
            raise BrokenVideo("it has no frames")


def _upright(frame: Any, stretch: float) -> Tensor:
    width = max(1, round(frame.width * min(max(stretch, 0.25), 4)))
    pixels = np.rot90(frame.to_ndarray(format="rgb24", width=width), round(frame.rotation / 90))
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def centre(pixels: Tensor, size: int) -> Tensor:
    """(3, size, size). The resize is OpenCV's bicubic one, which is not antialiased, as in the authors' features."""
    side = min(pixels.shape[1:])
    top, left = ((length - side) // 2 for length in pixels.shape[1:])
    scaled = round(size / _CROP_SHARE)
    square = F.interpolate(pixels[None, :, top : top + side, left : left + side], scaled, mode="bicubic")[0]
    margin = (scaled - size) // 2
    return square[:, margin : margin + size, margin : margin + size]
