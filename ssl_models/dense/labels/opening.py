"""Opening a location that holds images with dense labels: a folder, an archive, a table, a list or an index file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import MISSING
from ssl_models.data.index import Index
from ssl_models.data.sources.addresses import open_paths
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.label_names import MASK_NAMES
from ssl_models.data.sources.list_index import index_of_table, read_path_table
from ssl_models.data.sources.locating import TableSplits, absolute, locate
from ssl_models.data.sources.path_lists import CLASS_TABLE_COLUMN, PathTable
from ssl_models.data.sources.shaping import Exclusion, refuse_unmatched, with_name_pattern
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.classes.tables import FoundTables, tables_in
from ssl_models.dense.labels.index import LabelSource, covering_splits, index_of, join_rows, number_present
from ssl_models.dense.labels.pairing import LABEL_SUFFIXES, read_listing
from ssl_models.dense.labels.readers import LabelReader
from ssl_models.dense.labels.series import with_series_as_volumes

if TYPE_CHECKING:
    from ssl_models.dense.labels.columns import LabelColumns

LABELS_OF = ", labels "
"""Joins a data set and the name of its labels, in a cell for labels that are no file: `coco, labels instances`."""
TABLE_SEPARATOR = "|"
"""Separates the paths of several tables of classes in one cell of an index file."""


class _Reference(NamedTuple):
    """Labels that an index file names by their data set, because they are no files of their own."""

    location: str
    source: str

    def as_cell(self) -> str:
        return f"{self.location}{LABELS_OF}{self.source}"


def open_labelled(location: str, flag: str, config: DataConfig, for_masks: bool = False) -> LabelSource:
    """Return the index of the images and labels at a location.

    Args:
        location: The data. A YAML file is the description of a YOLO data set, which lies in its folder.
        flag: The flag that gave the location, for messages.
        config: Its `image_column`, `exclude` and `name_pattern` apply.
        for_masks: Whether the labels wanted are those with one of MASK_NAMES.
    """
    if "(?P<label>" in (config.name_pattern or ""):
        raise UserError("--name-pattern finds a label, but dense tasks take theirs from files. Leave that group out.")
    exclusion = Exclusion(config.exclude)
    file = Path(absolute(location))
    description = file.name if suffix(file.name) in ("yaml", "yml") and file.is_file() else None
    located = locate(str(file.parent) if description else location, streaming=False, flag=flag, exclusion=exclusion)

    if isinstance(located, Path):
        table, root = read_path_table(located, None, exclusion)
        if table.label_files:
            _refuse_unmatched(exclusion, flag)
            return _open_index_file(located, table, root, config)
        located = Listing(_open_files(root, table.paths), table.paths, located, _splits_by_path(table))

    reader: LabelReader
    if isinstance(located, TableSplits):
        reader = _read_columns(located, config.image_column)
        table_files = []
        index = index_of(reader)
        if exclusion:
            index = index.take(np.array(exclusion.kept(index.paths.tolist(), location), np.int64))
    else:
        located = with_series_as_volumes(located)
        reader = read_listing(located, config.image_column, for_masks, description)
        table_files = _table_files(located, reader)
        index = index_of(reader)
    _refuse_unmatched(exclusion, flag)

    index = with_name_pattern(index, config.name_pattern)
    not_in_files = () if reader.kind == "folder" else reader.sources
    references = {source: _Reference(absolute(location), source).as_cell() for source in not_in_files}
    return LabelSource(index, reader.kind, reader.class_tables, reader.why_absent, table_files, references)


def _refuse_unmatched(exclusion: Exclusion, flag: str) -> None:
    if flag == "--data":
        refuse_unmatched(exclusion.unmatched)


def _read_columns(tables: TableSplits, image_column: str | None) -> "LabelColumns":
    from ssl_models.dense.labels.columns import LabelColumns  # `datasets` takes a second to import.

    return LabelColumns(tables, image_column, MASK_NAMES)


def _open_files(root: Path, paths: list[str]) -> Store:
    """Return a store of listed files, none of which may be a row of a table."""

    def refuse_table(location: str, _split: str) -> tuple[Store, int]:
        raise UserError(f"A list names rows of {location} where it should name files of labels.")

    return open_paths(root, paths, refuse_table)


def _splits_by_path(table: PathTable) -> dict[str, str]:
    return {path: split for path, split in zip(table.paths, table.splits or (), strict=False) if split}


def _table_files(listing: Listing, reader: LabelReader) -> list[str]:
    """Return the full names of the tables of classes that are files among the data."""
    if reader.kind != "folder" or not reader.sources:
        return []
    tables = reader.class_tables(reader.sources[0])
    return [listing.store.name(row) for row, path in enumerate(listing.paths) if path in tables]


def _open_index_file(file: Path, table: PathTable, root: Path, config: DataConfig) -> LabelSource:
    """Open an index file as check_data writes it, with a column for each kind of labels."""

    def resolved(location: str) -> str:
        return absolute(str(root / location) if (root / location).exists() else location)

    @cache
    def open_referenced(location: str) -> LabelSource:
        return open_labelled(resolved(location), f"A data set in {file}", DataConfig(image_column=config.image_column))

    def open_table(location: str, split: str) -> tuple[Store, int]:
        tables = locate(location, streaming=False, flag=f"A table in {file}")
        if not isinstance(tables, TableSplits) or split not in tables.splits:
            raise UserError(f"{file} names rows of {location}, which is no such table any more. Write it again.")
        images = _read_columns(tables, config.image_column).stored_images(split)
        return images.store, len(images)

    index = index_of_table(file, table, root, open_table)
    columns = {source: cells for source, cells in table.label_files.items() if _names_labels(cells)}
    table_listing = _listed_class_tables(file, table, root)
    references = {source: reference for source, cells in columns.items() if (reference := _reference_in(cells))}

    @cache
    def label_files(source: str, task: str) -> tuple[Store, Rows]:
        cells = [columns[source][row] for row in index.rows.tolist()]
        reference = _reference_in(cells)
        if reference is not None:
            return _look_up_labels(open_referenced(reference.location), reference.source, task, index, cells)
        store = _open_files(root, [cell for cell in cells if cell])
        return store, number_present(np.array([bool(cell) for cell in cells]))

    @cache
    def class_tables(source: str) -> FoundTables:
        if source not in references:
            return tables_in(table_listing)
        return open_referenced(references[source].location).class_tables(references[source].source)

    with_labels = replace(index, labels=None, label_files={source: partial(label_files, source) for source in columns})
    return LabelSource(
        with_name_pattern(with_labels, config.name_pattern),
        "column",
        class_tables,
        table_files=[table_listing.store.name(row) for row in range(len(table_listing.paths))],
        references={
            source: reference._replace(location=resolved(reference.location)).as_cell()
            for source, reference in references.items()
        },
    )


def _listed_class_tables(file: Path, table: PathTable, root: Path) -> Listing:
    """Return the tables of classes that an index file names."""
    cells = set(table.label_files.get(CLASS_TABLE_COLUMN, ()))
    paths = sorted({path for cell in cells for path in cell.split(TABLE_SEPARATOR) if path})
    return Listing(_open_files(root, paths), paths, file)


def _names_labels(cells: Sequence[str]) -> bool:
    """Return whether a column of an index file holds labels, going by its first cell that is not empty."""
    first = next(filter(None, cells), "")
    return suffix(first) in LABEL_SUFFIXES or LABELS_OF in first


def _reference_in(cells: Sequence[str]) -> _Reference | None:
    """Return the labels of another data set that a column refers to, or None if its cells are files."""
    distinct = set(filter(None, cells))
    if not any(LABELS_OF in cell and suffix(cell) not in LABEL_SUFFIXES for cell in distinct):
        return None
    if len(distinct) > 1:
        raise UserError(f"A column of the index holds both {' and '.join(sorted(distinct)[:2])}. Give each its own.")
    location, _, source = distinct.pop().rpartition(LABELS_OF)
    return _Reference(location, source)


def _look_up_labels(
    referenced: LabelSource, source: str, task: str, index: Index, cells: Sequence[str]
) -> tuple[Store, Rows]:
    """Find each image of the index, by its name, in the data set that has its labels. An empty cell has no label."""
    splits = covering_splits(referenced.splits)
    store, rows = join_rows([referenced.labels(split, source, task) for split in splits])
    names = (images.name(image) for images in map(referenced.images, splits) for image in range(len(images)))
    label_row_of = dict(zip(names, rows.tolist(), strict=True))

    label_rows = []
    for row, cell in zip(index.rows.tolist(), cells, strict=True):
        if not cell:
            label_rows.append(MISSING)
            continue
        name = index.store.name(row)
        if name not in label_row_of:
            raise UserError(f"{referenced.location} has no labels for {name} any more. Write the index again.")
        label_rows.append(label_row_of[name])
    return store, np.array(label_rows, np.int64)
