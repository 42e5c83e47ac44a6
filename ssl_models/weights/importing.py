"""What the readers of other programs' checkpoints share. Each method keeps its own in its folder."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from ssl_models.backbones.building import BackboneSpec, create_backbone
from ssl_models.core.errors import UserError
from ssl_models.weights.files import ModelMetadata, unwrapped

log = logging.getLogger(__name__)

_RESNETS = (
    *(f"resnet{depth}{form}" for form in ("", "d") for depth in (50, 18, 34, 101, 152)),
    *("resnet50x2", "resnext50_32x4d", "resnext101_32x8d", "resnext152_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
)
_CLASSIFIER = re.compile(r"((teacher_)?backbone\.)?fc\.")


class Mismatch(Exception):
    """A file has a format's telling keys, but is not whole. The message says where."""


@dataclass(frozen=True)
class Imported:
    model: nn.Module
    description: ModelMetadata
    dilated_forms: Mapping[str, str] = field(default_factory=dict)
    """For a backbone, its program's own form at stride 16."""


@dataclass(frozen=True)
class Reader:
    kind: str
    matches: Callable[[Mapping[str, Tensor]], bool]
    """Looks at a few keys. No file may match two readers."""
    read: Callable[[Mapping[str, Tensor]], Imported]


def recognise(tensors: Mapping[str, Tensor], readers: Sequence[Reader], file: Path) -> tuple[str, Imported]:
    tensors = unwrapped(tensors)
    reader = next((reader for reader in readers if reader.matches(tensors)), None)
    if reader is None:
        found = f"Its keys begin with {', '.join(list(tensors)[:3])}" if tensors else "It holds no named tensors"
        raise UserError(f"{file} is none of these: {'; '.join(reader.kind for reader in readers)}. {found}.")
    try:
        return reader.kind, reader.read(tensors)
    except Mismatch as error:
        raise UserError(f"{file} looks like {reader.kind}, but {error}. Nothing was written.") from None


def find_resnet(tensors: Mapping[str, Tensor]) -> BackboneSpec:
    """The form whose keys and shapes these are, a classifier apart."""
    found = _shapes(without_classifier(tensors))
    for name in _RESNETS:
        with torch.device("meta"):
            if _shapes(create_backbone(spec := BackboneSpec(name=name)).state_dict()) == found:
                return spec
    raise Mismatch("its backbone is no whole ResNet of a known depth and width")


def without_classifier(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not _CLASSIFIER.match(name)}


def load_exactly(model: nn.Module, tensors: Mapping[str, Tensor], allow_spare: bool = True) -> None:
    """Load every tensor of `model`. Only BatchNorm's counters may be missing.

    With `allow_spare`, the file may also hold a classifier, and parts that `model` lacks altogether. A spare tensor
    inside one of its parts is always a mismatch, since that part would give other outputs without it.
    """
    if allow_spare:
        tensors = without_classifier(tensors)
    offered = _shapes(tensors)
    wanted = _shapes(model.state_dict())
    for name, shape in wanted.items():
        if offered.get(name) != shape:
            found = f"has the shape {offered[name]} and not {shape}" if name in offered else "is missing"
            raise Mismatch(f"the tensor for {name} {found}")
        if not tensors[name].float().isfinite().all():
            raise Mismatch(f"the tensor for {name} is not finite")
    spare = sorted(offered.keys() - wanted.keys())
    refused = [name for name in spare if not allow_spare or hasattr(model, name.partition(".")[0])]
    if refused:
        raise Mismatch(f"{len(refused)} tensor(s) are no part of that network, such as {refused[0]}")
    if spare:
        log.info(f"{len(spare)} tensor(s) lie outside that network, and are left out: {', '.join(spare[:8])}")
    model.load_state_dict(tensors, strict=False)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in tensors.items() if not name.endswith("num_batches_tracked")}
