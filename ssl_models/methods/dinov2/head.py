"""DINOv2's head, which compares a token with learned prototypes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.methods.dinov2.config import Dinov2ModelConfig
from ssl_models.nn.precision import unit_length
from ssl_models.nn.projector import small_linear


class Prototypes(nn.Module):
    """The weights of a weight-normalised linear layer: a direction and a gain for each prototype."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(nn.Linear(width, count, bias=False).weight.data)
        self.gains = nn.Parameter(torch.ones(count))

    def forward(self) -> Tensor:
        """Return the (count, width) prototypes."""
        return self.gains[:, None] * F.normalize(self.directions)


class Head(nn.Module):
    """Maps tokens to unit vectors. Their products with `prototypes()` are the logits."""

    def __init__(self, width: int, config: Dinov2ModelConfig) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            small_linear(width, config.head_width),
            nn.GELU(),
            small_linear(config.head_width, config.head_width),
            nn.GELU(),
            small_linear(config.head_width, config.bottleneck_width),
        )
        self.prototypes = Prototypes(config.prototypes or 0, config.bottleneck_width)

    def forward(self, tokens: Tensor) -> Tensor:
        return unit_length(self.layers(tokens))
