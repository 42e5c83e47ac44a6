"""Trained weights for inference. Imports neither accelerate nor datasets."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from ssl_models.backbones.building import create_backbone
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.weights.exported import read_stored
from ssl_models.weights.files import ModelMetadata, backbone_tensors

ANTIALIAS_POSITIONS = "antialias_positions"
"""The setting by which imported weights say how their program resizes position embeddings."""


def read_own_weights(path: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], ModelMetadata]:
    file, tensors, description = read_stored(path)
    if description is None:
        raise UserError(f"{file} does not say which network it holds, as the weights of ssl_models do.")
    return file, tensors, description


def build_backbone(file: Path, tensors: Mapping[str, Tensor], description: ModelMetadata) -> Any:
    with torch.random.fork_rng(devices=[]):  # Building draws first weights; the caller's generator stays as it was.
        backbone = create_backbone(description.backbone)
    try:
        backbone.load_state_dict(
            with_fitted_positions(backbone_tensors(tensors, description, file), backbone, description)
        )
    except RuntimeError as error:
        raise UserError(f"{file} does not hold the {description.backbone.name} that it describes: {error}") from None
    backbone.pretrained_cfg = backbone.default_cfg = timm_config(backbone, description.preprocessing)
    return backbone.eval()


def with_fitted_positions(
    tensors: Mapping[str, Tensor], vit: Any, description: ModelMetadata | None
) -> dict[str, Tensor]:
    """A ViT's position embeddings, resized for another image size in the way of the library that they came from."""
    positions, own = tensors.get("pos_embed"), getattr(vit, "pos_embed", None)
    if positions is None or own is None or positions.shape == own.shape or not hasattr(vit, "no_embed_class"):
        return dict(tensors)
    prefixes = 0 if vit.no_embed_class else vit.num_prefix_tokens
    if positions.ndim != 3 or math.sqrt(max(positions.shape[1] - prefixes, 0)) % 1:
        return dict(tensors)
    settings = description.settings if description else {}
    antialias = settings.get(ANTIALIAS_POSITIONS, settings.get("model_type") not in ("vit", "dinov2"))
    fitted = resample_abs_pos_embed(positions, vit.patch_embed.grid_size, None, prefixes, antialias=antialias)
    return {**tensors, "pos_embed": fitted}


def timm_config(backbone: Any, preprocessing: Preprocessing) -> dict[str, Any]:
    """A `pretrained_cfg`, from which `timm.data` builds the matching transform."""
    # Given the name of the first convolution, timm takes its weights for RGB ones, and drops any others.
    kept = ("classifier", "fixed_input_size", *["first_conv"] * (preprocessing.channels == 3))
    return {
        **{name: value for name, value in getattr(backbone, "pretrained_cfg", {}).items() if name in kept},
        "num_classes": 0,
        "input_size": [preprocessing.channels, preprocessing.image_size, preprocessing.image_size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_share,
        "crop_mode": preprocessing.crop_mode,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
    }
