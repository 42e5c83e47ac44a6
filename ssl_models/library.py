"""The scripts as Python calls. Each runs a script's own `main`. Accelerate is imported only once one is made."""

import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, get_type_hints

import torch
from torch import Tensor

from ssl_models.core.distributed import gather_rows, on_main, process_index
from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.settings.command_line import config_from_keywords
from ssl_models.core.signals import Stopped
from ssl_models.training.command import TrainingResult, run_job

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]

_LAUNCHER_SETTINGS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "mixed_precision": ("ACCELERATE_MIXED_PRECISION", ("no", "bf16", "fp16")),
    "cpu": ("ACCELERATE_USE_CPU", (True, False)),
    "dynamo_backend": ("ACCELERATE_DYNAMO_BACKEND", ("no", "inductor", "aot_eager", "eager")),
    "dynamo_mode": ("ACCELERATE_DYNAMO_MODE", ("default", "reduce-overhead", "max-autotune")),
}


def train(method: str, **settings: Any) -> TrainingResult:
    """Train as a script does, and to the same weights. The same call again resumes a run that was stopped.

    A run that ends with the verdict "worse" or "collapsed" returns too. Its folder then holds the best weights that it
    scored, and the result's `weights_step` says which.

    Args:
        method: A training script's name less its verb: "clove", "barlow_twins", "vicreg", "dinov2", "distill",
            "multitask" or "tca".
        settings: The script's flags, as in `data="photos", batch_size=256`; `config` names a recipe. The launcher's
            `mixed_precision`, `cpu`, `dynamo_backend` and `dynamo_mode` may be among them.

    Raises:
        UserError: A setting or a file is wrong.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    names = [module.name for module in iter_modules(import_module("ssl_models.scripts").__path__)]
    scripts = {name.split("_", 1)[-1]: name for name in names if name.startswith(("pretrain_", "train_", "distill"))}
    if (script := scripts.get(str(method).lower().replace("-", "_").replace(" ", "_"))) is None:
        raise UserError(f"method is {method!r}.{did_you_mean(str(method), scripts)} The methods: {', '.join(scripts)}.")
    return _call(script, settings)


def embed(weights: StrPath | None, data: StrPath, **settings: Any) -> tuple[list[str], Tensor]:
    """The names of the readable images, and their (N, D) float32 embeddings, as embed_images.py computes them.

    They are also stored if `output_dir` is given. The settings and errors are as for `train`.
    """
    from ssl_models.evaluation.embedding.folder import read_embeddings

    with tempfile.TemporaryDirectory() as scratch:
        if settings.get("output_dir") is None:
            if drawn := [name for name in ("show_neighbours", "show_dense") if settings.get(name)]:
                raise UserError(f"{drawn[0]} draws a picture into output_dir. Give one.")
            settings["output_dir"] = scratch
        folder = _call("embed_images", {"weights": weights, "data": data, **settings})
        names, rows = read_embeddings(folder) if process_index() == 0 else ([], torch.zeros(0))
    names = on_main(lambda: names)
    return names, gather_rows(rows.flatten())[0].view(len(names), -1)


def evaluate(weights: StrPath | Sequence[StrPath] | None, data: StrPath | None, **settings: Any) -> dict[str, Any]:
    """The scores that evaluate_backbone.py writes with --json. The settings and errors are as for `train`."""
    return json.loads(json.dumps(_call("evaluate_backbone", {"weights": weights, "data": data, **settings})))


def _call(name: str, settings: Mapping[str, Any]) -> Any:
    from ssl_models.training.borrowing import borrowing_the_process

    script, own = import_module(f"ssl_models.scripts.{name}"), dict(settings)
    launcher = _launcher_variables({key: own.pop(key, None) for key in _LAUNCHER_SETTINGS})
    try:
        with borrowing_the_process(launcher):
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
