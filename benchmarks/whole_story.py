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
"""Each score's title and decimal places."""


@dataclass(frozen=True, kw_only=True)
class Story:
    """The flags of this command."""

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
    """Run a script on one core in `folder`, unless its `result` is already there."""
    if (folder / result).exists():
        return
    command = [sys.executable, "-m", f"ssl_models.scripts.{script}", *shlex.split(flags)]
    print(f"{folder.name}: {script} {flags}", file=sys.stderr, flush=True)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with (folder / "commands.log").open("a") as log:
        status = subprocess.call(command, cwd=folder, env=environment, stdout=log, stderr=log)
        if status != 0:
            raise UserError(f"{script} failed; see {log.name}.")


def run_stages(story: Story, start: str, seed: int) -> dict[str, float]:
    """Take one of the starts in `TITLES` through every stage, and return its scores."""
    folder = story.output_dir / f"{start}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    images = f"--seed {seed} --data {shlex.quote(str(story.images.absolute()))}"
    rooms = f"--seed {seed} --data {shlex.quote(str(story.rooms.absolute()))}"
    if start.startswith("random_"):
        weights = f"--backbone resnet10_narrow --output-stride {start.removeprefix('random_')}"
        sizes = "--image-size 32"
    else:
        weights = "--weights pretrained"
        sizes = ""
        epochs = story.clove_epochs if start == "clove" else story.barlow_twins_epochs
        flags = f"--config cifar10_cpu --epochs {epochs} --knn-bank-size 2000"
        run(folder, "pretrained/summary.json", f"pretrain_{start}", f"{flags} {images} --output-dir pretrained")
    for protocol in ("knn", "quick_probe"):
        flags = f"{weights} {sizes} {images} --protocol {protocol} --json {protocol}.json"
        run(folder, f"{protocol}.json", "evaluate_backbone", flags)
    flags = f"--config rooms_cpu_multi_decoder --no-pretrained --epochs {story.dense_epochs}"
    run(folder, "dense/summary.json", "train_multitask", f"{flags} {weights} {rooms} --output-dir dense")
    run(folder, "exported", "export_weights", "--weights dense --format timm --output-dir exported")
    knn = json.loads((folder / "knn.json").read_bytes())
    probe = json.loads((folder / "quick_probe.json").read_bytes())
    dense = json.loads((folder / "dense/summary.json").read_bytes())
    return knn | probe | dense["scores"]["last"]


def main(story: Story) -> None:
    """Run every start with every seed, and print each score's mean and range over the seeds."""
    seeds = range(story.seeds)
    with ThreadPoolExecutor(story.jobs) as pool:
        scores = {(start, seed): pool.submit(run_stages, story, start, seed) for seed in seeds for start in TITLES}
    print(f"| start | {' | '.join(title for title, _ in COLUMNS.values())} |")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for start, title in TITLES.items():
        cells = []
        for name, (_, digits) in COLUMNS.items():
            values = [scores[start, seed].result()[name] for seed in seeds]
            cells.append(f"{mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})")
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Story, sys.argv[1:], __doc__), resumable=False)
