"""Text that lists images: a path on each line and perhaps a label after it, or a table with a header.

`formats.csv_files` finds the header and splits the cells. This module says which column holds what.
"""

import csv
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import (
    Header,
    Table,
    find_header,
    find_header_above,
    is_blank,
    plain_name,
    read_rows,
    read_text,
    split_lines,
)
from ssl_models.data.formats.photos import ARRAY_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.formats.spreadsheets import LITERAL
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.split_names import is_split_name

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MAX_LINE = 8192
FORM = "Without a header, each line must start with an image's path; a label may follow after a space, tab or comma."
INDEX_COLUMNS = ("path", "label", "split", "group")
"""The first columns of the list that check_data writes."""
CLASS_TABLE_COLUMN = "class_table"
QUOTED_PATH = "file:"
"""Begins a path that is written with percent escapes, as in a URL."""

_IMAGE_SUFFIXES = SUFFIXES | ARRAY_SUFFIXES | set(UNREADABLE_SUFFIXES)
_SUFFIX = rf"\.(?:{'|'.join(sorted(_IMAGE_SUFFIXES))})"
# A path ends at its suffix, so it may hold spaces and commas without quotes. After the suffix comes the line's end, a
# label after a space, a separator, or a second path.
_PATH_END = re.compile(rf"""{_SUFFIX}(?=["']?(?:$| [^/]*$| *[\t,;|]| +\S+{_SUFFIX}$))""", re.IGNORECASE)
_LABEL = re.compile(r"""["']? *[\t,;|]? *(?:"(?P<quoted>[^"]*)"|(?P<plain>[^\t,;|]*))""")
_LIKE_A_PATH = re.compile(r"\w[/\\]\w|\w\.[A-Za-z]")
_SAMPLED_RECORDS = 100
_SAMPLED_LABELS = 1000

_PATH_NAMES = ("file_name", "image_file_name", "path")
_ID_NAMES = (*_PATH_NAMES, "filename", "file", "image", "img", "image_id", "imageid", "image_name", "id", "name")
_SPLIT_NAMES = ("split", "set", "subset", "partition", "data set", "dataset", "phase", "usage")
GROUP_NAMES = ("group", "group_id", "patient_id", "patientid", "patient", "subject_id", "subject", "case_id")
"""What tables call a column of groups, the likeliest first."""
_CAPTION_NAMES = ("text", "caption", "prompt", "description", "additional feature")


class NoImages(UserError):
    """The text is no list of images."""


@dataclass(frozen=True, kw_only=True)
class PathTable:
    """The columns of a list, as text. Those that it lacks are None."""

    paths: list[str]
    labels: list[str] | None = None
    splits: list[str] | None = None
    groups: list[str] | None = None
    label_files: dict[str, list[str]] = field(default_factory=dict)
    """The other columns that may name files, by their headings in lower case."""
    literal_labels: Collection[str] = ()
    """The labels that were marked as `LITERAL`, and so are classes whatever they say."""
    is_index: bool = False
    """Whether it has the columns that check_data writes. Its rows then keep their order."""

    def take(self, rows: Sequence[int]) -> "PathTable":
        """Return the table with only these rows, which must be in ascending order."""
        if len(rows) == len(self.paths):
            return self

        def take_cells(column: list[str] | None) -> list[str] | None:
            return None if column is None else [column[row] for row in rows]

        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=take_cells(self.labels),
            splits=take_cells(self.splits),
            groups=take_cells(self.groups),
            label_files={name: [cells[row] for row in rows] for name, cells in self.label_files.items()},
        )


def read_list(file: Path, flag: str) -> str:
    """Return the text of a list. Bytes that are no UTF-8 are kept, since a file's name may hold any."""
    return read_text(file, flag, MAX_BYTES, "surrogateescape")


def listed_paths(file: Path, flag: str) -> list[str]:
    """Return only the paths of a list."""
    return parse_list(read_list(file, flag), str(file), wants_labels=False).paths


def parse_list(
    text: str,
    file: str,
    label_column: str | None = None,
    exists: Callable[[str], bool] = lambda _: False,
    wants_labels: bool = True,
) -> PathTable:
    """Return the columns of a list. Each line must name an image; only a title and a footer need not.

    Args:
        text: The list.
        file: Its name, for messages.
        label_column: The heading of the labels, if the user gave one.
        exists: Says whether a path without an image's suffix names an image all the same.
        wants_labels: Whether to guess at the labels if no column has a usual heading for them.
    """
    lines = _lines_without_comments(text, file)
    try:
        header = _find_header(lines)
        if header is None:
            if label_column is not None:
                raise UserError(f"--label-column is {label_column}, but {file} has no header. Leave it out.")
            return _only_rows_of_images(_from_lines(lines), lines, file, exists)
        body = read_rows(lines, header)
    except csv.Error as error:
        raise UserError(f"{file} has a misplaced quotation mark ({error}).") from None
    table = _from_rows(header.table, body.rows, file, label_column, wants_labels)
    return _only_rows_of_images(
        table, body.lines, file, exists, header_line=lines[header.line_index], lines_above=header.line_index + 1
    )


