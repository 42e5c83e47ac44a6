"""From a video file to its upright frames, in order or at given times. PyAV is imported where it is used."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ssl_models.core.current_file import set_current_file
from ssl_models.data.formats.photos import FORMATS
from ssl_models.video.extraction.pixels import Converter
from ssl_models.video.features.videos import BrokenVideo

CONTAINERS = "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,ogg,gif,h264,hevc,m4v,mxf,nut,rm,dv,ivf,yuv4mpegpipe"
"""A file's content decides its format, and only among these: FFmpeg's playlists would open other files and hosts."""
_JOINABLE_CONTAINERS = ("mpeg", "mpegts", "ogg", "flv")
"""Containers whose files still play when they are joined end to end, though each part's clock starts anew."""
_MAX_HOURS = 24
_LONGEST_SIDE = 8192
_FALLBACK_RATE = 25
_HIGHEST_RATE = 144
"""Frames a second. A header that states more is not believed."""
_CLOCK_RESET_SECONDS = 1
"""A timestamp that falls back by more than this begins another recording."""
_SEEK_SECONDS = 10
"""A frame that is nearer than this is reached by decoding those in between."""
_ROUNDING_SECONDS = 0.002
"""By so much a time may precede that of the frame that it means."""


class Frame(NamedTuple):
    """A decoded frame. Converting it costs more than decoding, so that is done on request."""

    time: float
    """Seconds since the first frame."""
    is_kept: bool
    """Whether it is one of the frames, about one a second, that a store holds."""
    pixels: Callable[[], Tensor]
    """Returns (3, H, W) uint8, upright."""
    thumbnail: Callable[[int], np.ndarray]
    """Returns all of the frame as a square of grey levels with the given side, which is cheap to get."""


@dataclass
class Damage:
    """What a video lost in decoding. As a string it says so, and is empty if nothing was lost."""

    packets: int = 0
    ends_early: bool = False

    def __str__(self) -> str:
        losses = []
        if self.packets:
            losses.append(f"{self.packets:,} of its frames cannot be decoded")
        if self.ends_early:
            losses.append("its end cannot be read")
        return " and ".join(losses)


class FrameSampler:
    """The TCA authors' rule: with r the rounded rate, keep frame 0 and each frame i with r dividing i + 1.

    Where the rate varies, a frame's number comes from its time, so that the kept ones stay a second apart.
    """

    def __init__(self, rate: float | None) -> None:
        self._is_rate_plausible = rate is not None and 0 < rate <= _HIGHEST_RATE
        self._rate = rate if rate and self._is_rate_plausible else _FALLBACK_RATE
        self._period = max(1, round(self._rate))
        self._next_kept = 0
        self._frames_seen = 0

    def __call__(self, time: float | None) -> tuple[float, bool]:
        """Return the next frame's time, which is estimated if it has none, and whether to keep the frame."""
        if time is None:
            time = self._frames_seen / self._rate
        number = round(time * self._rate) if self._is_rate_plausible else self._frames_seen
        self._frames_seen += 1
        is_kept = number >= self._next_kept
        if is_kept:
            periods_done = (number + 1) // self._period
            self._next_kept = (periods_done + 1) * self._period - 1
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
            yield container, _choose_stream(container)
    except (av.FFmpegError, OSError) as error:
        with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=FORMATS):
            raise BrokenVideo("it is a still image, and no video") from None
        reason = error.strerror if isinstance(error, OSError) else f"it is damaged, or no video ({error.strerror})"
        raise BrokenVideo(reason) from None


def duration(file: str) -> float:
    """Return a video's seconds. They come from its packets, as a header may lack them; nothing is decoded."""
    with open_video(file) as (container, stream):
        return sum(_recording_lengths(container, stream))


def decode_frames(file: str, damage: Damage | None = None) -> Generator[Frame, None, None]:
    """Yield every frame that can be decoded, and note the others in `damage`. Raises `BrokenVideo`."""
    damage = damage or Damage()
    with open_video(file) as (container, stream):
        rate = stream.average_rate or stream.guessed_rate
        sampler = FrameSampler(float(rate) if rate else None)
        converter = _converter_for(stream)
        origin = None
        latest = None
        for frame, timestamp in _decodable_frames(container, stream, damage):
            time = None
            if timestamp is not None:
                if origin is None:
                    origin = timestamp
                elif latest and timestamp - origin < latest - _CLOCK_RESET_SECONDS:
                    origin = timestamp - latest  # Joined recordings start their clock anew.
                time = timestamp - origin
            latest, is_kept = sampler(time)
            if latest > _MAX_HOURS * 3600:
                raise BrokenVideo(f"it is longer than {_MAX_HOURS} hours; cut it into parts")
            yield _lazy_frame(frame, latest, is_kept, converter)
        if latest is None:
            raise BrokenVideo("it is damaged, and no frame can be decoded" if str(damage) else "it has no frames")


