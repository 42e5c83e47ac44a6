"""Rewrite labelled 8-bit photos in the forms of scientific images, and score the same weights on each.

python benchmarks/pixel_forms.py --data PHOTOS --eval-data OTHERS --output-dir forms
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

import ssl_models
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.pixels.levels import array_of, decode_as
from ssl_models.data.sources.opening import open_train_and_evaluation
from ssl_models.data.splits.subsets import fixed_subset
from ssl_models.training.command.running import run_command

_RANDOM = np.random.default_rng(0)
FORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "8_bits": lambda rgb: rgb,
    "12_bits": lambda rgb: rgb * np.uint16(16),
    "signed": lambda rgb: rgb * np.int16(4) - 900,
    "floats_near_300": lambda rgb: rgb / np.float32(10) + 290,
    "6_bands": lambda rgb: np.dstack([_RANDOM.integers(900, 1100, rgb.shape, np.uint16), rgb * np.uint16(12)]),
}
"""How each form is made from (H, W, 3) bytes. The first three of the six bands are noise."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The flags of this command."""

    data: str
    eval_data: str
    output_dir: Path
    """A new folder. Each form gets a folder in it, with train/ and test/."""
    weights: str = "resnet18.a1_in1k"
    image_size: int = 64
    images: int = 4000
    """The most of each split."""


def write_forms(benchmark: Benchmark) -> None:
    """Write each image as a TIFF in each form, into FORM/SPLIT/CLASS."""
    _, train, evaluation = open_train_and_evaluation(DataConfig(data=benchmark.data, eval_data=benchmark.eval_data))
    assert evaluation is not None  # --eval-data is required.
    for split, all_images in (("train", train), ("test", evaluation)):
        images = fixed_subset(all_images, benchmark.images)
        for index, label in enumerate(images.labels):
            pixels = array_of(decode_as(images.read(index), None, 512)[0])
            for name, change in FORMS.items():
                folder = benchmark.output_dir / name / split / images.classes[label]
                folder.mkdir(parents=True, exist_ok=True)
                kind = "minisblack" if name == "6_bands" else "rgb"
                tifffile.imwrite(folder / f"{index}.tif", change(pixels), photometric=kind, planarconfig="contig")


def main(benchmark: Benchmark) -> None:
    """Print a row with the k-NN accuracy of each form as read by default, and one with all six bands named."""
    write_forms(benchmark)
    rows: list[tuple[str, tuple[int, ...]]] = [(name, ()) for name in FORMS]
    rows.append(("6_bands", (1, 2, 3, 4, 5, 6)))
    for name, bands in rows:
        scores = ssl_models.evaluate(
            benchmark.weights, benchmark.output_dir / name, image_size=benchmark.image_size, bands=bands
        )
        print(f"| {name} | {' '.join(map(str, bands))} | {scores['knn_top1']:.1f} |", flush=True)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Benchmark, sys.argv[1:], __doc__), resumable=False)
