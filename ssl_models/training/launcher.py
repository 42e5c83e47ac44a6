"""What the launcher was told.

`accelerate launch` passes on "no mixed precision, one thread" both when it was asked to and when
it was told nothing. Only its own command line and environment tell the two apart.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import environ
from pathlib import Path

import psutil

_NAMES = {"accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"}
_NAMES |= {"torchrun", "torch.distributed.run"}


@dataclass(frozen=True, kw_only=True)
class Launch:
    has_launcher: bool
    chose_precision: bool
    chose_threads: bool


_in_python: list[Launch] = []


def how_launched() -> Launch:
    return _in_python[-1] if _in_python else _from_the_process()


@contextmanager
def chosen_in_python(variables: Mapping[str, str]) -> Iterator[None]:
    """For one call, whose `variables` lie over the launcher's. The caller puts the environment back."""
    environ.update(variables)
    launch = _from_the_process()
    _in_python.append(
        replace(launch, chose_precision=launch.chose_precision or "ACCELERATE_MIXED_PRECISION" in variables)
    )
    try:
        yield
    finally:
        _in_python.pop()


def _from_the_process() -> Launch:
    try:
        parent = psutil.Process(psutil.Process().ppid())
        words = parent.cmdline()
        if any(Path(word).name in _NAMES for word in words[:4]):
            return _read(words[: len(words) - len(sys.argv)], parent.environ())
    except psutil.Error:
        pass
    return Launch(
        has_launcher=False,
        chose_precision="ACCELERATE_MIXED_PRECISION" in environ,
        chose_threads="OMP_NUM_THREADS" in environ,
    )


def _read(words: list[str], environment: dict[str, str]) -> Launch:
    from accelerate.commands.config.config_args import default_config_file

    flags = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    is_accelerate = any("accelerate" in Path(word).name for word in words[:4])
    has_config = "config_file" in flags or (
        is_accelerate and "cpu" not in flags and Path(default_config_file).is_file()
    )
    return Launch(
        has_launcher=True,
        chose_precision=has_config or "mixed_precision" in flags or "ACCELERATE_MIXED_PRECISION" in environment,
        chose_threads="num_cpu_threads_per_process" in flags or "OMP_NUM_THREADS" in environment,
    )