def frames_at(file: str, times: Sequence[float]) -> list[Tensor]:
    """Return the upright frames that are shown at some seconds since the first frame. Raises `BrokenVideo`."""
    wanted = np.unique(times)
    if not len(wanted):
        return []
    origin = _seekable_origin(file) if wanted[-1] > _SEEK_SECONDS else None
    # The times of one run lie close enough to be reached without another seek.
    runs = [wanted] if origin is None else np.split(wanted, np.flatnonzero(np.diff(wanted) > _SEEK_SECONDS) + 1)
    pictures = {}
    for run in runs:
        with closing(_frames_from(file, run[0], origin)) as frames:
            shown = next(frames)
            following = next(frames, None)
            for time in run:
                while following is not None and following.time <= time + _ROUNDING_SECONDS:
                    shown = following
                    following = next(frames, None)
                pictures[time] = shown.pixels()
    return [pictures[time] for time in times]


def _choose_stream(container: Any) -> Any:
    """Return the first video stream that is no cover picture, set up for decoding."""
    import av

    cover = av.stream.Disposition.attached_pic
    stream = next((stream for stream in container.streams.video if not stream.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        raise BrokenVideo("it has no video track that can be decoded")
    codec = stream.codec_context
    if codec.width * codec.height > _LONGEST_SIDE**2:
        raise BrokenVideo(
            f"its frames have {codec.width}x{codec.height} pixels, and the limit is "
            f"{_LONGEST_SIDE}x{_LONGEST_SIDE}; shrink it"
        )
    codec.options = {"max_pixels": str(_LONGEST_SIDE**2)}
    codec.thread_count = 1  # The workers fill the cores.
    return stream


def _converter_for(stream: Any) -> Converter:
    return Converter(float(stream.sample_aspect_ratio or 1))


def _lazy_frame(frame: Any, time: float, is_kept: bool, converter: Converter) -> Frame:
    return Frame(time, is_kept, partial(converter.pixels, frame), partial(converter.thumbnail, frame))


def _packets(container: Any, stream: Any, damage: Damage) -> Iterator[Any]:
    import av

    try:
        yield from container.demux(stream)
    except av.FFmpegError:
        damage.ends_early = True


def _decodable_frames(container: Any, stream: Any, damage: Damage) -> Iterator[tuple[Any, float | None]]:
    """Yield PyAV's frames with their timestamps in seconds, and count in `damage` the packets that fail."""
    import av

    frame = None
    for packet in chain(_packets(container, stream, damage), [None]):  # None drains the decoder.
        if packet is not None and not packet.size:
            # An empty packet repeats the frame before it. Given to the decoder, it would end the video.
            if frame is not None and packet.pts is not None:
                yield frame, float(packet.pts * stream.time_base)
            continue
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            damage.packets += 1
            continue
        for frame in frames:
            yield frame, None if frame.pts is None else float(frame.pts * stream.time_base)


def _recording_lengths(container: Any, stream: Any) -> list[float]:
    """Return the seconds of each part that has a clock of its own. A file that was not joined has one."""
    starts: list[float] = []
    ends: list[float] = []
    untimed_packets = 0
    for packet in _packets(container, stream, Damage()):
        if not packet.size:
            continue
        ticks = packet.pts if packet.dts is None else packet.dts
        if ticks is None:
            untimed_packets += 1
            continue
        time = float(ticks * stream.time_base)
        if not ends or time < ends[-1] - _CLOCK_RESET_SECONDS:
            starts.append(time)
            ends.append(time)
        ends[-1] = max(ends[-1], time)
    if not starts:
        return [untimed_packets / _FALLBACK_RATE]
    return [end - start for start, end in zip(starts, ends, strict=True)]


def _seekable_origin(file: str) -> float | None:
    """Return the timestamp of the first frame, or None if a timestamp does not tell where in the file a frame lies."""
    with open_video(file) as (container, stream):
        if container.format.name in _JOINABLE_CONTAINERS and len(_recording_lengths(container, stream)) > 1:
            return None
    with open_video(file) as (container, stream):
        return next((timestamp for _, timestamp in _decodable_frames(container, stream, Damage())), None)


def _frames_from(file: str, time: float, origin: float | None) -> Generator[Frame, None, None]:
    """Yield the frames from `time` or earlier to the end. `origin` is from `_seekable_origin`.

    In a container without an index, such as MPEG-TS, a seek lands between keyframes, and the first whole frame then
    comes too late. So it is tried again from ever further back.
    """
    import av

    # MPEG-PS stamps only some frames, and just after a seek FFmpeg can misplace the others.
    with open_video(file) as (container, _):
        lead = _SEEK_SECONDS if container.format.name == "mpeg" else 0
    while origin is not None and time - lead > _SEEK_SECONDS:
        with open_video(file) as (container, stream):
            try:
                container.seek(int((origin + time - lead) / stream.time_base), stream=stream)
            except (av.FFmpegError, OSError):  # A raw stream cannot seek.
                break
            frames = _frames_from_keyframe(container, stream, origin)
            first = next(frames, None)
            if first is not None and first.time <= time + _ROUNDING_SECONDS:
                yield first
                yield from frames
                return
        lead = max(2, 4 * lead)
    yield from decode_frames(file)


def _frames_from_keyframe(container: Any, stream: Any, origin: float) -> Iterator[Frame]:
    """Yield the frames that have a timestamp, from the next keyframe on."""
    converter = _converter_for(stream)
    decoded = _decodable_frames(container, stream, Damage())
    for frame, timestamp in dropwhile(lambda pair: not pair[0].key_frame, decoded):
        if timestamp is not None:
            yield _lazy_frame(frame, timestamp - origin, False, converter)
