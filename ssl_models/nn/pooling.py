"""A ResNet's max-pool (3x3, stride 2, padding 1) in steps that the compiler can fuse with their neighbours.

torch's own stores its input, and scatters its gradient in float32. A pixel's place in its window counts from 0 to 8.
"""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def _windows(x: Tensor, padding: float) -> list[Tensor]:
    """For each place, the pixel that every window has there."""
    padded, (height, width) = F.pad(x, (1, 1, 1, 1), value=padding), x.shape[2:]
    return [padded[..., row : row + height : 2, left : left + width : 2] for row, left in product(range(3), repeat=2)]


def largest_and_places(x: Tensor) -> tuple[Tensor, Tensor]:
    """(B, C, H, W) -> two of (B, C, h, w), the second int8. Of equal pixels the first wins, as in torch's own."""
    largest, *others = _windows(x, -torch.inf)
    places = torch.zeros_like(largest, dtype=torch.int8)
    for place, pixels in enumerate(others, 1):
        places, largest = places.masked_fill(pixels > largest, place), torch.maximum(pixels, largest)
    return largest, places


def take(x: Tensor, places: Tensor) -> Tensor:
    """Each window's pixel at its place."""
    taken, *others = _windows(x, 0)
    for place, pixels in enumerate(others, 1):
        taken = torch.where(places == place, pixels, taken)
    return taken


def put_back(gradient: Tensor, places: Tensor, size: Sequence[int]) -> Tensor:
    """The gradient of `take`, of (B, C, *size). Each pixel looks into the four windows that may have taken it."""
    height, width = gradient.shape[2:]
    # As (B, h, 1, w, 1, C), to broadcast over the 2x2 pixels that lie at and after a window's centre.
    gradient, places = (F.pad(x, (0, 1, 0, 1)).permute(0, 2, 3, 1)[:, :, None, :, None] for x in (gradient, places))
    steps, shares = torch.arange(2, device=places.device), []
    for down, across in product(range(2), repeat=2):
        row, column = (steps + 1 - 2 * down).view(2, 1, 1, 1), (steps + 1 - 2 * across).view(2, 1)
        own, window = (x[:, down : down + height, :, across : across + width] for x in (gradient, places))
        shares.append(own.where((window == 3 * row + column) & (row >= 0) & (column >= 0), 0))
    whole = (shares[0] + shares[1] + shares[2] + shares[3]).flatten(3, 4).flatten(1, 2)
    return whole[:, : size[0], : size[1]].permute(0, 3, 1, 2)
