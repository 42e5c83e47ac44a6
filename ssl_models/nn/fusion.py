"""Rewrites of a network that make its step faster: the fused BatchNorm, ReLU and pool, and the folded stem.

Values, gradients and the tensors' names stay as they are. benchmarks/gpu_counts.py counts the bytes moved.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from ssl_models.nn.batch_norm import CrossProcessBatchNorm, materialized

_FUSABLE_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, CrossProcessBatchNorm)
_CHANNEL_MULTIPLE = 8
"""cuDNN's fast kernels need a number of channels that this divides."""


def fuse_norms(model: nn.Module) -> None:
    """Move each ReLU that follows a BatchNorm into that norm, and a ResNet's max-pool too.

    Call it after `share_batch_norm`. It works in place, and what it does not recognise stays as it is.
    """
    for module in list(model.modules()):
        if type(module) is nn.Sequential:
            for norm_name, activation_name in pairwise(list(module._modules)):
                _move_relu_into_norm(module, norm_name, activation_name)
        elif type(module) in (BasicBlock, Bottleneck):
            _fuse_residual_block(module)
        elif type(module) is ResNet:
            is_fused = _move_relu_into_norm(module, "bn1", "act1")
            if is_fused and _has_plain_pool(module):
                module.__class__ = _PoolingResNet


def _fuse_residual_block(block: Any) -> None:
    if type(block.drop_block) is not nn.Identity:
        return
    last = 3 if type(block) is Bottleneck else 2
    for number in range(1, last):
        _move_relu_into_norm(block, f"bn{number}", f"act{number}")
    # The shortcut is added between the last norm and its ReLU.
    if type(getattr(block, f"act{last}")) is nn.ReLU:
        setattr(block, f"act{last}", _ResidualRelu())


def _move_relu_into_norm(parent: nn.Module, norm_name: str, activation_name: str) -> bool:
    """Fuse two children of `parent` if they are a plain BatchNorm and a ReLU, and return whether they were."""
    norm = getattr(parent, norm_name)
    is_plain_norm = type(norm) in _FUSABLE_NORMS and type(getattr(norm, "act", nn.Identity())) is nn.Identity
    if not is_plain_norm or type(getattr(parent, activation_name)) is not nn.ReLU:
        return False
    fused = norm if isinstance(norm, CrossProcessBatchNorm) else CrossProcessBatchNorm(norm, processes=1)
    fused.act = getattr(parent, activation_name)
    setattr(parent, norm_name, fused)
    setattr(parent, activation_name, nn.Identity())
    return True


def _has_plain_pool(resnet: Any) -> bool:
    """Return whether its max-pool is the one that `pooling` computes, and `_PoolingResNet` can stand in for it."""
    pool = resnet.maxpool
    if type(pool) is not nn.MaxPool2d or resnet.grad_checkpointing:
        return False
    return pool.kernel_size == 3 and pool.stride == 2 and pool.padding == pool.dilation == 1 and not pool.ceil_mode


class _PoolingResNet(ResNet):
    """A ResNet whose first norm also applies the ReLU and the max-pool."""

    def forward_features(self, x: Tensor) -> Tensor:
        pooled = self.bn1(self.conv1(x), pool=True)
        return self.layer4(self.layer3(self.layer2(self.layer1(pooled))))


class _ResidualRelu(nn.Module):
    """The ReLU that ends a residual block.

    Compiled, it writes its gradient to memory. Otherwise each kernel that needs it adds up the later blocks' again.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _MaterializeGradient.apply(inputs).relu()
        return inputs.relu_()


class _MaterializeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        return inputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return materialized(gradient)


def fold_stems(model: nn.Module) -> None:
    """Turn every plain convolution of an RGB image into a `FoldedStem`, in place. Its tensors and their names stay."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.in_channels == 3 and _is_plain(layer):
            layer.__class__ = FoldedStem


def _is_plain(convolution: nn.Conv2d) -> bool:
    """Return whether it is square, pads with a number of zeros, and has neither groups nor dilation."""
    if isinstance(convolution.padding, str) or convolution.padding_mode != "zeros":
        return False
    shapes = (convolution.kernel_size, convolution.stride, convolution.padding)
    is_square = all(height == width for height, width in shapes)
    return is_square and convolution.groups == 1 and convolution.dilation == (1, 1)


class FoldedStem(nn.Conv2d):
    """A convolution with the same weights and result, which folds each stride x stride cell of pixels into channels.

    cuDNN's fast kernels need a multiple of 8 channels. A ResNet's 7x7 convolution of 3 becomes a 4x4 one of 16.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Convolve images (B, 3, H, W)."""
        kernel = self.kernel_size[0]
        stride = self.stride[0]
        padding = int(self.padding[0])
        folded_kernel = math.ceil(kernel / stride)

        def padding_after(side: int) -> int:
            """Return the padding that ends a side with the last whole cell that the folded kernel reads."""
            cells = (side + 2 * padding - kernel) // stride + folded_kernel
            return cells * stride - side - padding

        height, width = input.shape[2:]
        images = F.pad(input, (padding, padding_after(width), padding, padding_after(height)))
        spare_taps = folded_kernel * stride - kernel
        weight = F.pad(self.weight, (0, spare_taps, 0, spare_taps))
        return F.conv2d(_fold_cells(images, stride), _fold_cells(weight, stride), self.bias)


def _fold_cells(pixels: Tensor, stride: int) -> Tensor:
    """Return (N, C, H, W) as (N, stride * stride * C and some zeros, H / stride, W / stride), channels-last."""
    cells = pixels.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).permute(0, 2, 4, 3, 5, 1).flatten(3)
    return F.pad(cells, (0, -cells.shape[3] % _CHANNEL_MULTIPLE)).permute(0, 3, 1, 2)
