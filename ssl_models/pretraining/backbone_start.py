"""The backbone and data that a pretraining run starts with, and which parts of the backbone learn."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from torch import nn

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.features import prepare_for_dense_training, prepare_for_pooled_training
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import PreprocessingName, ValueMap
from ssl_models.core.settings.fields import filled, flag, flatten
from ssl_models.core.settings.optimizer import PretrainingOptimizerConfig
from ssl_models.core.settings.pretraining import PretrainingConfig, ViewChangesConfig
from ssl_models.data.loading.training_data import open_training_data
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.splits.identities import PairRule
from ssl_models.nn.blocks import find_blocks
from ssl_models.nn.frozen import freeze, freeze_before, freeze_statistics, has_batch_norm
from ssl_models.training.earlier_run import stored_identity
from ssl_models.weights import start
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

P = TypeVar("P", bound=PretrainingConfig)


class BackboneStart(Generic[P]):
    """Builds `backbone` as the shared settings ask, for pooled features or, with `dense_sizes`, for feature maps.

    It opens `data` too, which decides the backbone's channels. `config` has the shared settings that were unset filled
    in. Where the weights have no mapping of values, `values` is taken before one is found from the data.
    """

    def __init__(
        self,
        config: P,
        image_size: int,
        dense_sizes: Sequence[int] = (),
        preprocessing: PreprocessingName | None = None,
        default_backbone: str = start.DEFAULT_BACKBONE,
        whole_patches: bool = False,
        pair_rule: PairRule | None = None,
        values: ValueMap | None = None,
    ) -> None:
        own = config.backbone
        if own.weights is not None:
            _refuse_unasked_lars(config.optimizer)
        self.weights = None if own.weights is None else start.read_starting_weights(own.weights)
        if not (self.weights and self.weights.backbone):
            own = filled(own, backbone=default_backbone)
        self.spec = start.choose_backbone(own, self.weights, image_size, bool(dense_sizes))
        config = replace(config, data=replace(config.data, canvas_size=config.data.canvas_for(image_size)))
        earlier = stored_identity(config)
        data = open_training_data(config.data, config.monitor, pair_rule, earlier)
        usual = start.choose_preprocessing(self.weights, image_size, preprocessing)
        usual = usual.taking(values) if values and not usual.values else usual
        pixels = config.data.pixels
        is_normalisation_given = preprocessing is not None or bool(pixels.mean and pixels.std)
        if self.weights is not None and not is_normalisation_given and earlier is None:
            start.refuse_unknown_normalisation(self.weights, self.spec, "--mean and --std")
        known = self.weights.preprocessing if self.weights else None
        usual = usual.with_crop(config.monitor.crop or (known.crop if known else None))
        config = replace(config, monitor=replace(config.monitor, crop=usual.crop))
        self.preprocessing = fit_to_data(usual, data.train, pixels, has_begun=earlier is not None)
        self.data = data.read_as(self.preprocessing.reading)
        self.spec = replace(self.spec, channels=self.preprocessing.channels)
        if not self.preprocessing.is_colour:
            _refuse_colour_changes(flatten(config))
        self.backbone = create_backbone(self.spec, own.drop_path)
        self.width = (
            prepare_for_dense_training(self.backbone, dense_sizes)
            if dense_sizes
            else prepare_for_pooled_training(self.backbone, image_size, whole_patches, has_begun=earlier is not None)
        )
        if self.weights is not None:
            config = _for_trained_weights(config, self.backbone)
        self.config = replace(
            config,
            backbone=filled(start.resolved(config.backbone, self.spec, self.weights), freeze_batch_norm=False),
            optimizer=config.optimizer.resolved(config.run.batch_size),
        )
        self._freeze()

    def _freeze(self) -> None:
        own, is_frozen, name = self.config.backbone, self.config.optimizer.freezes_backbone, self.spec.name
        if own.freeze_batch_norm:
            if not has_batch_norm(self.backbone):
                raise UserError(f"--freeze-batch-norm has no effect on {name}, which has no BatchNorm. Leave it out.")
            freeze_statistics(self.backbone)
        if isinstance(own.trained_blocks, int):
            if own.trained_blocks > len(blocks := find_blocks(self.backbone)):
                raise UserError(
                    f"--trained-blocks is {own.trained_blocks}, and {name} has {len(blocks)}. Give fewer, or all."
                )
            freeze_before(self.backbone, blocks[-own.trained_blocks])
        if is_frozen:
            freeze(self.backbone)

    def load_weights(self, model: nn.Module, heads: Sequence[str]) -> None:
        """Any --weights go into the backbone, and into those of the model's `heads` that they fit whole."""
        if self.weights is not None:
            start.load_matching(self.backbone, self.weights, self.preprocessing)
            if found := [x for x in heads if start.load_if_whole(getattr(model, x), self.weights, f"{x}.")]:
                log.info(f"They also gave the {' and '.join(found)}.")

    def describe(self, citation: str) -> ModelMetadata:
        return ModelMetadata(
            method=self.config.method,
            citation=citation,
            backbone=self.spec,
            prefix="backbone.",
            preprocessing=self.preprocessing,
            origins=self.weights.origins("starting weights") if self.weights else [],
        )


def _refuse_colour_changes(settings: Mapping[str, Any]) -> None:
    for name in ("greyscale_probability", "solarize_probability"):
        if settings.get(name, 0) not in (0, getattr(ViewChangesConfig, name)):
            raise UserError(
                f"{flag(name)} has no effect on channels that are not colours. Leave it out, or add --colour."
            )
    log.info("These channels are not colours, so a view changes each one's gain and offset, and not hue or grey.")


def _refuse_unasked_lars(optimizer: PretrainingOptimizerConfig) -> None:
    """LARS can ruin trained weights, so it trains them only where it is named."""
    names = optimizer.settings_for_lars()
    if names and optimizer.optimizer is None and not optimizer.freezes_backbone:
        raise UserError(
            f"{flag(names[0])} {getattr(optimizer, names[0])} is a setting for LARS, which would train --weights as "
            "if they were random, and can ruin them. Leave it out for AdamW and gentle defaults, or add "
            "--optimizer lars if you do want that."
        )


def _for_trained_weights(config: P, backbone: Any) -> P:
    """Fill in the defaults that protect trained weights. Whoever names LARS or SGD gets none of them."""
    if not config.optimizer.is_adam_wanted:
        log.info(f"With --optimizer {config.optimizer.optimizer or 'lars'}, --weights learn as random ones would.")
        return config
    own, optimizer = config.backbone, config.optimizer.for_trained_weights(config.run.batch_size)
    blocks = len(find_blocks(backbone))
    if not optimizer.freezes_backbone:
        trained = max(blocks // 3, 1) if blocks else "all"
        own = filled(own, freeze_batch_norm=has_batch_norm(backbone), trained_blocks=trained)
    names = ("optimizer", "base_learning_rate", "backbone_learning_rate", "heads_first")
    chosen = [f"{flag(x)} {getattr(optimizer, x)}" for x in names if getattr(optimizer, x) is not None]
    chosen += ["--freeze-batch-norm"] * bool(own.freeze_batch_norm)
    chosen += [f"--trained-blocks {own.trained_blocks} (of {blocks})"] * bool(own.trained_blocks)
    log.info(f"To adapt trained weights: {' '.join(chosen)}.")
    return replace(config, backbone=own, optimizer=optimizer)
