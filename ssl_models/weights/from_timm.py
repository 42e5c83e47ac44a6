"""The network and the preprocessing that a timm config describes."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing

_IGNORED_ARGUMENTS = re.compile(
    r"num_classes|in_chans|img_size|output_stride|features_only|out_indices|\w*drop\w*_rate"  # We choose these.
    r"|pretrained\w*|checkpoint_path|cache_dir|device|dtype|scriptable|exportable|no_jit"  # These say how to load.
)
_LAYER_SCALE = re.compile(r"\.(ls\d\.gamma|gamma_\d)$")


def timm_preprocessing(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
    """Return the preprocessing in a `pretrained_cfg`. What it leaves out has timm's default."""
    return Preprocessing(
        image_size=pretrained_cfg.get("input_size", [224])[-1],
        crop_share=min(pretrained_cfg.get("crop_pct", 0.875), 1),
        mean=tuple(pretrained_cfg.get("mean", Preprocessing.mean)),
        std=tuple(pretrained_cfg.get("std", Preprocessing.std)),
        interpolation="bilinear" if pretrained_cfg.get("interpolation") == "bilinear" else "bicubic",
        crop_mode="squash" if pretrained_cfg.get("crop_mode") == "squash" else "center",
    )


def timm_spec(config: Mapping[str, Any], tensors: Mapping[str, Tensor], location: str) -> BackboneSpec:
    """Return the network of a folder's config.json, with the layers that only its `tensors` tell of."""
    model_args = config.get("model_args") or {}
    if model_args.get("in_chans", 3) != 3:
        raise UserError(f"--weights {location} take {model_args['in_chans']} channel(s), with no mapping of values.")
    arguments = {name: value for name, value in model_args.items() if not _IGNORED_ARGUMENTS.fullmatch(name)}
    if arguments.get("global_pool") == "":  # That only leaves out the head.
        del arguments["global_pool"]
    spec = BackboneSpec(
        name=config["architecture"].partition(".")[0],
        output_stride=model_args.get("output_stride"),
        arguments=_as_json(arguments),
    )
    is_transformer = "patch_embed.proj.weight" in tensors
    if not is_transformer:
        return spec
    with torch.device("meta"):
        built_names = create_backbone(spec).state_dict().keys()
    return replace(spec, arguments=_as_json(arguments | _implied_arguments(config, tensors, built_names)))


def _as_json(arguments: Mapping[str, Any]) -> str:
    return json.dumps(dict(sorted(arguments.items()))) if arguments else ""


def _implied_arguments(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], built_names: Set[str]
) -> dict[str, Any]:
    """Return the arguments that give a transformer the layers of `tensors`. Without them it has `built_names`.

    Many published configs leave them out, and their model cards tell users to pass them by hand.
    """
    spare = tensors.keys() - built_names
    missing = built_names - tensors.keys()
    arguments: dict[str, Any] = {}
    if _has_layer_scale(spare):
        arguments["init_values"] = 1e-5  # Any value but 0 builds the layers, and the weights then replace it.
    elif _has_layer_scale(missing) and not _has_layer_scale(tensors):
        arguments["init_values"] = 0
    if "blocks.0.attn.q_norm.weight" in spare:
        arguments["qk_norm"] = True
    if "reg_token" in spare and "pos_embed" in tensors:
        arguments["reg_tokens"] = tensors["reg_token"].shape[1]
        # A square number of positions leaves none for the class and register tokens.
        positions = tensors["pos_embed"].shape[1]
        arguments["no_embed_class"] = math.isqrt(positions) ** 2 == positions
    if "fc_norm.weight" in spare and config.get("global_pool") == "avg":
        arguments["global_pool"] = "avg"
    return arguments


def _has_layer_scale(names: Iterable[str]) -> bool:
    return any(_LAYER_SCALE.search(name) for name in names)
