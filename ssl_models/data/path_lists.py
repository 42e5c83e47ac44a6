"""Text files that list images: a path on each line and perhaps a label after it, or a table with a header."""

import csv
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ssl_models.data.csv_files import SEPARATORS, Table, find_table, plain_name, read_text, split_cells
from ssl_models.data.decode import ARRAY_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.folders import FileStore, Listing, Splits, image_rows, split_by_folders, suffix
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.splits import is_split_name
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MAX_LINE = 8192
_FORM = "Without a header, each line must start with an image's path; a label may follow after a space, tab or comma."
_ENDINGS = SUFFIXES | ARRAY_SUFFIXES | set(UNREADABLE_SUFFIXES)
# A path ends at its suffix, so it may hold spaces and commas without quotes.
_PATH_END = re.compile(rf"""\.(?:{"|".join(sorted(_ENDINGS))})(?=["']?(?:$| [^/]*$| *[\t,;|]))""", re.IGNORECASE)
_LABEL = re.compile(r"""["']? *[\t,;|]? *(?:"([^"]*)"|([^\t,;|]*))""")

_PATH_NAMES = ("file_name", "image_file_name")
_SPLIT_NAMES = ("split", "set", "subset", "partition", "data set", "dataset", "phase", "usage")
_CAPTION_NAMES = ("text", "caption", "prompt", "description", "additional feature")


class Entry(NamedTuple):
    path: str
    label: str = ""
    split: str = ""


def open_path_list(file: Path, label_column: str | None = None) -> Splits:
    listing, entries = list_paths(file, label_column)
    labels = {row: entry.label for row, entry in enumerate(entries) if entry.label}
    splits = {row: [entry.split] for row, entry in enumerate(entries) if entry.split}
    return split_by_folders(listing.store, listing.paths, range(len(entries)), labels, splits, str(file))


def list_paths(file: Path, label_column: str | None = None) -> tuple[Listing, list[Entry]]:
    """The images that it names."""
    entries = _read_entries(file, "The list", label_column)
    entries = [entries[row] for row in image_rows([entry.path for entry in entries], file)]
    paths, splits = [entry.path for entry in entries], {entry.path: entry.split for entry in entries if entry.split}
    return Listing(FileStore(_root(file, paths), paths), paths, file, splits), entries


def listed_paths(file: Path, flag: str) -> list[str]:
    return [entry.path for entry in _read_entries(file, flag, None, wants_labels=False)]


def _read_entries(file: Path, flag: str, label_column: str | None, wants_labels: bool = True) -> list[Entry]:
    return entries_of_text(read_text(file, flag, MAX_BYTES, "surrogateescape"), str(file), label_column, wants_labels)


def entries_of_text(text: str, file: str, label_column: str | None, wants_labels: bool = True) -> list[Entry]:
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > MAX_LINE or "\0" in line:
            raise UserError(f"{file}, line {number}, is not a path. {_FORM}")
        if line.strip(f"{SEPARATORS}\"' ") and not line.lstrip().startswith("#"):
            lines.append(line)
    first = next((at for at, line in enumerate(lines) if _from_line(line).path), None)
    if first is None:
        raise UserError(f"{file} names no images. {_FORM}")
    # What stands above the first path is a title, a header, or both.
    try:
        table = find_table(lines[: first + 1], _is_path, (*LABEL_NAMES, *_PATH_NAMES)) if first else None
        if table is not None and len(table.header) > min(table.known):
            rows = list(split_cells(lines[first:], table.separator, strict=True))
            return _from_table(table, rows, file, label_column, wants_labels)
    except csv.Error as error:
        raise UserError(f"{file} has a misplaced quotation mark ({error}).") from None
    if label_column is not None:
        raise UserError(f"--label-column is {label_column}, but {file} has no header. Leave it out.")
    return _checked(map(_from_line, lines[first:]), file)


def entries_of_rows(header: list[str], rows: list[list[str]], file: str, label_column: str | None) -> list[Entry]:
    if not (known := Counter(at for row in rows[:100] for at, cell in enumerate(row) if _is_path(cell))):
        raise UserError("it names no images.")
    return _from_table(Table("", header, rows, known), rows, file, label_column, wants_labels=True)


def _is_path(cell: str) -> bool:
    return suffix(cell) in _ENDINGS


def _checked(found: Iterable[Entry], file: str) -> list[Entry]:
    found = list(found)
    entries = [Entry(_normal(path), label, split) for path, label, split in found if path]
    if len(entries) < len(found):
        log.warning(f"{len(found) - len(entries):,} line(s) of {file} name no image, and are ignored.")
    spellings: dict[str, str] = {}
    for label in sorted({entry.label for entry in entries}):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            log.warning(f"{file} has the labels {other!r} and {label!r}. They count as two classes.")
    return entries


def _from_line(line: str) -> Entry:
    line = line.strip()
    if (ending := _PATH_END.search(line)) is None:
        return Entry("")
    label = _LABEL.match(line, ending.end())
    return Entry(line[: ending.end()].lstrip("\"'"), (label[1] or label[2] or "").strip() if label else "")


def _from_table(
    table: Table, rows: Sequence[Sequence[str]], file: str, label_column: str | None, wants_labels: bool
) -> list[Entry]:
    """The label's column is the one asked for, has a usual name, or is the only other one that holds no captions."""
    arrays = {at for at in table.known if any(suffix(_cell(row, at)) == "npy" for row in rows[:1])}  # Beside images.
    path = min(table.known, key=lambda at: (table.heading(at) not in map(plain_name, _PATH_NAMES), at in arrays, at))
    split = table.column(_SPLIT_NAMES, path)
    split = split if any(map(is_split_name, {_split_name(_cell(row, split)) for row in rows})) else None
    label = table.column(LABEL_NAMES if label_column is None else [label_column], path)
    others = [at for at, name in enumerate(table.header) if name and at not in (path, split)]
    names = ", ".join(table.header[at] for at in others)
    if label is None and label_column is not None:
        raise UserError(f"--label-column is {label_column!r}, which is no column of {file}: {names}.")
    if label is None and len(others) == 1:
        label = None if table.heading(others[0]) in _CAPTION_NAMES or others[0] in table.known else others[0]
        if label is not None and wants_labels:
            log.info(f"The labels are those in the column {names} of {file}.")
    if label is None and others and wants_labels:
        log.warning(f"No column of {file} is taken for the labels. --label-column chooses one of: {names}.")
    return _checked((Entry(_cell(row, path), _cell(row, label), _split_name(_cell(row, split))) for row in rows), file)


@lru_cache
def _split_name(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).rstrip(".").lower()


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
