"""How a list names what is no file of its own: `photos.zip:cat/1.jpg`, and `data (train), row 7` of a table."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import Images, plain_images
from ssl_models.data.sources import archives
from ssl_models.data.sources.folders import FileStore
from ssl_models.data.stores import JoinedStore, Store

_ARCHIVE_ENDING = "|".join(map(re.escape, archives.ENDINGS))
_ARCHIVE_MEMBER = re.compile(rf"(?P<archive>.+?(?:{_ARCHIVE_ENDING})):(?P<member>.+)", re.IGNORECASE | re.DOTALL)
_BEFORE_ROW = ", row "
_TABLE_ROW = re.compile(rf".+{_BEFORE_ROW}\d+", re.DOTALL)
_TITLE_WITH_SPLIT = re.compile(r"(?P<location>.+) \((?P<split>[^()/]+)\)", re.DOTALL)

OpenTable = Callable[[str, str], tuple[Store, int]]
"""From a table's location and split to the store of its images, and their number."""


def open_paths(root: Path, paths: Sequence[str], open_table: OpenTable) -> Store:
    """Return a store whose rows are these files, members of archives and rows of tables.

    The paths are absolute, or relative to `root`.
    """
    # For each archive or table: what is named inside it, by the line of the list that names it.
    members_by_archive: dict[str, dict[int, str]] = defaultdict(dict)
    rows_by_table: dict[str, dict[int, int]] = defaultdict(dict)
    candidates = [line for line, path in enumerate(paths) if ":" in path or _BEFORE_ROW in path]
    for line in candidates:
        path = paths[line]
        if is_table_row(path):
            title, _, row = path.rpartition(_BEFORE_ROW)
            rows_by_table[title][line] = int(row)
            continue
        address = _ARCHIVE_MEMBER.fullmatch(path)
        if address and not (root / path).exists():
            members_by_archive[address["archive"]][line] = address["member"]
    if not members_by_archive and not rows_by_table:
        return FileStore(root, paths)

    parts = []
    lines_of_parts: list[int] = []
    for archive, members in members_by_archive.items():
        parts.append(_archive_members(root, archive, members.values()))
        lines_of_parts += members.keys()
    for title, rows in rows_by_table.items():
        parts.append(_table_rows(root, title, list(rows.values()), open_table))
        lines_of_parts += rows.keys()
    lines_of_files = np.setdiff1d(np.arange(len(paths)), lines_of_parts)
    parts.append(plain_images(FileStore(root, paths), lines_of_files))
    lines_of_parts += lines_of_files.tolist()
    return JoinedStore(parts, np.argsort(lines_of_parts))


def is_table_row(path: str) -> bool:
    """Return whether a listed path names a row of a table."""
    return path[-1:].isdigit() and bool(_TABLE_ROW.fullmatch(path))  # The first test spares most paths the second.


def container_of(path: str) -> str:
    """Return the file or folder that must exist for a listed path: its table, its archive, or the path itself."""
    if is_table_row(path):
        location, _ = _location_and_split(path.rpartition(_BEFORE_ROW)[0])
        return location
    address = _ARCHIVE_MEMBER.fullmatch(path)
    return address["archive"] if address else path


def _location_and_split(title: str) -> tuple[str, str]:
    """Undo `TableSplits.title`, unless the brackets belong to the name of a file."""
    match = _TITLE_WITH_SPLIT.fullmatch(title)
    if match and not os.path.exists(title):
        return match["location"], match["split"]
    return title, ""


def _archive_members(root: Path, archive: str, members: Collection[str]) -> Images:
    listing = archives.list_archives([root / archive], archive, [None])
    row_of_member = {path: row for row, path in enumerate(listing.paths)}
    for member in members:
        if member not in row_of_member:
            raise UserError(f"{root / archive} does not hold {member}. Write the index again.")
    return plain_images(listing.store, np.array([row_of_member[member] for member in members], np.int64))


def _table_rows(root: Path, title: str, rows: Sequence[int], open_table: OpenTable) -> Images:
    location, split = _location_and_split(title)
    if (root / location).exists():  # Otherwise it is a Hub id or a pattern.
        location = str(root / location)
    store, row_count = open_table(location, split)
    if max(rows) >= row_count:
        raise UserError(f"{title} has no row {max(rows):,}. Write the index again.")
    return plain_images(store, np.array(rows, np.int64))
