"""Edited copies of real clips, with the boxes that they are known to have, and pans over photos."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from copy_measures import Box
from PIL import Image, ImageDraw, ImageFont, ImageOps

RATE = 12
EDITS = ("crop", "mirror", "bars", "text", "speed", "compression", "black", "title", "compilation", "several")
TURNED = "turned"
"""A further edit, which turns the clip by a quarter to either side."""
_SIZE = 320, 180
_WORDS = ("Best moments", "Episode 12", "SUBSCRIBE NOW", "Summer holiday", "Channel Five presents", "www.example.org")

Frames = list[Image.Image]


class Copy(NamedTuple):
    """An edited clip."""

    frames: Frames
    boxes: dict[str, list[Box]]
    """The copied stretches, by the name of their source."""
    quality: int = 26
    """x264's constant rate factor."""


def read_clip(file: Path) -> Frames:
    """Return a file's frames, RATE a second."""
    with av.open(file) as container:
        rate = float(container.streams.video[0].average_rate or 25)
        frames = [frame.to_image() for frame in container.decode(video=0)]
    return [frames[int(at)] for at in np.arange(0, len(frames), rate / RATE)]


def write_clip(file: Path, frames: Frames, quality: int = 26) -> None:
    """Write an H.264 file with x264's constant rate factor `quality`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", RATE, {"crf": str(quality), "preset": "veryfast"})
        stream.width, stream.height = (side // 2 * 2 for side in frames[0].size)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def pan(photo: Path, seconds: int = 5) -> Frames:
    """Return a clip that moves diagonally across a photo."""
    whole = ImageOps.fit(Image.open(photo).convert("RGB"), (480, 360))
    corners = np.linspace((0, 20), (160, 160), seconds * RATE).round().astype(int).tolist()
    return [whole.crop((left, top, left + _SIZE[0], top + _SIZE[1])) for left, top in corners]


def copies_of(name: str, clips: dict[str, Frames], partners: Sequence[str]) -> Iterator[tuple[str, Copy]]:
    """Yield each edit's name and its copy of a clip. A compilation also has parts of the `partners`."""
    size = clips[name][0].size
    for edit in (*EDITS, TURNED):
        random = np.random.default_rng(zlib.crc32(f"{name} {edit}".encode()))
        paddings = {"black": [Image.new("RGB", size)] * 3 * RATE, "title": [_title_card(size, random)] * 2 * RATE}
        padding = paddings.get(edit, [])
        change = _frame_edit(edit, size, random)
        sources = [name, *partners] if edit == "compilation" else [name]

        frames = list(padding)
        boxes: dict[str, list[Box]] = {}
        for source in sources:
            speed = random.choice([0.75, 1.25, 1.5]) if edit == "speed" else 1
            excerpt, source_span = _excerpt(clips[source], random, speed)
            copy_span = len(frames) / RATE, (len(frames) + len(excerpt)) / RATE
            boxes[source] = [(copy_span, source_span)]
            frames += map(change, excerpt)
        yield edit, Copy(frames + padding, boxes, quality={"compression": 38, "several": 32}.get(edit, 26))


def _with_text(frame: Image.Image, text: str, centre: tuple[float, float], size: int, ink: str) -> Image.Image:
    """Return a copy of `frame` with `text` around `centre`, which is in shares of its width and height."""
    frame = frame.copy()
    position = centre[0] * frame.width, centre[1] * frame.height
    font = ImageFont.load_default(size)
    ImageDraw.Draw(frame).text(position, text, ink, font, "mm", stroke_width=1, stroke_fill="black")
    return frame


def _title_card(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    ground = Image.new("RGB", size, tuple(random.integers(0, 70, 3).tolist()))
    text = str(random.choice(_WORDS))
    centre = 0.5, random.uniform(0.35, 0.65)
    return _with_text(ground, text, centre, int(random.integers(14, 30)), "white")


def _frame_edit(edit: str, size: tuple[int, int], random: np.random.Generator) -> Callable[[Image.Image], Image.Image]:
    """Return what an edit does to each frame of a clip of that size."""
    width, height = size
    crop_share = random.uniform(0.65, 0.85)
    corner = random.uniform(size=2)
    word = str(random.choice(_WORDS))
    left, top = corner * (1 - crop_share) * size
    box = round(left), round(top), round(left + crop_share * width), round(top + crop_share * height)
    sizes_with_bars = [(width, round(1.6 * height)), (round(1.5 * width), round(1.5 * height))]
    size_with_bars = sizes_with_bars[random.integers(2)]

    def with_bars(frame: Image.Image) -> Image.Image:
        whole = Image.new("RGB", size_with_bars)
        whole.paste(frame, ((whole.width - frame.width) // 2, (whole.height - frame.height) // 2))
        return whole

    def with_captions(frame: Image.Image) -> Image.Image:
        frame = _with_text(frame, word, (0.5, 0.8), 26, "white")
        return _with_text(frame, "HD 7", (0.7, 0.2), 20, "yellow")

    def with_several_edits(frame: Image.Image) -> Image.Image:
        frame = ImageOps.mirror(frame.crop(box))
        return with_bars(_with_text(frame, word, (0.5, 0.85), 16, "white").resize(size))

    changes: dict[str, Callable[[Image.Image], Image.Image]] = {
        "crop": lambda frame: frame.crop(box),
        "mirror": ImageOps.mirror,
        TURNED: lambda frame: frame.rotate(90 if corner[0] < 0.5 else 270, expand=True),
        "bars": with_bars,
        "text": with_captions,
        "compression": lambda frame: frame.reduce(2),
        "compilation": lambda frame: ImageOps.pad(frame, _SIZE),
        "several": with_several_edits,
    }
    return changes.get(edit, lambda frame: frame)


def _excerpt(clip: Frames, random: np.random.Generator, speed: float = 1) -> tuple[Frames, tuple[float, float]]:
    """Return 3 to 6 seconds of a clip, or all of a shorter one, and their span in it."""
    length = min(round(random.uniform(3, 6) * RATE), len(clip))
    first = int(random.integers(len(clip) - length + 1))
    frames = [clip[int(number)] for number in np.arange(first, first + length, speed)]
    return frames, (first / RATE, (first + length) / RATE)
