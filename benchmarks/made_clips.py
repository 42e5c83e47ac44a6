"""Clips for measuring whether training helps, assembled from a table of CIFAR-10 images.

python benchmarks/made_clips.py --data train.parquet --output-dir CLIPS

Each group has four shots of animals. Each of its four clips shows two or three of them, altered, among three to five
shots of vehicles. A shot is one second, and the test groups share no animal with the others.
"""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageEnhance, ImageOps

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command import run_command

_VEHICLES, _SHOTS, _CLIPS, _SIDE = (0, 1, 8, 9), 4, 4, 96


@dataclass(frozen=True, kw_only=True)
class Clips:
    data: Path
    """A Parquet file with the columns image and label."""
    output_dir: Path
    stock_shots: int = 100
    """The vehicles that all clips draw from, as logos and stock footage recur. With 0 they draw from all vehicles, and
    the test clips from others than the rest."""
    train_groups: int = 750
    test_groups: int = 150


def altered(content: bytes, random: np.random.Generator) -> Image.Image:
    image, side = Image.open(io.BytesIO(content)).convert("RGB"), random.uniform(0.75, 1)
    left, top = random.uniform(0, 1 - side, 2) * image.width
    box = left, top, left + side * image.width, top + side * image.width
    image = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, box)
    for change in (ImageEnhance.Brightness, ImageEnhance.Color):
        image = change(image).enhance(random.uniform(0.7, 1.3))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def write_clip(file: Path, frames: list[Image.Image]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", 1, {"preset": "ultrafast", "threads": "1"})
        stream.width = stream.height = _SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def main(config: Clips) -> None:
    table, random = pq.read_table(config.data), np.random.default_rng(0)
    images, is_vehicle = [cell["bytes"] for cell in table["image"].to_pylist()], np.isin(table["label"], _VEHICLES)
    animals, vehicles = (random.permutation(np.flatnonzero(chosen)) for chosen in (~is_vehicle, is_vehicle))
    groups, cut = animals[: len(animals) // _SHOTS * _SHOTS].reshape(-1, _SHOTS), len(vehicles) // 4
    splits = {"test": (groups[: config.test_groups], vehicles[:cut])}
    splits["train"] = groups[config.test_groups :][: config.train_groups], vehicles[cut:]
    for split, (own_groups, others) in splits.items():
        distractors = vehicles[: config.stock_shots] if config.stock_shots else others
        for number, shots in enumerate(own_groups):
            for clip in range(_CLIPS):
                shown = [
                    *random.permutation(shots)[: random.integers(2, 4)],
                    *random.choice(distractors, random.integers(3, 6)),
                ]
                frames = [altered(images[index], random) for index in random.permutation(shown)]
                write_clip(config.output_dir / split / f"group-{number:04}" / f"{clip}.mp4", frames)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Clips, sys.argv[1:], __doc__), resumable=False)
