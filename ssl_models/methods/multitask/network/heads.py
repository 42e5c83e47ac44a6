"""The heads, which turn a decoder's (B, H / 4, W / 4, C) features into one task's (B, K, H, W) output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DECODER_STRIDE = 4
"""The side of a cell of a decoder's features, in pixels."""


class TransposeHead(nn.Module):
    """The published head: two transposed convolutions that each double the sides, and a 1x1 convolution."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.upsample1 = nn.ConvTranspose2d(width, width // 2, kernel_size=2, stride=2)
        self.upsample2 = nn.ConvTranspose2d(width // 2, width // 4, kernel_size=2, stride=2)
        self.last_conv = nn.Conv2d(width // 4, outputs, kernel_size=1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the (B, K, 4 * h, 4 * w) output for (B, h, w, C) features."""
        with torch.autocast(features.device.type, enabled=False):
            weight, bias = self._merge_layers()
        count, height, width, _ = features.shape
        cells = F.linear(features, weight.flatten(0, 4), bias.repeat(2, 2, 1).flatten())
        cells = cells.view(count, height, width, 4, 4, -1)
        return cells.transpose(2, 3).reshape(count, 4 * height, 4 * width, -1).permute(0, 3, 1, 2)

    def _merge_layers(self) -> tuple[Tensor, Tensor]:
        """Return the (2, 2, 2, 2, K, C) weight and the (2, 2, K) bias that give a cell's 4x4 pixels at once.

        That is possible as the three layers are linear, and their windows do not overlap.
        """
        first = self.upsample1
        second = self.upsample2
        last = self.last_conv
        assert first.bias is not None and second.bias is not None and last.bias is not None
        # The channels are c -> m -> n -> k. The first kernel's rows and columns are i and j, the second's y and x.
        last_two = torch.einsum("mnyx,kn->myxk", second.weight, last.weight.flatten(1))
        weight = torch.einsum("cmij,myxk->iyjxkc", first.weight, last_two)
        bias = torch.einsum("m,myxk->yxk", first.bias, last_two) + last.weight.flatten(1) @ second.bias + last.bias
        return weight, bias


class BaseHead(nn.Module):
    """A 1x1 convolution and a bilinear enlargement."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.last_conv = nn.Conv2d(width, outputs, kernel_size=1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the (B, K, 4 * h, 4 * w) output for (B, h, w, C) features."""
        outputs = self.last_conv(features.permute(0, 3, 1, 2))
        return F.interpolate(outputs, scale_factor=DECODER_STRIDE, mode="bilinear")
