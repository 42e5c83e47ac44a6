"""A folder in transformers' format, as the timm network that gives the same features.

transformers is imported only for a network that timm has no equal of.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.backbones.building import fit_size
from ssl_models.backbones.swins import with_timm_patch_merging
from ssl_models.core.errors import UserError
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.image_processors import read_preprocessing
from ssl_models.weights.names import Rules, renamed, with_class_position_in_token
from ssl_models.weights.transformers_configs import Config, spec_of
from ssl_models.weights.transformers_towers import read_tower

_FIXED_SETTINGS = {
    "num_channels": 3,
    "use_absolute_embeddings": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "embedding_size": 64,
}
"""The settings of a config for which timm's networks can follow one value only."""

_BLOCK_NAMES: Rules = [
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
    (r"\.attention\.(output\.dense|o_proj)", ".attn.proj"),
    (r"\.attention\.q_proj", ".attn.query"),
    (r"\.attention\.k_proj", ".attn.key"),
    (r"\.attention\.v_proj", ".attn.value"),
    (r"\.attention\.relative_position_bias\.", ".attn."),
    (r"\.attention\.(attention|self)\.", ".attn."),
    (r"\.(intermediate\.dense|mlp\.weights_in)", ".mlp.fc1"),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)", ".mlp.fc2"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm", "norm"),
]
"""These cover the names in published files, and those of transformers' modules, which it can also save."""
_VIT_NAMES: Rules = [
    *_BLOCK_NAMES,
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
]
_SWIN_NAMES: Rules = [*_BLOCK_NAMES, (r"^encoder\.", ""), (r"^embeddings\.norm", "patch_embed.norm")]
_RESNET_NAMES: Rules = [
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    *((rf"^encoder\.stages\.{n}\.layers", f"layer{n + 1}") for n in range(4)),
    *((rf"\.layer\.{n}\.convolution", f".conv{n + 1}") for n in range(3)),
    *((rf"\.layer\.{n}\.normalization", f".bn{n + 1}") for n in range(3)),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
]
_CONVNEXT_NAMES: Rules = [
    (r"^embeddings\.patch_embeddings", "stem.0"),
    (r"^embeddings\.layernorm", "stem.1"),
    (r"^encoder\.", ""),
    (r"\.downsampling_layer", ".downsample"),
    (r"\.layers\.", ".blocks."),
    (r"\.dwconv", ".conv_dw"),
    (r"\.layernorm", ".norm"),
    (r"\.pwconv", ".mlp.fc"),
    (r"\.layer_scale_parameter", ".gamma"),
    (r"^layernorm", "head.norm"),
]
_NAMES_BY_MODEL_TYPE = {
    "dinov2": _VIT_NAMES,
    "dinov2_with_registers": _VIT_NAMES,
    "vit": _VIT_NAMES,
    "swin": _SWIN_NAMES,
    "resnet": _RESNET_NAMES,
    "convnext": _CONVNEXT_NAMES,
}
_JOINED_LAYERS = {
    ".attn.qkv.": (".attn.query.", ".attn.key.", ".attn.value."),
    ".mlp.fc1.": (".mlp.gate_proj.", ".mlp.up_proj."),
}
"""The layers that timm holds as one: query, key and value, and the two halves of a gated MLP."""
_NOT_OF_THE_BACKBONE = re.compile(r"^(classifier|pooler|decoder)\.|mask_token$|relative_position_index$")


def convert(config: Config, file: Path, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], ModelMetadata]:
    """Return the backbone among the tensors of `file` as timm holds it, and its metadata.

    A ViT's position embeddings keep their size.
    """
    model_type = str(config["model_type"])
    if not _has_an_equal_in_timm(config, model_type):
        return read_tower(file.parent)
    try:
        spec = spec_of(config)
        converted = _convert_tensors(tensors, model_type)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, RuntimeError) as error:
        raise UserError(
            f"{file.parent} is no whole {model_type} of transformers ({error!r}). Download it again."
        ) from None
    preprocessing = read_preprocessing(file.parent, config)
    metadata = ModelMetadata(
        method="",
        backbone=fit_size(spec, preprocessing.image_size),
        prefix="",
        preprocessing=preprocessing,
        settings={"model_type": model_type},
    )
    return converted, metadata


def _has_an_equal_in_timm(config: Config, model_type: str) -> bool:
    activation = "relu" if model_type == "resnet" else "gelu"
    fixed_settings = {**_FIXED_SETTINGS, "hidden_act": activation}
    has_timms_form = all(config.get(name, value) == value for name, value in fixed_settings.items())
    return model_type in _NAMES_BY_MODEL_TYPE and has_timms_form


def _convert_tensors(tensors: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    # A model with a head holds its backbone under one of these two prefixes.
    unprefixed = renamed(tensors, [(rf"^({model_type}|backbone)\.", "")])
    backbone = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in unprefixed.items()
        if not _NOT_OF_THE_BACKBONE.search(name)
    }
    backbone = with_timm_patch_merging(renamed(backbone, _NAMES_BY_MODEL_TYPE[model_type]))
    _join_layers(backbone)
    return with_class_position_in_token(backbone) if "reg_token" in backbone else backbone


def _join_layers(tensors: dict[str, Tensor]) -> None:
    """Replace, in place, the parts of each of `_JOINED_LAYERS` with their concatenation."""
    for joined, parts in _JOINED_LAYERS.items():
        first_part = parts[0]
        for name in [name for name in tensors if first_part in name]:
            pieces = [tensors.pop(name.replace(first_part, part)) for part in parts]
            tensors[name.replace(first_part, joined)] = torch.cat(pieces)
