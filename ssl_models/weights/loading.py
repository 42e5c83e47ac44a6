"""Builds a trained backbone for inference. It imports neither accelerate nor datasets."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.weights.exported import read_stored
from ssl_models.weights.files import ModelMetadata, backbone_tensors
from ssl_models.weights.fitting import with_fitted_positions

ANTIALIAS_POSITIONS = "antialias_positions"
"""The setting by which imported weights say how their program resizes position embeddings."""


def read_own_weights(path: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], ModelMetadata]:
    """Return the file, its tensors and its metadata. Weights that have no metadata are refused."""
    file, tensors, metadata = read_stored(path)
    if metadata is None:
        raise UserError(f"{file} does not say which network it holds, as the weights of ssl_models do.")
    return file, tensors, metadata


def build_backbone(file: Path, tensors: Mapping[str, Tensor], metadata: ModelMetadata) -> Any:
    """Return the backbone among the tensors of `file`, in eval mode, with a `pretrained_cfg` for its preprocessing."""
    with torch.random.fork_rng(devices=[]):  # Building draws first weights; the caller's generator stays as it was.
        backbone = create_backbone(metadata.backbone)
    try:
        state = backbone_tensors(tensors, metadata, file)
        backbone.load_state_dict(with_fitted_positions(state, backbone, antialiases_positions(metadata)))
    except RuntimeError as error:
        raise UserError(f"{file} does not hold the {metadata.backbone.name} that it describes: {error}") from None
    backbone.pretrained_cfg = timm_config(backbone, metadata.preprocessing)
    backbone.default_cfg = backbone.pretrained_cfg
    return backbone.eval()


def antialiases_positions(metadata: ModelMetadata | None) -> bool:
    """Return whether the library that the weights came from antialiases position embeddings as it resizes them.

    timm does. transformers' ViT does not, and nor does its DINOv2 without registers.
    """
    settings = metadata.settings if metadata else {}
    return settings.get(ANTIALIAS_POSITIONS, settings.get("model_type") not in ("vit", "dinov2"))


def timm_config(backbone: nn.Module, preprocessing: Preprocessing) -> dict[str, Any]:
    """Return a `pretrained_cfg`, from which `timm.data` builds the matching transform."""
    inherited = ["classifier", "fixed_input_size"]
    # Given the name of the first convolution, timm takes its weights for RGB ones, and drops any others.
    if preprocessing.channels == 3:
        inherited.append("first_conv")
    return {
        **{name: value for name, value in getattr(backbone, "pretrained_cfg", {}).items() if name in inherited},
        "num_classes": 0,
        "input_size": [preprocessing.channels, preprocessing.image_size, preprocessing.image_size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_share,
        "crop_mode": preprocessing.crop_mode,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
    }
