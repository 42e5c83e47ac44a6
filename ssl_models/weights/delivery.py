"""What a finished run leaves: `model.safetensors` and the `backbone/` folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.own_module import WRAPPER_PREFIX
from ssl_models.backbones.spec import VGGFACE2
from ssl_models.core.storage import write_atomically
from ssl_models.weights.card import backbone_card, loading_snippet
from ssl_models.weights.files import FILE_NAME, FORMAT_VERSION, ModelMetadata, backbone_tensors, serialize
from ssl_models.weights.loading import timm_config

BACKBONE_FOLDER = "backbone"
_VGGFACE2_SMALLEST_SIZE = 195
"""Smaller images leave a map that is narrower than the last pool of VGGFace2's ResNet."""


def export_run(folder: Path, tensors: Mapping[str, Tensor], metadata: ModelMetadata) -> None:
    """Write the whole network into `folder`, and into `backbone/` its backbone, if that works alone."""
    # Serializing refuses values that are not finite, and so it comes before any file is written.
    whole_network = serialize(metadata.exported(tensors), metadata)
    if metadata.prefix is not None:
        files = backbone_files(backbone_tensors(tensors, metadata, folder), metadata)
        for name, content in files.items():
            write_atomically(folder / BACKBONE_FOLDER / name, content)
    write_atomically(folder / FILE_NAME, whole_network)


def loading_instructions(folder: Path, metadata: ModelMetadata) -> str:
    """Return a message that says what `export_run` wrote, and how to load it."""
    backbone_folder = folder / BACKBONE_FOLDER
    if metadata.backbone.is_module:
        return f"Your module has these weights now, and {backbone_folder / FILE_NAME} holds its state dict."
    return metadata.usage(folder) or (
        f"The backbone is in {backbone_folder}, and the whole network in {folder / FILE_NAME}. To load it:\n\n"
        f"{loading_snippet(backbone_folder, metadata)}\n"
    )


def backbone_files(tensors: Mapping[str, Tensor], metadata: ModelMetadata) -> dict[str, bytes]:
    """Return, by name, the files of a folder that timm opens and the Hub takes. `tensors` are the backbone's alone."""
    metadata = metadata.for_backbone_alone()
    if metadata.backbone.is_module:  # Its file loads into the user's module, as that is.
        tensors = {name.removeprefix(WRAPPER_PREFIX): tensor for name, tensor in tensors.items()}
    return {
        FILE_NAME: serialize(tensors, metadata),
        "config.json": (json.dumps(_folder_config(metadata), indent=2) + "\n").encode(),
        "README.md": backbone_card(metadata).encode(),
    }


def _folder_config(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the content of config.json: timm's entries, then ours."""
    spec = metadata.backbone
    preprocessing = metadata.preprocessing
    architecture, arguments = spec.timm_arguments()
    with torch.device("meta"):
        backbone = nn.Identity() if spec.is_module else create_backbone(spec).eval()
    config: dict[str, Any] = {
        # A form that timm cannot build gets a name that timm refuses, not the nearest one that it would misload.
        "architecture": architecture if spec.opens_in_timm else f"ssl_models_{spec.name}",
        "num_classes": 0,
        "num_features": _pooled_width(backbone, metadata),
    }
    if arguments and spec.opens_in_timm:
        config["model_args"] = arguments
    config["pretrained_cfg"] = timm_config(backbone, preprocessing)
    if preprocessing.values:
        config["values"] = preprocessing.to_json()["values"]
    config["format_version"] = FORMAT_VERSION
    return config


def _pooled_width(backbone: nn.Module, metadata: ModelMetadata) -> int | None:
    """Return the number of pooled features of a backbone on the meta device. A user's module need not state it."""
    spec = metadata.backbone
    size = metadata.preprocessing.image_size
    if spec.name == VGGFACE2 and size >= _VGGFACE2_SMALLEST_SIZE:  # This form gives more features for larger images.
        return backbone(torch.empty(1, spec.channels, size, size, device="meta")).shape[1]
    return adapt(backbone).width
