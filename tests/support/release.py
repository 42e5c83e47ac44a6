"""What a release offers, as JSON, and the stopped runs in version_1/ that f9f0c3a and earlier commits wrote."""

import dataclasses
import inspect
import json
import zlib
from contextlib import chdir
from typing import Literal, get_args, get_origin

import numpy as np
from safetensors.numpy import load_file

import ssl_models
from ssl_models.core.settings.fields import flatten, leaves
from support.dense import TASKS
from support.processes import ROOT, Forked
from support.scripts import config_class, module_of, parse

STORED = ROOT / "tests" / "version_1"
_SHORT = "--batch-size 4 --max-steps 4 --save-every-steps 2 --num-workers 0"
_DENSE = f"{_SHORT} --tasks {TASKS} --backbone swin_micro --image-size 32 --decoder-width 8 --warmup-epochs 2"
_SAME_ANYWHERE = "/proc/self/cwd/vicreg/checkpoints/step-2"  # A probe's digest covers the path of its weights.
RUNS = {
    "clove": ("pretrain_clove", "--data images", ""),
    "barlow_twins": ("pretrain_barlow_twins", "--data images --eval-data images", ""),
    "multitask": ("train_multitask", "--data labelled", ""),
    "tca": ("train_tca", "--data store", ""),
    "vicreg": (
        "pretrain_vicreg",
        "--data images",
        f"{_SHORT} --backbone swin_micro --image-size 32 --projector-widths 16",
    ),
    "pgt": ("train_multitask", "--data labelled", f"{_DENSE} --architecture pgt --optimizer sgd --schedule cosine"),
    "tit": ("train_multitask", "--data labelled", f"{_DENSE} --architecture tit --optimizer sgd"),
    "finetune": (
        "evaluate_backbone",
        "--data images --eval-data images",
        f"{_SHORT} --protocol finetune --backbone swin_micro --image-size 32 --weights {_SAME_ANYWHERE}",
    ),
}
"""Each run's script, its data, and the flags that made it. The first four are older than this file."""
IN_FLOAT32 = {"finetune", "linear", "distill"}
"""In float64 their starting weights or teachers would have another digest."""


def run(stored, script, flags, **probe):
    with chdir(stored):
        return Forked(script, flags.split(), **probe).wait().succeeded()


def settings(script):
    """Each setting's default and choices, and all settings that each recipe gives."""
    found = {}
    for field, hint in leaves(config_class(script)):
        choices = [x for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal for x in get_args(kind)]
        found[field.name] = {"choices": choices} | (
            {} if field.default is dataclasses.MISSING else {"default": field.default}
        )
    folder = getattr(module_of(script), "RECIPES", None)
    recipes = {
        file.stem: flatten(parse(script, ["--config", file.stem, "--data", "x"]))
        for file in sorted(folder.glob("*.yaml") if folder else ())
    }
    defaults = {name: json.dumps(x.get("default")) for name, x in found.items()}
    recipes = {name: {k: x for k, x in own.items() if json.dumps(x) != defaults[k]} for name, own in recipes.items()}
    return json.loads(json.dumps({"settings": found, "recipes": recipes}))


def signatures():
    """The parameters of each public name, and of the public methods that it defines itself."""

    def parameters(function):
        own = inspect.signature(function).parameters.values()
        return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in own]

    found = {}
    for name in ssl_models.__all__:
        value = getattr(ssl_models, name)
        found[name] = parameters(value) if callable(value) and name != "UserError" else []
        for part in vars(value) if inspect.isclass(value) else ():
            if not part.startswith("_"):
                member = getattr(value, part)
                found[f"{name}.{part}"] = parameters(member) if inspect.isroutine(member) else []
    return found


def resumed_change(stored, name):
    """Random projections of what steps 3 and 4 add to the weights. In float64, so that any CPU gives the same."""
    script, data, _ = RUNS[name]
    output = run(
        stored, script, f"--config {name}/config.yaml {data} --output-dir {name}", float64=name not in IN_FLOAT32
    ).output
    assert "Resuming at step 2" in output
    return change_of_weights(stored / name)


def change_of_weights(folder):
    before, after = (load_file(folder / f"checkpoints/step-{step}/model.safetensors") for step in (2, 4))
    assert before.keys() == after.keys()
    return sum(
        np.random.default_rng(zlib.crc32(key.encode())).standard_normal((8, x.size)) @ (x - before[key]).ravel()
        for key, x in after.items()
        if x.dtype.kind == "f"
    ).tolist()
