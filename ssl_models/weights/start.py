"""Any weights that a user names, and the backbone that they go into."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import timm
import torch
import yaml
from huggingface_hub.repocard import metadata_load
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ssl_models.config.shared import BackboneConfig
from ssl_models.errors import UserError, did_you_mean
from ssl_models.nn.backbones import (
    DENSE_CELLS,
    VGGFACE2,
    BackboneSpec,
    channels_of,
    check_stride,
    create_backbone,
    fit_size,
    fit_stride,
    name_of,
    reverse_colour_order,
)
from ssl_models.nn.swins import with_fitted_windows
from ssl_models.outputs import kinds_in
from ssl_models.preprocessing import Preprocessing, PreprocessingName
from ssl_models.weights.exported import read_stored
from ssl_models.weights.files import (
    Description,
    absolute_or_hub_id,
    backbone_tensors,
    find_weights,
    unwrapped,
    with_prefix,
)
from ssl_models.weights.loading import with_fitted_positions
from ssl_models.weights.pickles import read_numpy_pickle

log = logging.getLogger(__name__)

C = TypeVar("C", bound=BackboneConfig)

DEFAULT_BACKBONE = "resnet18"
_POOLED_CELLS = 2
_LEAST_MATCH = 0.9
_NOT_OF_THE_FORM = re.compile(
    r"num_classes|in_chans|img_size|output_stride|features_only|out_indices|\w*drop\w*_rate"  # We choose these.
    r"|pretrained\w*|checkpoint_path|cache_dir|device|dtype|scriptable|exportable|no_jit"  # These say how to load.
)


@dataclass(frozen=True, kw_only=True)
class StartingWeights:
    location: str
    """Absolute, or a timm name or Hub id."""
    tensors: dict[str, Tensor]
    description: Description | None = None
    backbone: BackboneSpec | None = None
    """None where the weights do not say."""
    preprocessing: Preprocessing | None = None
    licence: str | None = None

    def origins(self, role: str) -> list[dict[str, str]]:
        """For the `Description` of what is made from them: these weights, and those that they derive from."""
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
    location = absolute_or_hub_id(location)
    weights = StartingWeights(location=location, tensors=tensors, description=description, licence=_licence(file))
    if description:
        return replace(weights, backbone=description.backbone, preprocessing=description.preprocessing)
    if has_vggface2_classifier(tensors):
        return replace(
            weights, backbone=BackboneSpec(name=VGGFACE2), preprocessing=Preprocessing.named("vggface2", 224)
        )
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
        spec = _timm_spec(config["architecture"], config.get("model_args") or {}, location)
        return replace(weights, backbone=spec, preprocessing=_timm_preprocessing(config.get("pretrained_cfg", config)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return weights  # Not a timm folder.


def read_described(location: str | PathLike[str]) -> tuple[Path, dict[str, Tensor], Description]:
    """The same, of weights that say which network they hold."""
    is_timm_name = isinstance(location, str) and not Path(location).exists() and timm.is_model(location)
    file, tensors, description = (Path(location), {}, None) if is_timm_name else read_stored(location)
    if description is not None:
        return file, tensors, description
    with torch.random.fork_rng(devices=[]):  # Building draws first weights; the caller's generator stays as it was.
        return file, *_as_backbone(read_starting_weights(str(location if is_timm_name else file)))


def _as_backbone(weights: StartingWeights) -> tuple[dict[str, Tensor], Description]:
    if weights.backbone is None or weights.preprocessing is None:
        raise UserError(
            f"{weights.location} does not say which network it holds, as the weights of ssl_models, timm and "
            "transformers do."
        )
    spec = fit_size(weights.backbone, weights.preprocessing.image_size)
    backbone = create_backbone(spec)
    load_matching(backbone, weights, weights.preprocessing, whole=True)
    return backbone.state_dict(), Description(method="", backbone=spec, prefix="", preprocessing=weights.preprocessing)


def _licence(file: Path) -> str | None:
    """As the model card beside it says."""
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        card = metadata_load(file.with_name("README.md")) or {}
        return str(card.get("license_name") or card.get("license") or "") or None
    return None


def _timm_spec(architecture: str, arguments: Mapping[str, Any], location: str) -> BackboneSpec:
    if arguments.get("in_chans", 3) != 3:
        raise UserError(f"--weights {location} take {arguments['in_chans']} channel(s), with no mapping of values.")
    kept = {name: x for name, x in sorted(arguments.items()) if not _NOT_OF_THE_FORM.fullmatch(name)}
    kept = {name: x for name, x in kept.items() if (name, x) != ("global_pool", "")}  # That only leaves out the head.
    return BackboneSpec(
        name=architecture,
        output_stride=arguments.get("output_stride"),
        arguments=json.dumps(kept) if kept else "",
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
    return StartingWeights(
        location=name,
        tensors=model.state_dict(),
        backbone=BackboneSpec(name=name.partition(".")[0]),
        preprocessing=_timm_preprocessing(model.pretrained_cfg),
        licence=model.pretrained_cfg.get("license"),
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
        arguments=known.arguments if config.backbone in (None, known.name) else "",
    )
    if weights and not weights.backbone and config.output_stride is None and not dense:
        log.warning(
            f"{weights.location} does not say at which stride it was trained, so {spec.name}'s own is assumed. "
            "If it was lower, as for small images, add --output-stride 16 or 8."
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


def load_matching(backbone: Any, weights: StartingWeights, preprocessing: Preprocessing, whole: bool = False) -> None:
    """Copy the tensors that fit, under whichever prefix they lie, and say what did not. With `whole`, all must."""
    own = {name: x for name, x in backbone.state_dict().items() if not name.endswith("num_batches_tracked")}
    tensors = unwrapped(weights.tensors)
    offered = (
        backbone_tensors(tensors, weights.description, weights.location)
        if weights.description
        else with_prefix(tensors, best_prefix(own, tensors))
    )
    offered = with_fitted_windows(with_fitted_positions(offered, backbone, weights.description), own)
    offered = with_fitted_channels(offered, own, weights, channels_of(backbone))
    matched = {name: x for name, x in offered.items() if name in own and x.shape == own[name].shape}
    # Left-over layers of the backbone's own stages mean a deeper network; a classifier or projector does not.
    stages = {name.partition(".")[0] for name in own} - {"head"}
    spare = {name: x for name, x in offered.items() if name not in own and name.partition(".")[0] in stages}
    share = _numbers(matched) / (_numbers(own) + _numbers(spare))
    if share < _LEAST_MATCH or (whole and len(matched) < len(own)):
        raise UserError(
            f"--weights {weights.location} does not fit --backbone {name_of(backbone)}: "
            f"{len(matched)} of {len(own)} tensors match, {share:.0%} of the two networks' numbers. "
            "Name the backbone that the weights came from."
        )
    if bad := next((name for name, x in matched.items() if not x.isfinite().all()), None):
        raise UserError(f"--weights {weights.location} holds values that are not finite, in {bad}. Use other weights.")
    counters = {name: x for name, x in offered.items() if name.endswith("num_batches_tracked")}
    backbone.load_state_dict(matched | counters, strict=False)
    # VGGFace2's BGR order is folded into the first convolution of our own files, and of no others.
    folded = weights.description is not None and weights.description.preprocessing.face_name == "vggface2"
    if folded != (preprocessing.face_name == "vggface2"):
        reverse_colour_order(backbone)
    if not whole:
        log.info(f"Starting from {weights.location}: {len(matched)} of the backbone's {len(own)} tensors matched.")
    if fresh := [name for name in own if name not in matched]:
        log.warning(f"These start from random values: {', '.join(fresh[:8])}{', ...' if len(fresh) > 8 else ''}")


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


def best_prefix(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> str:
    """The prefix under which most fits. Of a student and its teacher, the student has the shorter."""
    votes: Counter[str] = Counter({"": 0})
    for name, tensor in tensors.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[start:] in own and own[name[start:]].shape == tensor.shape:
                votes[name[:start]] += tensor.numel()
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _numbers(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())
