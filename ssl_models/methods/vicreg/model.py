"""The VICReg network."""

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import process_count
from ssl_models.methods.vicreg.config import VicregModelConfig
from ssl_models.methods.vicreg.loss import vicreg_loss
from ssl_models.nn.projector import create_projector


class Vicreg(nn.Module):
    """A backbone and a projector, whose embeddings of two views should agree, vary, and be uncorrelated.

    Args:
        backbone: Maps images (B, C, H, W) to features (B, `width`).
        width: The number of its features.
        config: The projector and the loss.
    """

    def __init__(self, backbone: nn.Module, width: int, config: VicregModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.projector = create_projector([width, *config.projector_widths])

    def forward(self, views: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, for the `views` that `embed` takes."""
        return self.loss(self.embed(views))

    def embed(self, views: Tensor) -> Tensor:
        """Return the backbone's (B, 2, width) features of (2 * B, C, S, S) views: the first views, then the second."""
        return torch.stack([self.backbone(half) for half in views.chunk(2)], dim=1)

    def loss(self, features: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, from the (B, 2, width) features of this process's whole batch."""
        first, second = (self.projector(of_view) for of_view in features.unbind(1))
        return vicreg_loss(first, second, self.config, process_count())
