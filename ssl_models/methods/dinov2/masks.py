"""Which patches the student does not see. An image's key decides, and every shape is fixed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_models.core.randomness import FIRST_METHOD_DRAW, uniform

_RECTANGLES = 12
_SMALLEST_AREA = 4
_LARGEST_ASPECT = 3.3


class Masks(NamedTuple):
    """The hidden patches of a batch's global views, and those of them that the loss scores."""

    hidden: Tensor
    """(2 * B, h, w): true where the student does not see a global view."""

    scored: Tensor
    """(B, M) indices into the patches of an image's two views: a random sample of the hidden ones, padded."""

    counts: Tensor
    """(B, M): false for the padding."""


def draw_masks(keys: Tensor, side: int, shares: tuple[float, float]) -> Masks:
    """Cover one of each image's two views of `side` x `side` patches by rectangles, up to a share drawn in `shares`."""
    cells = side * side
    draws = uniform(keys, FIRST_METHOD_DRAW, 2 + 4 * _RECTANGLES + cells)
    view_draw, share_draw, rectangle_draws, cell_draws = draws.split([1, 1, 4 * _RECTANGLES, cells], dim=1)
    least_share, most_share = shares
    hidden_count = (cells * (least_share + share_draw * (most_share - least_share))).round().clamp(min=1)

    is_covered = _draw_rectangles(rectangle_draws, side, hidden_count)
    # Cells take turns by the first rectangle that covers them, so the last rectangle that counts is cut short.
    first_cover = (is_covered.cumsum(1) == 0).sum(1)
    turn = first_cover.argsort(dim=1, stable=True).argsort(dim=1)
    hidden = turn < hidden_count

    # The visible cells get 1 added to their draw, and so sort behind all hidden ones.
    shuffled = (cell_draws + ~hidden).argsort(dim=1, stable=True)
    scored = shuffled[:, : math.ceil(cells * sum(shares) / 2)]
    masks_second_view = view_draw >= 0.5
    return Masks(
        hidden=torch.cat([hidden & ~masks_second_view, hidden & masks_second_view]).unflatten(1, (side, side)),
        scored=torch.where(masks_second_view, scored + cells, scored),
        counts=hidden.gather(1, scored),
    )


def _draw_rectangles(draws: Tensor, side: int, largest_area: Tensor) -> Tensor:
    """Return (B, rectangles, cells): which cells each rectangle covers, from four draws for each."""
    area_draw, aspect_draw, top_draw, left_draw = draws.chunk(4, dim=1)
    area = _SMALLEST_AREA + area_draw * (largest_area - _SMALLEST_AREA).clamp(min=0)
    aspect = _LARGEST_ASPECT ** (2 * aspect_draw - 1)
    positions = torch.arange(side, device=draws.device)

    def span(length: Tensor, position_draw: Tensor) -> Tensor:
        length = length.round().clamp(1, side)[..., None]
        first = (position_draw[..., None] * (side - length + 1)).floor()
        return (first <= positions) & (positions < first + length)

    rows = span((area * aspect).sqrt(), top_draw)
    columns = span((area / aspect).sqrt(), left_draw)
    return (rows[..., None] & columns[:, :, None]).flatten(2)
