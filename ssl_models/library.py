"""The scripts as Python calls. Each runs a script's own `main`, and leaves the process as it found it."""

import json
import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from pkgutil import iter_modules
from typing import Any, get_type_hints

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DynamoBackend
from torch import Tensor

from ssl_models.config.command_line import config_from_keywords
from ssl_models.console import showing_messages
from ssl_models.distributed import gather_rows, on_main, process_index
from ssl_models.errors import UserError, did_you_mean
from ssl_models.evaluation.embeddings import read_embeddings
from ssl_models.signals import Stopped, stop_request
from ssl_models.training.command import TrainingResult, run_job
from ssl_models.training.hardware import return_freed_memory
from ssl_models.training.launcher import chosen_in_python

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]

_LAUNCHER_SETTINGS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "mixed_precision": ("ACCELERATE_MIXED_PRECISION", ("no", "bf16", "fp16")),
    "cpu": ("ACCELERATE_USE_CPU", (True, False)),
    "dynamo_backend": ("ACCELERATE_DYNAMO_BACKEND", tuple(name.lower() for name in DynamoBackend.list())),
    "dynamo_mode": ("ACCELERATE_DYNAMO_MODE", ("default", "reduce-overhead", "max-autotune")),
}
_TORCH_SETTINGS = (
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.cudnn.allow_tf32",  # The older spelling. It is put back first, since it also sets the newer ones.
    "backends.cudnn.benchmark",
    "_dynamo.config.optimize_ddp",
    "_dynamo.config.recompile_limit",
    "_inductor.config.graph_partition",
    "_inductor.config.post_grad_custom_post_pass",
    "_inductor.config.triton.cudagraph_skip_dynamic_graphs",
)
_QUIETENED = ("accelerate", "datasets", "tensorboard", "torch.utils.cpp_extension")


def train(method: str, **settings: Any) -> TrainingResult:
    """Train as a script does, and to the same weights. The same call again resumes a run that was stopped.

    Args:
        method: A training script's name less its verb: "clove", "barlow_twins", "vicreg", "multitask" or "tca".
        settings: The script's flags, as in `data="photos", batch_size=256`; `config` names a recipe. The launcher's
            `mixed_precision`, `cpu`, `dynamo_backend` and `dynamo_mode` may be among them.

    Raises:
        UserError: A setting or a file is wrong.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    names = [module.name for module in iter_modules(import_module("ssl_models.scripts").__path__)]
    scripts = {name.partition("_")[2]: name for name in names if name.startswith(("pretrain_", "train_"))}
    if (script := scripts.get(str(method).lower().replace("-", "_").replace(" ", "_"))) is None:
        raise UserError(f"method is {method!r}.{did_you_mean(str(method), scripts)} The methods: {', '.join(scripts)}.")
    return _call(script, settings)


def embed(weights: StrPath | None, data: StrPath, **settings: Any) -> tuple[list[str], Tensor]:
    """The names of the readable images, and their (N, D) float32 embeddings, as embed_images.py computes them.

    They are also stored if `output_dir` is given. The settings and errors are as for `train`.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if settings.get("output_dir") is None:
            if drawn := [name for name in ("show_neighbours", "show_dense") if settings.get(name)]:
                raise UserError(f"{drawn[0]} draws a picture into output_dir. Give one.")
            settings["output_dir"] = scratch
        folder = _call("embed_images", {"weights": weights, "data": data, **settings})
        names, rows = read_embeddings(folder) if process_index() == 0 else ([], torch.zeros(0))
    names = on_main(lambda: names)
    return names, gather_rows(rows.flatten())[0].view(len(names), -1)


def evaluate(weights: StrPath | None, data: StrPath | None, **settings: Any) -> dict[str, Any]:
    """The scores that evaluate_backbone.py writes with --json. The settings and errors are as for `train`."""
    return json.loads(json.dumps(_call("evaluate_backbone", {"weights": weights, "data": data, **settings})))


def _call(name: str, settings: Mapping[str, Any]) -> Any:
    script, own = import_module(f"ssl_models.scripts.{name}"), dict(settings)
    launcher = _launcher_variables({key: own.pop(key, None) for key in _LAUNCHER_SETTINGS})
    try:
        with _borrowing_the_process(launcher):
            config = config_from_keywords(get_type_hints(script.main)["config"], own, getattr(script, "RECIPES", None))
            sys.argv = [str(script.__file__), *(f"{key}={value}" for key, value in settings.items())]  # For the record.
            try:
                return run_job(script.main, config)
            except Stopped as stopped:
                log.info(f"Stopped by {stopped}. Make the same call again to continue.")
                raise
    except Stopped as stopped:
        number = stopped.number
    signal.raise_signal(number)  # Now the caller's own handler has its turn. Python's raises KeyboardInterrupt.
    raise KeyboardInterrupt


def _launcher_variables(given: Mapping[str, Any]) -> dict[str, str]:
    """As `accelerate launch` passes its flags on."""
    variables = {}
    for name, (variable, choices) in _LAUNCHER_SETTINGS.items():
        if given[name] is not None:
            if given[name] not in choices:
                raise UserError(f"{name} is {given[name]!r}; it must be one of {', '.join(map(repr, choices))}.")
            variables[variable] = str(given[name]).upper() if name == "dynamo_backend" else str(given[name])
    if (os.environ | variables).get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO":
        return {"ACCELERATE_DYNAMO_USE_DYNAMIC": os.environ.get("ACCELERATE_DYNAMO_USE_DYNAMIC", "False"), **variables}
    if given["dynamo_mode"] is not None:
        raise UserError("dynamo_mode only applies with dynamo_backend='inductor'. Add that.")
    return variables


@contextmanager
def _borrowing_the_process(variables: Mapping[str, str]) -> Iterator[None]:
    """Everything that a script changes for its whole process is put back at the end."""
    with ExitStack() as undo:
        undo.callback(_restore, os.environ, dict(os.environ))
        undo.enter_context(chosen_in_python(variables))
        undo.callback(setattr, sys, "argv", sys.argv)
        for state in (AcceleratorState, GradientState, PartialState):  # Accelerate allows a process one precision.
            undo.callback(_restore, state._shared_state, dict(state._shared_state))
            state._shared_state.clear()
        for logger in map(logging.getLogger, _QUIETENED):
            undo.callback(logger.setLevel, logger.level)
        _keep_torch_settings(undo)
        if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO":
            undo.callback(torch.compiler.reset)  # Otherwise repeated calls would use up the recompile limit.
        undo.callback(return_freed_memory)
        for context in (warnings.catch_warnings(), torch.enable_grad(), showing_messages(), stop_request.listening()):
            undo.enter_context(context)
        yield


def _keep_torch_settings(undo: ExitStack) -> None:
    for name in _TORCH_SETTINGS:
        owner, _, attribute = name.rpartition(".")
        with suppress(RuntimeError):  # torch refuses the older spelling to a program that uses the newer.
            undo.callback(setattr, attrgetter(owner)(torch), attribute, attrgetter(name)(torch))
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    deterministic = partial(
        torch.use_deterministic_algorithms, warn_only=torch.is_deterministic_algorithms_warn_only_enabled()
    )
    undo.callback(deterministic, torch.are_deterministic_algorithms_enabled())
    undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))


def _restore(mapping: Any, saved: Mapping[str, Any]) -> None:
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    mapping.update(saved)
