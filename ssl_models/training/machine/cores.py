"""A process's share of the CPU: its threads, and an allocator that keeps its memory between steps."""

import ctypes
import platform

import psutil
import torch

from ssl_models.core.distributed import local_process_count
from ssl_models.data.workers import usable_cores
from ssl_models.training.machine.launcher import how_launched

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

# The parameters of mallopt, as malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_MIB = 2**20


def cores_per_process() -> int:
    """Return the cores that each of this machine's processes can count on."""
    return max(1, usable_cores() // local_process_count())


def set_threads_and_allocator(on_cpu: bool) -> None:
    """Give torch its threads unless the user has, and for training on a CPU make glibc keep freed memory.

    Otherwise glibc returns each large tensor to the system, and every step pays page faults for its activations.
    """
    if not how_launched().chose_threads:
        physical_cores = psutil.cpu_count(logical=False) or 1
        torch.set_num_threads(min(cores_per_process(), physical_cores) if on_cpu else 1)
    if on_cpu and _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Restore glibc's allocator thresholds, and return freed memory to the system.

    Once they have been set, glibc no longer adapts them. So they get the values at which its adapting ends.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 65_536)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        _GLIBC.malloc_trim(0)
