"""Rewrites of a network that make its step faster: the fused BatchNorm, ReLU and pool, and the folded stem.

Values, gradients and the tensors' names stay as they are. docs/performance.md has the counts.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from ssl_models.nn.batch_norm import CrossProcessBatchNorm, stored

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, CrossProcessBatchNorm)
_CHANNEL_MULTIPLE = 8


class _StoreGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return stored(gradient)


class _ResidualRelu(nn.Module):
    """Ends a residual block. Otherwise each kernel that needs this gradient adds up the later blocks' again."""

    def forward(self, x: Tensor) -> Tensor:
        return _StoreGradient.apply(x).relu() if torch.compiler.is_compiling() else x.relu_()


class _PoolingResNet(ResNet):
    def forward_features(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x), pool=True)
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


def fuse_norms(model: nn.Module) -> None:
    """In place, and after `share_batch_norm`. What it does not recognise stays as it is."""
    for module in list(model.modules()):
        if type(module) is nn.Sequential:
            for norm, activation in pairwise(list(module._modules)):
                _move_relu_into_norm(module, norm, activation)
        elif type(module) in (BasicBlock, Bottleneck) and type(module.drop_block) is nn.Identity:
            *inner, last = (1, 2, 3) if type(module) is Bottleneck else (1, 2)
            for number in inner:
                _move_relu_into_norm(module, f"bn{number}", f"act{number}")
            if type(getattr(module, f"act{last}")) is nn.ReLU:
                setattr(module, f"act{last}", _ResidualRelu())
        elif type(module) is ResNet and _move_relu_into_norm(module, "bn1", "act1") and _has_plain_pool(module):
            module.__class__ = _PoolingResNet


def _move_relu_into_norm(parent: nn.Module, name: str, activation: str) -> bool:
    norm = getattr(parent, name)
    is_plain = type(norm) in _NORMS and type(getattr(norm, "act", nn.Identity())) is nn.Identity
    if not is_plain or type(getattr(parent, activation)) is not nn.ReLU:
        return False
    fused = norm if isinstance(norm, CrossProcessBatchNorm) else CrossProcessBatchNorm(norm, processes=1)
    fused.act = getattr(parent, activation)
    setattr(parent, name, fused)
    setattr(parent, activation, nn.Identity())
    return True


def _has_plain_pool(resnet: Any) -> bool:
    pool = resnet.maxpool
    if type(pool) is not nn.MaxPool2d or resnet.grad_checkpointing:
        return False
    return (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (3, 2, 1, 1, False)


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
