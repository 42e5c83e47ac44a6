"""From a video file to about one upright frame a second. PyAV is imported where it is used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssl_models.data.decode import FORMATS
from ssl_models.in_hand import take_in_hand
from ssl_models.methods.tca.features.videos import BrokenVideo

CONTAINERS = "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,ogg,gif,h264,hevc,m4v,mxf,nut,rm,dv,ivf,yuv4mpegpipe"
"""A file's content decides its format, and only among these: FFmpeg's playlists would open other files and hosts."""
MOST_SECONDS = 24 * 3600
_LONGEST_SIDE = 8192
_FALLBACK_RATE, _HIGHEST_RATE, _CROP_SHARE = 25, 144, 0.875


class Frame(NamedTuple):
    time: float
    """Seconds since the first frame."""
    is_kept: bool
    pixels: Callable[[], Tensor]
    """(3, H, W) uint8, upright. Converting costs more than decoding, so it is done on request."""
    thumbnail: Callable[[], np.ndarray]
    """A few grey levels that are cheap to get, and show a cut."""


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

    take_in_hand(file)
    # Before PyAV 19, which has no such argument, a title that is not UTF-8 would be an error.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(f"file:{file}", options={"format_whitelist": CONTAINERS}, **lenient) as container:
            covers = av.stream.Disposition.attached_pic
            stream = next((x for x in container.streams.video if not x.disposition & covers), None)
            if stream is None or stream.codec_context is None:
                raise BrokenVideo("it has no video track that can be decoded")
            width, height = stream.codec_context.width, stream.codec_context.height
            if width * height > _LONGEST_SIDE**2:
                raise BrokenVideo(
                    f"its frames have {width}x{height} pixels, and the limit is "
                    f"{_LONGEST_SIDE}x{_LONGEST_SIDE}; shrink it"
                )
            stream.codec_context.options = {"max_pixels": str(_LONGEST_SIDE**2)}
            stream.codec_context.thread_count = 1  # The workers fill the cores.
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=FORMATS):
            raise BrokenVideo("it is a still image, and no video") from None
        reason = error.strerror if isinstance(error, OSError) else f"it is damaged, or no video ({error.strerror})"
        raise BrokenVideo(reason) from None


@dataclass
class Damage:
    """What a video lost in decoding."""

    packets: int = 0
    ends_early: bool = False

    def __str__(self) -> str:
        parts = [f"{self.packets:,} of its frames cannot be decoded"] * bool(self.packets)
        return " and ".join(parts + ["its end cannot be read"] * self.ends_early)


def _packets(container: Any, stream: Any, damage: Damage) -> Iterator[Any]:
    import av

    try:
        yield from container.demux(stream)
    except av.FFmpegError:
        damage.ends_early = True


def _sound_frames(container: Any, stream: Any, damage: Damage) -> Iterator[tuple[Any, float | None]]:
    """With their times. An empty packet repeats the frame before it; given to the decoder, it would end the video."""
    import av

    frame = None
    for packet in chain(_packets(container, stream, damage), [None]):
        if packet is not None and not packet.size:
            if frame is not None and packet.pts is not None:
                yield frame, float(packet.pts * stream.time_base)
            continue
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            frames, damage.packets = [], damage.packets + 1
        for frame in frames:
            yield frame, None if frame.pts is None else float(frame.pts * stream.time_base)


def duration(file: str) -> float:
    """From the packets, as a header may lack it. Nothing is decoded."""
    with _opened(file) as (container, stream):
        stamps = [x.dts if x.pts is None else x.pts for x in _packets(container, stream, Damage()) if x.size]
        known = [stamp for stamp in stamps if stamp is not None]
        return float((max(known) - min(known)) * stream.time_base) if known else len(stamps) / _FALLBACK_RATE


def decode_frames(file: str, damage: Damage | None = None) -> Iterator[Frame]:
    """Every frame that can be decoded; the others are noted in `damage`. Raises `BrokenVideo`."""
    damage = damage or Damage()
    with _opened(file) as (container, stream):
        rate, stretch = stream.average_rate or stream.guessed_rate, float(stream.sample_aspect_ratio or 1)
        sampler, origin, latest = FrameSampler(float(rate) if rate else None), None, None
        for frame, stamp in _sound_frames(container, stream, damage):
            if stamp is not None:
                # Joined recordings start their clock anew.
                origin = (
                    stamp if origin is None else stamp - latest if latest and stamp - origin < latest - 1 else origin
                )
            latest, is_kept = sampler(None if stamp is None or origin is None else stamp - origin)
            if latest > MOST_SECONDS:
                raise BrokenVideo(f"it is longer than {MOST_SECONDS // 3600} hours; cut it into parts")
            small = partial(frame.to_ndarray, format="gray", width=32, height=32, interpolation="AREA")
            yield Frame(latest, is_kept, partial(_upright, frame, stretch), small)
        if latest is None:
            raise BrokenVideo("it is damaged, and no frame can be decoded" if str(damage) else "it has no frames")


def frames_at(file: str, times: Sequence[float]) -> list[Tensor]:
    """The upright frames nearest to some seconds since the first frame, found by seeking. Raises `BrokenVideo`."""
    with _opened(file) as (container, stream):
        start, found = float((stream.start_time or 0) * stream.time_base), []
        for time in times:
            with suppress(OSError):  # A raw stream cannot seek, and is read on from where it is.
                container.seek(int((start + time) / stream.time_base), stream=stream)
            nearest = None
            for nearest, stamp in _sound_frames(container, stream, Damage()):  # noqa: B007
                if stamp is None or stamp >= start + time - 0.02:
                    break
            if nearest is None:
                raise BrokenVideo(f"it has no frame at {time:.1f} seconds")
            found.append(_upright(nearest, float(stream.sample_aspect_ratio or 1)))
        return found


def _upright(frame: Any, stretch: float) -> Tensor:
    """By the whole display matrix, which may mirror too: the pixel at (x, y) is shown at (a x + c y, b x + d y)."""
    from av.sidedata.sidedata import SideDataContainer, Type

    width = max(1, round(frame.width * min(max(stretch, 0.25), 4)))
    pixels = frame.to_ndarray(format="rgb24", width=width)
    # frame.side_data would form a cycle, and keep each frame until the next garbage collection.
    if (matrix := SideDataContainer(frame).get(Type.DISPLAYMATRIX)) is not None:  # type: ignore[call-arg]
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        pixels, down, across = (pixels.swapaxes(0, 1), b, c) if abs(b) > abs(a) else (pixels, d, a)
        pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def centre(pixels: Tensor, size: int) -> Tensor:
    """(3, size, size). The resize is OpenCV's bicubic one, which is not antialiased, as in the authors' features."""
    side = min(pixels.shape[1:])
    top, left = ((length - side) // 2 for length in pixels.shape[1:])
    scaled = round(size / _CROP_SHARE)
    square = F.interpolate(pixels[None, :, top : top + side, left : left + side], scaled, mode="bicubic")[0]
    margin = (scaled - size) // 2
    return square[:, margin : margin + size, margin : margin + size]
