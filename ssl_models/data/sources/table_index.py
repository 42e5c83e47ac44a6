"""The index of a table that `datasets` has opened. Imported only when one is."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.index import WHOLE, Index, Texts, texts
from ssl_models.data.sources.locating import TableSplits
from ssl_models.data.sources.split_names import is_split_name
from ssl_models.data.sources.table_columns import Columns, cell_text
from ssl_models.data.sources.table_store import ARROW_BATCH_ROWS, TableStore
from ssl_models.data.sources.tables import WEBDATASET_KEY


def table_index(tables: TableSplits, split: str, config: DataConfig, wants_paths: bool = False) -> Index:
    """Return the index of one split's table. A column of splits counts only where there is no other table.

    A row's path is "row 7" or, with `wants_paths`, the name that its file had, where the table has kept that.
    """
    table = tables.splits[split]()
    title = tables.title(split)
    if not len(table):
        raise UserError(f"{title} has no rows.")
    columns = Columns.find(table.features, config, title)
    names = file_names(table, columns.images[0]) if wants_paths else [None] * len(table)
    table = columns.undecoded(table.with_format(None))
    label_cells = [None] * len(table) if columns.label is None else table[columns.label][:]
    return Index(
        location=title,
        store=TableStore(table, columns.images, title, tables.root),
        rows=np.arange(len(table)),
        paths=texts(name or f"row {row}" for row, name in enumerate(names)),
        labels=texts(columns.class_name(cell) or "" for cell in label_cells),
        splits=split_column(table, columns.split) if len(tables.splits) == 1 else None,
        groups=column_texts(table, columns.group),
        declared_classes=set(columns.class_names),
    )


def column_texts(table: Any, column: str | None) -> Texts | None:
    """Return a column of splits or groups as text, or None if there is no such column."""
    if column is None:
        return None
    feature = table.features[column]
    return texts(cell_text(value, feature) for value in table[column][:])


def split_column(table: Any, column: str | None) -> Texts | None:
    """Return each row's split, or None if the table does not divide its rows."""
    splits = column_texts(table, column)
    if splits is None or len(set(splits.tolist()) - {WHOLE}) < 2:
        return None
    return texts(name.lower() if is_split_name(name) else name for name in splits.tolist())


def file_names(table: Any, column: str) -> list[str | None]:
    """Return each row's WebDataset key, or else the path in its cell of a column of images. None stands for neither."""
    if WEBDATASET_KEY in table.features:
        column = WEBDATASET_KEY
    names: list[str | None] = []
    for batch in table.select_columns([column]).with_format("arrow").iter(batch_size=ARROW_BATCH_ROWS):
        cells = batch.column(0)
        if "path" in getattr(cells.type, "names", ()):
            cells = pc.struct_field(cells, "path")
        holds_text = str(cells.type).endswith("string")
        names += cells.to_pylist() if holds_text else [None] * len(cells)
    return names
