"""What the readers of other programs' checkpoints share. Each method keeps its readers in its folder."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ssl_models.backbones.building import check_stride, create_backbone
from ssl_models.backbones.spec import STOCK_STRIDE, BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.names import unwrapped

log = logging.getLogger(__name__)

_DEPTHS = (50, 18, 34, 101, 152)
_RESNETS = (
    *(f"resnet{depth}" for depth in _DEPTHS),
    *(f"resnet{depth}d" for depth in _DEPTHS),
    "resnet50x2",
    "resnext50_32x4d",
    "resnext101_32x8d",
    "resnext152_32x8d",
    "wide_resnet50_2",
    "wide_resnet101_2",
)
"""The backbones that `find_resnet` tries, the most common first."""
_DILATED_STRIDE = 16
_CLASSIFIER = re.compile(r"((teacher_)?backbone\.)?fc\.")


class Mismatch(Exception):
    """A file has a format's telling keys, but is not whole. The message says where."""


@dataclass(frozen=True)
class Imported:
    """A network with the weights of another program's checkpoint."""

    model: nn.Module
    metadata: ModelMetadata
    dilated_forms: Mapping[str, str] = field(default_factory=dict)
    """By a backbone's name, the name of the form that this program gives it at stride 16."""


@dataclass(frozen=True)
class Reader:
    """How to recognise and read one kind of checkpoint."""

    kind: str
    """What messages call such a file."""
    matches: Callable[[Mapping[str, Tensor]], bool]
    """Looks at a few keys. No file may match two readers."""
    read: Callable[[Mapping[str, Tensor]], Imported]
    """Builds the network and loads it, or raises `Mismatch`."""


def recognise(tensors: Mapping[str, Tensor], readers: Sequence[Reader], file: Path) -> tuple[str, Imported]:
    """Return the kind of checkpoint that `file` is, and the network that its `tensors` hold."""
    tensors = unwrapped(tensors)
    reader = next((reader for reader in readers if reader.matches(tensors)), None)
    if reader is None:
        kinds = "; ".join(reader.kind for reader in readers)
        content = f"Its keys begin with {', '.join(list(tensors)[:3])}" if tensors else "It holds no named tensors"
        raise UserError(f"{file} is none of these: {kinds}. {content}.")
    try:
        return reader.kind, reader.read(tensors)
    except Mismatch as error:
        raise UserError(f"{file} looks like {reader.kind}, but {error}. Nothing was written.") from None


def at_trained_stride(imported: Imported, arguments: Mapping[str, str], output_stride: int | None) -> BackboneSpec:
    """Return the imported ResNet at the stride that it was trained with, which no shape shows.

    That is `output_stride` if the user gave one. Otherwise the `arguments` in the checkpoint may name a dilated form.
    """
    spec = imported.metadata.backbone
    if output_stride is None:
        was_dilated = arguments.get("arch") in imported.dilated_forms.values()
        output_stride = _DILATED_STRIDE if was_dilated else STOCK_STRIDE
    if output_stride == _DILATED_STRIDE:
        spec = replace(spec, name=imported.dilated_forms.get(spec.name, spec.name))
    spec = replace(spec, output_stride=output_stride)
    check_stride(spec)
    return spec


def find_resnet(tensors: Mapping[str, Tensor]) -> BackboneSpec:
    """Return the ResNet that has exactly these keys and shapes, apart from a classifier."""
    offered = _shapes(_without_classifier(tensors))
    for name in _RESNETS:
        spec = BackboneSpec(name=name)
        with torch.device("meta"):
            candidate = create_backbone(spec)
        if _shapes(candidate.state_dict()) == offered:
            return spec
    raise Mismatch("its backbone is no whole ResNet of a known depth and width")


def load_exactly(model: nn.Module, tensors: Mapping[str, Tensor], allow_spare: bool = True) -> None:
    """Load every tensor of `model`. Only BatchNorm's counters may be missing.

    With `allow_spare`, the file may also hold a classifier, and parts that `model` lacks altogether. A spare tensor
    inside one of its parts is always a mismatch, since that part would give other outputs without it.
    """
    if allow_spare:
        tensors = _without_classifier(tensors)
    offered = _shapes(tensors)
    wanted = _shapes(model.state_dict())
    for name, shape in wanted.items():
        if name not in offered:
            raise Mismatch(f"the tensor for {name} is missing")
        if offered[name] != shape:
            raise Mismatch(f"the tensor for {name} has the shape {offered[name]} and not {shape}")
        if not tensors[name].float().isfinite().all():
            raise Mismatch(f"the tensor for {name} is not finite")
    spare = sorted(offered.keys() - wanted.keys())
    refused = [name for name in spare if not allow_spare or hasattr(model, name.partition(".")[0])]
    if refused:
        raise Mismatch(f"{len(refused)} tensor(s) are no part of that network, such as {refused[0]}")
    if spare:
        log.info(f"{len(spare)} tensor(s) lie outside that network, and are left out: {', '.join(spare[:8])}")
    model.load_state_dict(tensors, strict=False)


def _without_classifier(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not _CLASSIFIER.match(name)}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Return each tensor's shape, leaving out BatchNorm's counters, which older files lack."""
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if not name.endswith("num_batches_tracked")}
