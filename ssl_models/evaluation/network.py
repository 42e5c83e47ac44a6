"""The network that is scored or used, with the preprocessing that its weights know."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ssl_models.errors import UserError
from ssl_models.evaluation.config import NetworkConfig
from ssl_models.nn.backbones import create_backbone
from ssl_models.nn.features import prepare_for_pooled_training
from ssl_models.nn.projector import create_projector, projector_widths
from ssl_models.preprocessing import Preprocessing
from ssl_models.weights import start
from ssl_models.weights.files import Description, digest, with_prefix
from ssl_models.weights.matching import load_matching

log = logging.getLogger(__name__)

_DEFAULT_SIZE = 224


@dataclass(frozen=True, kw_only=True)
class Network:
    backbone: Any
    width: int
    """Of the backbone's pooled features."""
    projector: nn.Module
    """The identity, unless the projector's features were asked for."""
    description: Description
    config: NetworkConfig
    """With its unset settings filled in."""

    def digest(self) -> str:
        return digest(nn.Sequential(self.backbone, self.projector).state_dict(), self.description)

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in ("weights", "backbone", "image_size", "features")}


def open_network(config: NetworkConfig) -> Network:
    if config.weights is None and config.backbone is None:
        raise UserError("Give --weights: a run's folder, a safetensors file, or a timm name such as resnet50.a1_in1k.")
    weights = None if config.weights is None else start.read_starting_weights(config.weights)
    pixels = _preprocessing(config, weights)
    spec = start.choose_backbone(config, weights, pixels.image_size, dense=False)
    backbone = create_backbone(spec)
    width = prepare_for_pooled_training(backbone, pixels.image_size)
    if weights is not None:
        load_matching(backbone, weights, pixels, whole=True)
    log.info(
        f"Network: {spec.name} {f'from {weights.location}' if weights else 'with untrained weights'}, "
        f"at {pixels.image_size} pixels."
    )
    return Network(
        backbone=backbone,
        width=width,
        projector=_projector(weights, width) if config.features == "projector" else nn.Identity(),
        description=Description(method="", backbone=spec, prefix="backbone.", preprocessing=pixels),
        config=replace(start.resolved(config, spec, weights), image_size=pixels.image_size),
    )


def _preprocessing(config: NetworkConfig, weights: start.StartingWeights | None) -> Preprocessing:
    known = weights.preprocessing if weights else None
    size = config.image_size or (known.image_size if known else _DEFAULT_SIZE)
    if known is not None and config.preprocessing is None:
        return replace(known, image_size=size)
    if weights is not None and config.preprocessing is None:
        log.warning(f"{weights.location} does not say how to prepare images, so ImageNet's way is assumed.")
    return Preprocessing.named(config.preprocessing or "imagenet", size)


def _projector(weights: start.StartingWeights | None, width: int) -> nn.Module:
    tensors: dict[str, Tensor] = with_prefix(weights.tensors, "projector.") if weights else {}
    if not (widths := projector_widths(tensors)):
        raise UserError(
            "--features projector needs the folder of a Barlow Twins or VICReg run as --weights, not its backbone/."
        )
    if widths[0] != width:
        raise UserError(
            f"The projector takes {widths[0]:,} features, and this --image-size gives {width:,}. Leave it out."
        )
    projector = create_projector(widths)
    projector.load_state_dict(tensors)
    return projector
