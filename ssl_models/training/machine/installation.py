"""Whether this machine's driver, torch and compilers can do what a job asks. Each message gives the fix."""

import logging
import os
import re
import shutil
import sysconfig
import warnings
from importlib.metadata import version
from pathlib import Path

import torch

from ssl_models.core.errors import UserError

log = logging.getLogger(__name__)


def has_usable_gpu(or_refuse: bool = False) -> bool:
    """Return whether torch can use a GPU, and refuse one that it has no kernels for.

    A GPU that torch cannot reach gives a warning, or with `or_refuse` an error. A job that runs a network refuses,
    since on the CPU it would take many times as long, beside a GPU that is paid for.
    """
    with warnings.catch_warnings(action="ignore"):  # torch's own warnings are easy to miss among its others.
        if torch.cuda.is_available():
            _require_kernels()
            return True
        # The driver's own count, less those that are hidden. It is private to torch.
        is_present = getattr(torch.cuda, "_device_count_nvml", torch.cuda.device_count)() > 0
    if is_present and or_refuse:
        raise UserError(
            f"This machine has a GPU that torch cannot use. {_why_unreachable()}\nTo run on the CPU all the same, put "
            "CUDA_VISIBLE_DEVICES= before the command, or give the launcher --cpu; in Python, cpu=True."
        )
    if is_present:
        log.warning(f"This machine has a GPU that torch cannot use, so the job runs on the CPU. {_why_unreachable()}")
    return False


def _why_unreachable() -> str:
    if torch.version.cuda is None:
        return f"This torch was built without CUDA. Install one that has it: {_reinstall()}"
    return (
        f"This torch was built for CUDA {torch.version.cuda}, and the NVIDIA driver is too old for it or did not "
        f"start; nvidia-smi shows the newest CUDA that the driver supports. Update the driver or, if that is 12.x, "
        f"install torch's build for it: {_reinstall(for_older=True)}"
    )


def _require_kernels() -> None:
    """Refuse a GPU for which the installed torch was not built."""
    if torch.version.cuda is None:  # ROCm names its architectures differently.
        return
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    old_enough = [(kind, int(number)) for kind, number in builds if int(number) <= capability]
    # Machine code (sm_) runs on its own generation of GPUs, and intermediate code (compute_) on all later ones.
    has_kernels = any(kind == "compute" or number // 10 == major for kind, number in old_enough)
    if builds and not has_kernels:
        raise UserError(
            f"The installed torch has no kernels for this {torch.cuda.get_device_name()}, whose compute capability "
            f"is {major}.{minor}. Install a build that has: {_reinstall(for_older=not old_enough)}"
        )


def _reinstall(for_older: bool = False) -> str:
    """Return the command that installs the same torch again, in its default build or in that for older machines.

    The default builds need CUDA 13 and compute capability 7.5. Those for CUDA 12.6 run on 5.0 to 9.0.
    """
    pinned = " ".join(f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "torchvision"))
    command = f"pip install --force-reinstall {pinned}"
    if for_older:
        command += " --index-url https://download.pytorch.org/whl/cu126"
    return command


def can_compile_for(device: torch.device) -> bool:
    """Return whether Inductor can compile for the device. On a GPU it needs Triton, and so compute capability 7."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 7


def require_compiler(device: torch.device) -> None:
    """Refuse to compile on a machine that lacks what it takes."""
    if not can_compile_for(device):
        raise UserError(
            f"The accelerate config asks for compilation, which this {torch.cuda.get_device_name(device)} is too old "
            "for: it needs compute capability 7. Add --dynamo_backend no before the script's name."
        )
    compilers = _compilers_for(device)
    if not any(shutil.which(compiler) for compiler in compilers):
        raise _cannot_compile(f"a compiler ({' or '.join(compilers)})", package="build-essential")
    include_folders = (sysconfig.get_config_var("INCLUDEPY"), sysconfig.get_path("include"))
    if not any(Path(folder, "Python.h").is_file() for folder in include_folders):
        raise _cannot_compile("Python's headers", package=f"python{sysconfig.get_python_version()}-dev")


def _compilers_for(device: torch.device) -> list[str]:
    """Return the compilers that would do. Triton builds a GPU's launchers in C, and Inductor CPU kernels in C++."""
    if device.type == "cuda":
        return [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]


def _cannot_compile(missing: str, package: str) -> UserError:
    return UserError(
        f"The accelerate config asks for compilation, which needs {missing}. On Debian or Ubuntu: apt-get install "
        f"{package}. To run uncompiled, add --dynamo_backend no before the script's name."
    )
