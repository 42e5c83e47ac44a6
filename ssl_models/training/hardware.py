"""An `Accelerator` for the machine at hand."""

import ctypes
import gc
import logging
import os
import platform
import shlex
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs

from ssl_models.core.distributed import TIMEOUT, local_process_count
from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import RunConfig
from ssl_models.data.workers import usable_cores
from ssl_models.training.compile_cache import compile_cache
from ssl_models.training.compiling import is_compiled
from ssl_models.training.gradient_exchange import accelerate_hook
from ssl_models.training.installation import can_compile_for, has_usable_gpu
from ssl_models.training.launcher import how_launched

log = logging.getLogger(__name__)

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # The numbers of malloc.h.
_PRECISIONS = {"no": "float32", "bf16": "bf16", "fp16": "fp16"}
_KINDS = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
# The last is about axes of length 1, as in a 1x1 convolution, whose strides mean nothing.
_HARMLESS_WARNINGS = ("TensorFloat32 tensor cores", ".*broadcast_buffers", "Grad strides do not match")


def make_accelerator(config: RunConfig, exact: bool = False) -> Accelerator:
    """Follow the accelerate config or, where there is none, choose a precision. Also seeds the first weights.

    For `exact` work, whose result must not depend on how it is batched, the choice is true float32.
    """
    processes, launch = int(os.environ.get("WORLD_SIZE", "1")), how_launched()
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    if launch.sharding is not None:  # Without a GPU, Accelerate would run plain data parallelism in its place.
        raise _unsupported(launch.sharding)
    on_gpu = not wants_cpu and has_usable_gpu(or_refuse=True)
    on_cpu = wants_cpu or not (on_gpu or (processes == 1 and torch.backends.mps.is_available()))
    for message in _HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for library in ("accelerate", "torch.utils.cpp_extension"):  # The second misses CUDA when it compiles for a CPU.
        logging.getLogger(library).setLevel(logging.ERROR)

    # Every buffer is the same on all processes, so DDP need not send them at each step.
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False, gradient_as_bucket_view=True, comm_hook=accelerate_hook(config, on_cpu, processes)
    )
    group = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=TIMEOUT)
    accelerator = Accelerator(
        cpu=on_cpu,
        mixed_precision=None if launch.chose_precision else "no" if exact else _sensible_precision(on_gpu, on_cpu),
        kwargs_handlers=[ddp, group] if processes > 1 else [ddp],
    )
    _check(accelerator, processes)
    if accelerator.mixed_precision == "fp16" and on_cpu:
        # Accelerate would report fp16 and run float32.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    set_threads_and_allocator(on_cpu)
    _choose_kernels(config.deterministic, exact)
    if is_compiled(accelerator):
        compile_cache.open()
    torch.backends.cuda.matmul.allow_tf32 = False  # Accelerate allows it when it compiles in float32.
    if exact:
        torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(config.seed)
    return accelerator


def _sensible_precision(on_gpu: bool, on_cpu: bool) -> str:
    if on_gpu:
        return "bf16" if _has_bf16() else "fp16"
    return "bf16" if on_cpu and any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16"))) else "no"


def _has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _unsupported(asked: str) -> UserError:
    return UserError(
        f"The accelerate config asks for {asked}. Only plain data parallelism in float32, fp16 or bf16 is supported: "
        f"use one of the files in {_configs_folder()}."
    )


def _check(accelerator: Accelerator, processes: int) -> None:
    if accelerator.distributed_type not in _KINDS or accelerator.mixed_precision not in _PRECISIONS:
        raise _unsupported(f"{accelerator.distributed_type.value} with precision {accelerator.mixed_precision}")
    if accelerator.num_processes != processes:
        raise UserError(
            f"{processes} processes started but did not connect. Use one of the files in {_configs_folder()}."
        )
    if accelerator.device.type == "cuda" and accelerator.mixed_precision == "bf16" and not _has_bf16():
        raise UserError(
            f"The accelerate config asks for bf16, which this {torch.cuda.get_device_name()} only emulates. "
            f"Launch with: {_fastest_launch(accelerator)}"
        )
    if accelerator.device.type == "cuda" and local_process_count() > torch.cuda.device_count():
        raise UserError(
            f"{local_process_count()} processes were started on a machine with {torch.cuda.device_count()} GPU(s). "
            "Lower the launcher's --num_processes."
        )


