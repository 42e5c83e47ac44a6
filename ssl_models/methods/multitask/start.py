"""The weights that a multi-task run starts from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import timm
from torch import Tensor

from ssl_models.backbones.building import check_name
from ssl_models.backbones.swins import NARROW, SWINS, with_fitted_windows
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.fields import flag
from ssl_models.core.settings.training import OutputConfig
from ssl_models.methods.multitask.config import EncoderConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.methods.multitask.weighting import PREFIX
from ssl_models.training.checkpoints import Checkpoints, DamagedCheckpoint, read_state
from ssl_models.weights.files import FILE_NAME, ModelMetadata, absolute_or_hub_id, read_metadata, with_prefix
from ssl_models.weights.matching import refuse_misfit, refuse_nonfinite
from ssl_models.weights.start import (
    StartingWeights,
    load_matching,
    offered_backbone,
    read_starting_weights,
    with_fitted_channels,
)

log = logging.getLogger(__name__)


def find_start(config: EncoderConfig, backbone: str, folder: Path, output: OutputConfig) -> StartingWeights | None:
    """For a run that continues from a checkpoint they are neither read nor fetched again, and have no tensors."""
    location = _imagenet_name(backbone) if config.pretrained else config.weights
    if location is None:
        return None
    candidates = [Path(output.resume).expanduser()] if output.resume else [*Checkpoints(folder).newest_first()]
    for checkpoint in candidates:
        with suppress(UserError, DamagedCheckpoint):
            # The weights' own settings have only the last name of a path.
            began_with = read_state(checkpoint)["identity"]["settings"].get("weights")
            file = checkpoint / FILE_NAME
            earlier = ModelMetadata.from_metadata(read_metadata(file), file)
            if earlier and began_with in (location, absolute_or_hub_id(location)):
                return StartingWeights(
                    location=began_with, tensors={}, backbone=earlier.backbone, preprocessing=earlier.preprocessing
                )
    return read_starting_weights(location)


def _imagenet_name(backbone: str) -> str:
    check_name(backbone)
    if backbone in SWINS and backbone not in NARROW:
        return f"{backbone}.ms_in22k"
    if not timm.is_model(backbone) or not timm.is_model_pretrained(backbone):
        raise UserError(f"timm has no trained weights for --backbone {backbone}. Add --no-pretrained, or --weights.")
    return f"{backbone}.{timm.get_pretrained_cfg(backbone).tag}".removesuffix(".")


def load_start(
    network: MultiTaskNetwork, backbone: str, weights: StartingWeights, preprocessing: Preprocessing
) -> None:
    """Load the whole encoder and, from a multi-task run, those of its other parts that fit."""
    if backbone in SWINS:
        _load_swin(network, backbone, weights, preprocessing.channels)
    else:
        load_matching(network.backbone, weights, preprocessing)
    if _is_multitask(weights):
        _load_task_parts(network, weights)


def _is_multitask(weights: StartingWeights) -> bool:
    return weights.description is not None and weights.description.kind == "multitask"


def _load_swin(network: MultiTaskNetwork, backbone: str, weights: StartingWeights, channels: int) -> None:
    """Load a Swin encoder apart from its prompts and adapters."""
    wanted = _shared_encoder(network.state_dict())
    if _is_multitask(weights):
        offered = _shared_encoder(weights.tensors)
    else:
        offered = offered_backbone(weights, network.backbone)
        # The last norm comes after the maps that an encoder gives, and serves only the classifier.
        offered = {name: tensor for name, tensor in offered.items() if not name.startswith("norm.")}
    offered = with_fitted_channels(with_fitted_windows(offered, wanted), wanted, weights, channels)
    refuse_misfit(offered, wanted, weights.location, backbone)
    network.backbone.load_state_dict(offered, strict=False)
    log.info(f"Starting from {weights.location}: all of the backbone's {len(wanted)} tensors matched.")


def _shared_encoder(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return with_prefix({name: tensor for name, tensor in tensors.items() if is_shared_encoder(name)}, "backbone.")


def _load_task_parts(network: MultiTaskNetwork, weights: StartingWeights) -> None:
    """Load the prompts, adapters, decoders and heads that have the same name and shape in `network`."""
    _refuse_other_conditioning(network, weights)
    wanted = network.state_dict()
    offered = {
        name: tensor
        for name, tensor in weights.tensors.items()
        if not is_shared_encoder(name) and not name.startswith(PREFIX)
    }
    matched = {
        name: tensor for name, tensor in offered.items() if name in wanted and tensor.shape == wanted[name].shape
    }
    refuse_nonfinite(matched, weights.location)
    network.load_state_dict(matched | _in_new_units(matched, network, weights), strict=False)
    log.info(
        f"{len(matched)} of the {len(offered)} tensors that serve its tasks matched too. Any for other tasks or parts "
        "are left out."
    )


def _in_new_units(
    tensors: Mapping[str, Tensor], network: MultiTaskNetwork, weights: StartingWeights
) -> dict[str, Tensor]:
    """Return the last layers of the depth heads, scaled so that they predict what they did.

    That is for units that are a step apart. A larger change means that the labels are now in another unit.
    """
    assert weights.description is not None
    units = {task.name: task.unit for task in NetworkSpec.from_json(weights.description.network).tasks}
    scaled: dict[str, Tensor] = {}
    for task in network.spec.tasks:
        factor = units.get(task.name, task.unit) / task.unit
        if 0.09 < factor < 11:
            layer = f"heads.{task.name}.last_conv."
            scaled |= {name: tensor * factor for name, tensor in tensors.items() if name.startswith(layer)}
    return scaled


def _refuse_other_conditioning(network: MultiTaskNetwork, weights: StartingWeights) -> None:
    """An encoder that has learned with prompts or adapters gives other features without them."""
    assert weights.description is not None
    trained = NetworkSpec.from_json(weights.description.network)
    names = ["prompts"] if trained.prompts else []
    if trained.adapter != "none":
        names += ["adapter", "down_ratio"]
    if trained.adapter == "mix":
        names.append("reduction_ratio")
    differing = [name for name in names if getattr(trained, name) != getattr(network.spec, name)]
    if differing:
        flags = " ".join(f"{flag(name)} {getattr(trained, name)}" for name in differing)
        raise UserError(
            f"--weights {weights.location} hold a {weights.description.method} network, whose encoder would lose its "
            f"prompts or adapters in this one. Give its --architecture, with {flags}."
        )


def is_shared_encoder(name: str) -> bool:
    """Whether a tensor belongs to the backbone proper, and not to the prompts or adapters in it."""
    others = (".adapters_", ".all_prompt_embeddings.", ".attn_mask", ".relative_position_index")
    return name.startswith("backbone.") and not any(part in name for part in others)
