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
"""By a quarter, to either side."""
_SIZE = 320, 180
_WORDS = ("Best moments", "Episode 12", "SUBSCRIBE NOW", "Summer holiday", "Channel Five presents", "www.example.org")

Frames = list[Image.Image]


class Copy(NamedTuple):
    frames: Frames
    boxes: dict[str, list[Box]]
    """By the name of each source."""
    quality: int = 26
    """x264's constant rate factor."""


def read_clip(file: Path) -> Frames:
    """At RATE frames a second."""
    with av.open(file) as container:
        rate = float(container.streams.video[0].average_rate or 25)
        frames = [frame.to_image() for frame in container.decode(video=0)]
    return [frames[int(at)] for at in np.arange(0, len(frames), rate / RATE)]


def write_clip(file: Path, frames: Frames, quality: int = 26) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", RATE, {"crf": str(quality), "preset": "veryfast"})
        stream.width, stream.height = (side // 2 * 2 for side in frames[0].size)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def pan(photo: Path, seconds: int = 5) -> Frames:
    whole = ImageOps.fit(Image.open(photo).convert("RGB"), (480, 360))
    corners = np.linspace((0, 20), (160, 160), seconds * RATE).round().astype(int).tolist()
    return [whole.crop((left, top, left + _SIZE[0], top + _SIZE[1])) for left, top in corners]


def _written(frame: Image.Image, text: str, place: tuple[float, float], size: int, ink: str) -> Image.Image:
    frame, font = frame.copy(), ImageFont.load_default(size)
    where = place[0] * frame.width, place[1] * frame.height
    ImageDraw.Draw(frame).text(where, text, ink, font, "mm", stroke_width=1, stroke_fill="black")
    return frame


def title(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    ground = Image.new("RGB", size, tuple(random.integers(0, 70, 3).tolist()))
    return _written(
        ground, str(random.choice(_WORDS)), (0.5, random.uniform(0.35, 0.65)), int(random.integers(14, 30)), "white"
    )


def _of_each_frame(
    edit: str, size: tuple[int, int], random: np.random.Generator
) -> Callable[[Image.Image], Image.Image]:
    share, corner, word = random.uniform(0.65, 0.85), random.uniform(size=2), str(random.choice(_WORDS))
    left, top = corner * (1 - share) * size
    box = round(left), round(top), round(left + share * size[0]), round(top + share * size[1])
    frame_with_bars = [(size[0], round(1.6 * size[1])), (round(1.5 * size[0]), round(1.5 * size[1]))][
        random.integers(2)
    ]

    def with_bars(frame: Image.Image) -> Image.Image:
        whole = Image.new("RGB", frame_with_bars)
        whole.paste(frame, ((whole.width - frame.width) // 2, (whole.height - frame.height) // 2))
        return whole

    changes: dict[str, Callable[[Image.Image], Image.Image]] = {
        "crop": lambda x: x.crop(box),
        "mirror": ImageOps.mirror,
        TURNED: lambda x: x.rotate(90 if corner[0] < 0.5 else 270, expand=True),
        "bars": with_bars,
        "text": lambda x: _written(_written(x, word, (0.5, 0.8), 26, "white"), "HD 7", (0.7, 0.2), 20, "yellow"),
        "compression": lambda x: x.reduce(2),
        "several": lambda x: with_bars(
            _written(ImageOps.mirror(x.crop(box)), word, (0.5, 0.85), 16, "white").resize(size)
        ),
    }
    return changes.get(edit, lambda x: x)


def _excerpt(clip: Frames, random: np.random.Generator, speed: float = 1) -> tuple[Frames, tuple[float, float]]:
    """3 to 6 seconds, or all of a shorter clip."""
    length = min(round(random.uniform(3, 6) * RATE), len(clip))
    first = int(random.integers(len(clip) - length + 1))
    return [clip[int(at)] for at in np.arange(first, first + length, speed)], (first / RATE, (first + length) / RATE)


def copies_of(name: str, clips: dict[str, Frames], partners: Sequence[str]) -> Iterator[tuple[str, Copy]]:
    """One for each edit. A compilation also has parts of the `partners`."""
    for edit in (*EDITS, TURNED):
        random = np.random.default_rng(zlib.crc32(f"{name} {edit}".encode()))
        size, frames, boxes = clips[name][0].size, [], dict[str, list[Box]]()
        padding = {"black": [Image.new("RGB", size)] * 3 * RATE, "title": [title(size, random)] * 2 * RATE}.get(
            edit, []
        )
        change = _of_each_frame(edit, size, random)
        frames += padding
        for source in [name, *partners] if edit == "compilation" else [name]:
            part, span = _excerpt(clips[source], random, random.choice([0.75, 1.25, 1.5]) if edit == "speed" else 1)
            boxes[source] = [((len(frames) / RATE, (len(frames) + len(part)) / RATE), span)]
            frames += [ImageOps.pad(frame, _SIZE) if edit == "compilation" else change(frame) for frame in part]
        yield edit, Copy(frames + padding, boxes, {"compression": 38, "several": 32}.get(edit, 26))
