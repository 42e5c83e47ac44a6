"""The VICReg network."""

from typing import Literal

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

    def forward(self, inputs: Tensor, stage: Literal["both", "embed", "loss"] = "both") -> dict[str, Tensor]:
        """`inputs` is (2 * B, 3, S, S): the first views, then the second. The stages are those of `backward_whole`."""
        features = inputs if stage == "loss" else torch.stack([self.backbone(half) for half in inputs.chunk(2)], dim=1)
        if stage == "embed":
            return {"features": features}
        first, second = map(self.projector, features.unbind(1))
        return vicreg_loss(first, second, self.config, process_count())
