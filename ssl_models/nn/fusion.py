"""Regroups a network's BatchNorm, ReLU and pooling so that its compiled step moves fewer bytes.

Values, gradients and the tensors' names stay as they are. docs/performance.md has the counts.
"""

from itertools import pairwise
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from ssl_models.nn.batch_norm import CrossProcessBatchNorm, stored

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, CrossProcessBatchNorm)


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
