"""Where the cells of a feature map lie in the source image."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cells(NamedTuple):
    """The cells of maps in row-major order, in units of the source image's width and height."""

    x: Tensor
    """(..., N): the horizontal position of each centre."""
    y: Tensor
    """(..., N): the vertical position of each centre."""
    diagonal: Tensor
    """(..., N): the length of each cell's diagonal, which is the same for all cells of a view."""


def locate_cells(boxes: Tensor, rows: int, columns: int) -> Cells:
    """Return the cells of maps with `rows` and `columns`.

    Args:
        boxes: (..., 4), each view's x0, y0, x1 and y1 in the source image, with x0 > x1 for a flipped view. A fifth
            value is 1 for a square view that was then transposed, as a quarter turn does.
        rows: The height of each map.
        columns: The width of each map.
    """
    x0, y0, x1, y1, *transposed = boxes[..., None].unbind(-2)
    cell_width = (x1 - x0) / columns
    cell_height = (y1 - y0) / rows
    index = torch.arange(rows * columns, device=boxes.device)
    column = index % columns
    row = index // columns
    if transposed:
        column_in_box = torch.where(transposed[0] > 0, row, column)
        row_in_box = torch.where(transposed[0] > 0, column, row)
    else:
        column_in_box = column
        row_in_box = row
    centre_x = x0 + (column_in_box.to(boxes.dtype) + 0.5) * cell_width
    centre_y = y0 + (row_in_box.to(boxes.dtype) + 0.5) * cell_height
    return Cells(centre_x, centre_y, torch.hypot(cell_width, cell_height).expand_as(centre_x))


def same_place(first: Cells, second: Cells, ratio: float) -> Tensor:
    """Return (..., N, M): whether two cells' centres are closer than `ratio` times the longer of their diagonals."""
    across = first.x[..., :, None] - second.x[..., None, :]
    down = first.y[..., :, None] - second.y[..., None, :]
    distance = torch.hypot(across, down)
    longer_diagonal = torch.maximum(first.diagonal[..., :, None], second.diagonal[..., None, :])
    return distance < ratio * longer_diagonal