def set_threads_and_allocator(on_cpu: bool) -> None:
    """Otherwise glibc returns each large tensor to the system, and every step pays page faults for its activations."""
    if not how_launched().chose_threads:
        torch.set_num_threads(min(cores_per_process(), psutil.cpu_count(logical=False) or 1) if on_cpu else 1)
    if on_cpu and _LIBC:
        _LIBC.mallopt(_MMAP_MAX, 0)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Undoes that. glibc cannot adapt its thresholds any more, so they get the values at which adapting ends."""
    if _LIBC:
        for setting, value in {_MMAP_MAX: 65_536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}.items():
            _LIBC.mallopt(setting, value)
        _LIBC.malloc_trim(0)


def _choose_kernels(deterministic: bool, exact: bool) -> None:
    # cuDNN times its kernels anew for each size of input. That pays only in training, where the size is fixed.
    torch.backends.cudnn.benchmark = not (deterministic or exact)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def cores_per_process() -> int:
    return max(1, usable_cores() // local_process_count())


def count_workers(wanted: int | None, accelerator: Accelerator) -> int:
    """A CPU trains far more slowly than it decodes, so it needs few workers and a small one none."""
    if wanted is not None:
        return wanted
    cores = cores_per_process()
    return min(cores // 4, 4) if accelerator.device.type == "cpu" else max(1, min(cores - 1, 8))


def describe(accelerator: Accelerator) -> dict[str, Any]:
    device = accelerator.device
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type.upper()} ({platform.machine()})",
        "processes": accelerator.num_processes,
        "threads": torch.get_num_threads(),
        "precision": _PRECISIONS[accelerator.mixed_precision],
        "compiled": is_compiled(accelerator),
    }


def announce(accelerator: Accelerator) -> None:
    found = describe(accelerator)
    is_float32_on_gpu = accelerator.device.type == "cuda" and found["precision"] == "float32"
    if is_float32_on_gpu and torch.backends.cudnn.allow_tf32 and torch.cuda.is_tf32_supported():
        found["precision"] = "float32 with TF32 in cuDNN's convolutions and RNNs"
    log.info(
        f"Hardware: {found['processes']} process(es) on {found['device']}, {found['threads']} thread(s) each, "
        f"{found['precision']}, {'compiled' if found['compiled'] else 'not compiled'}"
        f"{'' if how_launched().chose_precision else ' (chosen here, as no accelerate config was given)'}."
    )
    if accelerator.device.type == "cuda" and (gpus := torch.cuda.device_count()) > local_process_count():
        log.info(f"This machine has {gpus} GPUs. To use them all: {_fastest_launch(accelerator, gpus)}")
    if found["compiled"]:
        log.info("The first step compiles, which can take minutes. Later runs reuse the code.")
    elif accelerator.device.type == "cuda" and can_compile_for(accelerator.device):
        log.info(f"Compiled training is faster: {_fastest_launch(accelerator)}")


def _fastest_launch(accelerator: Accelerator, processes: int | None = None) -> str:
    """Return the start of a command that this kind of GPU can run, for as many `processes` as now unless given."""
    processes = processes or accelerator.num_processes
    if processes == 1:
        name = "single_gpu" if _has_bf16() else "single_gpu_fp16"
        flags = []
    else:
        name = "multi_gpu"
        flags = ["--num_processes", str(processes)]
        if not _has_bf16():
            flags += ["--mixed_precision", "fp16"]
    if not can_compile_for(accelerator.device):
        flags += ["--dynamo_backend", "no"]
    file = _configs_folder() / f"{name}.yaml"
    return f"accelerate launch {shlex.join(['--config_file', str(file), *flags])} ..."


def _configs_folder() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "accelerate_configs"
    return installed if installed.is_dir() else package.with_name("accelerate_configs")


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
