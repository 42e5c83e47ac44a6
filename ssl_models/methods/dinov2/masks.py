"""Which patches the student does not see. An image's key decides, and every shape is fixed."""

import math

import torch
from torch import Tensor

from ssl_models.core.randomness import FIRST_OWN_DRAW, uniform
from ssl_models.methods.dinov2.model import Masks

_RECTANGLES, _LEAST_AREA, _MOST_ASPECT = 12, 4, 3.3


def draw_masks(keys: Tensor, side: int, shares: tuple[float, float]) -> Masks:
    """One of each image's two views of `side` x `side` patches is covered by rectangles, up to a drawn share."""
    cells, places = side * side, torch.arange(side, device=keys.device)
    view, share, rectangles, noise = uniform(keys, FIRST_OWN_DRAW, 2 + 4 * _RECTANGLES + cells).split(
        [1, 1, 4 * _RECTANGLES, cells], dim=1
    )
    count = (cells * (shares[0] + share * (shares[1] - shares[0]))).round().clamp(min=1)
    area, aspect, top, left = rectangles.chunk(4, dim=1)
    area = _LEAST_AREA + area * (count - _LEAST_AREA).clamp(min=0)
    aspect = _MOST_ASPECT ** (2 * aspect - 1)

    def span(length: Tensor, place: Tensor) -> Tensor:
        length = length.round().clamp(1, side)[..., None]
        first = (place[..., None] * (side - length + 1)).floor()
        return (first <= places) & (places < first + length)

    rows, columns = span((area * aspect).sqrt(), top), span((area / aspect).sqrt(), left)
    covers = (rows[..., None] & columns[:, :, None]).flatten(2)  # (B, rectangles, cells)
    # Cells take turns by the first rectangle that covers them, so the last rectangle that counts is cut short.
    turn = (covers.cumsum(1) == 0).sum(1)
    hidden = turn.argsort(dim=1, stable=True).argsort(dim=1) < count

    scored = (noise + ~hidden).argsort(dim=1, stable=True)[:, : math.ceil(cells * sum(shares) / 2)]
    is_second = view >= 0.5
    return Masks(
        hidden=torch.cat([hidden & ~is_second, hidden & is_second]).unflatten(1, (side, side)),
        scored=scored + cells * is_second,
        counts=hidden.gather(1, scored),
    )
