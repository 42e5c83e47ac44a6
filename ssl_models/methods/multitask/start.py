"""The weights that a multi-task run starts from."""

import logging
from contextlib import suppress
from pathlib import Path

import timm

from ssl_models.config.shared import OutputConfig
from ssl_models.errors import UserError
from ssl_models.methods.multitask.config import EncoderConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.weighting import PREFIX
from ssl_models.nn.backbones import check_name
from ssl_models.nn.swins import NARROW, SWINS, merged_at_start, with_fitted_windows
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.checkpoints import Checkpoints
from ssl_models.weights.files import FILE_NAME, Description, absolute_or_hub_id, read_metadata, unwrapped, with_prefix
from ssl_models.weights.start import (
    StartingWeights,
    best_prefix,
    load_matching,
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
    for file in (checkpoint / FILE_NAME for checkpoint in candidates):
        with suppress(UserError):
            earlier = Description.from_metadata(read_metadata(file), file)
            if earlier and earlier.settings.get("weights") in (location, absolute_or_hub_id(location)):
                return StartingWeights(
                    location=earlier.settings["weights"],
                    tensors={},
                    backbone=earlier.backbone,
                    preprocessing=earlier.preprocessing,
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
    own = network.state_dict()
    if is_whole := weights.description and weights.description.kind == "multitask":
        offered = {name: x for name, x in weights.tensors.items() if not name.startswith(PREFIX)}
    elif backbone in SWINS:
        tensors = merged_at_start(unwrapped(weights.tensors))
        prefix = best_prefix(with_prefix(own, "backbone."), tensors)
        offered = with_fitted_windows({f"backbone.{name}": x for name, x in with_prefix(tensors, prefix).items()}, own)
    else:
        return load_matching(network.backbone, weights, preprocessing)
    offered = with_fitted_channels(offered, own, weights, preprocessing.channels)
    matched = {name: x for name, x in offered.items() if name in own and x.shape == own[name].shape}
    needed, given = filter(is_shared_encoder, own), filter(is_shared_encoder, offered)
    deeper = [name for name in given if name not in own and name.startswith("backbone.layer")]
    if wrong := [name for name in needed if name not in matched] + deeper:
        raise UserError(
            f"--weights {weights.location} does not fit --backbone {backbone}: they differ in {len(wrong)} tensor(s), "
            f"such as {wrong[0]}. Name the backbone that the weights came from."
        )
    if bad := next((name for name, x in matched.items() if not x.isfinite().all()), None):
        raise UserError(f"--weights {weights.location} holds values that are not finite, in {bad}. Use other weights.")
    network.load_state_dict(matched, strict=False)
    log.info(f"Starting from {weights.location}: {len(matched)} of the network's {len(own)} tensors matched.")
    if is_whole and (unused := sorted(set(offered) - set(matched))):
        log.warning(
            f"{len(unused)} of its tensors are for other tasks or parts, and are left out, such as {unused[0]}."
        )


def is_shared_encoder(name: str) -> bool:
    """Whether a tensor belongs to the backbone proper, and not to the prompts or adapters in it."""
    others = (".adapters_", ".all_prompt_embeddings.", ".attn_mask", ".relative_position_index")
    return name.startswith("backbone.") and not any(part in name for part in others)
