"""Samples a second from files on disk to optimizer steps: the training script beside a plain baseline and a peer.

python benchmarks/throughput.py --method clove --data FOLDER --json FILE

Unset sizes are the published ones on a GPU, and smaller ones on a CPU. Each side runs in a process of its own.
"""

import json
import math
import multiprocessing
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

import made_features
import torch
from made_nyud import write_nyud
from meter import time_steps, worker_cpu_seconds

from ssl_models.config.command_line import parse_flags
from ssl_models.config.fields import build, refuse_unused, require_range
from ssl_models.data.folders import walk
from ssl_models.data.listing import image_rows
from ssl_models.data.training_data import TrainingData, open_training_data
from ssl_models.errors import UserError
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.methods.clove.config import CloveConfig
from ssl_models.methods.multitask.build import open_dense_data
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.tca.config import TcaConfig
from ssl_models.storage import write_atomically
from ssl_models.training.command import run_command
from ssl_models.training.feed import training_batches
from ssl_models.training.hardware import cores_per_process
from ssl_models.training.plan import make_plan

ON_GPU = {"backbone": "resnet50", "image_size": 224, "batch_size": 256, "num_workers": 8, "warmup_steps": 24}
ON_GPU |= {"steps": 48, "loader_images": 896, "precision": "bf16", "compile": True}
ON_CPU = {"backbone": "resnet18", "image_size": 128, "batch_size": 64, "num_workers": 2, "warmup_steps": 1}
ON_CPU |= {"steps": 3, "loader_images": 896, "precision": "no", "compile": False}
_CROPS = {"image_size": 224, "batch_size": 32}
_DENSE_CROPS = {"image_size": (448, 576), "batch_size": 2}
_DENSE = {**_DENSE_CROPS, "backbone": "swin_t", "loader_images": 64}
_TCA = {"batch_size": 128 if torch.cuda.is_available() else 8, "frame_width": 1024, "stored_videos": 3000}
_TCA |= {"negatives": 16, "max_frames": 64, "feedforward_width": 4096, "bank_size": 65_536}


@dataclass(frozen=True)
class Method:
    script: str
    config: type
    rivals: tuple[str, ...]
    """Each has a module FAMILY_RIVAL here, with `train` and `batches`. The family ends the script's name."""
    settings: dict[str, Any]
    loader_settings: dict[str, Any] | None
    """A worker's CPU time is always measured at the published sizes, with no network running. None does not."""


METHODS = {
    "clove": Method("pretrain_clove", CloveConfig, ("baseline",), {}, _CROPS),
    "barlow_twins": Method(
        "pretrain_barlow_twins",
        BarlowTwinsConfig,
        ("baseline", "lightly"),
        {"projector_widths": (2048, 4096, 8192)},
        _CROPS,
    ),
    **{
        name: Method("train_multitask", MultiTaskConfig, ("baseline",), {**_DENSE, "architecture": name}, _DENSE_CROPS)
        for name in ("pgt", "tit")
    },
    "tca": Method("train_tca", TcaConfig, ("baseline",), _TCA, None),
}


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    method: Literal["clove", "barlow_twins", "pgt", "tit", "tca"] = "clove"
    data: Path | None = None
    """A folder of images. They are repeated as often as needed, and for pgt and tit given made labels. tca
    takes none: its features are random."""
    json: Path | None = None
    """Write the result to this file."""
    backbone: str | None = None
    projector_widths: tuple[int, ...] | None = None
    """Of Barlow Twins."""
    image_size: int | None = None
    """The side of a square."""
    batch_size: int | None = None
    frame_width: int | None = None
    """Of TCA's features."""
    stored_videos: int | None = None
    """Of TCA. Their median length is 60 frames."""
    num_workers: int | None = None
    warmup_steps: int | None = None
    """Steps before the clock starts. They should use up what the workers read ahead during compilation."""
    steps: int | None = None
    """Steps that are timed."""
    precision: Literal["no", "bf16", "fp16"] | None = None
    """Ours. The others take fp16 on a GPU, as the authors do, and the same as ours on a CPU."""
    compile: bool | None = None
    """Whether ours is compiled."""
    loader_images: int | None = None
    """Images over which a worker's CPU time is measured."""

    def __post_init__(self) -> None:
        require_range(self, "warmup_steps", "steps", "loader_images", low=1)
        if self.method != "barlow_twins":
            refuse_unused(self, "projector_widths", "--method barlow_twins")
        is_tca = self.method == "tca"
        for name in ("data", "backbone", "image_size", "loader_images") if is_tca else ("frame_width", "stored_videos"):
            refuse_unused(self, name, "an image method" if is_tca else "--method tca")
        if not is_tca and self.data is None:
            raise UserError(f"--method {self.method} needs a folder of images as --data.")


