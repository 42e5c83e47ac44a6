"""The backbone that a pretraining run begins with."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from torch import nn

from ssl_models.config.pretraining import PretrainingConfig
from ssl_models.nn.backbones import create_backbone
from ssl_models.nn.features import prepare_for_dense_training, prepare_for_pooled_training
from ssl_models.nn.frozen import freeze
from ssl_models.preprocessing import PreprocessingName
from ssl_models.weights import start
from ssl_models.weights.matching import load_if_whole, load_matching

log = logging.getLogger(__name__)

C = TypeVar("C", bound=PretrainingConfig)


class BackboneStart:
    """Builds `backbone` as the shared settings ask, for pooled features or, with `dense_sizes`, for feature maps."""

    def __init__(
        self,
        config: PretrainingConfig,
        image_size: int,
        dense_sizes: Sequence[int] = (),
        preprocessing: PreprocessingName | None = None,
    ) -> None:
        own = config.backbone
        self.weights = None if own.weights is None else start.read_starting_weights(own.weights)
        self.spec = start.choose_backbone(own, self.weights, image_size, bool(dense_sizes))
        self.preprocessing = start.choose_preprocessing(self.weights, image_size, preprocessing)
        self.backbone = create_backbone(self.spec, own.drop_path)
        self.width = (
            prepare_for_dense_training(self.backbone, dense_sizes)
            if dense_sizes
            else prepare_for_pooled_training(self.backbone, image_size)
        )
        if config.optimizer.freezes_backbone:
            freeze(self.backbone)
            if self.weights is None:
                log.warning("No --weights are given, so what is frozen in the backbone keeps its untrained values.")

    def load_weights(self, model: nn.Module, heads: Sequence[str]) -> None:
        """Any --weights go into the backbone, and into those of the model's `heads` that they fit whole."""
        if self.weights is not None:
            load_matching(self.backbone, self.weights, self.preprocessing)
            if found := [name for name in heads if load_if_whole(getattr(model, name), self.weights, f"{name}.")]:
                log.info(f"They also gave the {' and '.join(found)}.")

    def resolved(self, config: C) -> C:
        """With the shared settings that were unset filled in."""
        return replace(
            config,
            data=replace(config.data, canvas_size=config.data.canvas_for(self.preprocessing.image_size)),
            backbone=start.resolved(config.backbone, self.spec, self.weights),
            optimizer=config.optimizer.resolved(),
        )
