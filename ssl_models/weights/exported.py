"""Stored weights as the network that they hold: our own, our exports to other libraries, and transformers'."""

import json
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.backbones.building import create_backbone
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.outputs import kinds_in
from ssl_models.weights import from_transformers
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_weights, stored_parts
from ssl_models.weights.folders import find_weights, is_transformers_config, read_config, read_found_weights
from ssl_models.weights.names import (
    DETECTRON2_NAMES,
    MMDETECTION_DEEP_STEM_NAMES,
    TORCHVISION_SWIN_NAMES,
    TRANSFORMERS_NAMES,
    Rules,
    renamed,
)
from ssl_models.weights.pickles import read_numpy_pickle, read_pickled_tensors

FORMAT_VERSION = 2
RECORD_FILE = "export.json"
_FILES = {"detectron2": "model.pkl", "mmdetection": "model.pth", "onnx": "model.onnx"}
_RULES: dict[str, Rules] = {
    "transformers": TRANSFORMERS_NAMES,
    "torchvision": TORCHVISION_SWIN_NAMES,
    "detectron2": DETECTRON2_NAMES,
    "mmdetection": MMDETECTION_DEEP_STEM_NAMES,
}


def read_stored(location: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], ModelMetadata | None]:
    """With timm's names. There is no description for weights that are neither ours nor transformers'."""
    path = Path(location).expanduser()
    folder = path if path.is_dir() else path.parent
    if "an export" in kinds_in(folder) and (found := _read_export(folder, path)):
        return found
    file = find_weights(location)
    tensors, description = read_found_weights(file)
    config = {} if description else read_config(file)
    if is_transformers_config(config):
        return file, *from_transformers.convert(config, file, tensors)
    return file, tensors, description


def _read_export(folder: Path, asked: Path) -> tuple[Path, dict[str, Tensor], ModelMetadata] | None:
    """None where the file describes itself."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, folder / RECORD_FILE)
        description = ModelMetadata(method="", prefix="", origins=record.get("origins", []), **stored_parts(record))
        file = folder / _FILES.get(record["format"], FILE_NAME)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / RECORD_FILE} is damaged ({error!r}). Export the weights again.") from None
    if asked not in (folder, file) or (asked == folder and file.name != FILE_NAME and (folder / FILE_NAME).exists()):
        return None
    if file.suffix == ".onnx":
        raise UserError(f"{file} is an ONNX graph, with its norms folded away. Give the run that it came from.")
    if file.suffix == ".safetensors":
        theirs, own = read_weights(file)
        if own is not None:
            return None
        config = read_config(file)
        if is_transformers_config(config) and config["model_type"] != "resnet":
            tensors, converted = from_transformers.convert(config, file, theirs)
            return file, tensors, replace(description, settings=converted.settings)
    else:
        theirs = read_numpy_pickle(file, "model") if file.suffix == ".pkl" else read_pickled_tensors(file)
    with torch.device("meta"):
        names = create_backbone(description.backbone).state_dict()
    tensors = {}
    for name, like in names.items():
        (other,) = renamed({name: like}, _RULES.get(record["format"], ()))
        counter = torch.tensor(0) if name.endswith("num_batches_tracked") else None  # Detectron2's file has none.
        if (tensor := theirs.get(other, theirs.get(name, counter))) is not None:
            tensors[name] = tensor
    return file, tensors, description
