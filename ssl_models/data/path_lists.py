"""Text files that list images: a path on each line and perhaps a label after it, or a table with a header."""

import csv
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssl_models.data.csv_files import SEPARATORS, Table, find_table, read_text, split_cells
from ssl_models.data.decode import SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.folders import FileStore, Listing, Splits, image_rows, split_by_folders, suffix
from ssl_models.data.images import LABEL_NAMES
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MAX_LINE = 8192
_FORM = "Without a header, each line must start with an image's path; a label may follow after a space, tab or comma."
_ENDINGS = SUFFIXES | set(UNREADABLE_SUFFIXES)
# A path ends at its suffix, so it may hold spaces and commas without quotes.
_PATH_END = re.compile(rf"""\.(?:{"|".join(sorted(_ENDINGS))})(?=["']?(?:$| [^/]*$| *[\t,;|]))""", re.IGNORECASE)
_LABEL = re.compile(r"""["']? *[\t,;|]? *(?:"([^"]*)"|([^\t,;|]*))""")

Entry = tuple[str, str]
"""A path and its label. Either may be empty."""


def open_path_list(file: Path) -> Splits:
    listing, labels = list_paths(file)
    return split_by_folders(listing.store, listing.paths, labels if any(labels) else None)


def list_paths(file: Path) -> tuple[Listing, list[str | None]]:
    """The images that it names, and their labels."""
    entries = _read_entries(file, "The list")
    rows = image_rows([path for path, _ in entries], file)
    paths = [_normal(entries[row][0]) for row in rows]
    labels = [entries[row][1] or None for row in rows]
    spellings: dict[str, str] = {}
    for label in sorted(filter(None, set(labels))):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            log.warning(f"{file} has the labels {other!r} and {label!r}. They count as two classes.")
    return Listing(FileStore(_root(file, paths), paths), paths, file), labels


def listed_paths(file: Path, flag: str) -> list[str]:
    return [_normal(path) for path, _ in _read_entries(file, flag)]


def _read_entries(file: Path, flag: str) -> list[Entry]:
    lines = []
    for number, line in enumerate(read_text(file, flag, MAX_BYTES, errors="surrogateescape").splitlines(), 1):
        if len(line) > MAX_LINE or "\0" in line:
            raise UserError(f"{file}, line {number}, is not a path. {_FORM}")
        if line.strip(f"{SEPARATORS}\"' ") and not line.lstrip().startswith("#"):
            lines.append(line)
    first = next((at for at, line in enumerate(lines) if _from_line(line)[0]), None)
    if first is None:
        raise UserError(f"{file} names no images. {_FORM}")
    # What stands above the first path is a title, a header, or both.
    try:
        table = find_table(lines[: first + 1], lambda cell: suffix(cell) in _ENDINGS, LABEL_NAMES) if first else None
        has_header = table is not None and len(table.header) > min(table.known)
        found = list(_from_table(table, lines[first:]) if table and has_header else map(_from_line, lines[first:]))
    except csv.Error as error:
        raise UserError(f"{file} has a misplaced quotation mark ({error}).") from None
    entries = [entry for entry in found if entry[0]]
    if len(entries) < len(found):
        log.warning(f"{len(found) - len(entries):,} line(s) of {file} name no image, and are ignored.")
    return entries


def _from_line(line: str) -> Entry:
    line = line.strip()
    if (ending := _PATH_END.search(line)) is None:
        return "", ""
    label = _LABEL.match(line, ending.end())
    return line[: ending.end()].lstrip("\"'"), (label[1] or label[2] or "").strip() if label else ""


def _from_table(table: Table, lines: Sequence[str]) -> Iterator[Entry]:
    """The label's column has a usual name, or is the only other one with a name."""
    path = min(table.known)
    label, others = table.column(LABEL_NAMES, path), [at for at, name in enumerate(table.header) if name and at != path]
    if label is None and len(others) == 1:
        label = others[0]
    return ((_cell(row, path), _cell(row, label)) for row in split_cells(lines, table.separator, strict=True))


def _cell(row: Sequence[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def _normal(path: str) -> str:
    path = path.replace("\\", "/").removeprefix("./")
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def _root(file: Path, paths: Sequence[str]) -> Path:
    """Relative paths start at the list's folder or, if they are not there, at the current one."""
    for root in (file.parent, Path.cwd()):
        if any(os.path.exists(root / path) for path in paths[:: max(1, len(paths) // 50)]):
            return root
    raise UserError(f"{file} lists files such as {paths[0]!r}, which are neither beside it nor here. {_FORM}")
