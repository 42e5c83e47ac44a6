"""The authors' colour changes, in the 8-bit steps of OpenCV. Images are (B, H, W, 3) integers in 0..255."""

import torch
from torch import Tensor

SLOTS = 9
"""The random numbers that they take."""


def distort(images: Tensor, numbers: Tensor, probability: float) -> Tensor:
    """`numbers` is (B, SLOTS) in 0..1: whether each of four changes happens, their amounts, and contrast's place."""
    draws = numbers[:, None, None, None]
    chosen, amounts = draws[..., :4] < probability, draws[..., 4:8]
    brightness = (64 * amounts[..., 0] - 32).floor().int() * chosen[..., 0]
    contrast, saturation = (torch.where(chosen[..., at], 0.5 + amounts[..., at], 1) for at in (1, 2))
    turn, contrast_first = ((36 * amounts[..., 3]).int() - 18) * chosen[..., 3], draws[..., 8] < 0.5

    images = _scaled((images + brightness).clamp(0, 255), contrast.where(contrast_first, 1))
    hue, strength, value = to_hsv(images)
    images = from_hsv((hue + turn) % 180, _scaled(strength, saturation), value)
    return _scaled(images, contrast.where(~contrast_first, 1))


def _scaled(values: Tensor, factor: Tensor) -> Tensor:
    return (values * factor).clamp(max=255).int()


def _rounded(numerator: Tensor, denominator: Tensor | int) -> Tensor:
    return (2 * numerator + denominator) // (2 * denominator)


def to_hsv(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Hue in 0..179, saturation and value in 0..255, each (B, H, W, 1)."""
    red, green, blue = images.split(1, dim=3)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    sixths = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    return _rounded(30 * sixths, chroma.clamp(min=1)) % 180, _rounded(255 * chroma, value.clamp(min=1)), value


def from_hsv(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    # Red, green and blue peak at 0, 60 and 120, and fade between 30 and 60 away.
    away = ((hue - 60 * torch.arange(3, device=hue.device, dtype=hue.dtype) + 90) % 180 - 90).abs()
    return _rounded(value * (255 * 30 - saturation * (away - 30).clamp(0, 30)), 255 * 30)
