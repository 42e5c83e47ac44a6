"""k-NN accuracy against wall time, for our Barlow Twins and lightly's on the same 32-pixel images.

python benchmarks/time_to_accuracy.py --data IMAGES --eval-data OTHER_IMAGES --output-dir race

Every run is a fresh process with the same backbone, projector, precision, threads and allocator, and reads the same
folder of JPEG files. Its clock includes start-up. It saves its backbone a few times, and those are scored afterwards.

Each side's trials have seed 0, and are scored on the test split of --data. Each side's best then runs with three
further seeds, and is scored on --eval-data. Finished runs are kept, and not repeated.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from matplotlib.figure import Figure

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import Images
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.sources.opening import open_source
from ssl_models.data.sources.split_names import scored_split, training_split
from ssl_models.data.views.standardize import Standardize
from ssl_models.evaluation.knn import knn_predict
from ssl_models.training.command.running import run_command
from ssl_models.weights.files import read_weights, with_prefix

BACKBONE = "resnet10_narrow"
SIZE = 32
BATCH_SIZE = 128
SNAPSHOTS = 4
TRIAL_SEED = 0
FINAL_SEEDS = (1, 2, 3)
_TUNED = "--off-diagonal-weight 0.03 --smallest-crop 0.3 --solarize-probability 0"
TRIALS = {
    "lightly": {
        "published": "",
        "our recipe's values": f"{_TUNED} --base-learning-rate 4",
        "AdamW": f"{_TUNED} --optimizer adamw --base-learning-rate 8e-3",
        "higher learning rate": f"{_TUNED} --base-learning-rate 8",
    },
    "ours": {"default": ""},
}
"""Ours add to the recipe cifar10_cpu, at the stride of 32 that a stock network has."""

Curve = list[tuple[float, float]]
"""Seconds since the command began, and k-NN accuracy in percent."""


@dataclass(frozen=True, kw_only=True)
class Race:
    """The flags of this command."""

    data: str
    """Labelled images with a training and a test split."""
    eval_data: str
    """Further labelled images, for the final figure."""
    output_dir: Path
    epochs: int = 4
    """Of every run."""


@cache
def split_of(location: str, is_training: bool) -> Images:
    """Open the training split at `location`, or else the split that is scored."""
    splits = open_source(location, DataConfig(data=location)).splits
    choose_split = training_split if is_training else scored_split
    return splits[choose_split(splits, None, location)]()


@cache
def pixels_of(images: Images) -> torch.Tensor:
    """Decode all images into (N, 3, H, W) bytes."""
    decoded = (decode_as(images.read(index), None, SIZE)[0] for index in range(len(images)))
    return torch.from_numpy(np.stack([np.asarray(image) for image in decoded])).permute(0, 3, 1, 2)


def knn_accuracy(file: Path, train: Images, test: Images) -> float:
    """Return the k-NN accuracy of the backbone in `file`, in percent."""
    backbone = create_backbone(BackboneSpec(name=BACKBONE))
    standardize = Standardize(Preprocessing(image_size=SIZE))
    tensors, description = read_weights(file)
    if description and (description.backbone.output_stride not in (None, 32) or description.backbone.small_stem):
        raise UserError(f"{file} is not the network that the other side has: {description.backbone}.")
    backbone.load_state_dict(with_prefix(tensors, "backbone."))
    backbone.eval().to(memory_format=torch.channels_last)
    with torch.no_grad():
        bank = torch.cat([backbone(standardize(batch)) for batch in pixels_of(train).split(256)])
        queries = torch.cat([backbone(standardize(batch)) for batch in pixels_of(test).split(256)])
    predicted = knn_predict(queries, bank, torch.from_numpy(train.labels)).numpy()
    return 100 * float(np.mean(predicted == test.labels_in(train.classes)))


def training_command(config: Race, side: str, trial: str, seed: int, folder: Path) -> list[str]:
    """Return the command of one run, which saves its snapshots under `folder`."""
    steps_per_epoch = len(split_of(config.data, is_training=True)) // BATCH_SIZE
    interval = config.epochs * steps_per_epoch // SNAPSHOTS
    flags = f"--epochs {config.epochs} --seed {seed} --save-every-steps {interval} {TRIALS[side][trial]}"
    if side == "ours":  # lightly's loop evaluates nothing, so ours does next to nothing.
        flags += " --config cifar10_cpu --output-stride 32 --keep-last 9 --holdout-share 0 --validate-every-epochs 0"
        program = ["-m", "ssl_models.scripts.pretrain_barlow_twins", "--eval-samples", "8", "--knn-bank-size", "8"]
    else:
        program = [str(Path(__file__).with_name("time_to_accuracy_lightly.py"))]
    paths = ["--data", str(config.output_dir / "images"), "--output-dir", str(folder)]
    return [sys.executable, *program, *paths, *shlex.split(flags)]


def measure_curve(config: Race, side: str, trial: str, seed: int, folder: Path) -> Curve:
    """Train in `folder`, and then score the snapshots. Their modification times are the clock."""
    if folder.exists():
        raise UserError(f"{folder} holds a run that was stopped, whose time would be wrong. Remove it.")
    command = training_command(config, side, trial, seed, folder)
    environment = os.environ | {"ACCELERATE_MIXED_PRECISION": "no"}
    began = time.time()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)

    snapshots = sorted(folder.glob("checkpoints/*/model.safetensors"), key=lambda file: file.stat().st_mtime)
    train = split_of(config.data, is_training=True)
    if seed == TRIAL_SEED:
        test = split_of(config.data, is_training=False)
        snapshots = snapshots[-1:]
    else:
        test = split_of(config.eval_data, is_training=False)
    return [(file.stat().st_mtime - began, knn_accuracy(file, train, test)) for file in snapshots]


def run_once(config: Race, side: str, trial: str, seed: int) -> Curve:
    """Return a run's curve and print its end. It is measured only if no earlier call has stored it."""
    trial_number = list(TRIALS[side]).index(trial)
    folder = config.output_dir / f"{side}-{trial_number}-{seed}"
    curve_file = folder.with_suffix(".json")
    if not curve_file.exists():
        curve_file.write_text(json.dumps(measure_curve(config, side, trial, seed, folder)))
    curve = json.loads(curve_file.read_text())
    print(f"{side}, {trial}, seed {seed}: {curve[-1][1]:.1f}% after {curve[-1][0]:.0f} s", flush=True)
    return curve


