"""Where the cells of a feature map lie in the source image."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cells(NamedTuple):
    """Cells in row-major order, in units of the image's width and height."""

    x: Tensor
    """(..., N) centres."""
    y: Tensor
    diagonal: Tensor
    """(..., N), the same for all cells of a view."""


def locate_cells(boxes: Tensor, rows: int, columns: int) -> Cells:
    """The cells of maps whose views have `boxes` (..., 4): x0, y0, x1, y1, with x0 > x1 for a flipped view.

    A fifth value is 1 for a square view that was then transposed, as a quarter turn does.
    """
    x0, y0, x1, y1, *transposed = boxes[..., None].unbind(-2)
    width, height = (x1 - x0) / columns, (y1 - y0) / rows
    index = torch.arange(rows * columns, device=boxes.device)
    column, row = index % columns, index // columns
    if transposed:
        column, row = torch.where(transposed[0] > 0, row, column), torch.where(transposed[0] > 0, column, row)
    x = x0 + (column.to(boxes.dtype) + 0.5) * width
    y = y0 + (row.to(boxes.dtype) + 0.5) * height
    return Cells(x, y, torch.hypot(width, height).expand_as(x))


def same_place(first: Cells, second: Cells, ratio: float) -> Tensor:
    """(..., N, M): whether two cells' centres are closer than `ratio` times the longer of their diagonals."""
    distance = torch.hypot(
        first.x[..., :, None] - second.x[..., None, :], first.y[..., :, None] - second.y[..., None, :]
    )
    return distance < ratio * torch.maximum(first.diagonal[..., :, None], second.diagonal[..., None, :])
