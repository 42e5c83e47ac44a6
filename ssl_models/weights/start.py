"""Starting from any weights that a user names: read them, choose their backbone and preprocessing, and load them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TypeVar

import timm
import torch
from timm.models import get_arch_pretrained_cfgs
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import DENSE_CELLS, check_stride, create_backbone, fit_size, fit_stride
from ssl_models.backbones.spec import VGGFACE2, BackboneSpec
from ssl_models.backbones.stems import reverse_colour_order
from ssl_models.backbones.swins import with_fitted_windows, with_timm_patch_merging
from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.lent import MODULE_PREFIX, borrow
from ssl_models.core.preprocessing import DEFAULT_IMAGE_SIZE, Preprocessing, PreprocessingName, ValueMap
from ssl_models.core.records import kinds_in
from ssl_models.core.settings.training import BackboneConfig
from ssl_models.weights.exported import StoredWeights, read_stored
from ssl_models.weights.files import ModelMetadata, absolute_or_hub_id, backbone_tensors, with_prefix
from ssl_models.weights.fitting import with_fitted_positions, with_fitted_rgb_kernels, with_fitted_stem
from ssl_models.weights.folders import find_weights, is_timm_config, read_config, read_licence
from ssl_models.weights.from_timm import timm_preprocessing, timm_spec
from ssl_models.weights.hub import FILE_ENDINGS
from ssl_models.weights.loading import antialiases_positions
from ssl_models.weights.matching import best_prefix, inside_backbone, is_derived, refuse_misfit
from ssl_models.weights.names import from_dinov2, is_from_dinov2, unwrapped
from ssl_models.weights.pickles import read_numpy_pickle

log = logging.getLogger(__name__)

C = TypeVar("C", bound=BackboneConfig)

DEFAULT_BACKBONE = "resnet18"
_POOLED_CELLS = 2
"""The cells along a side of the last map that an unset stride leaves for a method that pools it."""
_VGGFACE2_CLASSIFIER = (8631, 2048)


@dataclass(frozen=True, kw_only=True)
class StartingWeights:
    """Trained tensors, and what their source says about them."""

    location: str
    """An absolute path, a timm name or a Hub id."""
    tensors: dict[str, Tensor]
    metadata: ModelMetadata | None = None
    """Set for our own weights, and for transformers'."""
    backbone: BackboneSpec | None = None
    """None where the weights do not say which network they hold."""
    preprocessing: Preprocessing | None = None
    """None where the weights do not say how their images were prepared."""
    licence: str | None = None

    def origins(self, role: str) -> list[dict[str, str]]:
        """Return the `origins` of a network that uses these weights in `role`: they, and those they derive from."""
        name = Path(self.location).name if Path(self.location).is_absolute() else self.location
        origins = [{"role": role, "name": name, "library": self._library(), "licence": self.licence or "not stated"}]
        if self.metadata is not None:
            origins += [{**earlier, "role": f"{earlier['role']} of {name}"} for earlier in self.metadata.origins]
        return origins

    def _library(self) -> str:
        if self.backbone is None or self.backbone.is_module:
            return "unknown"
        if self.metadata is None:
            return "timm"
        return "transformers" if "model_type" in self.metadata.settings else "ssl_models"


def read_starting_weights(location: str) -> StartingWeights:
    """Read a run, an export, a file, a timm name, or a folder or Hub id in timm's or transformers' format."""
    if location.startswith(MODULE_PREFIX):
        return _of_module(location)
    path = Path(location).expanduser()
    if not path.exists() and "/" not in location and not location.endswith(FILE_ENDINGS):
        return _fetch_from_timm(location)
    if path.suffix.lower() == ".pkl" and "an export" not in kinds_in(path.parent):
        stored = StoredWeights(path, read_numpy_pickle(find_weights(location)), metadata=None)
    else:
        stored = read_stored(location)
    licence = read_licence(location, stored.file)
    return replace(_identify(stored, absolute_or_hub_id(location)), licence=licence)


def read_described(location: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], ModelMetadata]:
    """Return the file, the tensors and the metadata of any weights that say which network they hold."""
    if isinstance(location, str) and not Path(location).exists() and timm.is_model(location):
        with torch.random.fork_rng(devices=[]):  # Building draws first weights; the caller's generator is kept.
            return Path(location), *_as_plain_backbone(_fetch_from_timm(location))
    stored = read_stored(location)
    if stored.metadata is not None:
        return stored.file, stored.tensors, stored.metadata
    with torch.random.fork_rng(devices=[]):
        return stored.file, *_as_plain_backbone(_identify(stored, str(stored.file)))


