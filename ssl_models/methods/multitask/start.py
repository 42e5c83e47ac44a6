"""The weights that a multi-task run starts from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import timm
import torch
from torch import Tensor

from ssl_models.backbones.spec import check_name
from ssl_models.backbones.swins import NARROW, SHORT_NAMES, SWINS, with_fitted_windows
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.fields import flag
from ssl_models.dense.scores.guesses import Guesses
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.network.detail import DetailHead
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.methods.multitask.weighting import WEIGHTING_PREFIX
from ssl_models.training.run_folder import choose_folder
from ssl_models.training.saving.checkpoints import Checkpoints, DamagedCheckpoint, read_state
from ssl_models.weights.files import FILE_NAME, ModelMetadata, absolute_or_hub_id, read_metadata, with_prefix
from ssl_models.weights.matching import refuse_misfit, refuse_nonfinite
from ssl_models.weights.start import (
    DEFAULT_BACKBONE,
    StartingWeights,
    load_matching,
    offered_backbone,
    read_starting_weights,
    with_fitted_channels,
)

log = logging.getLogger(__name__)

_BEST_BACKBONE = "vit_small_patch14_dinov2"
_BEST_WEIGHTS = "facebook/dinov2-small"
"""What a multi-decoder starts from, unless a flag says otherwise (Oquab et al. 2024)."""
_NOT_SHARED = (".adapters_", ".all_prompt_embeddings.", ".attn_mask", ".relative_position_index")
"""Parts of the names of the encoder's tensors that belong to the tasks, or that follow from its shape."""
_MIN_UNIT_RATIO = 0.09
_MAX_UNIT_RATIO = 11
"""Depth units are powers of ten, so between these two ratios they are at most one step apart."""


class EncoderStart:
    """The backbone and the weights that a run's flags name.

    The weights decide how the images are read, so they are found before the model that they go into is built.
    """

    def __init__(self, config: MultiTaskConfig) -> None:
        self._config = config
        given = config.encoder.backbone
        self._given_backbone = SHORT_NAMES.get((given or "").lower(), given)
        if config.network.architecture != "multi_decoder":
            self._default_backbone = SHORT_NAMES["swin_t"]
        elif config.encoder.pretrained is False or config.encoder.weights:
            self._default_backbone = DEFAULT_BACKBONE
        else:
            self._default_backbone = _BEST_BACKBONE

    @cached_property
    def weights(self) -> StartingWeights | None:
        """The weights of --weights, else the backbone's published ones, or None for a random start.

        For a run that continues from a checkpoint they are neither read nor fetched again, and have no tensors.
        """
        encoder = self._config.encoder
        if encoder.weights is not None:
            return self._read(encoder.weights)
        if encoder.pretrained is False:
            return None
        backbone = self._given_backbone or self._default_backbone
        location = _published_weights(backbone)
        if location is None:
            if encoder.pretrained:
                raise UserError(
                    f"timm has no trained weights for --backbone {backbone}. Add --no-pretrained, or --weights."
                )
            return None
        try:
            return self._read(location)
        except UserError as error:
            raise UserError(
                f"{error}\nThe encoder starts from {location} unless you give other --weights, such as a copy of "
                "those in a folder, or --no-pretrained for random ones."
            ) from error

    def take_weights(self) -> StartingWeights | None:
        """Return `weights` and let go of them, so that they do not stay in memory for the whole run."""
        weights = self.weights
        del self.weights
        return weights

    def backbone_name(self, weights: StartingWeights | None) -> str:
        """Return the full name of --backbone, else that of the weights' backbone, else the architecture's default."""
        if self._given_backbone:
            return self._given_backbone
        if weights and weights.backbone:
            return weights.backbone.name
        return self._default_backbone

    def _read(self, location: str) -> StartingWeights:
        return _recall_from_checkpoint(location, self._config) or read_starting_weights(location)


def trained_zoom(weights: StartingWeights | None) -> float | None:
    """Return the `encoder_zoom` that these weights were trained with, if they are a multi-task network's."""
    return weights.metadata.network.get("encoder_zoom") if weights and weights.metadata else None


def origins_of(weights: StartingWeights | None) -> list[dict[str, str]]:
    """Return the trained networks that the run derives from. A continued run keeps those that it has stored."""
    if weights is None:
        return []
    if not weights.tensors and weights.metadata is not None:
        return weights.metadata.origins
    return weights.origins("starting weights")


def load_start(
    network: MultiTaskNetwork, backbone: str, weights: StartingWeights, preprocessing: Preprocessing
) -> None:
    """Load the whole encoder and, from a multi-task run, those of its other parts that fit."""
    if backbone in SWINS:
        _load_swin(network, backbone, weights, preprocessing)
    else:
        load_matching(network.backbone, weights, preprocessing)
    if _is_multitask(weights):
        _load_task_parts(network, weights)


def start_from_regression(network: MultiTaskNetwork, guesses: Guesses) -> None:
    """Let each detail head begin as its task's per-pixel regression, so that it has only the corrections to learn.

    That suits many bands, whose spectrum says much. A photo's colours say little, and would first have to be unlearned.
    """
    for task in network.spec.tasks:
        head = network.heads[task.name]
        regression = guesses["regression"].get(task.name)
        if isinstance(head, DetailHead) and regression is not None:
            head.start_from(torch.tensor(regression.weight) / task.unit, torch.tensor(regression.bias) / task.unit)


def is_shared_encoder(name: str) -> bool:
    """Return whether the model's tensor of that name belongs to the backbone proper, and not to a prompt or adapter.

    Give it to `build_optimizer`, which applies --backbone-learning-rate to those tensors.
    """
    return name.startswith("backbone.") and not any(part in name for part in _NOT_SHARED)


