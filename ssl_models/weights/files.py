"""`model.safetensors`: tensors, and in its metadata how to rebuild the network."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ssl_models.backbones.building import BackboneSpec
from ssl_models.backbones.swins import SWINS, fresh_last_norm
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.digests import earlier_digest
from ssl_models.core.migrations.weights import upgrade_description
from ssl_models.core.outputs import path_in_utf8
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.weights.hub import is_hub_id
from ssl_models.weights.paths import without_folders

_NESTED_STEM = re.compile(r"\bconv1\.([01]\.[01]|2)\.(?=\w+$)")
_STEM_LAYERS = {"0.0": 0, "0.1": 1, "1.0": 3, "1.1": 4, "2": 6}
FORMAT_VERSION = 2
FILE_NAME = "model.safetensors"
TEACHER_PREFIX = "teacher_backbone."
"""In a run whose teacher is its student's moving average."""
_FOR_NO_IMAGES = Preprocessing.for_size(224)

Kind = Literal["backbone", "multitask", "video"]


def absolute_or_hub_id(location: str) -> str:
    return location if is_hub_id(location) else str(Path(location).expanduser().absolute())


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    kind: Kind = "backbone"
    """What users load: an image backbone, a multi-task network, or a video encoder."""
    method: str
    citation: str = ""
    backbone: BackboneSpec
    prefix: str | None
    """What the backbone's keys start with. None where it does not work without the rest of its network."""
    preprocessing: Preprocessing = _FOR_NO_IMAGES
    """A video encoder has none, and its `backbone` only names it."""
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that shaped the weights. A path among them is stored as its last name."""
    val_loss: float | None = None
    """Set for the weights in a run's `best/`."""
    overall: float | None = None
    """The same, for a run that keeps its highest overall score."""
    network: dict[str, Any] = field(default_factory=dict)
    """How to rebuild a multi-task network or a video encoder. Empty where the backbone is what users load."""
    data: dict[str, Any] = field(default_factory=dict)
    """The name and size of what they were trained on."""
    scores: dict[str, Mapping[str, float]] = field(default_factory=dict)
    """The monitor's "first" and "last", for the weights that a run ends with."""
    origins: list[dict[str, str]] = field(default_factory=list)
    """The trained networks that these derive from: the "role", "name", "library" and "licence" of each."""

    @property
    def tile_size(self) -> int | None:
        """The side of the tiles into which its run cut large images, if it did."""
        return self.settings.get("tile_size")

    def exported(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Those of a checkpoint that a finished run's file holds."""
        return tensors

    def usage(self, folder: Path) -> str | None:
        """Where a run's `network` is, and how to load it. A method that has one says so in a subclass."""
        return None

    def for_backbone_alone(self) -> "ModelMetadata":
        return replace(self, kind="backbone", prefix="", network={}, overall=None)

    def to_json(self) -> dict[str, Any]:
        """Return the form that weights, model cards and exports store. It names no folder of this machine."""
        parts = {"backbone": self.backbone.to_json(), "preprocessing": self.preprocessing.to_json()}
        return without_folders(asdict(self)) | parts

    def to_metadata(self) -> dict[str, str]:
        return {"format": "pt", "format_version": str(FORMAT_VERSION), "ssl_models": json.dumps(self.to_json())}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], file: Path) -> "ModelMetadata | None":
        """None for a file from elsewhere."""
        if "ssl_models" not in metadata:
            return None
        check_format_version(metadata.get("format_version"), FORMAT_VERSION, file)
        try:
            stored = upgrade_description(metadata)
            return cls(**{**stored, **stored_parts(stored)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"The metadata of {file} is damaged ({error!r}). Copy the file again.") from None


def stored_parts(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A description's "backbone" and "preprocessing", from their JSON."""
    return {
        "backbone": BackboneSpec(**stored["backbone"]),
        "preprocessing": Preprocessing.from_json(stored["preprocessing"]),
    }


def on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies in the plain layout, which safetensors needs."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def serialize(tensors: Mapping[str, Tensor], description: ModelMetadata | None = None) -> bytes:
    """Raises `FloatingPointError`, with the tensor's name, rather than store a value that is not finite."""
    copies = on_cpu(tensors)
    for name, tensor in copies.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(name)
    return safetensors.torch.save(copies, description.to_metadata() if description else None)


def digest(tensors: Mapping[str, Tensor], description: ModelMetadata, stored: str | None = None) -> str:
    """Return a short text that differs for networks that give other features.

    `stored` is the digest that a folder already holds. It is returned if it stands for this same network.
    """
    backbone = description.backbone.to_json()
    preprocessing = description.preprocessing.to_json()
    found = hashlib.sha256(json.dumps([backbone, preprocessing], sort_keys=True).encode())
    for content in _contents(tensors):
        found.update(content)
    current = found.hexdigest()[:16]
    if stored not in (None, current) and stored == earlier_digest(_contents(tensors), backbone, preprocessing):
        return stored
    return current


def _contents(tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    return (tensor.cpu().numpy().tobytes() for tensor in tensors.values())


def read_weights(file: Path) -> tuple[dict[str, Tensor], ModelMetadata | None]:
    with _opened(file) as stored:
        description = ModelMetadata.from_metadata(stored.metadata() or {}, file)
        return {name: stored.get_tensor(name) for name in stored.keys()}, description  # noqa: SIM118


def read_metadata(file: Path) -> dict[str, str]:
    with _opened(file) as stored:
        return stored.metadata() or {}


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with path_in_utf8(file) as path, safe_open(path, "pt") as stored:
            yield stored
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{file} is not a whole safetensors file ({error}). Pickled files such as .pth are never opened here; "
            "scripts/import_checkpoint.py converts them."
        ) from None


def backbone_tensors(tensors: Mapping[str, Tensor], description: ModelMetadata, source: object) -> dict[str, Tensor]:
    """Named as in timm's model."""
    if description.kind == "video":
        raise UserError(f"{source} holds a video encoder, and no image backbone. ssl_models.load opens it.")
    if description.prefix is None:
        raise UserError(
            f"{source} holds a {description.method} network, whose encoder gives other features without its prompts "
            "or adapters. It has no plain backbone to use or export; ssl_models.load opens the whole network."
        )
    own, name = with_prefix(tensors, description.prefix), description.backbone.name
    return own | fresh_last_norm(name) if description.kind == "multitask" and name in SWINS else own


def unwrapped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Named without what DDP and torch.compile add, and with timm's flat stem for the nested one of CLoVE's authors."""
    found = {".".join(p for p in name.split(".") if p not in ("module", "_orig_mod")): x for name, x in tensors.items()}
    if not any(re.search(r"\bconv1\.1\.0\.weight$", name) for name in found):
        return found
    return {_NESTED_STEM.sub(lambda x: f"conv1.{_STEM_LAYERS[x[1]]}.", name): x for name, x in found.items()}


def with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors below `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
