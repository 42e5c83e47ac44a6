"""The eight EXIF orientations, for arrays of (H, W, bands)."""

import numpy as np

_ROWS_REVERSED = (3, 4, 6, 7)
_COLUMNS_REVERSED = (2, 3, 7, 8)
_TRANSPOSED = (5, 6, 7, 8)


def upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the array as a viewer would turn it."""
    if orientation in _ROWS_REVERSED:
        stored = stored[::-1]
    if orientation in _COLUMNS_REVERSED:
        stored = stored[:, ::-1]
    return stored.swapaxes(0, 1) if orientation in _TRANSPOSED else stored


def upright_shape(shape: tuple[int, int], orientation: int) -> tuple[int, int]:
    return shape[::-1] if orientation in _TRANSPOSED else shape


def stored_window(rows: slice, columns: slice, shape: tuple[int, int], orientation: int) -> tuple[slice, slice]:
    """Return the stored rows and columns of a window of the upright image, whose height and width are `shape`."""
    height, width = upright_shape(shape, orientation)
    if orientation in _TRANSPOSED:
        rows, columns = columns, rows
    if orientation in _ROWS_REVERSED:
        rows = slice(height - rows.stop, height - rows.start)
    if orientation in _COLUMNS_REVERSED:
        columns = slice(width - columns.stop, width - columns.start)
    return rows, columns
