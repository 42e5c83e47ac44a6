"""A light path from the pixels to the outputs, for the detail that an encoder's patches or strides lose.

It is shaped like a small U-Net (Ronneberger, Fischer and Brox 2015), with the decoder's features at its bottom.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.methods.multitask.network.heads import DECODER_STRIDE

_FULL_WIDTH = 16
_HALF_WIDTH = 32
_QUARTER_WIDTH = 64


class Details(NamedTuple):
    """Images (B, C, H, W), and maps of them at their whole, half and quarter resolution."""

    images: Tensor
    full: Tensor
    half: Tensor
    quarter: Tensor


class DetailEncoder(nn.Module):
    """Three convolutions on images of this many channels. All tasks share them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.at_full = _convolution(channels, _FULL_WIDTH)
        self.at_half = _convolution(_FULL_WIDTH, _HALF_WIDTH, stride=2)
        self.at_quarter = _convolution(_HALF_WIDTH, _QUARTER_WIDTH, stride=2)

    def forward(self, images: Tensor) -> Details:
        """Return the maps of normalised (B, C, H, W) images."""
        images = images.contiguous(memory_format=torch.channels_last)
        full = self.at_full(images)
        half = self.at_half(full)
        return Details(images, full, half, self.at_quarter(half))


class DetailHead(nn.Module):
    """Adds up three outputs: a coarse one that is wide enough for many classes, a fine one, and each pixel's own.

    Args:
        width: The channels of the decoder's features.
        outputs: Those of the task.
        channels: Those of the images.
    """

    def __init__(self, width: int, outputs: int, channels: int) -> None:
        super().__init__()
        self.at_quarter = _convolution(width + _QUARTER_WIDTH, _QUARTER_WIDTH)
        self.to_half = nn.Conv2d(_QUARTER_WIDTH, _HALF_WIDTH, kernel_size=1)
        self.at_half = _convolution(_HALF_WIDTH, _HALF_WIDTH)
        self.to_full = nn.Conv2d(_HALF_WIDTH, _FULL_WIDTH, kernel_size=1)
        self.at_full = _convolution(_FULL_WIDTH, _FULL_WIDTH)
        self.last_conv = nn.ModuleDict(
            {
                "coarse": nn.Conv2d(width + _QUARTER_WIDTH, outputs, kernel_size=1),
                "fine": nn.Conv2d(_FULL_WIDTH, outputs, kernel_size=1, bias=False),
                "pixels": nn.Conv2d(channels, outputs, kernel_size=1),
            }
        )
        for parameter in self.last_conv["pixels"].parameters():
            nn.init.zeros_(parameter)

    @torch.no_grad()
    def start_from(self, weight: Tensor, bias: Tensor) -> None:
        """Make the output that of a linear function of each pixel's channels, with a (K, C) weight and a (K,) bias."""
        for parameter in self.last_conv.parameters():
            parameter.zero_()
        of_pixels = self.last_conv["pixels"]
        of_pixels.get_parameter("weight")[:, :, 0, 0] = weight
        of_pixels.get_parameter("bias")[:] = bias

    def forward(self, features: Tensor, details: Details) -> Tensor:
        """Return the (B, K, 4 * h, 4 * w) output for a decoder's (B, h, w, C) features."""
        features = features.permute(0, 3, 1, 2)
        quarter = self.at_quarter(torch.cat([features, details.quarter], 1))
        half = self.at_half(_enlarged(self.to_half(quarter), 2) + details.half)
        full = self.at_full(_enlarged(self.to_full(half), 2) + details.full)
        coarse = self.last_conv["coarse"](torch.cat([features, quarter], 1))
        corrections = self.last_conv["fine"](full) + self.last_conv["pixels"](details.images)
        return _enlarged(coarse, DECODER_STRIDE) + corrections


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def _enlarged(maps: Tensor, factor: int) -> Tensor:
    return F.interpolate(maps, scale_factor=factor, mode="bilinear")
