"""The eight EXIF orientations, numbered from 1 to 8, for arrays of (H, W, bands).

A file stores its pixels in one way, and its orientation says how a viewer must turn them to show the image upright.
"""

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


def as_stored(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of an upright array as a file with that orientation stores it."""
    opposite_turns = {6: 8, 8: 6}  # Every other orientation is its own inverse.
    return upright(values, opposite_turns.get(orientation, orientation))


def upright_shape(shape: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the two sides of a stored image, swapped if the orientation turns it by a quarter."""
    return shape[::-1] if orientation in _TRANSPOSED else shape


def stored_window(rows: slice, columns: slice, shape: tuple[int, int], orientation: int) -> tuple[slice, slice]:
    """Return the stored rows and columns of a window of the upright image, whose height and width are `shape`."""
    stored_height, stored_width = upright_shape(shape, orientation)  # Swapping the sides is its own inverse.
    stored_rows = columns if orientation in _TRANSPOSED else rows
    stored_columns = rows if orientation in _TRANSPOSED else columns
    if orientation in _ROWS_REVERSED:
        stored_rows = _mirrored(stored_rows, stored_height)
    if orientation in _COLUMNS_REVERSED:
        stored_columns = _mirrored(stored_columns, stored_width)
    return stored_rows, stored_columns


def _mirrored(span: slice, length: int) -> slice:
    return slice(length - span.stop, length - span.start)
