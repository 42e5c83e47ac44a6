"""What the benchmarks time: each method's script and its rivals, on files, each in a process of its own."""

import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import made_features
import torch
from made_nyud import write_nyud
from made_photos import photo_files, write_bands
from meter import time_steps, worker_cpu_seconds

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.fields import build
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.loading.training_data import TrainingData, training_data
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.splits.pretraining import open_and_divide
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.methods.clove.config import CloveConfig
from ssl_models.methods.dinov2.config import Dinov2Config
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.methods.multitask.build import open_dense_data
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.simclr.config import SimclrConfig
from ssl_models.methods.tca.config import TcaConfig
from ssl_models.training.machine.cores import cores_per_process, set_threads_and_allocator

MethodName = Literal["clove", "simclr", "barlow_twins", "dinov2", "distill", "pgt", "tit", "tca"]

_COMMON = {"data": None, "loader_images": 896, "seconds": 15, "cuda_graphs": False, "seed": 0}
ON_GPU = {"backbone": "resnet50", "image_size": 224, "num_workers": 8, "warmup_steps": 24, "steps": 48, "compile": True}
ON_CPU = {
    "backbone": "resnet18",
    "image_size": 128,
    "batch_size": 64,
    "num_workers": 2,
    "warmup_steps": 1,
    "steps": 4,
    "precision": "no",
    "compile": False,
}
_GIB_PER_SAMPLE = 0.17
_PUBLISHED_OPTIMIZER = {"optimizer": "lars"}
_CROPS = {"image_size": 224, "batch_size": 32}
_DENSE_CROPS = {"image_size": (448, 576), "batch_size": 2}
_DENSE = {**_DENSE_CROPS, "backbone": "swin_t", "pretrained": False, "loader_images": 64, "cuda_graphs": True}
_FOR_VITS = {} if torch.cuda.is_available() else {"image_size": 112, "batch_size": 16}
_DINOV2 = {
    "backbone": "vit_small_patch14_dinov2",
    "prototypes": 65_536,
    "drop_path": 0.1,
    "layer_decay": 1,
    "targets": "centring",
    "output_stride": None,
    "batch_size": 128,
    **_FOR_VITS,
}
_DISTILL = {
    "teacher": "facebook/dinov2-small",
    "global_loss": "relations",
    "queue_size": 8192,
    "optimizer": "adamw",
    **_FOR_VITS,
}
_TCA = {
    "batch_size": 128 if torch.cuda.is_available() else 8,
    "frame_width": 1024,
    "stored_videos": 3000,
    "negatives": 16,
    "max_frames": 64,
    "feedforward_width": 4096,
    "bank_size": 65_536,
}
_SMALLEST_EVALUATION = {
    "eval_every_steps": 0,
    "eval_samples": 2,
    "knn_bank_size": 2,
    "keep_every_epochs": 0,
    "holdout_share": 0,
}


@dataclass(frozen=True)
class Method:
    """A training script, with the rivals and the settings that it is timed with."""

    script: str
    config: type
    rivals: tuple[str, ...]
    """Each has a module FAMILY_RIVAL here, with `train` and `batches`. The family ends the script's name."""
    settings: dict[str, Any]
    loader_settings: dict[str, Any] | None
    """A worker's CPU time is always measured at the published sizes, with no network running. None does not."""


METHODS = {
    "clove": Method("pretrain_clove", CloveConfig, ("baseline",), _PUBLISHED_OPTIMIZER, _CROPS),
    "simclr": Method("pretrain_simclr", SimclrConfig, (), {"views": 2}, None),
    "barlow_twins": Method(
        "pretrain_barlow_twins",
        BarlowTwinsConfig,
        ("baseline", "lightly"),
        {"projector_widths": (2048, 4096, 8192), **_PUBLISHED_OPTIMIZER},
        _CROPS,
    ),
    "dinov2": Method("pretrain_dinov2", Dinov2Config, ("lightly",), _DINOV2, _CROPS),
    "distill": Method("distill", DistillConfig, ("baseline",), _DISTILL, _CROPS),
    **{
        name: Method("train_multitask", MultiTaskConfig, ("baseline",), {**_DENSE, "architecture": name}, _DENSE_CROPS)
        for name in ("pgt", "tit")
    },
    "tca": Method("train_tca", TcaConfig, ("baseline",), _TCA, None),
}


