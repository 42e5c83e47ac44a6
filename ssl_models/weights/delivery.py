"""What a finished run leaves: `model.safetensors` and the `backbone/` folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssl_models.backbones.building import VGGFACE2, create_backbone
from ssl_models.core.storage import write_atomically
from ssl_models.weights.card import backbone_card, loading_snippet
from ssl_models.weights.files import FILE_NAME, FORMAT_VERSION, ModelMetadata, backbone_tensors, serialize
from ssl_models.weights.loading import timm_config

BACKBONE_FOLDER = "backbone"


def export_run(folder: Path, tensors: Mapping[str, Tensor], description: ModelMetadata) -> None:
    whole = serialize(description.exported(tensors), description)
    if description.prefix is not None:
        for name, content in backbone_files(backbone_tensors(tensors, description, folder), description).items():
            write_atomically(folder / BACKBONE_FOLDER / name, content)
    write_atomically(folder / FILE_NAME, whole)


def where_and_how(folder: Path, description: ModelMetadata) -> str:
    """Tells a user what `export_run` wrote, and how to load it."""
    backbone, whole = folder / BACKBONE_FOLDER, folder / FILE_NAME
    return description.usage(folder) or (
        f"The backbone is in {backbone}, and the whole network in {whole}. To load it:\n\n"
        f"{loading_snippet(backbone, description)}\n"
    )


def backbone_files(tensors: Mapping[str, Tensor], description: ModelMetadata) -> dict[str, bytes]:
    """A folder that timm opens and that is ready for the Hub, from the backbone's own tensors."""
    description = description.for_backbone_alone()
    return {
        FILE_NAME: serialize(tensors, description),
        "config.json": _config(description).encode(),
        "README.md": backbone_card(description).encode(),
    }


def _config(description: ModelMetadata) -> str:
    spec = description.backbone
    architecture, arguments = spec.timm_arguments()
    with torch.device("meta"):
        backbone = create_backbone(spec).eval()
    config = {
        # A form that timm cannot build gets a name that timm refuses, not the nearest one that it would misload.
        "architecture": architecture if spec.opens_in_timm else f"ssl_models_{spec.name}",
        "num_classes": 0,
        "num_features": _width(backbone, description),
        **({"model_args": arguments} if arguments and spec.opens_in_timm else {}),
        "pretrained_cfg": timm_config(backbone, description.preprocessing),
        **({"values": description.preprocessing.to_json()["values"]} if description.preprocessing.values else {}),
        "format_version": FORMAT_VERSION,
    }
    return json.dumps(config, indent=2) + "\n"


def _width(backbone: Any, description: ModelMetadata) -> int | None:
    """The number of pooled features of a backbone on the meta device. A user's own module need not state it."""
    spec = description.backbone
    size = description.preprocessing.image_size
    if spec.name == VGGFACE2 and size > 194:  # This form gives more features for larger images.
        return backbone(torch.empty(1, spec.channels, size, size, device="meta")).shape[1]
    return getattr(backbone, "num_features", None)
