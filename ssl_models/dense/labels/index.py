"""The index of images with dense labels, from any layout or from an index file."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import MISSING, Images, JoinedStore, Rows, Store, plain_images
from ssl_models.data.index import WHOLE, Index, texts
from ssl_models.data.sources.addresses import open_paths
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.label_names import MASK_NAMES
from ssl_models.data.sources.layout import parts_of
from ssl_models.data.sources.list_index import index_of_table, read_path_table
from ssl_models.data.sources.locating import TableSplits, absolute, locate
from ssl_models.data.sources.path_lists import CLASS_TABLE_COLUMN, PathTable
from ssl_models.data.sources.shaping import Exclusion, refuse_unmatched, with_name_pattern
from ssl_models.dense.classes.tables import FoundTables, tables_in
from ssl_models.dense.labels.pairing import LABEL_SUFFIXES, LabelReader, read_listing

log = logging.getLogger(__name__)

LABELS_OF = ", labels "
"""Joins a data set and the name of its labels, in a cell for labels that are no file: `coco, labels instances`."""
TABLE_SEPARATOR = "|"


class LabelSource:
    """An index with a column of label files for each of its `sources`, and the tables of classes that come with it."""

    def __init__(
        self,
        index: Index,
        kind: str,
        class_tables: Callable[[str], FoundTables],
        why_absent: Callable[[str], str | None] = lambda _: None,
        table_files: Sequence[str] = (),
        origins: Mapping[str, str] = {},
    ) -> None:
        self.location = index.location
        self.kind = kind
        """What holds one kind of labels: "folder", "column", "COCO file" or "YOLO folder"."""
        self.sources = list(index.label_files)
        """Its folders or columns of labels, in lower case."""
        self.class_tables = class_tables
        """For a source, those that come with the data, by their names."""
        self.why_absent = why_absent
        """For a folder that is there, and yet not among the `sources`."""
        self.table_files = table_files
        """Where its tables of classes are, if they are files."""
        self._origins = origins
        self._parts = {split: cache(part) for split, part in parts_of(index, has_classes=False).items()}

    @property
    def splits(self) -> Collection[str]:
        return self._parts.keys()

    def cell(self, source: str, name: str) -> str:
        """Return how an index file names a label: by its file or, if it has none, by the data set that holds it."""
        return self._origins.get(source, name)

    def images(self, split: str) -> Images:
        return self._parts[split]().images()

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        """Return a store, and each image's label's row in it, or MISSING. `task` may end a label's name."""
        return self._parts[split]().label_files[source](task)


def masks_of(found: LabelSource, split: str, source: str, task: str) -> Images:
    """Return the label files of a split."""
    store, rows = found.labels(split, source, task)
    return plain_images(store, rows[rows != MISSING])


def open_labelled(location: str, flag: str, config: DataConfig, for_masks: bool = False) -> LabelSource:
    """`for_masks` says that the labels wanted are those with one of MASK_NAMES.

    A YAML file as `location` is the description of a YOLO data set, which lies in its folder.
    """
    if "(?P<label>" in (config.name_pattern or ""):
        raise UserError("--name-pattern finds a label, but dense tasks take theirs from files. Leave that group out.")
    exclusion = Exclusion(config.exclude)
    file = Path(absolute(location))
    description = file.name if suffix(file.name) in ("yaml", "yml") and file.is_file() else None
    found = locate(str(file.parent) if description else location, streaming=False, flag=flag, exclusion=exclusion)
    reader: LabelReader
    table_files: list[str] = []
    if isinstance(found, TableSplits):
        reader = _columns_of(found, config.image_column)
    else:
        if isinstance(found, Path):
            table, root = read_path_table(found, None, exclusion)
            if table.label_files:
                _refuse_unmatched(exclusion, flag)
                return _of_index_file(found, table, root, config)
            found = Listing(open_paths(root, table.paths, _no_table), table.paths, found, _splits_by_path(table))
        reader = read_listing(found, config.image_column, for_masks, description)
        table_files = _table_files(found, reader)
    index = _index_of(reader)
    if exclusion and isinstance(found, TableSplits):
        index = index.take(np.array(exclusion.kept(index.paths.tolist(), location), np.int64))
    _refuse_unmatched(exclusion, flag)
    index = with_name_pattern(index, config.name_pattern)
    not_in_files = () if reader.kind == "folder" else reader.sources
    origins = {source: f"{absolute(location)}{LABELS_OF}{source}" for source in not_in_files}
    return LabelSource(index, reader.kind, reader.class_tables, reader.why_absent, table_files, origins)


def _refuse_unmatched(exclusion: Exclusion, flag: str) -> None:
    if flag == "--data":
        refuse_unmatched(exclusion.unmatched)


def _columns_of(tables: TableSplits, image_column: str | None) -> Any:
    from ssl_models.dense.labels.columns import LabelColumns  # `datasets` takes a second to import.

    return LabelColumns(tables, image_column, MASK_NAMES)


def _no_table(location: str, _split: str) -> tuple[Store, int]:
    raise UserError(f"A list names rows of {location} where it should name files of labels.")


def _splits_by_path(table: PathTable) -> dict[str, str]:
    return {path: split for path, split in zip(table.paths, table.splits or (), strict=False) if split}


def _table_files(listing: Listing, reader: LabelReader) -> list[str]:
    names = set(reader.class_tables(reader.sources[0])) if reader.kind == "folder" and reader.sources else set()
    return [listing.store.name(row) for row, path in enumerate(listing.paths) if path in names]


