"""The timm network that equals the one in a transformers config.json. transformers is not imported."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ssl_models.backbones.spec import NORM_EPS, RESNET_BLOCKS, BackboneSpec
from ssl_models.backbones.swins import SHORT_NAMES, SWINS, SwinForm

Config = Mapping[str, Any]

_VIT_SIZES = {
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}
_GIANT_VIT = {"embed_dim": 1536, "depth": 40, "num_heads": 24}
_VIT_DEFAULTS = {"mlp_ratio": 4, "qkv_bias": True, NORM_EPS: 1e-6}
_SWIN_DEFAULTS = {"patch_size": 4, "window_size": 7, "mlp_ratio": 4, "qkv_bias": True, NORM_EPS: 1e-5}
_CONVNEXT_SIZES = {
    "tiny": {"dims": [96, 192, 384, 768], "depths": [3, 3, 9, 3], "patch_size": 4},
    "small": {"dims": [96, 192, 384, 768], "depths": [3, 3, 27, 3], "patch_size": 4},
    "base": {"dims": [128, 256, 512, 1024], "depths": [3, 3, 27, 3], "patch_size": 4},
    "large": {"dims": [192, 384, 768, 1536], "depths": [3, 3, 27, 3], "patch_size": 4},
}
_BOTTLENECK_EXPANSION = 4


class _Match(NamedTuple):
    """The architecture of timm that is nearest to a config."""

    name: str
    defaults: Config
    """The arguments that timm gives this name."""
    wanted: Config
    """The same arguments, as the config has them."""


def spec_of(config: Config) -> BackboneSpec:
    """Return the timm network that equals the one in a config, without an image size."""
    match = _MATCHERS[config["model_type"]](config)
    differing = {name: value for name, value in match.wanted.items() if value != match.defaults[name]}
    return BackboneSpec(name=match.name, arguments=json.dumps(differing, sort_keys=True) if differing else "")


def _match_vit(config: Config) -> _Match:
    size = _vit_size(config)
    defaults = {**_VIT_SIZES[size], **_VIT_DEFAULTS, "patch_size": 16}
    wanted = _vit_arguments(config)
    wanted["mlp_ratio"] = config["intermediate_size"] / config["hidden_size"]
    wanted[NORM_EPS] = config.get("layer_norm_eps", 1e-12)
    return _Match(f"vit_{size}_patch16_224", defaults, wanted)


def _match_dinov2(config: Config) -> _Match:
    size = _vit_size(config)
    defaults = {**_VIT_SIZES[size], **_VIT_DEFAULTS, "patch_size": 14, "reg_tokens": 4}
    wanted = _vit_arguments(config)
    wanted["mlp_ratio"] = config.get("mlp_ratio", 4)
    wanted[NORM_EPS] = config.get("layer_norm_eps", 1e-6)
    if config.get("use_swiglu_ffn"):  # Only timm's giant has these gated layers.
        size = "giant"
        defaults |= _GIANT_VIT
        wanted["mlp_ratio"] = _gated_mlp_ratio(config["hidden_size"], wanted["mlp_ratio"])
    registers = config.get("num_register_tokens", 0)
    if not registers:
        return _Match(f"vit_{size}_patch14_dinov2", defaults, wanted)
    wanted["reg_tokens"] = registers
    return _Match(f"vit_{size}_patch14_reg4_dinov2", defaults, wanted)


def _vit_size(config: Config) -> str:
    """Return the size that has the config's width, or "base" if none has."""
    sizes = (size for size, arguments in _VIT_SIZES.items() if arguments["embed_dim"] == config["hidden_size"])
    return next(sizes, "base")


def _vit_arguments(config: Config) -> dict[str, Any]:
    return {
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "patch_size": config["patch_size"],
        "qkv_bias": config.get("qkv_bias", True),
    }


def _gated_mlp_ratio(width: int, ratio: float) -> float:
    """Return the `mlp_ratio` at which timm's gated MLP is as wide as transformers' is at `ratio`."""
    # transformers takes two thirds of the plain width, rounded up to a multiple of 8.
    hidden = (int(width * ratio * 2 / 3) + 7) // 8 * 8
    # timm counts both halves of the gate, and rounds down.
    return (2 * hidden + 0.5) / width


def _match_swin(config: Config) -> _Match:
    form = SwinForm(config["embed_dim"], tuple(config["depths"]), tuple(config["num_heads"]))
    name = next((name for name in SWINS if SWINS[name] == form), SHORT_NAMES["swin_t"])
    wanted = form.timm_arguments()
    for argument, default in _SWIN_DEFAULTS.items():
        key = "layer_norm_eps" if argument == NORM_EPS else argument
        wanted[argument] = config.get(key, default)
    return _Match(name, SWINS[name].timm_arguments() | _SWIN_DEFAULTS, wanted)


def _match_resnet(config: Config) -> _Match:
    has_bottlenecks = config["layer_type"] == "bottleneck"
    depths = (50, 101, 152) if has_bottlenecks else (18, 34)
    depth = next((depth for depth in depths if RESNET_BLOCKS[depth] == config["depths"]), depths[0])
    expansion = _BOTTLENECK_EXPANSION if has_bottlenecks else 1
    defaults = {"layers": RESNET_BLOCKS[depth], "channels": [64, 128, 256, 512]}
    wanted = {"layers": config["depths"], "channels": [width // expansion for width in config["hidden_sizes"]]}
    return _Match(f"resnet{depth}", defaults, wanted)


def _match_convnext(config: Config) -> _Match:
    wanted = {"dims": config["hidden_sizes"], "depths": config["depths"], "patch_size": config.get("patch_size", 4)}
    size = next((size for size in _CONVNEXT_SIZES if _CONVNEXT_SIZES[size] == wanted), "tiny")
    return _Match(f"convnext_{size}", _CONVNEXT_SIZES[size], wanted)


_MATCHERS: dict[str, Callable[[Config], _Match]] = {
    "dinov2": _match_dinov2,
    "dinov2_with_registers": _match_dinov2,
    "vit": _match_vit,
    "swin": _match_swin,
    "resnet": _match_resnet,
    "convnext": _match_convnext,
}
