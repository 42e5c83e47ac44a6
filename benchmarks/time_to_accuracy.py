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

BACKBONE, SIZE, BATCH_SIZE, SNAPSHOTS, SEEDS = "resnet10_narrow", 32, 128, 4, (1, 2, 3)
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
    data: str
    """Labelled images with a training and a test split."""
    eval_data: str
    """Further labelled images, for the final figure."""
    output_dir: Path
    epochs: int = 4
    """Of every run."""


@cache
def split_of(location: str, is_training: bool) -> Images:
    splits = open_source(location, DataConfig(data=location)).splits
    return splits[(training_split if is_training else scored_split)(splits, None, location)]()


@cache
def pixels_of(images: Images) -> torch.Tensor:
    decoded = (decode_as(images.read(index), None, SIZE)[0] for index in range(len(images)))
    return torch.from_numpy(np.stack([np.asarray(x) for x in decoded])).permute(0, 3, 1, 2)


def knn_accuracy(file: Path, train: Images, test: Images) -> float:
    backbone, standardize = create_backbone(BackboneSpec(name=BACKBONE)), Standardize(Preprocessing(image_size=SIZE))
    tensors, description = read_weights(file)
    if description and (description.backbone.output_stride not in (None, 32) or description.backbone.small_stem):
        raise UserError(f"{file} is not the network that the other side has: {description.backbone}.")
    backbone.load_state_dict(with_prefix(tensors, "backbone."))
    backbone.eval().to(memory_format=torch.channels_last)
    with torch.no_grad():
        bank, queries = (
            torch.cat([backbone(standardize(x)) for x in pixels_of(own).split(256)]) for own in (train, test)
        )
    predicted = knn_predict(queries, bank, torch.from_numpy(train.labels)).numpy()
    return 100 * float(np.mean(predicted == test.labels_in(train.classes)))


def run_once(config: Race, side: str, trial: str, seed: int) -> Curve:
    folder, train = config.output_dir / f"{side}-{list(TRIALS[side]).index(trial)}-{seed}", split_of(config.data, True)
    if not (kept := folder.with_suffix(".json")).exists():
        interval = config.epochs * (len(train) // BATCH_SIZE) // SNAPSHOTS
        flags = f"--epochs {config.epochs} --seed {seed} --save-every-steps {interval} {TRIALS[side][trial]}"
        if side == "ours":  # lightly's loop evaluates nothing, so ours does next to nothing.
            flags += (
                " --config cifar10_cpu --output-stride 32 --keep-last 9 --holdout-share 0 --validate-every-epochs 0"
            )
            program = ["-m", "ssl_models.scripts.pretrain_barlow_twins", "--eval-samples", "8", "--knn-bank-size", "8"]
        else:
            program = [str(Path(__file__).with_name("time_to_accuracy_lightly.py"))]
        places = ["--data", str(config.output_dir / "images"), "--output-dir", str(folder)]
        if folder.exists():
            raise UserError(f"{folder} holds a run that was stopped, whose time would be wrong. Remove it.")
        began, environment = time.time(), os.environ | {"ACCELERATE_MIXED_PRECISION": "no"}
        command = [sys.executable, *program, *places, *shlex.split(flags)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        files = sorted(folder.glob("checkpoints/*/model.safetensors"), key=lambda file: file.stat().st_mtime)
        test = split_of(config.eval_data if seed else config.data, False)
        files = files if seed else files[-1:]
        kept.write_text(json.dumps([(file.stat().st_mtime - began, knn_accuracy(file, train, test)) for file in files]))
    curve = json.loads(kept.read_text())
    print(f"{side}, {trial}, seed {seed}: {curve[-1][1]:.1f}% after {curve[-1][0]:.0f} s", flush=True)
    return curve


def seconds_to(curve: Curve, accuracy: float) -> float:
    """Linear between two snapshots, and infinite if it is never reached."""
    for (before, low), (after, high) in zip([curve[0], *curve], curve, strict=False):
        if high >= accuracy:
            return after if high == low else before + (after - before) * (accuracy - low) / (high - low)
    return float("inf")


def plot(curves: dict[str, list[Curve]], target: float, file: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds, with start-up", ylabel="k-NN accuracy, %")
    for number, (name, own) in enumerate(curves.items()):
        for curve in own:
            axes.plot(*zip(*curve, strict=True), "o-", color=f"C{number}", label=name if curve is own[0] else None)
    axes.axhline(target, color="grey", linestyle=":", label="lightly's final mean")
    axes.set_xlim(left=0)
    axes.legend()
    figure.savefig(file, dpi=100)


def main(config: Race) -> None:
    train, folder = split_of(config.data, True), config.output_dir / "images"
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(len(train)):
        (folder / f"{index:06}.jpg").write_bytes(train.read(index))
    trials = {side: {trial: run_once(config, side, trial, 0)[-1] for trial in own} for side, own in TRIALS.items()}
    runs = [(side, max(own.items(), key=lambda trial: trial[1][1])[0]) for side, own in trials.items()]
    rounds = [[run_once(config, *run, seed) for run in runs] for seed in SEEDS]
    curves = {", ".join(run): list(own) for run, own in zip(runs, zip(*rounds, strict=True), strict=True)}
    seconds, target = map(mean, zip(*(curve[-1] for curve in curves[", ".join(runs[0])]), strict=True))
    plot(curves, target, config.output_dir / "time_to_accuracy.png")
    print(f"lightly ends at {target:.1f}% after {seconds:.0f} s. The share of that time in which each seed gets there:")
    for name, own in list(curves.items())[1:]:
        print(f"{name}: {', '.join(f'{seconds_to(curve, target) / seconds:.2f}' for curve in own)}")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Race, sys.argv[1:], __doc__), resumable=False)
