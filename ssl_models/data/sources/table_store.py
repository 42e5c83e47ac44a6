"""The images in the cells of a table, as files. Imported only when a table is opened."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import as_npy, reading
from ssl_models.data.sources.folders import read_file
from ssl_models.data.stores import Rows

ARROW_BATCH_ROWS = 10_000
"""How many rows are taken at once when a whole column is scanned."""

_NUMBER_TYPE = re.compile(r"(u?int|float)\d+")


class TableStore:
    """A store of the images in a `Dataset`. A row's file is in the first of `columns` that it fills.

    `location` begins the names of the rows, and the paths in the cells are relative to `root`.
    """

    def __init__(self, table: Any, columns: Sequence[str], location: str, root: Path) -> None:
        self._table = table.select_columns(list(columns))
        self._location = location
        self._root = root
        self._holds_arrays = array_dtype(table.features[columns[0]]) is not None

    def read(self, row: int) -> bytes:
        """Return a row's image file, or raise `BrokenImage`. An array becomes a .npy file."""
        if self._holds_arrays:
            return _arrow_cell_as_npy(self._table.with_format("arrow")[row].column(0))
        first_filled_cell = next(filter(None, self._table[row].values()), None)
        return cell_bytes(first_filled_cell, self._root)

    def name(self, row: int) -> str:
        """Return the address by which a list can name the row."""
        return f"{self._location}, row {row}"

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return the lengths of these rows' cells. Those are their files' sizes where the cells hold bytes."""
        sizes = []
        for batch in self._table.with_format("arrow").iter(batch_size=ARROW_BATCH_ROWS):
            first_filled = pc.coalesce(*map(_cell_lengths, batch.columns))
            sizes.append(first_filled.fill_null(0).to_numpy())
        return np.concatenate(sizes).astype(np.int64)[rows]


def cell_bytes(cell: Any, root: Path) -> bytes:
    """Return the file in a cell of images, which holds bytes, a path relative to `root`, or a dictionary of both."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not cell:
        raise BrokenImage("it is empty")
    if isinstance(cell, bytes):
        return cell
    return read_file(os.path.join(root, cell))


def array_dtype(feature: Any) -> str | None:
    """Return the type of the numbers in a column of arrays or of lists of lists. Return None for any other column."""
    axes = 0
    while hasattr(feature, "feature"):
        feature = feature.feature
        axes += 1
    axes += len(getattr(feature, "shape", ()))
    dtype = str(getattr(feature, "dtype", ""))
    return dtype if axes > 1 and _NUMBER_TYPE.fullmatch(dtype) else None


def _arrow_cell_as_npy(cell: Any) -> bytes:
    """Return one Arrow cell of nested lists as a .npy file, without making a Python number of each value."""
    values = _plain_array(cell.chunk(0))
    shape = []
    with reading():
        while hasattr(values.type, "value_type"):
            list_count = len(values)
            values = values.flatten()
            shape.append(len(values) // max(list_count, 1))
        return as_npy(values.to_numpy(zero_copy_only=False).reshape(shape))


def _cell_lengths(cells: Any) -> Any:
    """Return the length of each cell of an Arrow column: of its outer list, its bytes or its path."""
    plain_type = getattr(cells.type, "storage_type", cells.type)
    if hasattr(plain_type, "value_type"):
        return pa.chunked_array([pc.list_value_length(_plain_array(chunk)) for chunk in cells.chunks])
    if pa.types.is_struct(cells.type):
        cells = pc.struct_field(cells, "bytes" if "bytes" in cells.type.names else "path")
    return pc.binary_length(cells)


def _plain_array(array: Any) -> Any:
    """Return the nested lists in which an extension type such as `Array3D` is stored, or else the array itself."""
    return getattr(array, "storage", array)
