"""Pretrain without labels, score, train the multi-task network from each backbone and from random weights, and export.

python benchmarks/whole_story.py --images $DATA/images --rooms $DATA/dense --output-dir story

It runs the scripts as a user would, each on one core, and prints the table of docs/results.md. The same command again
does only what is still missing.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.fields import require_range
from ssl_models.training.command.running import run_command

TITLES = {
    "clove": "CLoVE, stride 8",
    "random_8": "random weights, stride 8",
    "barlow_twins": "Barlow Twins, stride 16",
    "random_16": "random weights, stride 16",
}
"""Each backbone keeps the stride that it was pretrained at, and so has a control of its own."""
COLUMNS = {
    "knn_top1": ("k-NN, %", 1),
    "probe_top1": ("linear probe, %", 1),
    "segmentation_mIoU": ("mIoU, %", 1),
    "depth_RMSE": ("depth RMSE ↓", 3),
    "normals_mErr": ("normals, degrees ↓", 1),
}


@dataclass(frozen=True, kw_only=True)
class Story:
    images: Path
    """Small labelled images with a train and a test split. Only the scores see the labels."""
    rooms: Path
    """Images with the labels of the recipe rooms_cpu_multi_decoder."""
    output_dir: Path
    """Gets a folder for each start and seed."""
    seeds: int = 3
    """Each repeats everything."""
    clove_epochs: int = 3
    """Of the recipe cifar10_cpu."""
    barlow_twins_epochs: int = 10
    """Of the recipe cifar10_cpu."""
    dense_epochs: int = 10
    """Of the multi-task network."""
    jobs: int = 2
    """Commands that run side by side."""

    def __post_init__(self) -> None:
        require_range(self, "seeds", "clove_epochs", "barlow_twins_epochs", "dense_epochs", "jobs", low=1)


def run(folder: Path, result: str, script: str, flags: str) -> None:
    """In `folder`, unless the `result` is there."""
    if (folder / result).exists():
        return
    command = [sys.executable, "-m", f"ssl_models.scripts.{script}", *shlex.split(flags)]
    print(f"{folder.name}: {script} {flags}", file=sys.stderr, flush=True)
    with (folder / "commands.log").open("a") as log:
        if subprocess.call(command, cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"}, stdout=log, stderr=log):
            raise UserError(f"{script} failed; see {log.name}.")


def tell(story: Story, start: str, seed: int) -> dict[str, float]:
    (folder := story.output_dir / f"{start}-{seed}").mkdir(parents=True, exist_ok=True)
    images, rooms = (f"--seed {seed} --data {shlex.quote(str(x.absolute()))}" for x in (story.images, story.rooms))
    if start.startswith("random_"):
        weights, sizes = (
            f"--backbone resnet10_narrow --output-stride {start.removeprefix('random_')}",
            "--image-size 32",
        )
    else:
        weights, sizes = "--weights pretrained", ""
        flags = f"--config cifar10_cpu --epochs {getattr(story, f'{start}_epochs')} --knn-bank-size 2000"
        run(folder, "pretrained/summary.json", f"pretrain_{start}", f"{flags} {images} --output-dir pretrained")
    for protocol in ("knn", "quick_probe"):
        flags = f"{weights} {sizes} {images} --protocol {protocol} --json {protocol}.json"
        run(folder, f"{protocol}.json", "evaluate_backbone", flags)
    flags = f"--config rooms_cpu_multi_decoder --no-pretrained --epochs {story.dense_epochs}"
    run(folder, "dense/summary.json", "train_multitask", f"{flags} {weights} {rooms} --output-dir dense")
    run(folder, "exported", "export_weights", "--weights dense --format timm --output-dir exported")
    knn, probe, dense = (
        json.loads((folder / name).read_bytes()) for name in ("knn.json", "quick_probe.json", "dense/summary.json")
    )
    return knn | probe | dense["scores"]["last"]


def main(story: Story) -> None:
    with ThreadPoolExecutor(story.jobs) as pool:
        told = {(x, seed): pool.submit(tell, story, x, seed) for seed in range(story.seeds) for x in TITLES}
    print(f"| start | {' | '.join(title for title, _ in COLUMNS.values())} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for start, title in TITLES.items():
        cells = []
        for name, (_, digits) in COLUMNS.items():
            values = [told[start, seed].result()[name] for seed in range(story.seeds)]
            cells.append(f"{mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})")
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Story, sys.argv[1:], __doc__), resumable=False)