def parse_records(
    header: list[str], rows: list[list[str]], file: str, label_column: str | None, exists: Callable[[str], bool]
) -> PathTable:
    """Return the columns of a file whose cells are already apart, such as JSON Lines. See `parse_list`."""
    path_counts = Counter(
        column for row in rows[:_SAMPLED_RECORDS] for column, cell in enumerate(row) if _is_path(cell)
    )
    table = Table("", header, rows, path_counts)
    if not table.known:  # The files may be named without their suffix.
        id_column = table.column(_ID_NAMES)
        if id_column is None or not rows or not exists(rows[0][id_column]):
            raise NoImages(f"{file} names no images.")
        table.known[id_column] = 1
    path_table = _from_rows(table, rows, file, label_column, wants_labels=True)
    if "" in path_table.paths:
        raise UserError(f"{file}, record {path_table.paths.index('') + 1:,}, names no image. Fix or remove it.")
    return path_table


def _lines_without_comments(text: str, file: str) -> list[str]:
    """Return the lines with their ends. Comments become empty lines, so that all keep their numbers."""
    lines = split_lines(text)
    if "\0" in text or max(map(len, lines), default=0) > MAX_LINE:
        number = next(number for number, line in enumerate(lines, 1) if "\0" in line or len(line) > MAX_LINE)
        raise UserError(f"{file}, line {number}, is not a path. {FORM}")
    if "#" in text:
        return ["\n" if line.lstrip().startswith("#") else line for line in lines]
    return lines


def _find_header(lines: Sequence[str]) -> Header | None:
    """Return the list's header, if it has one. The known columns are those that hold paths."""
    by_headings = find_header(lines, _ID_NAMES)
    if by_headings is not None and _is_index(by_headings.table):
        return by_headings
    first_path = next((index for index, line in enumerate(lines) if _PATH_END.search(line.strip())), None)
    if first_path is None:  # The files have no suffix, or are named without it.
        return by_headings
    return find_header_above(lines, first_path, _is_path, (*LABEL_NAMES, *_PATH_NAMES))


def _is_index(table: Table) -> bool:
    """Return whether a table has the columns that check_data writes."""
    return all(table.column([name]) is not None for name in ("path", "split", "group"))


def _is_path(cell: str) -> bool:
    return suffix(cell.strip()) in _IMAGE_SUFFIXES


def _from_lines(lines: Sequence[str]) -> PathTable:
    """Read a list without a header. A second path on each line is the image's mask, as in CamVid's lists."""
    paths = []
    labels = []
    for line in map(str.strip, lines):
        path_end = _PATH_END.search(line)
        end = len(line) if path_end is None else path_end.end()
        paths.append(line[:end].lstrip("\"'"))
        label = _LABEL.match(line, end) if end < len(line) else None
        labels.append((label["quoted"] or label["plain"] or "").strip() if label else "")

    first_labels = [label for label in labels[:_SAMPLED_LABELS] if label]
    if first_labels and all(map(_is_path, first_labels)):
        return PathTable(paths=_normal_paths(paths), label_files={"masks": _normal_paths(labels)})
    return PathTable(paths=_normal_paths(paths), labels=labels if any(labels) else None)


def _from_rows(
    table: Table, rows: Sequence[Sequence[str]], file: str, wanted_label: str | None, wants_labels: bool
) -> PathTable:
    """Read a list with a header: decide which column holds what, and return their cells."""
    is_index = _is_index(table)
    path_column = _path_column(table, rows)
    split_column, splits = _split_column(table, rows, path_column)
    group_column = table.column(GROUP_NAMES, besides=path_column)
    others = [column for column, name in enumerate(table.header) if name and column not in (path_column, split_column)]
    may_guess = wants_labels and not is_index
    label_column = _label_column(table, path_column, others, group_column, file, wanted_label, may_guess)
    if group_column == label_column:
        group_column = None
    file_columns = [
        column
        for column in others
        if column not in (label_column, group_column) and (is_index or column in table.known)
    ]

    labels = None if label_column is None else _cells(rows, label_column)
    groups = None if group_column is None else _cells(rows, group_column)
    path_table = PathTable(
        paths=_normal_paths(_cells(rows, path_column)),
        labels=labels,
        splits=splits if splits and any(splits) else None,
        groups=groups,
        label_files={table.header[column].casefold(): _normal_paths(_cells(rows, column)) for column in file_columns},
        is_index=is_index,
    )
    return _without_literal_marks(path_table) if is_index else path_table