def _index_of(reader: LabelReader) -> Index:
    """Join the reader's splits, one after another."""
    names = [WHOLE] if WHOLE in reader.splits else list(reader.splits)
    parts = [reader.images(name) for name in names]
    store, rows = _joined([(part.store, part.rows) for part in parts])

    @cache
    def label_files(source: str, task: str) -> tuple[Store, Rows]:
        return _joined([reader.labels(name, source, task) for name in names])

    return Index(
        location=str(reader.location),
        store=store,
        rows=rows,
        paths=texts(path for name in names for path in reader.paths(name)),
        splits=None if names == [WHOLE] else texts(names).repeat(list(map(len, parts))),
        groups=texts(group for name in names for group in reader.groups(name)) if reader.has_groups else None,
        label_files={source: partial(label_files, source) for source in reader.sources},
    )


def _joined(parts: Sequence[tuple[Store, Rows]]) -> tuple[Store, Rows]:
    """Return one store, and in it the rows of all parts, of which any may be MISSING."""
    rows = np.concatenate([part_rows for _, part_rows in parts])
    if all(store is parts[0][0] for store, _ in parts):
        return parts[0][0], rows
    is_present = rows != MISSING
    joined = JoinedStore([plain_images(store, part_rows[part_rows != MISSING]) for store, part_rows in parts])
    return joined, np.where(is_present, is_present.cumsum() - 1, MISSING)


def _of_index_file(file: Path, table: PathTable, root: Path, config: DataConfig) -> LabelSource:
    def resolved(location: str) -> str:
        return absolute(str(root / location) if (root / location).exists() else location)

    @cache
    def reopened(location: str) -> LabelSource:
        return open_labelled(resolved(location), f"A data set in {file}", DataConfig(image_column=config.image_column))

    def open_table(location: str, split: str) -> tuple[Store, int]:
        tables = locate(location, streaming=False, flag=f"A table in {file}")
        if not isinstance(tables, TableSplits) or split not in tables.splits:
            raise UserError(f"{file} names rows of {location}, which is no such table any more. Write it again.")
        images = _columns_of(tables, config.image_column).stored_images(split)
        return images.store, len(images)

    index = index_of_table(file, table, root, open_table)
    columns = {name: cells for name, cells in table.label_files.items() if _names_labels(cells)}

    @cache
    def label_files(source: str, task: str) -> tuple[Store, Rows]:
        cells = [columns[source][row] for row in index.rows.tolist()]
        origin = _origin(cells)
        if origin is not None:
            return _labels_from(reopened(origin[0]), origin[1], task, index, cells)
        is_present = np.array(list(map(bool, cells)))
        store = open_paths(root, list(filter(None, cells)), _no_table)
        return store, np.where(is_present, is_present.cumsum() - 1, MISSING)

    listed = set(table.label_files.get(CLASS_TABLE_COLUMN, ()))
    table_paths = sorted({path for cell in listed for path in cell.split(TABLE_SEPARATOR) if path})
    tables = Listing(open_paths(root, table_paths, _no_table), table_paths, file)

    @cache
    def class_tables(source: str) -> FoundTables:
        origin = _origin(columns[source])
        return tables_in(tables) if origin is None else reopened(origin[0]).class_tables(origin[1])

    shaped = replace(index, labels=None, label_files={name: partial(label_files, name) for name in columns})
    table_files = [tables.store.name(row) for row in range(len(table_paths))]
    references = {name: origin for name, cells in columns.items() if (origin := _origin(cells))}
    origins = {name: f"{resolved(place)}{LABELS_OF}{source}" for name, (place, source) in references.items()}
    shaped = with_name_pattern(shaped, config.name_pattern)
    return LabelSource(shaped, "column", class_tables, table_files=table_files, origins=origins)


def _names_labels(cells: Sequence[str]) -> bool:
    first = next(filter(None, cells), "")
    return suffix(first) in LABEL_SUFFIXES or LABELS_OF in first


def _origin(cells: Sequence[str]) -> tuple[str, str] | None:
    """Return the data set and the name of the labels that a column refers to, or None if its cells are files."""
    distinct = set(filter(None, cells))
    references = {cell for cell in distinct if LABELS_OF in cell and suffix(cell) not in LABEL_SUFFIXES}
    if not references:
        return None
    if len(distinct) > 1:
        raise UserError(f"A column of the index holds both {' and '.join(sorted(distinct)[:2])}. Give each its own.")
    location, _, source = references.pop().rpartition(LABELS_OF)
    return location, source


def _labels_from(found: LabelSource, source: str, task: str, index: Index, cells: Sequence[str]) -> tuple[Store, Rows]:
    """Look up each image of the index, by its name, in the data set that has its labels."""
    splits = [WHOLE] if WHOLE in found.splits else list(found.splits)
    store, rows = _joined([found.labels(split, source, task) for split in splits])
    names = (images.name(at) for images in map(found.images, splits) for at in range(len(images)))
    row_of = dict(zip(names, rows.tolist(), strict=True))
    wanted = [index.store.name(row) if cell else None for row, cell in zip(index.rows.tolist(), cells, strict=True)]
    if absent := next((name for name in wanted if name is not None and name not in row_of), None):
        raise UserError(f"{found.location} has no labels for {absent} any more. Write the index again.")
    return store, np.array([MISSING if name is None else row_of[name] for name in wanted], np.int64)
