"""The changes that adapters make to images before a network sees them."""

import torch.nn.functional as F
from torch import Tensor


def zero_masked_pixels(images: Tensor, mask: Tensor | None) -> Tensor:
    """Return images (B, C, H, W) with zeros in the cells where `mask` (B, h, w) is true."""
    if mask is None:
        return images
    pixel_mask = F.interpolate(mask[:, None].float(), images.shape[2:], mode="nearest-exact") > 0
    return images.masked_fill(pixel_mask, 0)


def resize_to_whole_cells(images: Tensor, cell: tuple[int, int]) -> Tensor:
    """Return images (B, C, H, W) at the nearest size that the height and width of `cell` divide.

    Padding or cropping would move the cells away from the places that a dense loss assumes.
    """
    size = tuple(images.shape[2:])
    whole_size = tuple(max(1, round(side / step)) * step for side, step in zip(size, cell, strict=True))
    if whole_size == size:
        return images
    return F.interpolate(images, whole_size, mode="bilinear")