def _cells(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    return [row[column].strip() if column < len(row) else "" for row in rows]


def _path_column(table: Table, rows: Sequence[Sequence[str]]) -> int:
    """Return the first column of paths, but preferably one with a usual heading, or else one that names no arrays."""
    usual_headings = set(map(plain_name, _PATH_NAMES))
    first_row = next((row for row in rows if any(row)), [])
    # Beside images, arrays are their labels.
    array_columns = {column for column, cell in enumerate(first_row) if suffix(cell.strip()) == "npy"}
    return min(
        table.known, key=lambda column: (table.heading(column) not in usual_headings, column in array_columns, column)
    )


def _split_column(table: Table, rows: Sequence[Sequence[str]], path_column: int) -> tuple[int | None, list[str] | None]:
    """Return the column of splits and its cells, or None twice.

    A heading such as "dataset" or "phase" may mean other things, so its column must hold a usual name of a split.
    """
    column = table.column(_SPLIT_NAMES, besides=path_column)
    if column is None:
        return None, None
    splits = list(map(_split_name, _cells(rows, column)))
    if table.heading(column) == "split" or any(map(is_split_name, set(splits))):
        return column, splits
    return None, None


def _label_column(
    table: Table,
    path_column: int,
    other_columns: Sequence[int],
    group_column: int | None,
    file: str,
    wanted: str | None,
    may_guess: bool,
) -> int | None:
    """Return the column that is `wanted`, has a usual heading, or is the only other one that holds no captions."""
    column = table.column(LABEL_NAMES if wanted is None else [wanted], besides=path_column)
    if column is not None:
        return column
    headings = ", ".join(table.header[other] for other in other_columns)
    if wanted is not None:
        raise UserError(f"--label-column is {wanted!r}, which is no column of {file}: {headings}.")

    candidates = [other for other in other_columns if other != group_column]
    if not may_guess or not candidates:
        return None
    column = candidates[0]
    if len(candidates) == 1 and table.heading(column) not in _CAPTION_NAMES and column not in table.known:
        log.info(f"The labels are those in the column {table.header[column]} of {file}.")
        return column
    log.info(f"No column of {file} is taken for the labels. --label-column chooses one of: {headings}.")
    return None


def _without_literal_marks(table: PathTable) -> PathTable:
    """Remove the `LITERAL` with which check_data protects a cell, and note the labels that had one."""

    def unmarked(cells: list[str] | None) -> list[str] | None:
        return None if cells is None else [cell.removeprefix(LITERAL) for cell in cells]

    marked_labels = {label for label in set(table.labels or ()) if label.startswith(LITERAL)}
    return replace(
        table,
        labels=unmarked(table.labels),
        splits=unmarked(table.splits),
        groups=unmarked(table.groups),
        literal_labels={label.removeprefix(LITERAL) for label in marked_labels},
    )


def _only_rows_of_images(
    table: PathTable,
    lines: Sequence[str],
    file: str,
    exists: Callable[[str], bool],
    header_line: str = "",
    lines_above: int = 0,
) -> PathTable:
    """Drop empty lines, a title, a repeated header and a footer. Any other line without an image is a mistake.

    `lines` has the text of each row of `table`, and `lines_above` counts the file's lines before the first row.
    """
    other_rows = [
        row
        for row, path in enumerate(table.paths)
        if suffix(path) not in _IMAGE_SUFFIXES and not (path and exists(path))
    ]
    image_rows = np.delete(np.arange(len(table.paths)), other_rows).tolist()
    if not image_rows:
        raise NoImages(f"{file} names no images. {FORM}")
    for row in other_rows:
        line = lines[row]
        is_title = row < image_rows[0] and not header_line
        is_footer = row > image_rows[-1] and not _LIKE_A_PATH.search(line)
        is_repeated_header = line.strip() == header_line.strip()
        if not (is_blank(line) or is_title or is_footer or is_repeated_header):
            number = lines_above + row + 1
            raise UserError(f"{file}, line {number:,}, names no image: {line.strip()[:200]}\nFix or remove it.")
    return table.take(image_rows)


@lru_cache
def _split_name(cell: str) -> str:
    """Return a usual name of a split in one spelling, so that "Val." is "val". Other names keep their letter case."""
    name = unicodedata.normalize("NFKC", cell).rstrip(".").lower()
    return name if is_split_name(name) else unicodedata.normalize("NFC", cell)


def _normal_paths(paths: list[str]) -> list[str]:
    """Apply `_normal_path` to the few paths that it would change."""
    odd_starts = ("./", "~/", QUOTED_PATH)
    return [_normal_path(path) if "\\" in path or path.startswith(odd_starts) else path for path in paths]


def _normal_path(path: str) -> str:
    """Return a path without percent escapes, Windows' backslashes, or a leading ./ or ~/."""
    if path.startswith(QUOTED_PATH):
        escaped = path.removeprefix(QUOTED_PATH).removeprefix("//").replace("%00", "%2500")  # No path holds a NUL.
        return unquote(escaped, errors="surrogateescape")
    path = path.replace("\\", "/").removeprefix("./")
    return str(Path(path).expanduser()) if path.startswith("~/") else path
