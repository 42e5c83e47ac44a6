"""A folder in transformers' format, as the timm network that gives the same features. transformers is not imported."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssl_models.backbones.building import NORM_EPS, RESNET_BLOCKS, BackboneSpec, fit_size
from ssl_models.backbones.swins import SHORT_NAMES, SWINS, merged_at_start
from ssl_models.core.errors import UserError
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.image_processors import read_preprocessing
from ssl_models.weights.names import Rules, renamed, with_class_position_in_token

Config = Mapping[str, Any]
Form = tuple[str, dict[str, Any]]
"""A timm name, and the arguments in which the network differs from it."""

_VITS = {"small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
_CONVNEXTS = {"tiny": (96, 9), "small": (96, 27), "base": (128, 27), "large": (192, 27)}
_ONLY = {
    "num_channels": (3,),
    "use_absolute_embeddings": (False,),
    "downsample_in_first_stage": (False,),
    "downsample_in_bottleneck": (False,),
    "embedding_size": (64,),
}
"""The values that timm's networks can follow."""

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
"""For the names in published files, and for those of transformers' modules, which it can also save."""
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
_JOINED_LAYERS = {
    ".attn.qkv.": (".attn.query.", ".attn.key.", ".attn.value."),
    ".mlp.fc1.": (".mlp.gate_proj.", ".mlp.up_proj."),
}
_NOT_OF_THE_BACKBONE = re.compile(r"^(classifier|pooler|decoder)\.|mask_token$|relative_position_index$")


def _differing(own: Config, usual: Config) -> dict[str, Any]:
    return {name: value for name, value in own.items() if value != usual[name]}


def _vit(config: Config) -> Form:
    width, is_dinov2 = config["hidden_size"], config["model_type"] != "vit"
    size = next((size for size, own in _VITS.items() if own[0] == width), "base")
    usual: dict[str, Any] = dict(zip(("embed_dim", "depth", "num_heads"), _VITS[size], strict=True))
    usual |= {"patch_size": 14 if is_dinov2 else 16, "mlp_ratio": 4, "qkv_bias": True, NORM_EPS: 1e-6}
    own = {
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "patch_size": config["patch_size"],
        "mlp_ratio": config.get("mlp_ratio", 4) if is_dinov2 else config["intermediate_size"] / width,
        "qkv_bias": config.get("qkv_bias", True),
        NORM_EPS: config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
    }
    if not is_dinov2:
        return f"vit_{size}_patch16_224", _differing(own, usual)
    if config.get("use_swiglu_ffn"):  # Only timm's giant has these gated layers.
        hidden = (int(width * own["mlp_ratio"] * 2 / 3) + 7) // 8 * 8
        size, own["mlp_ratio"] = "giant", (2 * hidden + 0.5) / width
        usual |= {"embed_dim": 1536, "depth": 40, "num_heads": 24}
    if not (registers := config.get("num_register_tokens", 0)):
        return f"vit_{size}_patch14_dinov2", _differing(own, usual)
    return f"vit_{size}_patch14_reg4_dinov2", _differing(own | {"reg_tokens": registers}, usual | {"reg_tokens": 4})


def _swin(config: Config) -> Form:
    def arguments(width: int, depths: Any, heads: Any) -> dict[str, Any]:
        return {"embed_dim": width, "depths": list(depths), "num_heads": list(heads)}

    rest = {"patch_size": 4, "window_size": 7, "mlp_ratio": 4, "qkv_bias": True, NORM_EPS: 1e-5}
    own = arguments(config["embed_dim"], config["depths"], config["num_heads"])
    usual = {name: arguments(x.width, x.depths, x.heads) for name, x in SWINS.items()}
    name = next((name for name in SWINS if usual[name] == own), SHORT_NAMES["swin_t"])
    own |= {key: config.get("layer_norm_eps" if key == NORM_EPS else key, value) for key, value in rest.items()}
    return name, _differing(own, usual[name] | rest)


def _resnet(config: Config) -> Form:
    is_deep = config["layer_type"] == "bottleneck"
    depths = [depth for depth in RESNET_BLOCKS if (depth >= 50) == is_deep]
    depth = next((depth for depth in depths if RESNET_BLOCKS[depth] == config["depths"]), depths[0])
    own = {"layers": config["depths"], "channels": [x // (4 if is_deep else 1) for x in config["hidden_sizes"]]}
    return f"resnet{depth}", _differing(own, {"layers": RESNET_BLOCKS[depth], "channels": [64, 128, 256, 512]})


def _convnext(config: Config) -> Form:
    usual = {
        size: {"dims": [width << n for n in range(4)], "depths": [3, 3, depth, 3], "patch_size": 4}
        for size, (width, depth) in _CONVNEXTS.items()
    }
    own = {"dims": config["hidden_sizes"], "depths": config["depths"], "patch_size": config.get("patch_size", 4)}
    size = next((size for size in usual if usual[size] == own), "tiny")
    return f"convnext_{size}", _differing(own, usual[size])


_TYPES: dict[str, tuple[Callable[[Config], Form], Rules]] = {
    "dinov2": (_vit, _VIT_NAMES),
    "dinov2_with_registers": (_vit, _VIT_NAMES),
    "vit": (_vit, _VIT_NAMES),
    "swin": (_swin, _SWIN_NAMES),
    "resnet": (_resnet, _RESNET_NAMES),
    "convnext": (_convnext, _CONVNEXT_NAMES),
}


def spec_of(config: Config) -> BackboneSpec:
    """Return the timm network that equals the one in a config, without an image size."""
    form, _ = _TYPES[config["model_type"]]
    name, arguments = form(config)
    return BackboneSpec(name=name, arguments=json.dumps(arguments, sort_keys=True) if arguments else "")


def convert(config: Config, file: Path, theirs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], ModelMetadata]:
    """A ViT's position embeddings keep their size."""
    if (kind := str(config["model_type"])) not in _TYPES:
        raise UserError(f"{file} holds transformers' {kind}, and only these can be read: {', '.join(_TYPES)}.")
    for name, values in (_ONLY | {"hidden_act": ("relu" if kind == "resnet" else "gelu",)}).items():
        if config.get(name, values[0]) not in values:
            raise UserError(f"{file} holds a {kind} whose {name} is {config[name]}, and only {values[0]} can be read.")
    _, names = _TYPES[kind]
    try:
        spec = spec_of(config)
        plain = renamed(theirs, [(rf"^({kind}|backbone)\.", "")])
        kept = {
            key: x.float() if x.is_floating_point() else x
            for key, x in plain.items()
            if not _NOT_OF_THE_BACKBONE.search(key)
        }
        tensors = _joined(merged_at_start(renamed(kept, names)))
        if "reg_token" in tensors:
            tensors = with_class_position_in_token(tensors)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, RuntimeError) as error:
        raise UserError(f"{file.parent} is no whole {kind} of transformers ({error!r}). Download it again.") from None
    preprocessing = read_preprocessing(file.parent, config)
    return tensors, ModelMetadata(
        method="",
        backbone=fit_size(spec, preprocessing.image_size),
        prefix="",
        preprocessing=preprocessing,
        settings={"model_type": kind},
    )


def _joined(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join the layers that timm holds as one: query, key and value, and the two halves of a gated MLP."""
    for joined, parts in _JOINED_LAYERS.items():
        for first in [name for name in tensors if parts[0] in name]:
            pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
            tensors[first.replace(parts[0], joined)] = torch.cat(pieces)
    return tensors
