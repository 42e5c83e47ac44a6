"""The backbone that a pretraining run begins with."""

import logging
from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from ssl_models.config.shared import BackboneConfig
from ssl_models.nn.backbones import create_backbone
from ssl_models.preprocessing import PreprocessingName
from ssl_models.weights import start
from ssl_models.weights.matching import load_if_whole, load_matching

log = logging.getLogger(__name__)

C = TypeVar("C", bound=BackboneConfig)


class BackboneStart:
    """Builds `backbone` as --backbone, --weights and the image size ask. A `dense` method gets a wider feature map."""

    def __init__(
        self,
        config: BackboneConfig,
        image_size: int,
        dense: bool = False,
        preprocessing: PreprocessingName | None = None,
        drop_path: float = 0.0,
    ) -> None:
        self.weights = None if config.weights is None else start.read_starting_weights(config.weights)
        self.spec = start.choose_backbone(config, self.weights, image_size, dense)
        self.preprocessing = start.choose_preprocessing(self.weights, image_size, preprocessing)
        self.backbone = create_backbone(self.spec, drop_path)

    def load_weights(self, model: nn.Module, heads: Sequence[str]) -> None:
        """Any --weights go into the backbone, and into those of the model's `heads` that they fit whole."""
        if self.weights is not None:
            load_matching(self.backbone, self.weights, self.preprocessing)
            if found := [name for name in heads if load_if_whole(getattr(model, name), self.weights, f"{name}.")]:
                log.info(f"They also gave the {' and '.join(found)}.")

    def resolved(self, config: C) -> C:
        """The settings that give this backbone again."""
        return start.resolved(config, self.spec, self.weights)
