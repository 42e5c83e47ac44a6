"""Reads stored weights back under timm's names: our own files, our exports to other libraries, and transformers'."""

import json
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.records import kinds_in
from ssl_models.weights import from_transformers
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_weights, stored_parts
from ssl_models.weights.folders import find_weights, is_transformers_config, read_config, read_found_weights
from ssl_models.weights.names import (
    DETECTRON2_NAMES,
    MMDETECTION_DEEP_STEM_NAMES,
    TORCHVISION_SWIN_NAMES,
    TRANSFORMERS_RESNET_NAMES,
    Rules,
    apply_rules,
)
from ssl_models.weights.pickles import read_numpy_pickle, read_pickled_tensors

FORMAT_VERSION = 2
RECORD_FILE = "export.json"
"""The file in an export's folder that says which network it holds, and in which format."""

_FILE_BY_FORMAT = {"detectron2": "model.pkl", "mmdetection": "model.pth", "onnx": "model.onnx"}
"""The other formats write model.safetensors."""
_RULES_BY_FORMAT: dict[str, Rules] = {
    "transformers": TRANSFORMERS_RESNET_NAMES,
    "torchvision": TORCHVISION_SWIN_NAMES,
    "detectron2": DETECTRON2_NAMES,
    "mmdetection": MMDETECTION_DEEP_STEM_NAMES,
}


class StoredWeights(NamedTuple):
    """The content of a file of weights."""

    file: Path
    tensors: dict[str, Tensor]
    metadata: ModelMetadata | None
    """None for weights that are neither ours nor transformers'."""


def read_stored(location: str | PathLike[str]) -> StoredWeights:
    """Read the weights at a path or a Hub id. Those of an export, or of transformers, get timm's names."""
    path = Path(location).expanduser()
    folder = path if path.is_dir() else path.parent
    if "an export" in kinds_in(folder):
        exported = _read_export(folder, path)
        if exported is not None:
            return exported
    file = find_weights(location)
    tensors, metadata = read_found_weights(file)
    if metadata is None:
        config = read_config(file)
        if is_transformers_config(config):
            tensors, metadata = from_transformers.convert(config, file, tensors)
    return StoredWeights(file, tensors, metadata)


def _read_export(folder: Path, asked_for: Path) -> StoredWeights | None:
    """Read the export in `folder`. Return None if another file was asked for, or if the file describes itself."""
    format_name, file, metadata = _read_record(folder)
    if asked_for not in (folder, file):
        return None
    if asked_for == folder and file.name != FILE_NAME and (folder / FILE_NAME).exists():
        return None
    if file.suffix == ".onnx":
        raise UserError(f"{file} is an ONNX graph, with its norms folded away. Give the run that it came from.")

    if file.suffix == ".pkl":
        exported = read_numpy_pickle(file, "model")
    elif file.suffix == ".pth":
        exported = read_pickled_tensors(file)
    else:
        exported, description_in_file = read_weights(file)
        if description_in_file is not None:
            return None
        config = read_config(file)
        if is_transformers_config(config) and config["model_type"] != "resnet":
            tensors, converted = from_transformers.convert(config, file, exported)
            return StoredWeights(file, tensors, replace(metadata, settings=converted.settings))
    tensors = _undo_renaming(exported, metadata.backbone, _RULES_BY_FORMAT.get(format_name, ()))
    return StoredWeights(file, tensors, metadata)


def _read_record(folder: Path) -> tuple[str, Path, ModelMetadata]:
    """Return an export's format, its file of weights, and the metadata of its backbone."""
    record_file = folder / RECORD_FILE
    try:
        record = json.loads(record_file.read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, record_file)
        metadata = ModelMetadata(method="", prefix="", origins=record.get("origins", []), **stored_parts(record))
        return record["format"], folder / _FILE_BY_FORMAT.get(record["format"], FILE_NAME), metadata
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{record_file} is damaged ({error!r}). Export the weights again.") from None


def _undo_renaming(exported: Mapping[str, Tensor], spec: BackboneSpec, rules: Rules) -> dict[str, Tensor]:
    """Return the backbone's tensors under timm's names, each looked up by the name that `rules` gave it."""
    with torch.device("meta"):
        timm_names = create_backbone(spec).state_dict().keys()
    tensors = {}
    for name in timm_names:
        tensor = exported.get(apply_rules(name, rules), exported.get(name))
        if tensor is not None:
            tensors[name] = tensor
        elif name.endswith("num_batches_tracked"):  # Detectron2's file has none.
            tensors[name] = torch.tensor(0)
    return tensors