def _published_weights(backbone: str) -> str | None:
    """Return the name of a backbone's published weights, or None if it has none."""
    check_name(backbone)
    if backbone == _BEST_BACKBONE:
        return _BEST_WEIGHTS
    if backbone in SWINS and backbone not in NARROW:
        return f"{backbone}.ms_in22k"
    if not timm.is_model(backbone) or not timm.is_model_pretrained(backbone):
        return None
    return f"{backbone}.{timm.get_pretrained_cfg(backbone).tag}".removesuffix(".")


def _recall_from_checkpoint(location: str, config: MultiTaskConfig) -> StartingWeights | None:
    """Return the weights without their tensors, if the run has a checkpoint that began with them.

    Their `metadata` is then the run's own.
    """
    if config.output.resume:
        checkpoints = [Path(config.output.resume).expanduser()]
    else:
        checkpoints = list(Checkpoints(choose_folder(config)).newest_first())
    for checkpoint in checkpoints:
        with suppress(UserError, DamagedCheckpoint):
            # The settings in the file of weights have only the last name of a path, so these come from the state.
            began_with = read_state(checkpoint)["identity"]["settings"].get("weights")
            file = checkpoint / FILE_NAME
            metadata = ModelMetadata.from_metadata(read_metadata(file), file)
            if metadata and began_with in (location, absolute_or_hub_id(location)):
                return StartingWeights(
                    location=began_with,
                    tensors={},
                    metadata=metadata,
                    backbone=metadata.backbone,
                    preprocessing=metadata.backbone_preprocessing,
                )
    return None


def _is_multitask(weights: StartingWeights) -> bool:
    return weights.metadata is not None and weights.metadata.kind == "multitask"


def _load_swin(
    network: MultiTaskNetwork, backbone: str, weights: StartingWeights, preprocessing: Preprocessing
) -> None:
    """Load a Swin encoder apart from its prompts and adapters."""
    wanted = _shared_encoder(network.state_dict())
    if _is_multitask(weights):
        offered = _shared_encoder(weights.tensors)
    else:
        offered = offered_backbone(weights, network.backbone)
        # The last norm comes after the maps that an encoder gives, and serves only the classifier.
        offered = {name: tensor for name, tensor in offered.items() if not name.startswith("norm.")}
    offered = with_fitted_windows(offered, wanted)
    offered = with_fitted_channels(offered, wanted, weights, preprocessing.channels, preprocessing.values)
    refuse_misfit(offered, wanted, weights.location, backbone)
    network.backbone.load_state_dict(offered, strict=False)
    log.info(f"Starting from {weights.location}: all of the backbone's {len(wanted)} tensors matched.")


def _shared_encoder(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of the backbone proper, under the backbone's own names."""
    return with_prefix({name: tensor for name, tensor in tensors.items() if is_shared_encoder(name)}, "backbone.")


def _load_task_parts(network: MultiTaskNetwork, weights: StartingWeights) -> None:
    """Load the prompts, adapters, decoders and heads that have the same name and shape in `network`."""
    assert weights.metadata is not None
    trained_spec = NetworkSpec.from_json(weights.metadata.network)
    lost_settings = _lost_conditioning(trained_spec, network.spec)
    if lost_settings:
        flags = " ".join(f"{flag(name)} {getattr(trained_spec, name)}" for name in lost_settings)
        raise UserError(
            f"--weights {weights.location} hold a {weights.metadata.method} network, whose encoder would lose its "
            f"prompts or adapters in this one. Give its --architecture, with {flags}."
        )

    wanted = network.state_dict()
    offered = {
        name: tensor
        for name, tensor in weights.tensors.items()
        if not is_shared_encoder(name) and not name.startswith(WEIGHTING_PREFIX)
    }
    matched = {
        name: tensor for name, tensor in offered.items() if name in wanted and tensor.shape == wanted[name].shape
    }
    refuse_nonfinite(matched, weights.location)
    network.load_state_dict(matched | _heads_in_new_units(matched, trained_spec, network.spec), strict=False)
    log.info(
        f"{len(matched)} of the {len(offered)} tensors that serve its tasks matched too. Any for other tasks or parts "
        "are left out."
    )


def _lost_conditioning(trained: NetworkSpec, new: NetworkSpec) -> list[str]:
    """Return the settings of the trained encoder's prompts and adapters that the new one does not share.

    An encoder that has learned with prompts or adapters gives other features without them.
    """
    names = ["prompts"] if trained.prompts else []
    if trained.adapter != "none":
        names += ["adapter", "down_ratio"]
    if trained.adapter == "mix":
        names.append("reduction_ratio")
    return [name for name in names if getattr(trained, name) != getattr(new, name)]


def _heads_in_new_units(tensors: Mapping[str, Tensor], trained: NetworkSpec, new: NetworkSpec) -> dict[str, Tensor]:
    """Return the last layers of the depth heads, scaled so that they predict what they did.

    That is for units that are a step apart. A larger change means that the labels are now in another unit.
    """
    trained_units = {task.name: task.unit for task in trained.tasks}
    scaled: dict[str, Tensor] = {}
    for task in new.tasks:
        ratio = trained_units.get(task.name, task.unit) / task.unit
        if _MIN_UNIT_RATIO < ratio < _MAX_UNIT_RATIO:
            last_layer = f"heads.{task.name}.last_conv."
            scaled |= {name: tensor * ratio for name, tensor in tensors.items() if name.startswith(last_layer)}
    return scaled
