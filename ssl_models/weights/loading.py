"""Trained weights for inference. Imports neither accelerate nor datasets."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.nn.backbones import create_backbone
from ssl_models.preprocessing import Preprocessing
from ssl_models.weights.exported import read_stored
from ssl_models.weights.files import Description, backbone_tensors


def read_own_weights(path: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], Description]:
    file, tensors, description = read_stored(path)
    if description is None:
        raise UserError(f"{file} was not written by ssl_models, so it does not say which network it holds.")
    return file, tensors, description


def build_backbone(file: Path, tensors: Mapping[str, Tensor], description: Description) -> Any:
    with torch.random.fork_rng(devices=[]):  # Building draws first weights; the caller's generator stays as it was.
        backbone = create_backbone(description.backbone)
    try:
        backbone.load_state_dict(backbone_tensors(tensors, description, file))
    except RuntimeError as error:
        raise UserError(f"{file} does not hold the {description.backbone.name} that it describes: {error}") from None
    backbone.pretrained_cfg = backbone.default_cfg = timm_config(backbone, description.preprocessing)
    return backbone.eval()


def timm_config(backbone: Any, preprocessing: Preprocessing) -> dict[str, Any]:
    """A `pretrained_cfg`, from which `timm.data` builds the matching transform."""
    kept = ("first_conv", "classifier", "fixed_input_size")
    return {
        **{name: value for name, value in backbone.pretrained_cfg.items() if name in kept},
        "num_classes": 0,
        "input_size": [3, preprocessing.image_size, preprocessing.image_size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_share,
        "crop_mode": preprocessing.crop_mode,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
    }
