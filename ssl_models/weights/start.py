"""Any weights that a user names, and the backbone that they go into."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import timm
import torch
from timm.models import adapt_input_conv, get_arch_pretrained_cfgs
from torch import Tensor, nn

from ssl_models.backbones.building import (
    DENSE_CELLS,
    VGGFACE2,
    BackboneSpec,
    channels_of,
    check_stride,
    create_backbone,
    first_convolution,
    fit_size,
    fit_stride,
    has_small_stem,
    name_of,
    reverse_colour_order,
)
from ssl_models.backbones.swins import merged_at_start, with_fitted_windows
from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.outputs import kinds_in
from ssl_models.core.preprocessing import Preprocessing, PreprocessingName
from ssl_models.core.settings.training import BackboneConfig
from ssl_models.weights.exported import read_stored
from ssl_models.weights.files import ModelMetadata, absolute_or_hub_id, backbone_tensors, unwrapped, with_prefix
from ssl_models.weights.folders import find_weights, is_timm_config, read_config, read_licence
from ssl_models.weights.from_timm import timm_preprocessing, timm_spec
from ssl_models.weights.loading import with_fitted_positions
from ssl_models.weights.matching import best_prefix, inside_backbone, is_derived, refuse_misfit, resized_kernel
from ssl_models.weights.names import from_dinov2, is_from_dinov2
from ssl_models.weights.pickles import read_numpy_pickle

log = logging.getLogger(__name__)

C = TypeVar("C", bound=BackboneConfig)

DEFAULT_BACKBONE = "resnet18"
_POOLED_CELLS = 2


@dataclass(frozen=True, kw_only=True)
class StartingWeights:
    location: str
    """Absolute, or a timm name or Hub id."""
    tensors: dict[str, Tensor]
    description: ModelMetadata | None = None
    backbone: BackboneSpec | None = None
    """None where the weights do not say."""
    preprocessing: Preprocessing | None = None
    licence: str | None = None

    def origins(self, role: str) -> list[dict[str, str]]:
        """For the `ModelMetadata` of what is made from them: these weights, and those that they derive from."""
        known = self.description
        library = "timm" if known is None else "transformers" if "model_type" in known.settings else "ssl_models"
        name = Path(self.location).name if Path(self.location).is_absolute() else self.location
        own = {"role": role, "name": name, "library": library if self.backbone else "unknown"}
        earlier = [{**x, "role": f"{x['role']} of {name}"} for x in (known.origins if known else [])]
        return [{**own, "licence": self.licence or "not stated"}, *earlier]


def read_starting_weights(location: str) -> StartingWeights:
    """A run, an export, a file, a timm name, or a folder or Hub id in timm's or transformers' format."""
    path = Path(location).expanduser()
    if not path.exists() and "/" not in location and not location.endswith((".safetensors", ".pt", ".pth", ".pkl")):
        return _from_timm(location)
    if path.suffix.lower() == ".pkl" and "an export" not in kinds_in(path.parent):
        file, tensors, description = path, read_numpy_pickle(find_weights(location)), None
    else:
        file, tensors, description = read_stored(location)
    licence = read_licence(location, file)
    return replace(_identified(absolute_or_hub_id(location), file, tensors, description), licence=licence)


def _identified(
    location: str, file: Path, tensors: dict[str, Tensor], description: ModelMetadata | None
) -> StartingWeights:
    """Return the weights with the network and preprocessing that they, or a timm config beside them, tell of."""
    weights = StartingWeights(location=location, tensors=tensors, description=description)
    if description:
        return replace(weights, backbone=description.backbone, preprocessing=description.preprocessing)
    if has_vggface2_classifier(tensors):
        return replace(
            weights, backbone=BackboneSpec(name=VGGFACE2), preprocessing=Preprocessing.named("vggface2", 224)
        )
    config = read_config(file)
    if not is_timm_config(config):
        return weights
    try:
        spec = timm_spec(config, _with_timm_names(tensors), location)
        preprocessing = timm_preprocessing(config.get("pretrained_cfg", config))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The config.json beside {file} is not as timm writes it ({error!r}). Copy it again.") from None
    return replace(weights, backbone=spec, preprocessing=preprocessing)


def read_described(location: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], ModelMetadata]:
    """The same, of weights that say which network they hold."""
    is_timm_name = isinstance(location, str) and not Path(location).exists() and timm.is_model(location)
    file, tensors, description = (Path(location), {}, None) if is_timm_name else read_stored(location)
    if description is not None:
        return file, tensors, description
    with torch.random.fork_rng(devices=[]):  # Building draws first weights; the caller's generator stays as it was.
        weights = _from_timm(str(location)) if is_timm_name else _identified(str(file), file, tensors, None)
        return file, *_as_backbone(weights)


def _as_backbone(weights: StartingWeights) -> tuple[dict[str, Tensor], ModelMetadata]:
    if weights.backbone is None or weights.preprocessing is None:
        raise UserError(
            f"{weights.location} does not say which network it holds, as the weights of ssl_models, timm and "
            "transformers do."
        )
    spec = fit_size(weights.backbone, weights.preprocessing.image_size)
    backbone = create_backbone(spec)
    load_matching(backbone, weights, weights.preprocessing, whole=True)
    return backbone.state_dict(), ModelMetadata(
        method="", backbone=spec, prefix="", preprocessing=weights.preprocessing
    )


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
    if not hasattr(model, "pretrained_cfg"):  # Such a module may ignore `pretrained`, and keep its random weights.
        raise UserError(f"timm knows no trained weights for --weights {name}. Give their file, with --backbone {name}.")
    return StartingWeights(
        location=name,
        tensors=model.state_dict(),
        backbone=BackboneSpec(name=name.partition(".")[0]),
        preprocessing=timm_preprocessing(model.pretrained_cfg),
        licence=model.pretrained_cfg.get("license"),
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
        arguments=known.arguments if config.backbone in (None, known.name) else "",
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
    """Unless a `name` is given, trained weights keep the mean and standard deviation that they know."""
    known = weights.preprocessing if weights else None
    if name is None and known is not None and known.face_name is None:
        return Preprocessing.for_size(image_size).with_pixels_of(known)
    return Preprocessing.named(name or (known and known.face_name) or "imagenet", image_size)


def refuse_unknown_normalisation(weights: StartingWeights, spec: BackboneSpec, flags: str) -> None:
    """Refuse a file that says nothing of its images, unless all published weights of its network take ImageNet's.

    `flags` names the ways to say it.
    """
    published = get_arch_pretrained_cfgs(spec.name).values()
    ways = {(tuple(config.mean), tuple(config.std)) for config in published}
    if weights.preprocessing is None and ways - {(Preprocessing.mean, Preprocessing.std)}:
        known = "; ".join(
            f"--mean {' '.join(map(str, mean))} --std {' '.join(map(str, std))}" for mean, std in sorted(ways)
        )
        raise UserError(
            f"{weights.location} does not say how its images were normalised, and not all weights of {spec.name} take "
            f"ImageNet's way. Give {flags}. The published ones take: {known}."
        )


def load_matching(backbone: Any, weights: StartingWeights, preprocessing: Preprocessing, whole: bool = False) -> None:
    """Load all of a backbone, under whichever prefix it lies. Weights that have more or less of one are refused.

    Args:
        backbone: Any network from `create_backbone`.
        weights: They are fitted to its image size and channels.
        preprocessing: How its images will be prepared.
        whole: The network is used as it is, and not trained, so it cannot take another stem.
    """
    wanted = backbone.state_dict()
    offered = offered_backbone(weights, backbone)
    offered = with_fitted_windows(with_fitted_positions(offered, backbone, weights.description), wanted)
    offered = with_fitted_channels(offered, wanted, weights, channels_of(backbone))
    if not whole:
        offered = _with_fitted_stem(offered, backbone, weights)
    refuse_misfit(offered, wanted, weights.location, name_of(backbone))
    backbone.load_state_dict(offered, strict=False)  # A file may lack BatchNorm's counters.
    # VGGFace2's BGR order is folded into the first convolution of our own files, and of no others.
    folded = weights.description is not None and weights.description.preprocessing.face_name == "vggface2"
    if folded != (preprocessing.face_name == "vggface2"):
        reverse_colour_order(backbone)
    if not whole:
        count = sum(not is_derived(name) for name in wanted)
        log.info(f"Starting from {weights.location}: all of the backbone's {count} tensors matched.")


def offered_backbone(weights: StartingWeights, backbone: nn.Module) -> dict[str, Tensor]:
    """Return all of the backbone that the weights hold, with timm's names, whether or not it fits `backbone`."""
    tensors = unwrapped(weights.tensors)
    if weights.description:
        tensors = backbone_tensors(tensors, weights.description, weights.location)
    else:
        tensors = _with_timm_names(with_prefix(tensors, best_prefix(backbone.state_dict(), tensors)))
    return inside_backbone(tensors, backbone, may_hold_heads=weights.backbone is None)


