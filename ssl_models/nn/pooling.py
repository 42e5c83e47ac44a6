"""A ResNet's max-pool (3x3, stride 2, padding 1) in steps that the compiler can fuse with their neighbours.

torch's own stores its input, and scatters its gradient in float32. An `argmax` here is the position of a pixel within
its window, counted row by row from 0 to 8.
"""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

_WINDOW = 3


def max_and_argmax(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest pixel of each window of (B, C, H, W), and its position as int8. Both are (B, C, h, w).

    Of equal pixels the first wins, as in torch's own pool.
    """
    largest, *others = _pixels_by_position(inputs, padding=-torch.inf)
    argmax = torch.zeros_like(largest, dtype=torch.int8)
    for position, pixels in enumerate(others, 1):
        argmax = argmax.masked_fill(pixels > largest, position)
        largest = torch.maximum(pixels, largest)
    return largest, argmax


def select(inputs: Tensor, argmax: Tensor) -> Tensor:
    """Return (B, C, h, w): the pixel that `argmax` points to in each window of (B, C, H, W)."""
    selected, *others = _pixels_by_position(inputs, padding=0)
    for position, pixels in enumerate(others, 1):
        selected = torch.where(argmax == position, pixels, selected)
    return selected


def select_backward(gradient: Tensor, argmax: Tensor, size: Sequence[int]) -> Tensor:
    """Return the gradient of the inputs of `select`, (B, C, *size), from that of its output.

    Instead of a scatter, each pixel looks into the four windows that may have selected it.
    """
    height, width = gradient.shape[2:]
    gradient = _over_2x2_pixels(gradient)
    argmax = _over_2x2_pixels(argmax)
    steps = torch.arange(2, device=argmax.device)
    shares = []
    for down, across in product(range(2), repeat=2):
        # Where the 2x2 pixels lie in the window that is `down` and `across` from theirs. Below 0 is outside it.
        row = (steps + 1 - 2 * down).view(2, 1, 1, 1)
        column = (steps + 1 - 2 * across).view(2, 1)
        window_gradient = gradient[:, down : down + height, :, across : across + width]
        window_argmax = argmax[:, down : down + height, :, across : across + width]
        was_selected = (window_argmax == _WINDOW * row + column) & (row >= 0) & (column >= 0)
        shares.append(window_gradient.where(was_selected, 0))
    total = shares[0] + shares[1] + shares[2] + shares[3]  # (B, h, 2, w, 2, C)
    by_pixel = total.flatten(3, 4).flatten(1, 2)
    return by_pixel[:, : size[0], : size[1]].permute(0, 3, 1, 2)


def _pixels_by_position(inputs: Tensor, padding: float) -> list[Tensor]:
    """Return nine of (B, C, h, w): for each position, the pixel that every window has there."""
    height, width = inputs.shape[2:]
    padded = F.pad(inputs, (1, 1, 1, 1), value=padding)
    positions = product(range(_WINDOW), repeat=2)
    return [padded[..., top : top + height : 2, left : left + width : 2] for top, left in positions]


def _over_2x2_pixels(windows: Tensor) -> Tensor:
    """Return (B, C, h, w) as (B, h + 1, 1, w + 1, 1, C), to broadcast over the 2x2 pixels from each window's centre."""
    return F.pad(windows, (0, 1, 0, 1)).permute(0, 2, 3, 1)[:, :, None, :, None]
