"""From a decoder's (B, H / 4, W / 4, C) to a task's raw output, (B, K, H, W)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TransposeHead(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.upsample1 = nn.ConvTranspose2d(width, width // 2, 2, 2)
        self.upsample2 = nn.ConvTranspose2d(width // 2, width // 4, 2, 2)
        self.last_conv = nn.Conv2d(width // 4, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        """The three layers are linear and their windows do not overlap, so one matrix gives a cell's 4x4 pixels."""
        first, second, last = self.upsample1, self.upsample2, self.last_conv
        assert first.bias is not None and second.bias is not None and last.bias is not None
        with torch.autocast(x.device.type, enabled=False):
            tail = torch.einsum("mnyx,kn->myxk", second.weight, last.weight.flatten(1))
            weight = torch.einsum("cmij,myxk->iyjxkc", first.weight, tail)
            bias = torch.einsum("m,myxk->yxk", first.bias, tail) + last.weight.flatten(1) @ second.bias + last.bias
        count, height, width, _ = x.shape
        cells = F.linear(x, weight.flatten(0, 4), bias.repeat(2, 2, 1).flatten()).view(count, height, width, 4, 4, -1)
        return cells.transpose(2, 3).reshape(count, 4 * height, 4 * width, -1).permute(0, 3, 1, 2)


class BaseHead(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.last_conv = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.last_conv(x.permute(0, 3, 1, 2)), scale_factor=4, mode="bilinear")
