"""An `Accelerator` for the machine at hand."""

import gc
import logging
import os
import platform
import shlex
import warnings
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from accelerate.utils import KwargsHandler

from ssl_models.core.distributed import TIMEOUT, local_process_count
from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import RunConfig
from ssl_models.training.machine.compile_cache import compile_cache
from ssl_models.training.machine.compiling import configure_compiler, is_compiled
from ssl_models.training.machine.cores import cores_per_process, set_threads_and_allocator
from ssl_models.training.machine.installation import can_compile_for, has_usable_gpu
from ssl_models.training.machine.launcher import how_launched
from ssl_models.training.run_folder import PACKAGE_FOLDER
from ssl_models.training.updates.gradient_exchange import accelerate_hook

log = logging.getLogger(__name__)

_PRECISION_NAMES = {"no": "float32", "bf16": "bf16", "fp16": "fp16"}
_SUPPORTED_KINDS = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_HARMLESS_WARNINGS = (
    "TensorFloat32 tensor cores",
    ".*broadcast_buffers",
    "Grad strides do not match",  # It is about axes of length 1, as in a 1x1 convolution, whose strides mean nothing.
)


def make_accelerator(config: RunConfig, exact: bool = False) -> Accelerator:
    """Return an `Accelerator` that follows the accelerate config or, without one, suits the machine.

    It also sets the threads and the choice of kernels, and seeds the first weights. So call it before building a model.

    Args:
        config: Gives the seed, and how gradients are exchanged.
        exact: For work whose result must not depend on how it is batched. The default precision is then true float32.
    """
    launch = how_launched()
    if launch.refused:  # Accelerate would pass over many of these in silence.
        raise _unsupported(" and ".join(launch.refused))
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if launch.processes > 1 and processes == 1:
        raise _too_few_processes(launch.processes)
    device_type = choose_device_type(processes)
    on_cpu = device_type == "cpu"
    _silence_harmless_warnings()
    if on_cpu and os.environ.get("ACCELERATE_CPU_AFFINITY"):
        raise _unsupported("enable_cpu_affinity without a GPU")
    if processes > 1 and os.environ.get("ACCELERATE_DEBUG_MODE"):
        raise _unsupported("debug, which checks only Accelerate's own collectives, and none of ours")

    precision = None  # Accelerate then takes the launcher's.
    if not launch.chose_precision:
        precision = "no" if exact else _best_precision(device_type)
    accelerator = Accelerator(
        cpu=on_cpu, mixed_precision=precision, kwargs_handlers=_distributed_options(config, on_cpu, processes)
    )
    _check(accelerator, processes)
    if accelerator.mixed_precision == "fp16" and on_cpu:
        # Accelerate would report fp16 and run float32.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu")

    set_threads_and_allocator(on_cpu)
    _choose_kernels(config.deterministic, exact)
    configure_compiler(accelerator)
    if is_compiled(accelerator):
        compile_cache.open()
    torch.manual_seed(config.seed)
    return accelerator


def count_workers(wanted: int | None, accelerator: Accelerator) -> int:
    """Return the number of workers that load data for each process, unless the user has `wanted` one."""
    if wanted is not None:
        return wanted
    cores = cores_per_process()
    if accelerator.device.type == "cpu":
        return min(cores // 4, 4)  # A CPU trains far more slowly than it decodes, so it needs few and a small one none.
    return max(1, min(cores - 1, 8))


def describe(accelerator: Accelerator) -> dict[str, Any]:
    """Return the hardware as `environment.json` holds it."""
    device = accelerator.device
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
    else:
        device_name = f"{device.type.upper()} ({platform.machine()})"
    return {
        "device": device_name,
        "processes": accelerator.num_processes,
        "threads": torch.get_num_threads(),
        "precision": _PRECISION_NAMES[accelerator.mixed_precision],
        "compiled": is_compiled(accelerator),
    }


def announce(accelerator: Accelerator) -> None:
    """Say what the job runs on, and how it could run faster."""
    machine = describe(accelerator)
    on_gpu = accelerator.device.type == "cuda"
    precision = machine["precision"]
    if on_gpu and precision == "float32" and torch.backends.cudnn.allow_tf32 and torch.cuda.is_tf32_supported():
        precision = "float32 with TF32 in cuDNN's convolutions and RNNs"
    compilation = "compiled" if machine["compiled"] else "not compiled"
    origin = "" if how_launched().chose_precision else " (chosen here, as no accelerate config was given)"
    log.info(
        f"Hardware: {machine['processes']} process(es) on {machine['device']}, {machine['threads']} thread(s) each, "
        f"{precision}, {compilation}{origin}."
    )

    if on_gpu and torch.cuda.device_count() > local_process_count():
        gpus = torch.cuda.device_count()
        log.info(f"This machine has {gpus} GPUs. To use them all: {_fastest_launch(accelerator, gpus)}")
    if machine["compiled"]:
        log.info("The first step compiles, which can take minutes. Later runs reuse the code.")
    elif on_gpu and can_compile_for(accelerator.device):
        log.info(f"Compiled training is faster: {_fastest_launch(accelerator)}")


def release_memory() -> None:
    """Free what a job that has ended still holds on the device, its compiled graphs included."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def choose_device_type(processes: int) -> str:
    """Return "cuda", "mps" or "cpu": the kind of device that a job of so many processes runs on."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1") or how_launched().wants_cpu:
        return "cpu"
    if has_usable_gpu(or_refuse=True):
        return "cuda"
    if processes == 1 and torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def _silence_harmless_warnings() -> None:
    for message in _HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for library in ("accelerate", "torch.utils.cpp_extension"):  # The second misses CUDA when it compiles for a CPU.
        logging.getLogger(library).setLevel(logging.ERROR)


