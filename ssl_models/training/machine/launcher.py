"""What the launcher was told.

`accelerate launch` passes on "no mixed precision, one thread" both when it was asked to and when
it was told nothing. Only its own command line and environment tell the two apart.
"""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import environ
from pathlib import Path
from typing import Any, TypeVar

import psutil
import yaml

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.training.machine.launcher_keys import is_on, refused_among, settings_in

C = TypeVar("C", bound=TrainingConfig)

_LAUNCHER_NAMES = {
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "torchrun",
    "torch.distributed.run",
}
_WORDS_BEFORE_FLAGS = 4
"""A launcher's name is among the first words of its command, as in `python -u -m accelerate.commands.launch`."""

_SHARDED_KINDS = ("FSDP", "DEEPSPEED", "MEGATRON_LM")
_RUN_SETTINGS = {
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "gradient_clipping": ("max_gradient_norm", float),
}
"""The launcher's flags that it passes on to DeepSpeed alone, each with our setting of the same meaning and its type."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What the user has said about the hardware, to a launcher or through the environment."""

    has_launcher: bool
    chose_precision: bool
    chose_threads: bool

    run_settings: Mapping[str, str]
    """The values that were given for the flags of `_RUN_SETTINGS`, by flag or by variable."""

    refused: Sequence[str] = ()
    """What was asked for and cannot be given, such as "FSDP"."""

    processes: int = 1
    """How many processes were asked for."""

    wants_cpu: bool = False
    """Whether the config says use_cpu. The launcher passes that on only when it starts one process."""


_python_calls: list[Launch] = []
"""The launches of the calls from Python that are under way, such as `ssl_models.train`."""


def how_launched() -> Launch:
    """Return what the running job was told."""
    return _python_calls[-1] if _python_calls else _from_the_process()


@contextmanager
def chosen_in_python(variables: Mapping[str, str]) -> Iterator[None]:
    """Lay `variables` over the launcher's for one call from Python. The caller must put the environment back."""
    environ.update(variables)
    launch = _from_the_process()
    if "ACCELERATE_MIXED_PRECISION" in variables:
        launch = replace(launch, chose_precision=True)
    _python_calls.append(launch)
    try:
        yield
    finally:
        _python_calls.pop()


def _from_the_process() -> Launch:
    """Read the parent process if it is a launcher, and otherwise this one's environment."""
    try:
        parent = psutil.Process(psutil.Process().ppid())
        words = parent.cmdline()
        if any(Path(word).name in _LAUNCHER_NAMES for word in words[:_WORDS_BEFORE_FLAGS]):
            # A user's program may have taken some of its own arguments out of `sys.argv`.
            end = words.index(sys.argv[0]) if sys.argv[0] in words else len(words) - len(sys.argv)
            return _read(words[:end], parent.environ())
    except psutil.Error:
        pass
    return Launch(
        has_launcher=False,
        chose_precision="ACCELERATE_MIXED_PRECISION" in environ,
        chose_threads="OMP_NUM_THREADS" in environ,
        run_settings=_run_settings_in(environ),
        refused=_sharding_in(environ) + _mpi_in(environ),
    )


def _read(words: list[str], environment: dict[str, str]) -> Launch:
    """Read a launcher's command, up to the script's name, and its environment."""
    from accelerate.commands.config.config_args import default_config_file

    is_accelerate = any("accelerate" in Path(word).name for word in words[:_WORDS_BEFORE_FLAGS])
    flags = _flag_values(words)
    config_file = flags.get("config_file")
    if config_file is None and is_accelerate and "cpu" not in flags and Path(default_config_file).is_file():
        config_file = default_config_file
    has_config = config_file is not None
    settings = {**_read_config(config_file), **flags} if is_accelerate else {}
    if "dynamo_backend" in flags and not is_on(flags["dynamo_backend"]):  # The flag overrules the whole section.
        settings = {name: value for name, value in settings.items() if name in flags or "dynamo" not in name}
    return Launch(
        has_launcher=True,
        chose_precision=has_config or "mixed_precision" in flags or "ACCELERATE_MIXED_PRECISION" in environment,
        chose_threads="num_cpu_threads_per_process" in flags or "OMP_NUM_THREADS" in environment,
        run_settings=_run_settings_in(environ) | {name: str(flags[name]) for name in _RUN_SETTINGS if name in flags},
        refused=_sharding_in(environ) or refused_among(settings, is_under_torchrun="TORCHELASTIC_RUN_ID" in environ),
        processes=max(int(settings.get(name) or 1) for name in ("num_processes", "num_machines")),
        wants_cpu=is_on(settings.get("use_cpu")),
    )


def _flag_values(words: list[str]) -> dict[str, Any]:
    """Return the value of each long flag among the words, by its name. One without a value has True."""
    names = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")} - {""}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in names:
        parser.add_argument(*{f"--{name}", flag(name)}, dest=name, nargs="?", const=True)
    return vars(parser.parse_known_args(words)[0])


def _read_config(config_file: str | None) -> dict[str, Any]:
    """Read the config itself, since the launcher passes on only a part of it."""
    if config_file is None or not Path(config_file).is_file():
        return {}
    return settings_in(yaml.safe_load(Path(config_file).read_bytes()))


def _run_settings_in(environment: Mapping[str, str]) -> dict[str, str]:
    variables = {name: f"ACCELERATE_{name.upper()}" for name in _RUN_SETTINGS}
    return {name: environment[variable] for name, variable in variables.items() if variable in environment}


def _sharding_in(environment: Mapping[str, str]) -> list[str]:
    return [kind for kind in _SHARDED_KINDS if environment.get(f"ACCELERATE_USE_{kind}", "").lower() in ("true", "1")]


def _mpi_in(environment: Mapping[str, str]) -> list[str]:
    """Name MPI if it has started several processes, and nothing has told torch of them."""
    has_several = any(environment.get(name, "1") != "1" for name in ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"))
    return ["processes that mpirun starts"] if has_several and "WORLD_SIZE" not in environment else []


def with_launcher_settings(config: C) -> C:
    """Return `config` with the accumulation and clipping that the launcher was given. Accelerate would ignore them."""
    run = config.run
    for launcher_name, text in how_launched().run_settings.items():
        name, number_type = _RUN_SETTINGS[launcher_name]
        given = f"The launcher's --{launcher_name} (or ACCELERATE_{launcher_name.upper()}) is {text}"
        try:
            value = number_type(text)
        except ValueError:
            raise UserError(f"{given}. Give a number, or leave it out.") from None
        default = getattr(type(run), name)
        if getattr(run, name) not in (value, default):
            raise UserError(f"{given}, and the script's {flag(name)} is {getattr(run, name)}. Keep one.")
        run = replace(run, **{name: value})
    return replace(config, run=run)
