"""`model.safetensors`: tensors, and in its metadata how to rebuild the network."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.swins import SWINS, fresh_last_norm
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.digests import earlier_digest
from ssl_models.core.migrations.weights import upgrade_description
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.storage import path_in_utf8
from ssl_models.weights.hub import is_hub_id
from ssl_models.weights.paths import without_folders

FORMAT_VERSION = 2
FILE_NAME = "model.safetensors"
TEACHER_PREFIX = "teacher_backbone."
"""What the teacher's keys start with, in a run whose teacher is its student's moving average."""

_PLACEHOLDER_PREPROCESSING = Preprocessing.for_size(224)
_DIGEST_LENGTH = 16

Kind = Literal["backbone", "classifier", "multitask", "video"]


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """What is stored with weights: how to rebuild the network, and how it was trained."""

    kind: Kind = "backbone"
    """What users load: an image backbone, a classifier, a multi-task network, or a video encoder."""
    method: str
    """The method that trained it. It is empty for weights from another library."""
    citation: str = ""
    backbone: BackboneSpec
    prefix: str | None
    """What the backbone's keys start with. None where it does not work without the rest of its network."""
    preprocessing: Preprocessing = _PLACEHOLDER_PREPROCESSING
    """How its images are prepared. A video encoder takes no images, and its `backbone` only names it."""
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that shaped the weights. A path among them is stored as its last name."""
    val_loss: float | None = None
    """The validation loss of the weights in a run's `best/`."""
    overall: float | None = None
    """The overall score of the weights in `best/`, for a run that keeps its highest."""
    network: dict[str, Any] = field(default_factory=dict)
    """A classifier's classes, or how to rebuild a multi-task network or a video encoder. Empty for a backbone."""
    data: dict[str, Any] = field(default_factory=dict)
    """The name and size of what the weights were trained on."""
    scores: dict[str, Mapping[str, float]] = field(default_factory=dict)
    """The monitor's "first" and "last" scores, for the weights that a run ends with."""
    origins: list[dict[str, str]] = field(default_factory=list)
    """The trained networks that these weights derive from: the "role", "name", "library" and "licence" of each."""

    @property
    def tile_size(self) -> int | None:
        """The side of the tiles into which its run cut large images, if it did."""
        return self.settings.get("tile_size")

    def exported(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return those tensors of a checkpoint that a finished run's file holds. A subclass may leave some out."""
        return tensors

    def usage(self, folder: Path) -> str | None:
        """Return where a run's `network` is, and how to load it. A method that has one says so in a subclass."""
        return None

    @property
    def backbone_preprocessing(self) -> Preprocessing:
        """How images are prepared for the backbone by itself.

        A multi-task network resizes a ViT's positions to each image. By itself, that ViT takes its own size only.
        """
        if self.kind == "multitask" and self.backbone.image_size:
            return replace(self.preprocessing, image_size=self.backbone.image_size)
        return self.preprocessing

    def for_backbone_alone(self) -> "ModelMetadata":
        """Return the metadata of a file that holds only this network's backbone."""
        preprocessing = self.backbone_preprocessing
        return replace(self, kind="backbone", prefix="", preprocessing=preprocessing, network={}, overall=None)

    def to_json(self) -> dict[str, Any]:
        """Return the form that weights, model cards and exports store. It names no folder of this machine."""
        stored = without_folders(asdict(self))
        stored["backbone"] = self.backbone.to_json()
        stored["preprocessing"] = self.preprocessing.to_json()
        return stored

    def to_metadata(self) -> dict[str, str]:
        """Return the metadata of a safetensors file that this describes."""
        return {"format": "pt", "format_version": str(FORMAT_VERSION), "ssl_models": json.dumps(self.to_json())}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], file: Path) -> "ModelMetadata | None":
        """Return what the safetensors header of `file` says, or None if another program wrote it."""
        if "ssl_models" not in metadata:
            return None
        check_format_version(metadata.get("format_version"), FORMAT_VERSION, file)
        try:
            stored = upgrade_description(metadata)
            return cls(**{**stored, **stored_parts(stored)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"The metadata of {file} is damaged ({error!r}). Copy the file again.") from None


def stored_parts(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored "backbone" and "preprocessing" as objects, from their JSON."""
    return {
        "backbone": BackboneSpec(**stored["backbone"]),
        "preprocessing": Preprocessing.from_json(stored["preprocessing"]),
    }


def serialize(tensors: Mapping[str, Tensor], metadata: ModelMetadata | None = None) -> bytes:
    """Return the content of a safetensors file.

    Raises:
        FloatingPointError: With the name of a tensor that is not finite.
    """
    copies = on_cpu(tensors)
    nonfinite = first_nonfinite(copies)
    if nonfinite is not None:
        raise FloatingPointError(nonfinite)
    return safetensors.torch.save(copies, metadata.to_metadata() if metadata else None)


def read_weights(file: Path) -> tuple[dict[str, Tensor], ModelMetadata | None]:
    """Return the tensors of a safetensors file and, if it is one of ours, its metadata."""
    with _open_safetensors(file) as stored:
        metadata = ModelMetadata.from_metadata(stored.metadata() or {}, file)
        tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    return tensors, metadata


def read_metadata(file: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file, without reading its tensors."""
    with _open_safetensors(file) as stored:
        return stored.metadata() or {}


def digest(tensors: Mapping[str, Tensor], metadata: ModelMetadata, stored: str | None = None) -> str:
    """Return a short text that differs for networks that give other features.

    `stored` is the digest that a folder already holds. It is returned if it stands for this same network.
    """
    backbone = metadata.backbone.to_json()
    preprocessing = metadata.preprocessing.to_json()
    hasher = hashlib.sha256(json.dumps([backbone, preprocessing], sort_keys=True).encode())
    for content in _bytes_of_each(tensors):
        hasher.update(content)
    current = hasher.hexdigest()[:_DIGEST_LENGTH]
    if stored not in (None, current) and stored == earlier_digest(_bytes_of_each(tensors), backbone, preprocessing):
        return stored
    return current


def backbone_tensors(tensors: Mapping[str, Tensor], metadata: ModelMetadata, source: object) -> dict[str, Tensor]:
    """Return the backbone among a network's tensors, named as in timm's model. Messages name the file as `source`."""
    if metadata.kind == "video":
        raise UserError(f"{source} holds a video encoder, and no image backbone. ssl_models.load opens it.")
    if metadata.prefix is None:
        raise UserError(
            f"{source} holds a {metadata.method} network, whose encoder gives other features without its prompts "
            "or adapters. It has no plain backbone to use or export; ssl_models.load opens the whole network."
        )
    backbone = with_prefix(tensors, metadata.prefix)
    if metadata.kind == "multitask" and metadata.backbone.name in SWINS:
        backbone |= fresh_last_norm(metadata.backbone.name)
    return backbone


def with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return copies on the CPU in the contiguous layout, which safetensors needs."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def first_nonfinite(tensors: Mapping[str, Tensor]) -> str | None:
    """Return the name of the first tensor that holds a NaN or an infinity, or None."""
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def absolute_or_hub_id(location: str) -> str:
    """Return a location of weights in a form that does not depend on the working directory."""
    return location if is_hub_id(location) else str(Path(location).expanduser().absolute())


def _bytes_of_each(tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    return (tensor.cpu().numpy().tobytes() for tensor in tensors.values())


@contextmanager
def _open_safetensors(file: Path) -> Iterator[Any]:
    try:
        with path_in_utf8(file) as path, safe_open(path, "pt") as stored:
            yield stored
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{file} is not a whole safetensors file ({error}). Pickled files such as .pth are never opened here; "
            "scripts/import_checkpoint.py converts them."
        ) from None
