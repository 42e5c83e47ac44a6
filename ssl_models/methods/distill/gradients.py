"""The demo's teacher, which has no weights to download."""

import math

import torch
from torch import Tensor, nn

NAME = "builtin:gradients"
_DIRECTIONS = 8
_CELLS = 4


def _cell_means(values: Tensor, dim: int) -> Tensor:
    """Average one axis into cells. On Apple's GPU, torch's adaptive pooling refuses a length that does not divide."""
    length = values.shape[dim]
    means = []
    for cell in range(_CELLS):
        start = cell * length // _CELLS
        end = math.ceil((cell + 1) * length / _CELLS)
        means.append(values.narrow(dim, start, end - start).mean(dim))
    return torch.stack(means, dim)


class GradientHistograms(nn.Module):
    """Histograms of oriented gradients (Dalal and Triggs 2005) in 4 x 4 cells, behind the methods of a timm model."""

    directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(_DIRECTIONS) * 2 * math.pi / _DIRECTIONS
        self.register_buffer("directions", torch.stack([angles.cos(), angles.sin()], dim=1))

    def forward_features(self, images: Tensor) -> Tensor:
        """Return (B, directions, cells, cells): the root mean square of the slope along each direction."""
        grey = images.mean(1, keepdim=True)
        slopes = torch.stack([grey.diff(dim=2)[..., 1:], grey.diff(dim=3)[:, :, 1:]], dim=2)
        slopes_along = (slopes * self.directions[..., None, None]).sum(2).relu()
        return _cell_means(_cell_means(slopes_along.square(), dim=-1), dim=-2).sqrt()

    def forward_head(self, cells: Tensor) -> Tensor:
        return cells.flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))
