"""The files of a model's folder, on disk or on the Hub, as timm, transformers and we ourselves lay them out."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.weights import hub
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_metadata, read_weights
from ssl_models.weights.pickles import read_pickled_tensors

CONFIG_FILE = "config.json"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
_CARD_FILE = "README.md"
_PICKLE_FILE = "pytorch_model.bin"
_INDEX_ENDING = ".index.json"
_WEIGHT_FILES = (FILE_NAME, FILE_NAME + _INDEX_ENDING, _PICKLE_FILE, _PICKLE_FILE + _INDEX_ENDING)
"""The files of weights, in the order in which transformers looks for them. An index lists a model's shards."""


def find_weights(location: str | PathLike[str]) -> Path:
    """Return the file of weights, or the index of their shards. For a Hub id, all that is needed is fetched."""
    if hub.is_hub_id(location):
        return _download(str(location))
    path = Path(location).expanduser()
    candidates = [path / name for name in _WEIGHT_FILES] if path.is_dir() else [path]
    for file in candidates:
        if file.is_file():
            return file
    checkpoints = list(path.glob("checkpoints/step-*"))
    if checkpoints:
        newest = max(checkpoints, key=lambda folder: (len(folder.name), folder.name))
        raise UserError(f"The run in {path} has not finished. To use its newest checkpoint, give {newest}.")
    raise UserError(
        f"{candidates[0]} does not exist. Give a run's folder, its backbone folder, a checkpoint or a safetensors file."
    )


def _download(location: str) -> Path:
    """Fetch a model from the Hub, and return its file of weights.

    It asks only for what this kind of model needs, so that one which its own library cached opens offline.
    """
    file = hub.fetch_first(location, _WEIGHT_FILES)
    if file is None:
        raise UserError(f"{location} on the Hub has neither {FILE_NAME} nor {_PICKLE_FILE}, whole or in shards.")
    if file.name.endswith(_INDEX_ENDING):
        for shard in _shard_names(file):
            hub.fetch_beside(location, file, shard)
    describes_itself = file.name == FILE_NAME and ModelMetadata.from_metadata(read_metadata(file), file) is not None
    if describes_itself:
        return file
    hub.fetch_beside(location, file, CONFIG_FILE)
    if is_transformers_config(read_config(file)):
        image_processor = hub.fetch_beside(location, file, IMAGE_PROCESSOR_FILE)
        if image_processor is None:
            hub.fetch_beside(location, file, PROCESSOR_FILE)
    return file


def read_found_weights(file: Path) -> tuple[dict[str, Tensor], ModelMetadata | None]:
    """Return the tensors of a file that `find_weights` gave and, if it is one of ours, its metadata."""
    if file.name == _PICKLE_FILE:
        return read_pickled_tensors(file), None
    if file.name.endswith(_INDEX_ENDING):
        return _read_shards(file), None
    return read_weights(file)


def _read_shards(index: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in _shard_names(index):
        shard = index.with_name(name)
        if not shard.is_file():
            raise UserError(f"{index} lists the shard {name}, which is missing. Copy the folder again.")
        tensors |= read_weights(shard)[0] if shard.suffix == ".safetensors" else read_pickled_tensors(shard)
    return tensors


def _shard_names(index: Path) -> list[str]:
    shard_of_tensor = read_json(index).get("weight_map")
    names = list(shard_of_tensor.values()) if isinstance(shard_of_tensor, dict) else []
    if not names or not all(_is_bare_file_name(name) for name in names):
        raise UserError(f"{index} does not list shards that lie beside it. Copy the folder again.")
    return sorted(set(names))


def _is_bare_file_name(name: object) -> bool:
    return isinstance(name, str) and name != "" and Path(name).name == name


def read_json(file: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read ({error}). Copy it again.") from None
    return content if isinstance(content, dict) else {}


def read_config(weights_file: Path) -> dict[str, Any]:
    """Return the config.json beside the weights, or an empty one."""
    return read_json(weights_file.with_name(CONFIG_FILE))


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Return whether timm wrote the config. Its older ones have the entries of `pretrained_cfg` at their top."""
    return "architecture" in config and ("pretrained_cfg" in config or "mean" in config)


def is_transformers_config(config: Mapping[str, Any]) -> bool:
    """Return whether it is the config of one of transformers' networks. One that wraps a timm model is timm's."""
    return "model_type" in config and not is_timm_config(config)


def read_licence(location: str, weights_file: Path) -> str | None:
    """Return the licence that the model card beside the weights states, if it states one."""
    from huggingface_hub.repocard import metadata_load

    if hub.is_hub_id(location):
        try:
            hub.fetch_beside(location, weights_file, _CARD_FILE)
        except hub.FetchFailed:  # timm and transformers cache no card, and their models must open offline.
            return "unknown, as its model card on the Hub could not be fetched"
    try:
        card = metadata_load(weights_file.with_name(_CARD_FILE)) or {}
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return None
    licence = card.get("license_name") or card.get("license")
    return str(licence) if licence else None