def best_trial(config: Race, side: str) -> str:
    """Run a side's trials, and return the one with the highest final accuracy."""
    accuracies = {}
    for trial in TRIALS[side]:
        _, accuracies[trial] = run_once(config, side, trial, TRIAL_SEED)[-1]
    return max(accuracies, key=lambda trial: accuracies[trial])


def seconds_to(curve: Curve, accuracy: float) -> float:
    """Return when `curve` reaches `accuracy`: linear between two snapshots, and infinite if it never does."""
    for (before, low), (after, high) in zip([curve[0], *curve], curve, strict=False):
        if high >= accuracy:
            return after if high == low else before + (after - before) * (accuracy - low) / (high - low)
    return float("inf")


def plot(curves: dict[str, list[Curve]], target: float, file: Path) -> None:
    """Draw every seed's curve, with one colour for each side, and a line at the `target` accuracy."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds, with start-up", ylabel="k-NN accuracy, %")
    for number, (name, side_curves) in enumerate(curves.items()):
        for curve in side_curves:
            seconds, accuracies = zip(*curve, strict=True)
            label = name if curve is side_curves[0] else None
            axes.plot(seconds, accuracies, "o-", color=f"C{number}", label=label)
    axes.axhline(target, color="grey", linestyle=":", label="lightly's final mean")
    axes.set_xlim(left=0)
    axes.legend()
    figure.savefig(file, dpi=100)


def main(config: Race) -> None:
    """Race each side's best trial, and print how soon ours reaches lightly's final accuracy."""
    train = split_of(config.data, is_training=True)
    folder = config.output_dir / "images"
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(len(train)):
        (folder / f"{index:06}.jpg").write_bytes(train.read(index))

    best = {side: best_trial(config, side) for side in TRIALS}
    curves: dict[str, list[Curve]] = {side: [] for side in TRIALS}
    for seed in FINAL_SEEDS:
        for side, trial in best.items():
            curves[side].append(run_once(config, side, trial, seed))

    lightly_ends = [curve[-1] for curve in curves["lightly"]]
    seconds = mean(elapsed for elapsed, _ in lightly_ends)
    target = mean(accuracy for _, accuracy in lightly_ends)
    labelled_curves = {f"{side}, {trial}": curves[side] for side, trial in best.items()}
    plot(labelled_curves, target, config.output_dir / "time_to_accuracy.png")
    print(f"lightly ends at {target:.1f}% after {seconds:.0f} s. The share of that time in which each seed gets there:")
    shares = [f"{seconds_to(curve, target) / seconds:.2f}" for curve in curves["ours"]]
    print(f"ours, {best['ours']}: {', '.join(shares)}")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Race, sys.argv[1:], __doc__), resumable=False)
