"""The square of a frame that the backbone sees."""

import torch.nn.functional as F
from torch import Tensor

_CROP_SHARE = 0.875


def centre_crop(pixels: Tensor, size: int) -> Tensor:
    """Return the (3, size, size) centre of a (3, H, W) frame.

    The resize is OpenCV's bicubic one, which is not antialiased, as in the TCA authors' features.
    """
    _, height, width = pixels.shape
    side = min(height, width)
    top = (height - side) // 2
    left = (width - side) // 2
    resized_side = round(size / _CROP_SHARE)
    square = F.interpolate(pixels[None, :, top : top + side, left : left + side], resized_side, mode="bicubic")[0]
    margin = (resized_side - size) // 2
    return square[:, margin : margin + size, margin : margin + size]
