"""The colour changes of the multi-task papers' code, in the 8-bit steps of OpenCV.

Images are (B, H, W, 3) integers in 0..255. As in OpenCV, a hue is in 0..179, which is half of its degrees.
"""

import torch
from torch import Tensor

SLOTS = 9
"""The random numbers that the changes of one image take."""

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_LARGEST_BRIGHTNESS_SHIFT = 32
_LARGEST_HUE_SHIFT = 18
_HUES = 180
_SIXTH = _HUES // 6
"""The hues from a primary colour to the next secondary one."""


def distort(images: Tensor, numbers: Tensor, probability: float) -> Tensor:
    """Change each image's brightness, contrast, saturation and hue, each with that probability.

    Args:
        images: (B, H, W, 3) integers in 0..255.
        numbers: (B, SLOTS) draws from 0..1: whether each of the four changes happens, their four amounts, and
            whether the contrast changes before or after the saturation and the hue.
        probability: The chance of each change.
    """
    draws = numbers[:, None, None, None]
    happens = draws[..., :4] < probability
    amounts = draws[..., 4:8]

    # Multiplying by `happens` makes a shift 0 for the images that keep their value.
    brightness_shift = 2 * _LARGEST_BRIGHTNESS_SHIFT * amounts[..., _BRIGHTNESS] - _LARGEST_BRIGHTNESS_SHIFT
    brightness_shift = brightness_shift.floor().int() * happens[..., _BRIGHTNESS]
    contrast_factor = torch.where(happens[..., _CONTRAST], 0.5 + amounts[..., _CONTRAST], 1)
    saturation_factor = torch.where(happens[..., _SATURATION], 0.5 + amounts[..., _SATURATION], 1)
    hue_shift = (2 * _LARGEST_HUE_SHIFT * amounts[..., _HUE]).int() - _LARGEST_HUE_SHIFT
    hue_shift = hue_shift * happens[..., _HUE]
    is_contrast_first = draws[..., 8] < 0.5

    images = (images + brightness_shift).clamp(0, 255)
    images = _scaled(images, contrast_factor.where(is_contrast_first, 1))
    hue, saturation, value = to_hsv(images)
    images = from_hsv((hue + hue_shift) % _HUES, _scaled(saturation, saturation_factor), value)
    return _scaled(images, contrast_factor.where(~is_contrast_first, 1))


def to_hsv(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the hue in 0..179, and the saturation and the value in 0..255, each as (B, H, W, 1)."""
    red, green, blue = images.split(1, dim=3)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    # The hue in sixths of the circle, times the chroma. It is measured from the strongest primary colour.
    sixths = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = _rounded_quotient(_SIXTH * sixths, chroma.clamp(min=1)) % _HUES
    saturation = _rounded_quotient(255 * chroma, value.clamp(min=1))
    return hue, saturation, value


def from_hsv(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    """Return the (B, H, W, 3) images that `to_hsv` gives these values for."""
    # Red, green and blue peak at 0, 60 and 120, and fade between 30 and 60 away.
    peaks = 2 * _SIXTH * torch.arange(3, device=hue.device, dtype=hue.dtype)
    half_circle = _HUES // 2
    distance = ((hue - peaks + half_circle) % _HUES - half_circle).abs()
    fading = (distance - _SIXTH).clamp(0, _SIXTH)
    full_scale = 255 * _SIXTH
    return _rounded_quotient(value * (full_scale - saturation * fading), full_scale)


def _scaled(values: Tensor, factor: Tensor) -> Tensor:
    return (values * factor).clamp(max=255).int()


def _rounded_quotient(numerator: Tensor, denominator: Tensor | int) -> Tensor:
    return (2 * numerator + denominator) // (2 * denominator)
