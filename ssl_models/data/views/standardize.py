"""Standardisation, the last step of every view."""

import torch
from torch import Tensor, nn

from ssl_models.core.preprocessing import Preprocessing

_DEVIATIONS_SHOWN = 5
"""For data without colour, how many standard deviations lie between a display's black and its white."""


class Standardize(nn.Module):
    """Turns (N, C, H, W) values in 0..255 into a network's input: standardised, and channels-last in memory."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self._is_colour = preprocessing.is_colour
        self._has_neighbours = bool(preprocessing.values and preprocessing.values.has_neighbours)
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def undo(self, images: Tensor) -> Tensor:
        """Return standardised (..., C, H, W) images as (..., 3, H, W) RGB in 0..1, for display.

        For data without colour, each of the three is the mean of a third of the channels. A slice between its
        neighbours is shown without them.
        """
        if self._is_colour:
            return ((images * self.std + self.mean) / 255).clamp(0, 1)
        if self._has_neighbours:
            images = images[..., 1:2, :, :]
        *leading, _, height, width = images.shape
        pixels = images.movedim(-3, -1).flatten(0, -2).cpu()  # Apple's GPU pools only sizes that divide.
        thirds = nn.functional.adaptive_avg_pool1d(pixels, 3).to(images.device)
        rgb = thirds.view(*leading, height, width, 3).movedim(-1, -3)
        return (0.5 + rgb / _DEVIATIONS_SHOWN).clamp(0, 1)
