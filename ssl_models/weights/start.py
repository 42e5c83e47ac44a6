"""The backbone that a run starts with: `--backbone`, and the tensors of `--weights`."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn

from ssl_models.config.shared import BackboneConfig
from ssl_models.errors import UserError, did_you_mean
from ssl_models.nn.backbones import BackboneSpec, check_stride, fit_stride
from ssl_models.preprocessing import Preprocessing
from ssl_models.weights.files import Description, find_weights, read_weights, with_prefix

log = logging.getLogger(__name__)

DEFAULT_BACKBONE = "resnet18"
_LEAST_MATCH = 0.9
_WRAPPERS = ("module", "_orig_mod")


@dataclass(frozen=True, kw_only=True)
class StartingWeights:
    location: str
    """Absolute, or a timm name."""
    tensors: dict[str, Tensor]
    description: Description | None = None
    backbone: BackboneSpec | None = None
    """None where the weights do not say."""
    mean_and_std: tuple[Any, Any] | None = None


def read_starting_weights(location: str) -> StartingWeights:
    path = Path(location).expanduser()
    if not path.exists() and "/" not in location and not location.endswith((".safetensors", ".pt", ".pth")):
        return _from_timm(location)
    file = find_weights(path)
    tensors, description = read_weights(file)
    weights = StartingWeights(location=str(path.absolute()), tensors=tensors, description=description)
    if description:
        pixels = description.preprocessing
        return replace(weights, backbone=description.backbone, mean_and_std=(pixels.mean, pixels.std))
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
        known = config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"]
        return replace(weights, backbone=BackboneSpec(name=config["architecture"]), mean_and_std=known)
    except (OSError, ValueError, KeyError, TypeError):
        return weights  # Not a timm folder.


def _from_timm(name: str) -> StartingWeights:
    if not timm.is_model(name):
        raise UserError(
            f"--weights is {name!r}, which is neither a file, a folder nor a timm name."
            f"{did_you_mean(name, timm.list_pretrained())}"
        )
    try:
        model = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # timm and the Hub's client share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not get --weights {name}: {cause}\nCheck the name and the network.") from error
    return StartingWeights(
        location=name,
        tensors=model.state_dict(),
        backbone=BackboneSpec(name=name.partition(".")[0]),
        mean_and_std=(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
    )


def choose_backbone(config: BackboneConfig, weights: StartingWeights | None, image_size: int) -> BackboneSpec:
    known = weights.backbone if weights and weights.backbone else BackboneSpec(name=DEFAULT_BACKBONE)
    spec = BackboneSpec(
        name=config.backbone or known.name,
        small_stem=known.small_stem if config.small_stem is None else config.small_stem,
        output_stride=config.output_stride,
    )
    if spec.output_stride is None:
        return fit_stride(spec, image_size)
    check_stride(spec)
    return spec


def choose_preprocessing(weights: StartingWeights | None, image_size: int) -> Preprocessing:
    """Trained weights keep the mean and deviation that they know."""
    preprocessing = Preprocessing.for_size(image_size)
    if weights and weights.mean_and_std:
        return replace(preprocessing, mean=tuple(weights.mean_and_std[0]), std=tuple(weights.mean_and_std[1]))
    return preprocessing


def load_matching(backbone: Any, weights: StartingWeights) -> None:
    """Copy the tensors that fit, under whichever prefix they lie, and say what did not."""
    own = {name: x for name, x in backbone.state_dict().items() if not name.endswith("num_batches_tracked")}
    tensors = {".".join(p for p in name.split(".") if p not in _WRAPPERS): x for name, x in weights.tensors.items()}
    offered = with_prefix(tensors, weights.description.prefix if weights.description else _best_prefix(own, tensors))
    matched = {name: x for name, x in offered.items() if name in own and x.shape == own[name].shape}
    # Left-over layers of the backbone's own stages mean a deeper network; a classifier or projector does not.
    stages = {name.partition(".")[0] for name in own} - {"head"}
    spare = {name: x for name, x in offered.items() if name not in own and name.partition(".")[0] in stages}
    share = _numbers(matched) / (_numbers(own) + _numbers(spare))
    if share < _LEAST_MATCH:
        raise UserError(
            f"--weights {weights.location} does not fit --backbone {backbone.pretrained_cfg['architecture']}: "
            f"{len(matched)} of {len(own)} tensors match, {share:.0%} of the two networks' numbers. "
            "Name the backbone that the weights came from."
        )
    if bad := next((name for name, x in matched.items() if not x.isfinite().all()), None):
        raise UserError(f"--weights {weights.location} holds values that are not finite, in {bad}. Use other weights.")
    backbone.load_state_dict(matched, strict=False)
    log.info(f"Starting from {weights.location}: {len(matched)} of the backbone's {len(own)} tensors matched.")
    if fresh := [name for name in own if name not in matched]:
        log.warning(f"These start from random values: {', '.join(fresh[:8])}{', ...' if len(fresh) > 8 else ''}")


def load_if_whole(module: nn.Module, weights: StartingWeights, prefix: str) -> bool:
    """Load a head from one of our runs, if all of it fits."""
    offered, own = with_prefix(weights.tensors, prefix), module.state_dict()
    fits = {name: x.shape for name, x in offered.items()} == {name: x.shape for name, x in own.items()}
    if fits:
        module.load_state_dict(offered)
    return fits


def _best_prefix(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str:
    """The prefix under which most fits. Of a student and its teacher, the student has the shorter."""
    votes: Counter[str] = Counter({"": 0})
    for name, tensor in tensors.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[start:] in own and own[name[start:]].shape == tensor.shape:
                votes[name[:start]] += tensor.numel()
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _numbers(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())