def choose_settings(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the method `name`: `given`, over the method's own, over those of this machine."""
    settings = {"method": name, **_COMMON, **_machine_settings(), **METHODS[name].settings, **given}
    unused = ("data", "backbone", "image_size", "loader_images") if name == "tca" else ()
    return {key: value for key, value in settings.items() if key not in unused}


def _machine_settings() -> dict[str, Any]:
    """Return the published sizes on a GPU that holds them, and smaller ones elsewhere."""
    if not torch.cuda.is_available():
        return ON_CPU
    total_gib = torch.cuda.mem_get_info()[1] / 2**30
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    batch_size = next((size for size in (256, 128, 64) if size * _GIB_PER_SAMPLE < total_gib), 32)
    return {**ON_GPU, "batch_size": batch_size, "precision": "bf16" if has_bf16 else "fp16"}


def files_and_config(settings: dict[str, Any], scratch: Path) -> tuple[list[str], Any]:
    """Write a run's data into `scratch`, and return its files and the script's config.

    The run is far from its end when the clock stops, and has the smallest evaluation.
    """
    steps = 2 * (settings["warmup_steps"] + settings["steps"] + 2 * settings["num_workers"]) + 16
    if settings["method"] == "tca":
        return made_features.files_and_config(settings, steps, scratch)
    images = photo_files(settings["data"], scratch)
    if settings.get("made_bands"):
        images = write_bands(images, settings["made_bands"], scratch / "bands")
    count = max(len(images), steps * settings["batch_size"])
    size = settings["image_size"]
    run = {"output_dir": str(scratch / "run"), "max_steps": steps, "max_batch_per_device": settings["batch_size"]}
    if "architecture" in settings:
        files = write_nyud(images, count, scratch / "nyud")
        run["data"] = str(scratch / "nyud")
        run["image_size"] = (size,) if isinstance(size, int) else size
    else:
        files = list(islice(cycle(images), count))
        (scratch / "files.txt").write_text("\n".join(files))
        run["data"] = str(scratch / "files.txt")
        run["output_stride"] = settings.get("output_stride", 32)
        run["teacher_image_size"] = size
    return files, build(METHODS[settings["method"]].config, {**settings, **run, **_SMALLEST_EVALUATION})


def run_ours(settings: dict[str, Any], scratch: Path) -> Callable[[], Any]:
    """Return a call of the script's `main`, having set the environment as the launcher would."""
    os.environ["ACCELERATE_MIXED_PRECISION"] = settings["precision"]
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = settings.get("backend", "INDUCTOR") if settings["compile"] else "NO"
    os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "False"
    os.environ["ACCELERATE_DYNAMO_MODE"] = "reduce-overhead" if settings["cuda_graphs"] else "default"
    script = import_module(f"ssl_models.scripts.{METHODS[settings['method']].script}")
    _, config = files_and_config(settings, scratch)
    return partial(script.main, config)


def train(side: str, settings: dict[str, Any], scratch: Path) -> dict[str, float]:
    """Time the steps of "ours" or of a rival. Every side gets the same precision, threads and allocator."""
    if side == "ours":
        work = run_ours(settings, scratch)
    else:
        torch.manual_seed(settings["seed"])
        rival = _rival(side, settings)
        files, config = files_and_config(settings, scratch)
        work = partial(rival.train, files, config, settings["precision"])
    set_threads_and_allocator(on_cpu=not torch.cuda.is_available())
    timing = time_steps(work, settings["warmup_steps"], settings["steps"], settings["seconds"])
    return {"samples_per_second": 1000 * settings["batch_size"] / timing["ms_per_step"], **timing}


def _rival(side: str, settings: dict[str, Any]) -> Any:
    """Import the module of the rival `side`, such as clove_baseline for the script pretrain_clove."""
    family = METHODS[settings["method"]].script.split("_", 1)[-1]
    return import_module(f"{family}_{side}")


def load(side: str, settings: dict[str, Any], scratch: Path) -> float:
    """Return the CPU seconds that one worker of this side spends on the batches of the timed steps."""
    set_threads_and_allocator(on_cpu=not torch.cuda.is_available())
    files, config = files_and_config(settings, scratch)
    if side != "ours":
        return worker_cpu_seconds(_rival(side, settings).batches(files, config), settings["steps"])
    data: TrainingData
    if isinstance(config, MultiTaskConfig):
        data, config = open_dense_data(config)
    else:
        source = replace(config.data, canvas_size=config.data.canvas_for(config.views.image_size))
        divided = open_and_divide(source, config.monitor)
        preprocessing = fit_to_data(Preprocessing(image_size=8), divided.train, source.pixels)
        data = training_data(divided, source, preprocessing.reading)
    order = StepSampler(
        samples=len(data.train), batch_size=config.run.batch_size, seed=0, steps=range(config.run.max_steps)
    )
    return worker_cpu_seconds(data.batches(order, 1, torch.device("cpu")), settings["steps"])


def _measure_in_child(
    measure: Callable[..., Any], settings: dict[str, Any], scratch: Path, start_method: str, pipe: Connection
) -> None:
    """Send the result of `measure`, or its `UserError`, through `pipe`."""
    multiprocessing.set_start_method(start_method, force=True)
    os.environ |= settings.get("environment", {})
    os.dup2(2, 1)  # The benchmark's own output is its table.
    try:
        pipe.send(measure(settings, scratch))
    except UserError as error:
        pipe.send(error)


def apart(measure: Callable[[dict[str, Any], Path], Any], settings: dict[str, Any], limit: float | None = None) -> Any:
    """Return `measure(settings, scratch)` from a fresh process, or raise `TimeoutError` after `limit` seconds.

    That process starts its loader's workers in the platform's default way, as a script would.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch:
        start_method = multiprocessing.get_all_start_methods()[0]
        arguments = (measure, settings, Path(scratch), start_method, sender)
        process = context.Process(target=_measure_in_child, args=arguments)
        process.start()
        sender.close()
        try:
            if not receiver.poll(limit):
                raise TimeoutError
            answer = receiver.recv()
            process.join(3)
        except EOFError:
            raise UserError(f"A measurement of {settings['method']} failed; its error is above.") from None
        finally:
            process.kill()
            process.join()
    if isinstance(answer, UserError):
        raise answer
    return answer


def hardware() -> dict[str, Any]:
    """Describe this machine, to be stored beside its timings."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu_names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": next(cpu_names, platform.machine()),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": cores_per_process(),
        "torch": torch.__version__,
    }