def _with_timm_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """timm converts the files of DINOv2's and Swin's authors as it loads them, and so do we."""
    return from_dinov2(tensors) if is_from_dinov2(tensors) else merged_at_start(tensors)


def _with_fitted_stem(offered: dict[str, Tensor], backbone: Any, weights: StartingWeights) -> dict[str, Tensor]:
    """Resize the first kernels where --small-stem differs from that of the weights."""
    had_small_stem = weights.backbone is not None and weights.backbone.small_stem
    if has_small_stem(backbone) == had_small_stem:
        return offered
    layer, convolution = first_convolution(backbone)
    kernel = offered.get(f"{layer}.weight")
    if kernel is None or kernel.ndim != 4 or kernel.shape == convolution.weight.shape:
        return offered
    return {**offered, f"{layer}.weight": resized_kernel(kernel, convolution.kernel_size[0])}


def with_fitted_channels(
    offered: Mapping[str, Tensor], own: Mapping[str, Tensor], weights: StartingWeights, channels: int
) -> dict[str, Tensor]:
    """As timm does: RGB kernels are summed for one channel, and otherwise repeated and scaled by 3 / channels."""
    known = weights.backbone.channels if weights.backbone else 3
    if known not in (3, channels):
        raise UserError(
            f"--weights {weights.location} take {known} channel(s), and the input has {channels}. Give --bands."
        )
    return {
        name: adapt_input_conv(channels, x)
        if name in own and x.ndim == own[name].ndim == 4 and x.shape[1] == 3 != channels == own[name].shape[1]
        else x
        for name, x in offered.items()
    }


def load_if_whole(module: nn.Module, weights: StartingWeights, prefix: str) -> bool:
    """Load a head from one of our runs, if all of it fits."""
    offered, own = with_prefix(weights.tensors, prefix), module.state_dict()
    fits = {name: x.shape for name, x in offered.items()} == {name: x.shape for name, x in own.items()}
    if fits:
        module.load_state_dict(offered)
    return fits