def _best_precision(device_type: str) -> str:
    if device_type == "cuda":
        return "bf16" if _gpu_has_bf16() else "fp16"
    if device_type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"):
            return "bf16"
    return "no"


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _distributed_options(config: RunConfig, on_cpu: bool, processes: int) -> list[KwargsHandler]:
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False,  # Every buffer is the same on all processes, so DDP need not send them at each step.
        gradient_as_bucket_view=True,
        comm_hook=accelerate_hook(config, on_cpu, processes),
    )
    if processes == 1:
        return [ddp]
    return [ddp, InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=TIMEOUT)]


def _check(accelerator: Accelerator, processes: int) -> None:
    """Refuse an accelerator that is not what was asked for, or that this machine cannot run well."""
    if accelerator.distributed_type not in _SUPPORTED_KINDS or accelerator.mixed_precision not in _PRECISION_NAMES:
        raise _unsupported(f"{accelerator.distributed_type.value} with precision {accelerator.mixed_precision}")
    if accelerator.num_processes != processes:
        raise UserError(
            f"{processes} processes started but did not connect. Use one of the files in {_configs_folder()}."
        )
    if accelerator.device.type != "cuda":
        return
    if accelerator.mixed_precision == "bf16" and not _gpu_has_bf16():
        raise UserError(
            f"The accelerate config asks for bf16, which this {torch.cuda.get_device_name()} only emulates. "
            f"Launch with: {_fastest_launch(accelerator)}"
        )
    if local_process_count() > torch.cuda.device_count():
        raise UserError(
            f"{local_process_count()} processes were started on a machine with {torch.cuda.device_count()} GPU(s). "
            "Lower the launcher's --num_processes."
        )


def _unsupported(asked: str) -> UserError:
    return UserError(
        f"The accelerate config asks for {asked}. Only plain data parallelism in float32, fp16 or bf16 is supported: "
        f"leave that out, or use one of the files in {_configs_folder()}."
    )


def _too_few_processes(asked: int) -> UserError:
    name = "multi_gpu" if torch.cuda.device_count() > 1 else "multi_cpu"
    flags = ["--config_file", str(_configs_folder() / f"{name}.yaml"), "--num_processes", str(asked)]
    if name == "multi_cpu":
        flags.append(f"--gpu_ids={','.join(['-1'] * asked)}")
    return UserError(
        f"The launcher was asked for {asked} processes, and has started one, as it does unless distributed_type is "
        f"MULTI_GPU and --cpu is left out. This starts them: accelerate launch {shlex.join(flags)} ..."
    )


def _choose_kernels(deterministic: bool, exact: bool) -> None:
    # cuDNN times its kernels anew for each size of input. That pays only in training, where the size is fixed.
    torch.backends.cudnn.benchmark = not (deterministic or exact)
    torch.backends.cuda.matmul.allow_tf32 = False  # Accelerate allows it when it compiles in float32.
    if exact:
        torch.backends.cudnn.allow_tf32 = False
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _fastest_launch(accelerator: Accelerator, processes: int | None = None) -> str:
    """Return the start of a command that this kind of GPU can run, for as many `processes` as now unless given."""
    processes = processes or accelerator.num_processes
    if processes == 1:
        name = "single_gpu" if _gpu_has_bf16() else "single_gpu_fp16"
        flags = []
    else:
        name = "multi_gpu"
        flags = ["--num_processes", str(processes)]
        if not _gpu_has_bf16():
            flags += ["--mixed_precision", "fp16"]
    if not can_compile_for(accelerator.device):
        flags += ["--dynamo_backend", "no"]
    file = _configs_folder() / f"{name}.yaml"
    return f"accelerate launch {shlex.join(['--config_file', str(file), *flags])} ..."


def _configs_folder() -> Path:
    """Return the folder of the shipped accelerate configs, in an installed wheel or in a clone."""
    installed = PACKAGE_FOLDER / "accelerate_configs"
    return installed if installed.is_dir() else PACKAGE_FOLDER.with_name("accelerate_configs")
