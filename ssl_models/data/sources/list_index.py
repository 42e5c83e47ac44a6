"""The index of a list of paths, such as the one that check_data writes."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.index import Index, texts
from ssl_models.data.sources.addresses import OpenTable, is_table_row, open_paths, place_of
from ssl_models.data.sources.folders import image_rows
from ssl_models.data.sources.path_lists import FORM, PathTable, parse_list, read_list
from ssl_models.data.sources.shaping import Exclusion


def read_path_table(file: Path, label_column: str | None, exclusion: Exclusion) -> tuple[PathTable, Path]:
    """Return the list's columns, and the folder at which its relative paths start."""

    def exists(path: str) -> bool:
        return is_table_row(path) or any(os.path.exists(root / place_of(path)) for root in (file.parent, Path.cwd()))

    table = parse_list(read_list(file, "The list"), str(file), label_column, exists)
    if exclusion:
        table = table.take(exclusion.kept(table.paths, file))
    root = _root(file, table.paths)
    return replace(table, paths=[path if path.isascii() else _as_on_disk(root, path) for path in table.paths]), root


def _as_on_disk(root: Path, path: str) -> str:
    """macOS splits the accents off letters, so a list from another machine may spell a name in the other way."""
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    if len(set(spellings)) == 1:
        return path
    return next((spelling for spelling in spellings if os.path.exists(root / spelling)), path)


def index_of_table(file: Path, table: PathTable, root: Path, open_table: OpenTable) -> Index:
    """The index's `rows` are the rows of `table`."""
    store = open_paths(root, table.paths, open_table)
    index = Index(
        location=str(file),
        store=store,
        rows=np.arange(len(table.paths)),
        paths=texts(table.paths),
        labels=None if table.labels is None else texts(table.labels),
        splits=None if table.splits is None else texts(table.splits),
        groups=None if table.groups is None else texts(table.groups),
        declared_classes=table.literal_labels,
    )
    if table.is_index or is_table_row(table.paths[0]):
        return index
    return index.take(np.array(image_rows(table.paths, file, read=store.read), np.int64)).sorted_by_path()


def _root(file: Path, paths: Sequence[str]) -> Path:
    """Relative paths start at the list's folder or, if they are not there, at the current one."""
    places = [place_of(path) for path in paths[:: max(1, len(paths) // 50)]]
    for root in (file.parent, Path.cwd()):
        if any(os.path.exists(root / _as_on_disk(root, place)) for place in places):
            return root
    if is_table_row(paths[0]):  # A Hub id or a pattern, which says for itself if it is wrong.
        return file.parent
    raise UserError(f"{file} lists files such as {paths[0]!r}, which are neither beside it nor here. {FORM}")
