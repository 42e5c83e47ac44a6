"""The first convolution, in a shape that tensor cores take."""

import torch.nn.functional as F
from torch import Tensor, nn

_CHANNEL_MULTIPLE = 8


class FoldedStem(nn.Conv2d):
    """The same weights and result, computed with each stride x stride cell of pixels folded into the channels.

    cuDNN's fast kernels need a multiple of 8 channels. A ResNet's 7x7 convolution of 3 becomes a 4x4 one of 16.
    """

    def forward(self, input: Tensor) -> Tensor:
        (kernel, _), (stride, _), padding = self.kernel_size, self.stride, int(self.padding[0])
        taps = -(-kernel // stride)
        below, beside = (
            ((side + 2 * padding - kernel) // stride + taps) * stride - side - padding for side in input.shape[2:]
        )
        images = F.pad(input, (padding, beside, padding, below))
        weight = F.pad(self.weight, (0, taps * stride - kernel) * 2)
        return F.conv2d(_folded(images, stride), _folded(weight, stride), self.bias)


def _folded(x: Tensor, stride: int) -> Tensor:
    """(N, C, H, W) -> (N, stride * stride * C and some zeros, H / stride, W / stride), channels-last."""
    cells = x.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).permute(0, 2, 4, 3, 5, 1).flatten(3)
    return F.pad(cells, (0, -cells.shape[3] % _CHANNEL_MULTIPLE)).permute(0, 3, 1, 2)


def fold_stems(model: nn.Module) -> None:
    """Change, in place, every plain convolution of an RGB image. Its tensors and their names stay."""
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or layer.in_channels != 3 or isinstance(layer.padding, str):
            continue
        is_square = all(first == second for first, second in (layer.kernel_size, layer.stride, layer.padding))
        if is_square and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros"):
            layer.__class__ = FoldedStem
