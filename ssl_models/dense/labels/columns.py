"""A table with a column of images and columns of labels. It is imported only when such a table is opened."""

import io
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, Images, plain_images
from ssl_models.data.index import WHOLE, texts
from ssl_models.data.sources.locating import TableSplits
from ssl_models.data.sources.path_lists import GROUP_NAMES
from ssl_models.data.sources.table_index import column_texts, file_names, split_column
from ssl_models.data.sources.table_store import TableStore
from ssl_models.data.sources.tables import IMAGE_NAMES, datasets
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.classes.tables import FoundTables

_ARRAY_FEATURES = (datasets.Array2D, datasets.Array3D, datasets.List, datasets.LargeList)
_SCALAR_FEATURES = (datasets.Value, datasets.ClassLabel)
_CELLS_SAMPLED = 8
_ROWS_AT_ONCE = 10_000
_ABOUT_ONE = 1.001
"""An array of floats that stay below this holds shares of white, and not levels up to 255."""


class _SplitRows(NamedTuple):
    """Where the rows of a split are."""

    table: str
    """The name of the stored table that holds them."""
    rows: Rows | slice


class LabelColumns:
    """A `LabelReader` of a table. Its splits are the stored tables, or the values of a column named split.

    The images' column has a usual name, or else is the only column of images that is not among `mask_names`.
    """

    kind = "column"

    def __init__(self, tables: TableSplits, image_column: str | None, mask_names: Collection[str]) -> None:
        self.location: object = tables.location
        self._tables = tables
        self._open = cache(lambda name: tables.splits[name]().with_format(None))

        features = self._open(min(tables.splits)).features
        scalar_columns = {name.lower(): name for name, kind in features.items() if isinstance(kind, _SCALAR_FEATURES)}
        self._group_column = next((scalar_columns[name] for name in GROUP_NAMES if name in scalar_columns), None)
        self.has_groups = self._group_column is not None
        self._split_rows = self._find_splits(scalar_columns.get("split"))
        self.splits: Collection[str] = self._split_rows.keys()

        reserved = (self._group_column, scalar_columns.get("split"))
        self._columns = {
            name.casefold(): name for name, kind in features.items() if name not in reserved and _may_hold_maps(kind)
        }
        """The columns that may hold images or labels, by their names in lower case."""
        self._image_column = self._find_image_column(features, image_column, mask_names)

    @property
    def sources(self) -> list[str]:
        return [name for name in self._columns if name != self._image_column]

    def why_absent(self, source: str) -> None:
        return None

    def class_tables(self, source: str) -> FoundTables:
        return {}

    def stored_images(self, table_name: str) -> Images:
        """Return the images in all rows of one of the stored tables."""
        table = self._open(table_name)
        title = self._tables.title(table_name)
        if not len(table):
            raise UserError(f"{title} has no rows.")
        return plain_images(self._store(table, self._columns[self._image_column], title), np.arange(len(table)))

    def images(self, split: str) -> Images:
        table_name, rows = self._split_rows[split]
        images = self.stored_images(table_name)
        return images.take(images.rows[rows])

    def paths(self, split: str) -> list[str]:
        table_name, rows = self._split_rows[split]
        names = file_names(self._open(table_name), self._columns[self._image_column])
        return texts(name or f"row {row}" for row, name in enumerate(names))[rows].tolist()

    def groups(self, split: str) -> list[str]:
        table_name, rows = self._split_rows[split]
        groups = column_texts(self._open(table_name), self._group_column)
        return [] if groups is None else groups[rows].tolist()

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        table_name, rows = self._split_rows[split]
        table = self._open(table_name)
        column = self._columns[source]
        store = self._store(table, column, f"{self._tables.title(table_name)}, column {column}")
        label_rows = np.where(_is_filled(table, column), np.arange(len(table)), MISSING)
        return store, label_rows[rows]

    def _find_splits(self, column: str | None) -> dict[str, _SplitRows]:
        table_names = list(self._tables.splits)
        split_of_row = split_column(self._open(table_names[0]), column) if len(table_names) == 1 else None
        if split_of_row is None:
            return {name: _SplitRows(name, slice(None)) for name in table_names}
        splits = sorted(set(split_of_row.tolist()) - {WHOLE})
        return {split: _SplitRows(table_names[0], np.flatnonzero(split_of_row == split)) for split in splits}

    def _find_image_column(self, features: Mapping[str, Any], given: str | None, mask_names: Collection[str]) -> str:
        if given is not None:
            candidates = [given.casefold()]
        else:
            candidates = [*IMAGE_NAMES, "rgb"]
            of_images = [
                name
                for name, column in self._columns.items()
                if isinstance(features[column], datasets.Image) and name not in mask_names
            ]
            if len(of_images) == 1:
                candidates += of_images
        for name in candidates:
            if name in self._columns:
                return name
        raise UserError(
            f"{self.location} has no column of images named {candidates[0]}. "
            f"Name it with --image-column: {', '.join(self._columns.values())}."
        )

    def _store(self, table: Any, column: str, title: str) -> Store:
        table = table.select_columns([column])
        if isinstance(table.features[column], _ARRAY_FEATURES):
            as_image = column.casefold() == self._image_column
            store = _ArrayStore(table, column, title, as_image)
            if not as_image or store.holds_photos():
                return store
        if isinstance(table.features[column], datasets.Image):
            table = table.cast_column(column, datasets.Image(decode=False))
        return TableStore(table, [column], title, self._tables.root)


