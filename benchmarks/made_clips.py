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
from ssl_models.training.command.running import run_command

_VEHICLE_LABELS = (0, 1, 8, 9)
_SHOTS_PER_GROUP = 4
_CLIPS_PER_GROUP = 4
_SIDE = 96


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
    """Return an encoded image with a random crop, brightness, saturation and flip."""
    image = Image.open(io.BytesIO(content)).convert("RGB")
    side = random.uniform(0.75, 1)
    left, top = random.uniform(0, 1 - side, 2) * image.width
    box = left, top, left + side * image.width, top + side * image.width
    image = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, box)
    for change in (ImageEnhance.Brightness, ImageEnhance.Color):
        image = change(image).enhance(random.uniform(0.7, 1.3))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def write_clip(file: Path, frames: list[Image.Image]) -> None:
    """Write an H.264 file of one frame a second."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", 1, {"preset": "ultrafast", "threads": "1"})
        stream.width = stream.height = _SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def main(config: Clips) -> None:
    table = pq.read_table(config.data)
    images = [cell["bytes"] for cell in table["image"].to_pylist()]
    is_vehicle = np.isin(table["label"], _VEHICLE_LABELS)
    random = np.random.default_rng(0)
    animals = random.permutation(np.flatnonzero(~is_vehicle))
    vehicles = random.permutation(np.flatnonzero(is_vehicle))
    all_groups = animals[: len(animals) // _SHOTS_PER_GROUP * _SHOTS_PER_GROUP].reshape(-1, _SHOTS_PER_GROUP)
    test_vehicles, train_vehicles = np.split(vehicles, [len(vehicles) // 4])
    splits = {
        "test": (all_groups[: config.test_groups], test_vehicles),
        "train": (all_groups[config.test_groups :][: config.train_groups], train_vehicles),
    }
    for split, (groups, split_vehicles) in splits.items():
        distractors = vehicles[: config.stock_shots] if config.stock_shots else split_vehicles
        for number, shots in enumerate(groups):
            for clip in range(_CLIPS_PER_GROUP):
                shown_shots = random.permutation(shots)[: random.integers(2, 4)]
                shown_distractors = random.choice(distractors, random.integers(3, 6))
                order = random.permutation([*shown_shots, *shown_distractors])
                frames = [altered(images[index], random) for index in order]
                write_clip(config.output_dir / split / f"group-{number:04}" / f"{clip}.mp4", frames)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Clips, sys.argv[1:], __doc__), resumable=False)
