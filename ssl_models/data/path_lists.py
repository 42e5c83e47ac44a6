"""Text files that list images: a path on each line and perhaps a label after it, or a table with a header."""

import csv
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssl_models.data.decode import SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.folders import FileStore
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.listing import Splits, image_rows, split_by_folders, suffix
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MAX_LINE = 8192
_FORM = "Without a header, each line must start with an image's path; a label may follow after a space, tab or comma."
_SEPARATORS = "\t,;|"
_ENDINGS = SUFFIXES | set(UNREADABLE_SUFFIXES)
# A path ends at its suffix, so it may hold spaces and commas without quotes.
_PATH_END = re.compile(rf"""\.(?:{"|".join(sorted(_ENDINGS))})(?=["']?(?:$| [^/]*$| *[\t,;|]))""", re.IGNORECASE)
_LABEL = re.compile(r"""["']? *[\t,;|]? *(?:"([^"]*)"|([^\t,;|]*))""")

Entry = tuple[str, str]
"""A path and its label. Either may be empty."""


def open_path_list(file: Path) -> Splits:
    entries = _read_entries(file)
    rows = image_rows([path for path, _ in entries], file)
    paths = [_normal(entries[row][0]) for row in rows]
    labels = [entries[row][1] or None for row in rows]
    spellings: dict[str, str] = {}
    for label in sorted(filter(None, set(labels))):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            log.warning(f"{file} has the labels {other!r} and {label!r}. They count as two classes.")
    return split_by_folders(FileStore(_root(file, paths), paths), paths, labels if any(labels) else None)


def listed_paths(file: Path) -> list[str]:
    return [_normal(path) for path, _ in _read_entries(file)]


def _read_entries(file: Path) -> list[Entry]:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is larger than {MAX_BYTES:,} bytes, the limit for a list of paths.")
    content = file.read_bytes()
    lines = []
    for number, line in enumerate(content.decode(json.detect_encoding(content), "surrogateescape").splitlines(), 1):
        if len(line) > MAX_LINE or "\0" in line:
            raise UserError(f"{file}, line {number}, is not a path. {_FORM}")
        if line.strip(f"{_SEPARATORS}\"' ") and not line.lstrip().startswith("#"):
            lines.append(line)
    first = next((at for at, line in enumerate(lines) if _from_line(line)[0]), None)
    if first is None:
        raise UserError(f"{file} names no images. {_FORM}")
    # What stands above the first path is a title, a header, or both.
    table = _from_table(lines[first - 1], lines[first:]) if first else None
    try:
        found = list(map(_from_line, lines[first:]) if table is None else table)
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


def _from_table(header: str, lines: Sequence[str]) -> Iterator[Entry] | None:
    """None if `header` is only a title. The label's column has a usual name, or is the only other one with a name."""
    for separator in _SEPARATORS:
        names, cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in (header, lines[0])
        )
        path = next((at for at, cell in enumerate(cells) if suffix(cell.strip()) in _ENDINGS), None)
        if path is not None and min(len(names), len(cells)) > max(path, 1):
            others = {name.strip().lower(): at for at, name in enumerate(names) if at != path and name.strip()}
            usual = [others[name] for name in LABEL_NAMES if name in others]
            label = next(iter(usual or others.values())) if usual or len(others) == 1 else None
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            return ((_cell(row, path), _cell(row, label)) for row in rows)
    return None


def _cell(row: Sequence[str], column: int | None) -> str:
    return row[column].strip() if column is not None and column < len(row) else ""


def _normal(path: str) -> str:
    path = path.replace("\\", "/").removeprefix("./")
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def _root(file: Path, paths: Sequence[str]) -> Path:
    """Relative paths start at the list's folder or, if they are not there, at the current one."""
    for root in (file.parent, Path.cwd()):
        if any(os.path.exists(root / path) for path in paths[:: max(1, len(paths) // 50)]):
            return root
    raise UserError(f"{file} lists files such as {paths[0]!r}, which are neither beside it nor here. {_FORM}")