class _ArrayStore:
    """A `Store` that gives each cell as a .npy file or, for images in 0..1 or 0..255, as an image file."""

    def __init__(self, table: Any, column: str, title: str, as_image: bool) -> None:
        self._table = table.with_format("numpy")
        self._column = column
        self._title = title
        self._as_image = as_image

    def read(self, row: int) -> bytes:
        values = self._cell(row)
        if not _is_map(values):
            raise BrokenImage("it is no array of rows and columns")
        file = io.BytesIO()
        if self._as_image:
            _as_picture(values).save(file, "BMP")
        else:
            np.save(file, values)
        return file.getvalue()

    def holds_photos(self) -> bool:
        """Return whether a few of its cells have one or three bands, of bytes or of shares from 0 to 1."""
        for row in np.linspace(0, len(self._table) - 1, _CELLS_SAMPLED).round().astype(int).tolist():
            values = self._cell(row)
            if _is_map(values) and values.size:
                has_other_bands = values.ndim == 3 and min(len(values), values.shape[2]) not in (1, 3)
                if has_other_bands or not _fit_in_bytes(_as_levels(values)):
                    return False
        return True

    def name(self, row: int) -> str:
        return f"{self._title}, row {row}"

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return the first row's size for all of them, as reading each would be slow."""
        size = len(self.read(int(rows[0]))) if len(rows) else 0
        return np.full(len(rows), size)

    def _cell(self, row: int) -> np.ndarray:
        return np.asarray(self._table[row][self._column])


def _may_hold_maps(feature: Any) -> bool:
    """Return whether a column of this type may hold files, their paths, or arrays."""
    is_bytes_or_text = str(getattr(feature, "dtype", "")).endswith(("binary", "string"))
    return is_bytes_or_text or isinstance(feature, (dict, datasets.Image, *_ARRAY_FEATURES))


def _is_filled(table: Any, column: str) -> np.ndarray:
    """Return for each row whether its cell is neither null nor empty."""
    parts = []
    for batch in table.select_columns([column]).with_format("arrow").iter(batch_size=_ROWS_AT_ONCE):
        cells = batch.column(0)
        if str(cells.type).endswith(("binary", "string")):
            parts.append(pc.binary_length(cells).fill_null(0).to_numpy() > 0)
        else:
            parts.append(pc.is_valid(cells).to_numpy())
    return np.concatenate(parts)


def _is_map(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and values.ndim in (2, 3)


def _as_levels(values: np.ndarray) -> np.ndarray:
    """Scale shares from 0 to 1 up to 255, and leave other values as they are."""
    return values * 255 if values.dtype.kind == "f" and values.max() <= _ABOUT_ONE else values


def _fit_in_bytes(levels: np.ndarray) -> bool:
    return bool(-0.5 < levels.min() <= levels.max() < 255.5)


def _as_picture(values: np.ndarray) -> Image.Image:
    """Return an array with its bands first, last or absent as an RGB or grey image."""
    levels = _as_levels(values)
    if not _fit_in_bytes(levels):
        raise BrokenImage(f"its values run from {values.min():g} to {values.max():g}, not from 0 to 1 or 255")
    has_bands_first = levels.ndim == 3 and len(levels) <= 4
    if has_bands_first:
        levels = levels.transpose(1, 2, 0)
    pixels = np.atleast_3d(levels).round().astype(np.uint8)  # (H, W, bands)
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0])
