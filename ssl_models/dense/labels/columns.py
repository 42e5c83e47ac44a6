"""A table with a column of images and columns of labels. Imported only when one is opened."""

import io
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, Images, Rows, Store, plain_images
from ssl_models.data.index import WHOLE, texts
from ssl_models.data.sources.locating import TableSplits
from ssl_models.data.sources.path_lists import GROUP_NAMES
from ssl_models.data.sources.table_index import column_texts, file_names, split_column
from ssl_models.data.sources.tables import IMAGE_NAMES, TableStore, datasets
from ssl_models.dense.classes.tables import FoundTables

_ARRAYS = (datasets.Array2D, datasets.Array3D, datasets.List, datasets.LargeList)
_PLAIN = (datasets.Value, datasets.ClassLabel)
_LOOKED_AT = 8


class LabelColumns:
    """A `LabelReader`. The images' column has a usual name, or else is the only one of images beside `masks`."""

    kind = "column"

    def __init__(self, tables: TableSplits, image_column: str | None, masks: Collection[str]) -> None:
        self._tables = tables
        self._open = cache(lambda split: tables.splits[split]().with_format(None))
        self.location: object = tables.location
        table = self._open(min(tables.splits))
        features = table.features
        plain = {name.lower(): name for name, kind in features.items() if isinstance(kind, _PLAIN)}
        self._group = next((plain[name] for name in GROUP_NAMES if name in plain), None)
        self.has_groups = self._group is not None
        self._members: dict[str, tuple[str, Rows | slice]] = {name: (name, slice(None)) for name in tables.splits}
        """For each split, that of the stored tables which holds it, and its rows there."""
        column = split_column(table, plain.get("split")) if len(tables.splits) == 1 else None
        if column is not None:
            names = sorted(set(column.tolist()) - {WHOLE})
            self._members = {name: (min(tables.splits), np.flatnonzero(column == name)) for name in names}
        self.splits: Collection[str] = self._members.keys()
        features = {name: kind for name, kind in features.items() if name not in (self._group, plain.get("split"))}
        self._columns = {name.casefold(): name for name, kind in features.items() if _may_hold_maps(kind)}
        typed = [
            x for x, name in self._columns.items() if isinstance(features[name], datasets.Image) and x not in masks
        ]
        wanted = (
            (*IMAGE_NAMES, "rgb", *typed * (len(typed) == 1)) if image_column is None else (image_column.casefold(),)
        )
        self._images = next((name for name in wanted if name in self._columns), "")
        if not self._images:
            raise UserError(
                f"{tables.location} has no column of images named {wanted[0]}. "
                f"Name it with --image-column: {', '.join(self._columns.values())}."
            )

    @property
    def sources(self) -> list[str]:
        return [name for name in self._columns if name != self._images]

    def why_absent(self, source: str) -> None:
        return None

    def class_tables(self, source: str) -> FoundTables:
        return {}

    def stored_images(self, stored: str) -> Images:
        """Return all rows of one of the stored tables."""
        table, title = self._open(stored), self._tables.title(stored)
        if not len(table):
            raise UserError(f"{title} has no rows.")
        return plain_images(self._store(table, self._columns[self._images], title), np.arange(len(table)))

    def images(self, split: str) -> Images:
        stored, rows = self._members[split]
        images = self.stored_images(stored)
        return images.take(images.rows[rows])

    def paths(self, split: str) -> list[str]:
        stored, rows = self._members[split]
        names = file_names(self._open(stored), self._columns[self._images])
        return texts(name or f"row {row}" for row, name in enumerate(names))[rows].tolist()

    def groups(self, split: str) -> list[str]:
        stored, rows = self._members[split]
        column = column_texts(self._open(stored), self._group)
        return [] if column is None else column[rows].tolist()

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        stored, rows = self._members[split]
        table, column = self._open(stored), self._columns[source]
        store = self._store(table, column, f"{self._tables.title(stored)}, column {column}")
        return store, np.where(_filled(table, column), np.arange(len(table)), MISSING)[rows]

    def _store(self, table: Any, column: str, title: str) -> Store:
        table = table.select_columns([column])
        if isinstance(table.features[column], _ARRAYS):
            as_image = column.casefold() == self._images
            store = _ArrayStore(table, column, title, as_image)
            if not as_image or store.holds_photos():
                return store
        if isinstance(table.features[column], datasets.Image):
            table = table.cast_column(column, datasets.Image(decode=False))
        return TableStore(table, [column], title, self._tables.root)


def _may_hold_maps(kind: Any) -> bool:
    is_file = str(getattr(kind, "dtype", "")).endswith(("binary", "string")) or isinstance(kind, dict)
    return is_file or isinstance(kind, (datasets.Image, *_ARRAYS))


def _filled(table: Any, column: str) -> np.ndarray:
    parts = []
    for part in table.select_columns([column]).with_format("arrow").iter(batch_size=10_000):
        cells = part.column(0)
        is_text = str(cells.type).endswith(("binary", "string"))
        parts.append((pc.binary_length(cells).fill_null(0) if is_text else pc.is_valid(cells)).to_numpy() > 0)
    return np.concatenate(parts)


class _ArrayStore:
    """Gives each cell as a .npy file or, for images in 0..1 or 0..255, as an image file."""

    def __init__(self, table: Any, column: str, title: str, as_image: bool) -> None:
        self._table, self._column, self._title, self._as_image = table.with_format("numpy"), column, title, as_image

    def read(self, row: int) -> bytes:
        values, file = np.asarray(self._table[row][self._column]), io.BytesIO()
        if values.dtype.kind not in "biuf" or values.ndim not in (2, 3):
            raise BrokenImage("it is no array of rows and columns")
        if not self._as_image:
            np.save(file, values)
            return file.getvalue()
        levels = values * 255 if values.dtype.kind == "f" and values.max() <= 1.001 else values
        if not -0.5 < levels.min() <= levels.max() < 255.5:
            raise BrokenImage(f"its values run from {values.min():g} to {values.max():g}, not from 0 to 1 or 255")
        pixels = np.atleast_3d(levels.transpose(1, 2, 0) if levels.ndim == 3 and len(levels) <= 4 else levels)
        Image.fromarray(pixels.round().astype(np.uint8)[..., [0, 1, 2] if pixels.shape[2] > 2 else 0]).save(file, "BMP")
        return file.getvalue()

    def holds_photos(self) -> bool:
        """Whether a few of its cells have up to three bands, of bytes or of shares from 0 to 1."""
        for row in np.linspace(0, len(self._table) - 1, _LOOKED_AT).round().astype(int).tolist():
            values = np.asarray(self._table[row][self._column])
            if values.dtype.kind in "biuf" and values.ndim in (2, 3) and values.size:
                levels = values * 255 if values.dtype.kind == "f" and values.max() <= 1.001 else values
                has_more_bands = values.ndim == 3 and min(len(values), values.shape[2]) not in (1, 3)
                if has_more_bands or not -0.5 < levels.min() <= levels.max() < 255.5:
                    return False
        return True

    def name(self, row: int) -> str:
        return f"{self._title}, row {row}"

    def byte_sizes(self, rows: Rows) -> Rows:
        """Taken to be all alike, as reading each would be slow."""
        return np.full(len(rows), len(self.read(int(rows[0]))) if len(rows) else 0)
