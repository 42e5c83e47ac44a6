"""The Barlow Twins network."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_models.core.distributed import process_count
from ssl_models.methods.barlow_twins.config import BarlowTwinsModelConfig
from ssl_models.methods.barlow_twins.loss import correlation_loss, standardize
from ssl_models.nn.precision import at_least_float32
from ssl_models.nn.projector import create_projector


class BarlowTwins(nn.Module):
    """Makes the embeddings of two twins agree, and their dimensions uncorrelated.

    Args:
        backbone: Maps (B, 3, H, W) to (B, `width`). If none of its parameters needs a gradient, it stays in eval mode.
        width: Number of its features.
        config: The projector and the loss.
    """

    def __init__(self, backbone: nn.Module, width: int, config: BarlowTwinsModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.projector = create_projector([width, *config.projector_widths])
        self.bn = nn.BatchNorm1d(config.projector_widths[-1], affine=False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep a frozen backbone and frozen BatchNorm layers in eval mode."""
        super().train(mode)
        is_frozen = not any(parameter.requires_grad for parameter in self.backbone.parameters())
        for layer in self.backbone.modules():
            if is_frozen or (self.config.freeze_batch_norm and isinstance(layer, _BatchNorm)):
                layer.training = False
        return self

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, for the twins that `embed` takes."""
        return self.loss(self.embed(inputs))

    def embed(self, twins: Tensor) -> Tensor:
        """Return the backbone's (B, 2, width) features of (2 * B, C, S, S) twins: the first ones, then the second.

        Each half is one batch for BatchNorm.
        """
        return torch.stack([self.backbone(half) for half in twins.chunk(2)], dim=1)

    def loss(self, features: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, from (B, 2, width) features; see `correlation_loss`.

        In training it covers the batches of all processes, and in eval mode this one's alone.
        """
        first, second = (at_least_float32(self.projector(twins)) for twins in features.unbind(1))
        if self.training:
            return correlation_loss(self.bn(first), self.bn(second), self.config.off_diagonal_weight, process_count())
        return correlation_loss(standardize(first), standardize(second), self.config.off_diagonal_weight)
