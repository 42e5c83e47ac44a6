"""A DINOv2, or a ViT that came from transformers, as that library's own network."""

import re
from typing import Any

import torch
from torch import Tensor

from ssl_models.backbones.spec import NORM_EPS
from ssl_models.weights.exports.export import Trained
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.names import TRANSFORMERS_DINOV2_NAMES, TRANSFORMERS_VIT_NAMES, renamed

_DINOV2 = re.compile(r"vit_(small|base|large|giant)_patch14(_reg4)?_dinov2")
_PLAIN_VIT = re.compile(r"vit_(small|base|large)_patch16_224")
_EXPRESSIBLE = {"embed_dim", "depth", "num_heads", "patch_size", "mlp_ratio", "qkv_bias", "reg_tokens", NORM_EPS}
"""The arguments of timm for which transformers' configs have a setting."""
_GATED_MLP_NAMES = [(r"mlp\.fc1", "mlp.weights_in"), (r"mlp\.fc2", "mlp.weights_out")]

ConfigAndTensors = tuple[dict[str, Any], dict[str, Tensor]]


def as_transformers_vit(trained: Trained) -> ConfigAndTensors | None:
    """Return the config.json and the tensors for transformers, or None if it is to wrap timm's network.

    That is so for the plain ViTs that came from timm, whose users rely on `pooler_output`.
    """
    spec = trained.metadata.backbone
    if spec.small_stem or not spec.model_args.keys() <= _EXPRESSIBLE:
        return None
    if _DINOV2.fullmatch(spec.name):
        return _as_dinov2(trained)
    if _PLAIN_VIT.fullmatch(spec.name) and _came_from_transformers(trained.metadata):
        return _as_plain_vit(trained)
    return None


def _came_from_transformers(metadata: ModelMetadata) -> bool:
    """Return whether these weights, or any that they were started from, were transformers'. A teacher's are not."""
    if "model_type" in metadata.settings:
        return True
    starts = [origin for origin in metadata.origins if "teacher" not in origin["role"].partition(" of ")[0]]
    return any(origin["library"] == "transformers" for origin in starts)


def _as_plain_vit(trained: Trained) -> ConfigAndTensors:
    config = _shared_config(trained)
    config["model_type"] = "vit"
    config["architectures"] = ["ViTModel"]
    config["intermediate_size"] = trained.backbone.blocks[0].mlp.fc2.in_features
    return config, renamed(_with_qkv_apart(trained.tensors), TRANSFORMERS_VIT_NAMES)


def _as_dinov2(trained: Trained) -> ConfigAndTensors:
    vit = trained.backbone
    mlp = vit.blocks[0].mlp
    is_gated = mlp.fc1.out_features != mlp.fc2.in_features
    # transformers gives a gated MLP two thirds of the width that its ratio names.
    nominal_width = mlp.fc2.in_features * 1.5 if is_gated else mlp.fc2.in_features
    config = _shared_config(trained)
    config["model_type"] = "dinov2"
    config["architectures"] = ["Dinov2Model"]
    config["mlp_ratio"] = round(nominal_width / vit.embed_dim)
    config["use_swiglu_ffn"] = is_gated

    tensors = _with_qkv_apart(trained.tensors)
    tensors["embeddings.mask_token"] = torch.zeros(1, vit.embed_dim)
    if vit.num_reg_tokens:
        config["model_type"] = "dinov2_with_registers"
        config["architectures"] = ["Dinov2WithRegistersModel"]
        config["num_register_tokens"] = vit.num_reg_tokens
        # timm holds the class token's position in the token itself.
        tensors["pos_embed"] = torch.cat([torch.zeros(1, 1, vit.embed_dim), tensors["pos_embed"]], dim=1)
    if is_gated:
        tensors = renamed(tensors, _GATED_MLP_NAMES)
    return config, renamed(tensors, TRANSFORMERS_DINOV2_NAMES)


def _shared_config(trained: Trained) -> dict[str, Any]:
    """Return the settings that transformers' ViT and DINOv2 have in common."""
    vit = trained.backbone
    attention = vit.blocks[0].attn
    return {
        "hidden_size": vit.embed_dim,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": attention.num_heads,
        "patch_size": vit.patch_embed.patch_size[0],
        "image_size": trained.metadata.preprocessing.image_size,
        "qkv_bias": attention.qkv.bias is not None,
        "layer_norm_eps": vit.norm.eps,
    }


def _with_qkv_apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each of timm's joint layers for query, key and value split into three."""
    apart = {}
    for name, tensor in tensors.items():
        if ".attn.qkv." not in name:
            apart[name] = tensor
            continue
        for part, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
            apart[name.replace("qkv", f"attention.{part}")] = third.clone()  # safetensors refuses shared memory.
    return apart
