"""A DINOv2, or a ViT that came from transformers, as that library's own network."""

import json
import re
from typing import Any

import torch
from torch import Tensor

from ssl_models.backbones.building import NORM_EPS
from ssl_models.weights.exports.export import Trained
from ssl_models.weights.names import TRANSFORMERS_DINOV2_NAMES, TRANSFORMERS_VIT_NAMES, renamed

_DINOV2 = re.compile(r"vit_(small|base|large|giant)_patch14(_reg4)?_dinov2")
_PLAIN = re.compile(r"vit_(small|base|large)_patch16_224")
_EXPRESSED = {"embed_dim", "depth", "num_heads", "patch_size", "mlp_ratio", "qkv_bias", "reg_tokens", NORM_EPS}


def as_transformers_vit(trained: Trained) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """Its config.json and tensors. None for others, such as timm's ViTs, whose users rely on `pooler_output`."""
    description, vit = trained.description, trained.backbone
    spec, is_dinov2 = description.backbone, bool(_DINOV2.fullmatch(description.backbone.name))
    starts = [x["library"] for x in description.origins if "teacher" not in x["role"].partition(" of ")[0]]
    was_theirs = "model_type" in description.settings or "transformers" in starts
    is_known = is_dinov2 or (_PLAIN.fullmatch(spec.name) and was_theirs)
    if not is_known or spec.small_stem or not json.loads(spec.arguments or "{}").keys() <= _EXPRESSED:
        return None
    block, tensors = vit.blocks[0], trained.tensors
    hidden, is_gated = block.mlp.fc2.in_features, block.mlp.fc1.out_features != block.mlp.fc2.in_features
    config = {
        "hidden_size": vit.embed_dim,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": block.attn.num_heads,
        "patch_size": vit.patch_embed.patch_size[0],
        "image_size": description.preprocessing.image_size,
        "qkv_bias": block.attn.qkv.bias is not None,
        "layer_norm_eps": vit.norm.eps,
    }
    for name in [name for name in tensors if ".attn.qkv." in name]:
        parts = zip(("query", "key", "value"), tensors.pop(name).chunk(3), strict=True)
        tensors |= {name.replace("qkv", f"attention.{part}"): x.clone() for part, x in parts}
    if not is_dinov2:
        config |= {"model_type": "vit", "architectures": ["ViTModel"], "intermediate_size": hidden}
        return config, renamed(tensors, TRANSFORMERS_VIT_NAMES)

    ratio = round(hidden * (1.5 if is_gated else 1) / vit.embed_dim)
    config |= {"model_type": "dinov2", "architectures": ["Dinov2Model"], "mlp_ratio": ratio, "use_swiglu_ffn": is_gated}
    tensors["embeddings.mask_token"] = torch.zeros(1, vit.embed_dim)
    if vit.num_reg_tokens:  # timm holds the class token's position in the token itself.
        config |= {"model_type": "dinov2_with_registers", "architectures": ["Dinov2WithRegistersModel"]}
        config["num_register_tokens"] = vit.num_reg_tokens
        tensors["pos_embed"] = torch.cat([torch.zeros(1, 1, vit.embed_dim), tensors["pos_embed"]], dim=1)
    gates = [(r"mlp\.fc1", "mlp.weights_in"), (r"mlp\.fc2", "mlp.weights_out")] * is_gated
    return config, renamed(tensors, [*gates, *TRANSFORMERS_DINOV2_NAMES])