def has_vggface2_classifier(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether they classify VGGFace2's 8,631 identities. Nothing else tells its ResNet from torchvision's."""
    return "fc.weight" in tensors and tensors["fc.weight"].shape == _VGGFACE2_CLASSIFIER


def _identify(stored: StoredWeights, location: str) -> StartingWeights:
    """Return the weights with the network and preprocessing that they, or a timm config beside them, tell of."""
    file, tensors, metadata = stored
    weights = StartingWeights(location=location, tensors=tensors, metadata=metadata)
    if metadata is not None:
        return replace(weights, backbone=metadata.backbone, preprocessing=metadata.backbone_preprocessing)
    if has_vggface2_classifier(tensors):
        preprocessing = Preprocessing.named("vggface2", 224)
        return replace(weights, backbone=BackboneSpec(name=VGGFACE2), preprocessing=preprocessing)
    config = read_config(file)
    if not is_timm_config(config):
        return weights
    try:
        spec = timm_spec(config, _with_timm_names(tensors), location)
        preprocessing = timm_preprocessing(config.get("pretrained_cfg", config))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The config.json beside {file} is not as timm writes it ({error!r}). Copy it again.") from None
    return replace(weights, backbone=spec, preprocessing=preprocessing)


def _of_module(name: str) -> StartingWeights:
    """Return the weights of a lent module. It takes ImageNet's normalisation, unless timm knows its own."""
    timm_config = getattr(borrow(name), "pretrained_cfg", None)
    preprocessing = timm_preprocessing(timm_config) if timm_config else Preprocessing.for_size(DEFAULT_IMAGE_SIZE)
    return StartingWeights(location=name, tensors={}, backbone=BackboneSpec(name=name), preprocessing=preprocessing)


def _fetch_from_timm(name: str) -> StartingWeights:
    if not timm.is_model(name):
        known_names = timm.list_pretrained() if "." in name else timm.list_models()
        raise UserError(
            f"--weights is {name!r}, which is neither a file, a folder nor a timm name."
            f"{did_you_mean(name, known_names)}"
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


def _as_plain_backbone(weights: StartingWeights) -> tuple[dict[str, Tensor], ModelMetadata]:
    """Return another library's weights as the tensors and the metadata that our own backbone file would hold."""
    if weights.backbone is None or weights.preprocessing is None:
        raise UserError(
            f"{weights.location} does not say which network it holds, as the weights of ssl_models, timm and "
            "transformers do."
        )
    spec = fit_size(weights.backbone, weights.preprocessing.image_size)
    backbone = create_backbone(spec)
    load_matching(backbone, weights, weights.preprocessing, whole=True)
    metadata = ModelMetadata(method="", backbone=spec, prefix="", preprocessing=weights.preprocessing)
    return backbone.state_dict(), metadata


def choose_backbone(
    config: BackboneConfig, weights: StartingWeights | None, image_size: int, dense: bool = True
) -> BackboneSpec:
    """Return the backbone that the settings ask for. What they leave unset follows the weights.

    A `dense` method lowers an unset stride for small images. Others keep that of the weights, if there are any.
    """
    trained = weights.backbone if weights else None
    default = trained or BackboneSpec(name=DEFAULT_BACKBONE)
    spec = BackboneSpec(
        name=config.backbone or default.name,
        small_stem=default.small_stem if config.small_stem is None else config.small_stem,
        output_stride=config.output_stride,
        arguments=default.arguments if config.backbone in (None, default.name) else "",
    )
    if weights and spec.is_module and spec.name != weights.location:
        borrow(spec.name)  # The weights of an earlier run name a module that this call may not have.
        raise UserError("Load those weights into your module, and give the module alone, as `weights`.")
    # VGGFace2's ResNet has the keys and shapes of resnet50, so no later check would notice.
    if weights and trained and (spec.name == VGGFACE2) != (trained.name == VGGFACE2):
        raise UserError(
            f"--weights {weights.location} are for {trained.name}, and would give wrong features in {spec.name}. "
            f"Use --backbone {trained.name}."
        )
    spec = fit_size(spec, image_size)
    if spec.output_stride is not None:
        check_stride(spec)
        return spec
    if dense or weights is None:
        return fit_stride(spec, image_size, DENSE_CELLS if dense else _POOLED_CELLS)
    has_same_stem = spec.small_stem == default.small_stem
    return replace(spec, output_stride=default.output_stride if has_same_stem else None)


def resolved(config: C, spec: BackboneSpec, weights: StartingWeights | None) -> C:
    """Return the settings with nothing of the backbone left unset, so that they give `spec` again."""
    location = weights.location if weights else None
    return replace(
        config, backbone=spec.name, weights=location, small_stem=spec.small_stem, output_stride=spec.output_stride
    )


def choose_preprocessing(
    weights: StartingWeights | None, image_size: int, name: PreprocessingName | None = None
) -> Preprocessing:
    """Return the preprocessing of that `name`. Without one, trained weights keep the normalisation that they know."""
    if name is not None:
        return Preprocessing.named(name, image_size)
    trained_with = weights.preprocessing if weights else None
    if trained_with is None:
        return Preprocessing.named("imagenet", image_size)
    if trained_with.face_name is not None:
        return Preprocessing.named(trained_with.face_name, image_size)
    return Preprocessing.for_size(image_size).with_pixels_of(trained_with)


def refuse_unknown_normalisation(weights: StartingWeights, spec: BackboneSpec, flags: str) -> None:
    """Refuse a file that says nothing of its images, unless all published weights of its network take ImageNet's.

    `flags` names the ways to give the normalisation.
    """
    if weights.preprocessing is not None:
        return
    published = {(tuple(config.mean), tuple(config.std)) for config in get_arch_pretrained_cfgs(spec.name).values()}
    imagenet = (Preprocessing.mean, Preprocessing.std)
    if published <= {imagenet}:
        return
    choices = "; ".join(
        f"--mean {' '.join(map(str, mean))} --std {' '.join(map(str, std))}" for mean, std in sorted(published)
    )
    raise UserError(
        f"{weights.location} does not say how its images were normalised, and not all weights of {spec.name} take "
        f"ImageNet's way. Give {flags}. The published ones take: {choices}."
    )


def load_matching(
    backbone: nn.Module, weights: StartingWeights, preprocessing: Preprocessing, whole: bool = False
) -> None:
    """Load all of a backbone, under whichever prefix it lies. Weights that have more or less of one are refused.

    Args:
        backbone: Any network from `create_backbone`.
        weights: They are fitted to its image size and channels.
        preprocessing: How its images will be prepared.
        whole: The network is used as it is, and not trained, so it cannot take another stem.
    """
    view = adapt(backbone)
    if weights.location.startswith(MODULE_PREFIX) and view.name == weights.location:
        return  # It is a copy of that module, weights and all.
    wanted = backbone.state_dict()
    offered = offered_backbone(weights, backbone)
    offered = with_fitted_positions(offered, backbone, antialiases_positions(weights.metadata))
    offered = with_fitted_windows(offered, wanted)
    offered = with_fitted_channels(offered, wanted, weights, view.channels, preprocessing.values)
    had_small_stem = weights.backbone is not None and weights.backbone.small_stem
    if not whole and view.has_small_stem != had_small_stem:
        offered = with_fitted_stem(offered, backbone)
    refuse_misfit(offered, wanted, weights.location, view.name)
    backbone.load_state_dict(offered, strict=False)  # A file may lack BatchNorm's counters.

    # VGGFace2's BGR order is folded into the first convolution of our own files, and of no others.
    is_bgr_folded = weights.metadata is not None and weights.metadata.preprocessing.face_name == "vggface2"
    needs_bgr_folded = preprocessing.face_name == "vggface2"
    if is_bgr_folded != needs_bgr_folded:
        reverse_colour_order(backbone)
    if not whole:
        learned = [name for name in wanted if not is_derived(name)]
        log.info(f"Starting from {weights.location}: all of the backbone's {len(learned)} tensors matched.")


def load_if_whole(module: nn.Module, weights: StartingWeights, prefix: str) -> bool:
    """Load the head that lies under `prefix` in one of our runs if all of it fits, and return whether it did."""
    offered = with_prefix(weights.tensors, prefix)
    offered_shapes = {name: tensor.shape for name, tensor in offered.items()}
    wanted_shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if offered_shapes != wanted_shapes:
        return False
    module.load_state_dict(offered)
    return True


def offered_backbone(weights: StartingWeights, backbone: nn.Module) -> dict[str, Tensor]:
    """Return all of the backbone that the weights hold, with timm's names, whether or not it fits `backbone`."""
    tensors = unwrapped(weights.tensors)
    if weights.metadata is not None:
        tensors = backbone_tensors(tensors, weights.metadata, weights.location)
    else:
        prefix = best_prefix(backbone.state_dict(), tensors)
        tensors = _with_timm_names(with_prefix(tensors, prefix))
    return inside_backbone(tensors, backbone, may_hold_heads=weights.backbone is None)


def with_fitted_channels(
    offered: Mapping[str, Tensor],
    wanted: Mapping[str, Tensor],
    weights: StartingWeights,
    channels: int,
    mapping: ValueMap | None,
) -> dict[str, Tensor]:
    """Return the tensors that `weights` offer, for images of `channels` channels. Only RGB weights can be adapted."""
    trained_channels = weights.backbone.channels if weights.backbone else 3
    if trained_channels not in (3, channels):
        raise UserError(
            f"--weights {weights.location} take {trained_channels} channel(s), and the input has {channels}. "
            "Give --bands."
        )
    has_many_bands = mapping is not None and len(mapping.bands) == channels > trained_channels
    if mapping is None or not has_many_bands or not mapping.true_colour:
        return with_fitted_rgb_kernels(offered, wanted, channels)
    log_true_colour(mapping)
    colours = [mapping.bands.index(band) for band in mapping.true_colour]
    return with_fitted_rgb_kernels(offered, wanted, channels, colours)


def log_true_colour(mapping: ValueMap) -> None:
    """Say to which of the mapping's bands RGB weights were fitted."""
    red, green, blue = mapping.true_colour
    log.info(
        f"The RGB weights take bands {red}, {green} and {blue} as red, green and blue. The others count only once the "
        "first layer is trained. --bands overrides."
    )


def _with_timm_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the files of DINOv2's and Swin's authors, as timm does when it loads them."""
    return from_dinov2(tensors) if is_from_dinov2(tensors) else with_timm_patch_merging(tensors)
