"""The VICReg network."""

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import process_count
from ssl_models.methods.vicreg.config import VicregModelConfig
from ssl_models.methods.vicreg.loss import vicreg_loss
from ssl_models.nn.projector import create_projector


class Vicreg(nn.Module):
    """`backbone` maps (B, 3, H, W) to (B, `width`)."""

    def __init__(self, backbone: nn.Module, width: int, config: VicregModelConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        self.projector = create_projector([width, *config.projector_widths])

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return self.loss(self.embed(inputs))

    def embed(self, views: Tensor) -> Tensor:
        return torch.stack([self.backbone(half) for half in views.chunk(2)], dim=1)

    def loss(self, features: Tensor) -> dict[str, Tensor]:
        first, second = map(self.projector, features.unbind(1))
        return vicreg_loss(first, second, self.config, process_count())
