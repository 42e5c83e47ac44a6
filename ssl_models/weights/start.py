"""The backbone that a run starts with: `--backbone`, and the tensors of `--weights`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import timm
from torch import Tensor

from ssl_models.config.shared import BackboneConfig
from ssl_models.errors import UserError, did_you_mean
from ssl_models.nn.backbones import (
    DENSE_CELLS,
    VGGFACE2,
    BackboneSpec,
    check_stride,
    fit_size,
    fit_stride,
)
from ssl_models.preprocessing import Preprocessing, PreprocessingName
from ssl_models.weights.files import Description, find_weights, read_weights
from ssl_models.weights.hub import absolute_or_hub_id
from ssl_models.weights.numpy_pickle import read_numpy_pickle

C = TypeVar("C", bound=BackboneConfig)

DEFAULT_BACKBONE = "resnet18"
_POOLED_CELLS = 2


@dataclass(frozen=True, kw_only=True)
class StartingWeights:
    location: str
    """Absolute, or a timm name or Hub id."""
    tensors: dict[str, Tensor]
    description: Description | None = None
    backbone: BackboneSpec | None = None
    """None where the weights do not say."""
    preprocessing: Preprocessing | None = None


def read_starting_weights(location: str) -> StartingWeights:
    path = Path(location).expanduser()
    if not path.exists() and "/" not in location and not location.endswith((".safetensors", ".pt", ".pth", ".pkl")):
        return _from_timm(location)
    file, location = find_weights(location), absolute_or_hub_id(location)
    tensors, description = (read_numpy_pickle(file), None) if file.suffix.lower() == ".pkl" else read_weights(file)
    weights = StartingWeights(location=location, tensors=tensors, description=description)
    if description:
        return replace(weights, backbone=description.backbone, preprocessing=description.preprocessing)
    if has_vggface2_classifier(tensors):
        return replace(
            weights, backbone=BackboneSpec(name=VGGFACE2), preprocessing=Preprocessing.named("vggface2", 224)
        )
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
        spec = BackboneSpec(
            name=config["architecture"], output_stride=config.get("model_args", {}).get("output_stride")
        )
        return replace(weights, backbone=spec, preprocessing=_timm_preprocessing(config["pretrained_cfg"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return weights  # Not a timm folder.


def has_vggface2_classifier(tensors: Mapping[str, Tensor]) -> bool:
    """Only its 8,631 identities tell VGGFace2's ResNet-50 from torchvision's."""
    return "fc.weight" in tensors and tensors["fc.weight"].shape == (8631, 2048)


def _from_timm(name: str) -> StartingWeights:
    if not timm.is_model(name):
        raise UserError(
            f"--weights is {name!r}, which is neither a file, a folder nor a timm name."
            f"{did_you_mean(name, timm.list_pretrained() if '.' in name else timm.list_models())}"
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
        preprocessing=_timm_preprocessing(model.pretrained_cfg),
    )


def _timm_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    return Preprocessing(
        image_size=config.get("input_size", [224])[-1],
        crop_share=min(config.get("crop_pct", 0.875), 1),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation="bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        crop_mode="squash" if config.get("crop_mode") == "squash" else "center",
    )


def choose_backbone(
    config: BackboneConfig, weights: StartingWeights | None, image_size: int, dense: bool = True
) -> BackboneSpec:
    """A `dense` method lowers an unset stride for small images. Others keep that of the weights, if there are any."""
    known = weights.backbone if weights and weights.backbone else BackboneSpec(name=DEFAULT_BACKBONE)
    spec = BackboneSpec(
        name=config.backbone or known.name,
        small_stem=known.small_stem if config.small_stem is None else config.small_stem,
        output_stride=config.output_stride,
    )
    if weights and weights.backbone and (spec.name == VGGFACE2) != (known.name == VGGFACE2):
        raise UserError(
            f"--weights {weights.location} are for {known.name}, and would give wrong features in {spec.name}. "
            f"Use --backbone {known.name}."
        )
    spec = fit_size(spec, image_size)
    if spec.output_stride is not None:
        check_stride(spec)
        return spec
    if dense or weights is None:
        return fit_stride(spec, image_size, DENSE_CELLS if dense else _POOLED_CELLS)
    return replace(spec, output_stride=known.output_stride if spec.small_stem == known.small_stem else None)


def resolved(config: C, spec: BackboneSpec, weights: StartingWeights | None) -> C:
    """The settings that give `spec` again."""
    location = weights.location if weights else None
    return replace(
        config, backbone=spec.name, weights=location, small_stem=spec.small_stem, output_stride=spec.output_stride
    )


def choose_preprocessing(
    weights: StartingWeights | None, image_size: int, name: PreprocessingName | None = None
) -> Preprocessing:
    """Unless a `name` is given, trained weights keep the mean and deviation that they know."""
    known = weights.preprocessing if weights else None
    if name is None and known is not None and known.face_name is None:
        return replace(Preprocessing.for_size(image_size), mean=known.mean, std=known.std)
    return Preprocessing.named(name or (known and known.face_name) or "imagenet", image_size)
