"""The demo's teacher, which has no weights to download."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "builtin:gradients"
_DIRECTIONS, _CELLS = 8, 4


class GradientHistograms(nn.Module):
    """Histograms of oriented gradients (Dalal and Triggs 2005) in 4 x 4 cells, behind the methods of a timm model."""

    directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(_DIRECTIONS) * 2 * math.pi / _DIRECTIONS
        self.register_buffer("directions", torch.stack([angles.cos(), angles.sin()], dim=1))

    def forward_features(self, images: Tensor) -> Tensor:
        grey = images.mean(1, keepdim=True)
        slopes = torch.stack([grey.diff(dim=2)[..., 1:], grey.diff(dim=3)[:, :, 1:]], dim=2)
        along = (slopes * self.directions[..., None, None]).sum(2).relu()
        return F.adaptive_avg_pool2d(along.square(), _CELLS).sqrt()

    def forward_head(self, cells: Tensor) -> Tensor:
        return cells.flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))
