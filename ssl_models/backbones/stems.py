"""Changes to the first convolution of a backbone: its size, and the channels that it takes."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import nn

from ssl_models.backbones.adapters import adapt
from ssl_models.core.errors import UserError


def first_convolution(backbone: nn.Module) -> tuple[str, nn.Conv2d]:
    """Return the convolution that takes the images, after its name within the backbone."""
    channels = adapt(backbone).channels
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Conv2d) and module.in_channels == channels:
            return name, module
    raise UserError("--small-stem needs a backbone that starts with a convolution. Leave it out.")


def stem_convolution(channels: int, width: int, kernel_size: int, stride: int, bias: bool) -> nn.Conv2d:
    """Return a new first convolution, initialised as a ResNet's is."""
    convolution = nn.Conv2d(channels, width, kernel_size, stride, padding=kernel_size // 2, bias=bias)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


def make_stem_small(backbone: nn.Module) -> None:
    """Replace the first convolution with a 3x3 one of stride 1, and drop any max-pool."""
    name, stock = first_convolution(backbone)
    has_bias = stock.bias is not None
    small = stem_convolution(stock.in_channels, stock.out_channels, kernel_size=3, stride=1, bias=has_bias)
    backbone.set_submodule(name, small)
    if hasattr(backbone, "maxpool"):
        backbone.maxpool = nn.Identity()


def stem_stride(architecture: str) -> int:
    """Return the factor of downsampling that a small stem removes from one of timm's architectures."""
    with torch.device("meta"):
        backbone = timm.create_model(architecture, num_classes=0)
    _, convolution = first_convolution(backbone)
    pool_stride = 2 if hasattr(backbone, "maxpool") else 1
    return convolution.stride[0] * pool_stride


def reverse_colour_order(backbone: nn.Module) -> None:
    """Change the backbone in place, so that it gives for RGB what it gave for BGR."""
    _, convolution = first_convolution(backbone)
    kernel = convolution.weight.data
    kernel.copy_(kernel.flip(1))


def choose_channels(backbone: Any, chosen: Sequence[int], channels: int) -> None:
    """Change an RGB backbone in place, so that it takes `channels` channels and sees the `chosen` three as RGB."""
    _, convolution = first_convolution(backbone)
    rgb_kernel = convolution.weight.data
    kernel = rgb_kernel.new_zeros(len(rgb_kernel), channels, *convolution.kernel_size)
    convolution.weight.data = kernel.index_add(1, torch.tensor(chosen), rgb_kernel)
    convolution.in_channels = channels
    backbone.input_channels = channels
