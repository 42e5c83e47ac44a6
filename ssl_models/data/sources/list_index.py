"""The index of a list of paths, such as the one that check_data writes."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.index import Index, texts
from ssl_models.data.sources.addresses import OpenTable, container_of, is_table_row, open_paths
from ssl_models.data.sources.folders import image_rows
from ssl_models.data.sources.path_lists import FORM, PathTable, parse_list, read_list
from ssl_models.data.sources.shaping import Exclusion

_SAMPLED_PATHS = 50


def read_path_table(file: Path, label_column: str | None, exclusion: Exclusion) -> tuple[PathTable, Path]:
    """Return the columns of the list in `file`, and the folder at which its relative paths start."""

    def exists(path: str) -> bool:
        if is_table_row(path):
            return True
        return any(os.path.exists(root / container_of(path)) for root in _possible_roots(file))

    table = parse_list(read_list(file, "The list"), str(file), label_column, exists)
    if exclusion:
        table = table.take(exclusion.kept(table.paths, file))
    root = _find_root(file, table.paths)
    paths = [path if path.isascii() else _as_spelt_on_disk(root, path) for path in table.paths]
    return replace(table, paths=paths), root


def index_of_table(file: Path, table: PathTable, root: Path, open_table: OpenTable) -> Index:
    """Return the index of a list that `read_path_table` has read. Its `rows` are the rows of `table`.

    A list that check_data wrote, or one of the rows of tables, keeps its order. Any other is sorted like a folder.
    """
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
    rows_of_images = image_rows(table.paths, file, read=store.read)
    return index.take(np.array(rows_of_images, np.int64)).sorted_by_path()


def _possible_roots(file: Path) -> tuple[Path, Path]:
    """Return where a list's relative paths may start: at its own folder or, failing that, at the current one."""
    return file.parent, Path.cwd()


def _find_root(file: Path, paths: Sequence[str]) -> Path:
    """Return the first possible root below which any of a sample of the paths exists."""
    step = max(1, len(paths) // _SAMPLED_PATHS)
    sample = [container_of(path) for path in paths[::step]]
    for root in _possible_roots(file):
        if any(os.path.exists(root / _as_spelt_on_disk(root, path)) for path in sample):
            return root
    if is_table_row(paths[0]):  # A Hub id or a pattern, which says for itself if it is wrong.
        return file.parent
    raise UserError(f"{file} lists files such as {paths[0]!r}, which are neither beside it nor here. {FORM}")


def _as_spelt_on_disk(root: Path, path: str) -> str:
    """Return the spelling of a path that exists. macOS splits the accents off letters, and other systems do not."""
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    if len(set(spellings)) == 1:
        return path
    return next((spelling for spelling in spellings if os.path.exists(root / spelling)), path)