def files_and_config(settings: dict[str, Any], scratch: Path) -> tuple[list[str], Any]:
    """A run that is far from its end when the clock stops, with the smallest evaluation."""
    steps = 2 * (settings["warmup_steps"] + settings["steps"] + 2 * settings["num_workers"]) + 16
    if settings["method"] == "tca":
        return made_features.files_and_config(settings, steps, scratch)
    paths = sorted(walk(settings["data"]))
    images = [str(settings["data"].absolute() / paths[row]) for row in image_rows(paths, settings["data"])]
    count, run = (
        max(len(images), steps * settings["batch_size"]),
        {"output_dir": str(scratch / "run"), "max_steps": steps},
    )
    if "architecture" in settings:
        files, size = write_nyud(images, count, scratch / "nyud"), settings["image_size"]
        run |= {"data": str(scratch / "nyud"), "image_size": (size,) if isinstance(size, int) else size}
    else:
        files = list(islice(cycle(images), count))
        (scratch / "files.txt").write_text("\n".join(files))
        run |= {"data": str(scratch / "files.txt"), "output_stride": 32}
    quiet = {"eval_every_steps": 0, "eval_samples": 2, "knn_bank_size": 2, "keep_every_epochs": 0, "holdout_share": 0}
    return files, build(
        METHODS[settings["method"]].config, {**settings, **run, **quiet, "max_batch_per_device": settings["batch_size"]}
    )


def train_ours(settings: dict[str, Any], scratch: Path) -> dict[str, float]:
    os.environ["ACCELERATE_MIXED_PRECISION"] = settings["precision"]
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "INDUCTOR" if settings["compile"] else "NO"
    script, (_, config) = (
        import_module(f"ssl_models.scripts.{METHODS[settings['method']].script}"),
        files_and_config(settings, scratch),
    )
    return time_steps(lambda: script.main(config), settings["warmup_steps"], settings["steps"])


def train_rival(module: str, settings: dict[str, Any], scratch: Path) -> dict[str, float]:
    files, config = files_and_config(settings, scratch)
    precision = "fp16" if torch.cuda.is_available() else settings["precision"]
    train = partial(import_module(module).train, files, config, precision)
    return time_steps(train, settings["warmup_steps"], settings["steps"])


def load_ours(settings: dict[str, Any], scratch: Path) -> float:
    _, config = files_and_config(settings, scratch)
    data: TrainingData
    if isinstance(config, MultiTaskConfig):
        data, config = open_dense_data(config)
    else:
        data = open_training_data(config.data, config.monitor)
    plan, side = make_plan(config.run, len(data.train), processes=1), config.data.canvas_for(config.views.image_size)
    return worker_cpu_seconds(training_batches(data, plan, 0, 0, side, 1, torch.device("cpu")), settings["steps"])


def load_rival(module: str, settings: dict[str, Any], scratch: Path) -> float:
    return worker_cpu_seconds(import_module(module).batches(*files_and_config(settings, scratch)), settings["steps"])


def start_workers_by(method: str | None) -> None:
    # Not passed as a bound method, which would arrive with a copy of its context and change only that.
    multiprocessing.set_start_method(method, force=True)


def apart(measure: Callable[[dict[str, Any], Path], Any], settings: dict[str, Any]) -> Any:
    """In a fresh process, whose loader then starts its workers as a script's would."""
    method = multiprocessing.get_start_method()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, start_workers_by, (method,)) as pool,
    ):
        return pool.submit(measure, settings, Path(scratch)).result()


def hardware() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": cores_per_process(),
        "torch": torch.__version__,
    }


def worker_times(method: Method, rivals: dict[str, str], settings: dict[str, Any]) -> dict[str, float]:
    if method.loader_settings is None:
        return {}
    size = method.loader_settings["batch_size"]
    steps = math.ceil(settings["loader_images"] / size)
    loading = {**settings, **method.loader_settings, "num_workers": 1, "warmup_steps": 2, "steps": steps}
    loads: dict[str, Any] = {
        "ours": load_ours,
        **{name: partial(load_rival, module) for name, module in rivals.items()},
    }
    return {side: 1000 * apart(load, loading) / (steps * size) for side, load in loads.items()}


def main(benchmark: Benchmark) -> None:
    given = {name: value for name, value in asdict(benchmark).items() if value is not None and name != "json"}
    method = METHODS[benchmark.method]
    if "lightly" in method.rivals and not find_spec("lightly"):
        raise UserError("This benchmark compares with lightly. Install it: pip install lightly")
    settings = {**(ON_GPU if torch.cuda.is_available() else ON_CPU), **method.settings, **given}
    if benchmark.method == "tca":
        settings = {name: x for name, x in settings.items() if name not in ("backbone", "image_size", "loader_images")}
    rivals = {name: f"{method.script.partition('_')[2]}_{name}" for name in method.rivals}
    runs = {"ours": apart(train_ours, settings)}
    runs |= {name: apart(partial(train_rival, module), settings) for name, module in rivals.items()}
    timed = settings["steps"] * settings["batch_size"]
    result = {
        "samples_per_second": {side: timed / run["seconds"] for side, run in runs.items()},
        "ms_per_step": {side: 1000 * run["seconds"] / settings["steps"] for side, run in runs.items()},
        "peak_memory_gib": {side: run["peak_memory_gib"] for side, run in runs.items()},
        "seconds_to_first_step": {side: run["seconds_to_first_step"] for side, run in runs.items()},
        "worker_cpu_ms_per_image": worker_times(method, rivals, settings),
        "settings": {**settings, "data": str(benchmark.data), "worker_cpu_settings": method.loader_settings},
        "hardware": hardware(),
    }
    print(text := json.dumps(result, indent=2))
    if benchmark.json is not None:
        write_atomically(benchmark.json, text.encode())


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Benchmark, sys.argv[1:], __doc__), resumable=False)
