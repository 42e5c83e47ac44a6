"""Colour changes with an amount for each image. Images are (N, 3, H, W) with values in 0..255."""

import torch
from torch import Tensor

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def grey(images: Tensor) -> Tensor:
    """(N, 1, H, W) luma, by ITU-R 601."""
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


def solarize(images: Tensor, chosen: Tensor) -> Tensor:
    """Invert, in the `chosen` (N,) images, the values that round to 128 or more."""
    return torch.where(_per_image(chosen) & (images >= 127.5), 255 - images, images)


def greyscale(images: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(_per_image(chosen), grey(images), images)


def gain_and_offset(images: Tensor, amounts: Tensor) -> Tensor:
    """For standardised images of any C channels. `amounts` are (N, 2 * C): the offsets, then the gains less 1."""
    offsets, gains = amounts[..., None, None].chunk(2, dim=1)
    return images * (1 + gains) + offsets


def jitter(images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Change brightness, contrast, saturation and hue, in an order of each image's own.

    Args:
        images: (N, 3, H, W).
        amounts: (N, 4). The first three are factors minus one, the last is turns of the colour wheel;
            zeros change nothing.
        order: (N, 4), each row a permutation of BRIGHTNESS, CONTRAST, SATURATION and HUE.
    """
    # Hue is much the costliest, so it runs once for all. Each image does its other changes before or after.
    hue_position = (order == HUE).to(torch.uint8).argmax(1)
    amount = amounts.gather(1, order)
    for position in (0, 1, 2):
        images = _blend(images, order[:, position], amount[:, position] * (position < hue_position))
    images = _turn_hue(images, amounts[:, HUE])
    for position in (1, 2, 3):
        images = _blend(images, order[:, position], amount[:, position] * (position > hue_position))
    return images


def _blend(images: Tensor, operation: Tensor, amount: Tensor) -> Tensor:
    """Move away from black (brightness), the mean grey (contrast) or each pixel's grey (saturation)."""
    luma = grey(images)
    from_mean = _per_image(-amount * (operation == CONTRAST)) * luma.mean((2, 3), keepdim=True)
    offset = torch.addcmul(from_mean, luma, _per_image(-amount * (operation == SATURATION)))
    return torch.addcmul(offset, images, _per_image(1 + amount)).clamp_(0, 255)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    scaled_sextant = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    sextant = scaled_sextant / chroma.clamp(min=1e-6) + 6 * _per_image(turns)
    # Red, green and blue peak at sextants 0, 2 and 4, and fade between one and two sextants away.
    offset = sextant - 2 * torch.arange(3, device=images.device).view(3, 1, 1)
    distance = (offset - 6 * (offset / 6).round()).abs()
    return value - chroma * (distance - 1).clamp(0, 1)


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
