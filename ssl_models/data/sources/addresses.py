"""How a list names what is no file of its own: `photos.zip:cat/1.jpg`, and `data (train), row 7` of a table."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import JoinedStore, Store, plain_images
from ssl_models.data.sources import archives
from ssl_models.data.sources.folders import FileStore

_ARCHIVE = "|".join(map(re.escape, archives.ENDINGS))
_MEMBER = re.compile(rf"(?P<place>.+?(?:{_ARCHIVE})):(?P<inside>.+)", re.IGNORECASE | re.DOTALL)
_ROW = re.compile(r"(?P<place>.+), row (?P<inside>\d+)", re.DOTALL)
_WITH_SPLIT = re.compile(r"(?P<location>.+) \((?P<split>[^()/]+)\)", re.DOTALL)

OpenTable = Callable[[str, str], tuple[Store, int]]
"""From a table's location and split to the store of its images, and their number."""


def is_table_row(path: str) -> bool:
    return path[-1:].isdigit() and bool(_ROW.fullmatch(path))


def place_of(path: str) -> str:
    """Return the file or folder that must exist for this path."""
    if is_table_row(path):
        return _table_and_split(path.rpartition(", row ")[0])[0]
    member = _MEMBER.fullmatch(path)
    return member["place"] if member else path


def _table_and_split(place: str) -> tuple[str, str]:
    match = _WITH_SPLIT.fullmatch(place)
    return (match["location"], match["split"]) if match and not os.path.exists(place) else (place, "")


def open_paths(root: Path, paths: Sequence[str], open_table: OpenTable) -> Store:
    """Return a store whose rows are these paths. They are absolute, or relative to `root`."""
    members: dict[str, list[tuple[int, str]]] = defaultdict(list)
    rows: dict[str, list[tuple[int, str]]] = defaultdict(list)
    candidates = [at for at, path in enumerate(paths) if ":" in path or ", row " in path]
    for at in candidates:
        path = paths[at]
        if is_table_row(path):
            place, _, row = path.rpartition(", row ")
            rows[place].append((at, row))
        elif (member := _MEMBER.fullmatch(path)) and not (root / path).exists():
            members[member["place"]].append((at, member["inside"]))
    if not members and not rows:
        return FileStore(root, paths)

    parts, order = [], []
    for place, listed in members.items():
        listing = archives.list_archives([root / place], place, [None])
        known = {path: row for row, path in enumerate(listing.paths)}
        if absent := next((name for _, name in listed if name not in known), None):
            raise UserError(f"{root / place} does not hold {absent}. Write the index again.")
        parts.append(plain_images(listing.store, np.array([known[name] for _, name in listed], np.int64)))
        order += [at for at, _ in listed]
    for place, listed in rows.items():
        location, split = _table_and_split(place)
        store, count = open_table(str(root / location) if (root / location).exists() else location, split)
        numbers = np.array([int(row) for _, row in listed], np.int64)
        if numbers.max() >= count:
            raise UserError(f"{place} has no row {numbers.max():,}. Write the index again.")
        parts.append(plain_images(store, numbers))
        order += [at for at, _ in listed]
    plain = np.setdiff1d(np.arange(len(paths)), order)
    parts.append(plain_images(FileStore(root, paths), plain))
    return JoinedStore(parts, np.argsort([*order, *plain.tolist()]))
