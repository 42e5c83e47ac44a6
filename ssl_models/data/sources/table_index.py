"""The index of a table that `datasets` has opened. Imported only when one is."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import Images
from ssl_models.data.index import WHOLE, Index, Texts, texts
from ssl_models.data.sources.layout import splits_of
from ssl_models.data.sources.locating import TableSplits
from ssl_models.data.sources.shaping import Exclusion, with_name_pattern
from ssl_models.data.sources.split_names import is_split_name
from ssl_models.data.sources.streams import stream_splits
from ssl_models.data.sources.tables import Columns, TableStore, cell_text


def open_tables(found: TableSplits, config: DataConfig, exclusion: Exclusion) -> dict[str, Callable[[], Any]]:
    """Return, for each split, a function that opens it: as `Images` or, with `--streaming`, as a `Stream`."""
    if config.streaming:
        return stream_splits(found, config, exclusion)

    def shaped(split: str) -> Index:
        index = table_index(found, split, config, wants_paths=bool(exclusion.unmatched) or bool(config.name_pattern))
        if exclusion:
            index = index.take(np.array(exclusion.kept(index.paths.tolist(), index.location), np.int64))
        return with_name_pattern(index, config.name_pattern)

    def images(split: str) -> Images:
        return shaped(split).images()

    if len(found.splits) == 1:
        (name,) = found.splits
        index = shaped(name)
        return {name: index.images} if index.splits is None else splits_of(index)
    if "(?P<split>" in (config.name_pattern or ""):
        raise UserError(
            f"{found.location} has the splits {', '.join(found.splits)}, and --name-pattern finds others. "
            "Leave that group out of the pattern, or give the files of one split as --data."
        )
    if exclusion.unmatched:  # Only their rows can tell whether a glob matches.
        opened = {name: shaped(name) for name in found.splits}
        return {name: index.images for name, index in opened.items()}
    return {name: partial(images, name) for name in found.splits}


def table_index(found: TableSplits, split: str, config: DataConfig, wants_paths: bool = False) -> Index:
    """With `wants_paths`, a row is known by the name that its file had, where the table has kept that."""
    table, title = found.splits[split](), found.title(split)
    if not len(table):
        raise UserError(f"{title} has no rows.")
    columns = Columns.find(table.features, config, title)
    paths = file_names(table, columns.images[0]) if wants_paths else [""] * len(table)
    table = columns.undecoded(table.with_format(None))
    values = [None] * len(table) if columns.label is None else table[columns.label][:]
    index = Index(
        location=title,
        store=TableStore(table, columns.images, title, found.root),
        rows=np.arange(len(table)),
        paths=texts(path or f"row {row}" for row, path in enumerate(paths)),
        labels=texts(columns.class_name(value) or "" for value in values),
        groups=column_texts(table, columns.group),
        declared_classes=set(columns.class_names),
    )
    return replace(index, splits=split_column(table, columns.split)) if len(found.splits) == 1 else index


def column_texts(table: Any, column: str | None) -> Texts | None:
    return None if column is None else texts(cell_text(value, table.features[column]) for value in table[column][:])


def split_column(table: Any, column: str | None) -> Texts | None:
    """Return each row's split, or None if the table does not divide its rows."""
    splits = column_texts(table, column)
    if splits is None or len(set(splits.tolist()) - {WHOLE}) < 2:
        return None
    return texts(name.lower() if is_split_name(name) else name for name in splits.tolist())


def file_names(table: Any, column: str) -> list[str | None]:
    """Return WebDataset's key, or the path in each cell of images."""
    names: list[str | None] = []
    key = "__key__" if "__key__" in table.features else column
    for part in table.select_columns([key]).with_format("arrow").iter(batch_size=10_000):
        cells = part.column(0)
        if "path" in getattr(cells.type, "names", ()):
            cells = pc.struct_field(cells, "path")
        names += cells.to_pylist() if str(cells.type).endswith("string") else [None] * len(cells)
    return names
