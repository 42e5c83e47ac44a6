"""The scripts as Python calls. Each call runs a script's own `main`, so both give the same result.

Accelerate is imported only once a call is made.
"""

import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import gather_rows, on_main, process_index
from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.settings.keywords import config_from_keywords
from ssl_models.core.signals import Stopped
from ssl_models.lending import load_trained_weights, module_to_train, with_names_for_objects
from ssl_models.training.command.running import TrainingResult, run_job

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Weights = StrPath | nn.Module
Data = Any
"""What --data takes, or a `Dataset`, an `IterableDataset` or a dictionary of those from the `datasets` library."""


class _LauncherSetting(NamedTuple):
    """A flag of `accelerate launch` that a call takes as a keyword."""

    variable: str
    """The environment variable through which the launcher passes it on."""
    choices: tuple[Any, ...]


_LAUNCHER_SETTINGS = {
    "mixed_precision": _LauncherSetting("ACCELERATE_MIXED_PRECISION", ("no", "bf16", "fp16")),
    "cpu": _LauncherSetting("ACCELERATE_USE_CPU", (True, False)),
    "dynamo_backend": _LauncherSetting("ACCELERATE_DYNAMO_BACKEND", ("no", "inductor", "aot_eager", "eager")),
    "dynamo_mode": _LauncherSetting("ACCELERATE_DYNAMO_MODE", ("default", "reduce-overhead", "max-autotune")),
}


def train(method: str, **settings: Any) -> TrainingResult:
    """Train as a script does, and to the same weights. The same call again resumes a run that was stopped.

    A run that ends with the verdict "worse" or "collapsed" returns too. Its folder then holds the best weights that it
    scored, and the result's `weights_step` says which.

    Args:
        method: A training script's name less its verb: "clove", "simclr", "barlow_twins", "vicreg", "dinov2",
            "distill", "classifier", "multitask" or "tca".
        settings: The script's flags, as in `data="photos", batch_size=256`; `config` names a recipe. The launcher's
            `mixed_precision`, `cpu`, `dynamo_backend` and `dynamo_mode` may be among them. The data may be a
            `datasets.Dataset`. `backbone`, `weights` and `teacher` may be modules of your own, and the first two then
            get the trained weights.

    Raises:
        UserError: A setting or a file is wrong.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    scripts = _training_scripts()
    method_name = str(method).lower().replace("-", "_").replace(" ", "_")
    if method_name not in scripts:
        raise UserError(f"method is {method!r}.{did_you_mean(str(method), scripts)} The methods: {', '.join(scripts)}.")
    module = module_to_train(method_name, settings)
    result = _call_script(scripts[method_name], settings)
    if module is not None:
        load_trained_weights(module, result.output_dir)
    return result


def embed(weights: Weights | None, data: Data, **settings: Any) -> tuple[list[str], Tensor]:
    """Return the names of the readable images, and their (N, D) float32 embeddings, as embed_images.py computes them.

    They are also stored if `output_dir` is given. The settings and errors are as for `train`.
    """
    from ssl_models.evaluation.embedding.folder import read_embeddings

    names: list[str] = []
    embeddings = torch.zeros(0)
    with tempfile.TemporaryDirectory() as scratch:
        if settings.get("output_dir") is None:
            for picture in ("show_neighbours", "show_dense"):
                if settings.get(picture):
                    raise UserError(f"{picture} draws a picture into output_dir. Give one.")
            settings["output_dir"] = scratch
        folder = _call_script("embed_images", {"weights": weights, "data": data, **settings})
        if process_index() == 0:
            names, embeddings = read_embeddings(folder)

    # Only the main process has read the folder. It passes the result to the others.
    shared_names = on_main(lambda: names)
    shared_values = gather_rows(embeddings.flatten())[0]
    return shared_names, shared_values.view(len(shared_names), -1)


def predict(weights: StrPath, data: Data, **settings: Any) -> list[dict[str, Any]]:
    """Return the rows that predict_classes.py writes: the "file", "class" and "confidence" of each readable image.

    They are also stored if `output_dir` is given. The settings and errors are as for `train`.
    """
    from ssl_models.methods.classifier.prediction_folder import read_predictions

    with tempfile.TemporaryDirectory() as scratch:
        output_dir = settings.pop("output_dir", None) or scratch
        folder = _call_script(
            "predict_classes", {"weights": weights, "data": data, "output_dir": output_dir, **settings}
        )
        return on_main(lambda: read_predictions(folder))


def evaluate(weights: Weights | Sequence[Weights] | None, data: Data, **settings: Any) -> dict[str, Any]:
    """Return the scores that evaluate_backbone.py writes with --json. The settings and errors are as for `train`."""
    scores = _call_script("evaluate_backbone", {"weights": weights, "data": data, **settings})
    return json.loads(json.dumps(scores))  # So that its types are those of the file.


def _training_scripts() -> dict[str, str]:
    """Return the name of each training script by its method: "pretrain_clove" for "clove"."""
    scripts = {}
    for module in iter_modules(import_module("ssl_models.scripts").__path__):
        if module.name.startswith(("pretrain_", "train_", "distill")):
            method = module.name.split("_", 1)[-1]
            scripts[method] = module.name
    return scripts


def _call_script(name: str, settings: Mapping[str, Any]) -> Any:
    """Run a script on `settings` and return what its `main` does. The caller's process is left as it was."""
    from ssl_models.training.command.borrowing import borrowing_the_process

    script = import_module(f"ssl_models.scripts.{name}")
    variables = _launcher_variables(settings)
    try:
        with borrowing_the_process(variables), with_names_for_objects(settings) as named_settings:
            return _run_main(script, named_settings)
    except Stopped as stopped:
        signal_number = stopped.number
    # The work is saved, so the caller's own handler has its turn now. Python's raises KeyboardInterrupt.
    signal.raise_signal(signal_number)
    raise KeyboardInterrupt


def _run_main(script: ModuleType, settings: Mapping[str, Any]) -> Any:
    """Make the script's config from those of `settings` that are not the launcher's, and run its `main` on it."""
    keywords = {name: value for name, value in settings.items() if name not in _LAUNCHER_SETTINGS}
    config_class = get_type_hints(script.main)["config"]
    config = config_from_keywords(config_class, keywords, getattr(script, "RECIPES", None))
    # A run records `sys.argv` as the command that made it.
    sys.argv = [str(script.__file__), *(f"{name}={value}" for name, value in settings.items())]
    try:
        return run_job(script.main, config)
    except Stopped as stopped:
        log.info(f"Stopped by {stopped}. Make the same call again to continue.")
        raise


def _launcher_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variables that `accelerate launch` would set for its flags among `settings`."""
    variables = {}
    for name, (variable, choices) in _LAUNCHER_SETTINGS.items():
        value = settings.get(name)
        if value is None:
            continue
        if value not in choices:
            raise UserError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}.")
        variables[variable] = str(value).upper() if name == "dynamo_backend" else str(value)

    compiles = (os.environ | variables).get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO"
    if compiles:
        variables["ACCELERATE_DYNAMO_USE_DYNAMIC"] = os.environ.get("ACCELERATE_DYNAMO_USE_DYNAMIC", "False")
    elif settings.get("dynamo_mode") is not None:
        raise UserError("dynamo_mode only applies with dynamo_backend='inductor'. Add that.")
    return variables
