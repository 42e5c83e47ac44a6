"""From a video file to about one upright frame a second. PyAV is imported where it is used."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssl_models.core.current_file import set_current_file
from ssl_models.data.formats.photos import FORMATS
from ssl_models.video.extraction.pixels import Converter
from ssl_models.video.features.videos import BrokenVideo

CONTAINERS = "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,ogg,gif,h264,hevc,m4v,mxf,nut,rm,dv,ivf,yuv4mpegpipe"
"""A file's content decides its format, and only among these: FFmpeg's playlists would open other files and hosts."""
MOST_SECONDS = 24 * 3600
_LONGEST_SIDE = 8192
_FALLBACK_RATE, _HIGHEST_RATE, _CROP_SHARE = 25, 144, 0.875
_JOINABLE = ("mpeg", "mpegts", "ogg", "flv")
"""Containers whose files still play when they are joined end to end, though each part's clock starts anew."""
_WORTH_A_SEEK = 10
"""Seconds. A nearer frame is reached by decoding those in between."""
_ROUNDING = 0.002
"""Seconds by which a time may precede that of the frame that it means."""


class Frame(NamedTuple):
    time: float
    """Seconds since the first frame."""
    is_kept: bool
    pixels: Callable[[], Tensor]
    """(3, H, W) uint8, upright. Converting costs more than decoding, so it is done on request."""
    thumbnail: Callable[[int], np.ndarray]
    """All of the frame as a square of grey levels with that side, which is cheap to get."""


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
def open_video(file: str) -> Iterator[tuple[Any, Any]]:
    """Yield PyAV's container and its video stream. Raises `BrokenVideo`."""
    import av

    set_current_file(file)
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


def _recordings(container: Any, stream: Any) -> list[float]:
    """Return the seconds of each part that has a clock of its own. A file that was not joined has one."""
    parts: list[list[float]] = []
    untimed = 0
    for packet in _packets(container, stream, Damage()):
        if not packet.size:
            continue
        stamp = packet.pts if packet.dts is None else packet.dts
        if stamp is None:
            untimed += 1
            continue
        time = float(stamp * stream.time_base)
        if not parts or time < parts[-1][1] - 1:
            parts.append([time, time])
        parts[-1][1] = max(parts[-1][1], time)
    return [last - first for first, last in parts] or [untimed / _FALLBACK_RATE]


def duration(file: str) -> float:
    """From the packets, as a header may lack it. Nothing is decoded."""
    with open_video(file) as (container, stream):
        return sum(_recordings(container, stream))


def decode_frames(file: str, damage: Damage | None = None) -> Generator[Frame, None, None]:
    """Every frame that can be decoded; the others are noted in `damage`. Raises `BrokenVideo`."""
    damage = damage or Damage()
    with open_video(file) as (container, stream):
        rate = stream.average_rate or stream.guessed_rate
        sampler = FrameSampler(float(rate) if rate else None)
        converter = Converter(float(stream.sample_aspect_ratio or 1))
        origin = None
        latest = None
        for frame, stamp in _sound_frames(container, stream, damage):
            if stamp is not None and origin is None:
                origin = stamp
            elif stamp is not None and origin is not None and latest and stamp - origin < latest - 1:
                origin = stamp - latest  # Joined recordings start their clock anew.
            latest, is_kept = sampler(None if stamp is None or origin is None else stamp - origin)
            if latest > MOST_SECONDS:
                raise BrokenVideo(f"it is longer than {MOST_SECONDS // 3600} hours; cut it into parts")
            yield Frame(latest, is_kept, partial(converter.pixels, frame), partial(converter.thumbnail, frame))
        if latest is None:
            raise BrokenVideo("it is damaged, and no frame can be decoded" if str(damage) else "it has no frames")


def frames_at(file: str, times: Sequence[float]) -> list[Tensor]:
    """Return the upright frames that are shown at some seconds since the first frame. Raises `BrokenVideo`."""
    wanted = np.unique(times)
    if not len(wanted):
        return []
    origin = _seekable_origin(file) if wanted[-1] > _WORTH_A_SEEK else None
    runs = [wanted] if origin is None else np.split(wanted, np.flatnonzero(np.diff(wanted) > _WORTH_A_SEEK) + 1)
    pictures = {}
    for run in runs:
        with closing(_frames_from(file, run[0], origin)) as frames:
            shown = next(frames)
            coming = next(frames, None)
            for time in run:
                while coming is not None and coming.time <= time + _ROUNDING:
                    shown = coming
                    coming = next(frames, None)
                pictures[time] = shown.pixels()
    return [pictures[time] for time in times]


def _seekable_origin(file: str) -> float | None:
    """Return the timestamp of the first frame, or None if a timestamp does not tell where in the file a frame lies."""
    with open_video(file) as (container, stream):
        if container.format.name in _JOINABLE and len(_recordings(container, stream)) > 1:
            return None
    with open_video(file) as (container, stream):
        return next((stamp for _, stamp in _sound_frames(container, stream, Damage())), None)


def _frames_from(file: str, time: float, origin: float | None) -> Generator[Frame, None, None]:
    """The frames from `time` or earlier to the end.

    In a container without an index, such as MPEG-TS, a seek lands between keyframes, and the first whole frame then
    comes too late. So it is tried again from ever further back.
    """
    import av

    # MPEG-PS stamps only some frames, and just after a seek FFmpeg can misplace the others.
    with open_video(file) as (container, _):
        lead = _WORTH_A_SEEK if container.format.name == "mpeg" else 0
    while origin is not None and time - lead > _WORTH_A_SEEK:
        with open_video(file) as (container, stream):
            try:
                container.seek(int((origin + time - lead) / stream.time_base), stream=stream)
            except (av.FFmpegError, OSError):  # A raw stream cannot seek.
                break
            converter = Converter(float(stream.sample_aspect_ratio or 1))
            decoded = dropwhile(lambda pair: not pair[0].key_frame, _sound_frames(container, stream, Damage()))
            frames = (
                Frame(stamp - origin, False, partial(converter.pixels, frame), partial(converter.thumbnail, frame))
                for frame, stamp in decoded
                if stamp is not None
            )
            first = next(frames, None)
            if first is not None and first.time <= time + _ROUNDING:
                yield first
                yield from frames
                return
        lead = max(2, 4 * lead)
    yield from decode_frames(file)


def centre(pixels: Tensor, size: int) -> Tensor:
    """(3, size, size). The resize is OpenCV's bicubic one, which is not antialiased, as in the authors' features."""
    side = min(pixels.shape[1:])
    top, left = ((length - side) // 2 for length in pixels.shape[1:])
    scaled = round(size / _CROP_SHARE)
    square = F.interpolate(pixels[None, :, top : top + side, left : left + side], scaled, mode="bicubic")[0]
    margin = (scaled - size) // 2
    return square[:, margin : margin + size, margin : margin + size]
