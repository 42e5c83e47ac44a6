"""Text that lists images: a path on each line and perhaps a label after it, or a table with a header."""

import csv
import io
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
from ssl_models.data.formats.csv_files import SEPARATORS, Table, find_table, plain_name, read_text, split_cells
from ssl_models.data.formats.photos import ARRAY_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.split_names import is_split_name

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MAX_LINE = 8192
FORM = "Without a header, each line must start with an image's path; a label may follow after a space, tab or comma."
INDEX_COLUMNS = ("path", "label", "split", "group")
CLASS_TABLE_COLUMN = "class_table"
QUOTED_PATH = "file:"
"""Begins a path that is written with percent escapes, as in a URL."""
LITERAL = "'"
"""Begins a cell that means just what follows, as in a spreadsheet."""

_ENDINGS = SUFFIXES | ARRAY_SUFFIXES | set(UNREADABLE_SUFFIXES)
_SUFFIX = rf"\.(?:{'|'.join(sorted(_ENDINGS))})"
# A path ends at its suffix, so it may hold spaces and commas without quotes.
_PATH_END = re.compile(rf"""{_SUFFIX}(?=["']?(?:$| [^/]*$| *[\t,;|]| +\S+{_SUFFIX}$))""", re.IGNORECASE)
_LABEL = re.compile(r"""["']? *[\t,;|]? *(?:"([^"]*)"|([^\t,;|]*))""")
_LIKE_A_PATH = re.compile(r"\w[/\\]\w|\w\.[A-Za-z]")
_LINES_ABOVE_A_HEADER = 50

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
    is_index: bool = False
    """Whether it has the columns that check_data writes. Its rows then keep their order."""

    def take(self, rows: Sequence[int]) -> "PathTable":
        def part(column: list[str] | None) -> list[str] | None:
            return None if column is None else [column[row] for row in rows]

        if len(rows) == len(self.paths):
            return self
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=part(self.labels),
            splits=part(self.splits),
            groups=part(self.groups),
            label_files={name: [cells[row] for row in rows] for name, cells in self.label_files.items()},
        )


def read_list(file: Path, flag: str) -> str:
    return read_text(file, flag, MAX_BYTES, "surrogateescape")


def listed_paths(file: Path, flag: str) -> list[str]:
    return parse_list(read_list(file, flag), str(file), wants_labels=False).paths


def parse_list(
    text: str,
    file: str,
    label_column: str | None = None,
    exists: Callable[[str], bool] = lambda _: False,
    wants_labels: bool = True,
) -> PathTable:
    """A line must name an image, by its suffix, or something that `exists`. Only a title and a footer need not."""
    lines = _lines(text, file)
    try:
        found = _find_header(lines)
        if found is None:
            if label_column is not None:
                raise UserError(f"--label-column is {label_column}, but {file} has no header. Leave it out.")
            table = _from_lines(lines)
            return _without_other_lines(table, lines, 0, file, exists)
        header, start = found
        reader = csv.reader(lines[start:], delimiter=header.separator, skipinitialspace=True, strict=True)
        rows, first_lines = [], []
        for row in reader:
            rows.append(tuple(row))  # The garbage collector soon stops visiting a tuple of strings.
            first_lines.append(lines[start + reader.line_num - 1])
    except csv.Error as error:
        raise UserError(f"{file} has a misplaced quotation mark ({error}).") from None
    table = _from_rows(header, rows, file, label_column, wants_labels)
    return _without_other_lines(table, first_lines, start, file, exists, lines[start - 1])


def parse_records(
    header: list[str], rows: list[list[str]], file: str, label_column: str | None, exists: Callable[[str], bool]
) -> PathTable:
    """As `parse_list`, for the rows of a file that needs no guess at its separator."""
    known = Counter(at for row in rows[:100] for at, cell in enumerate(row) if _is_path(cell))
    table = Table("", header, rows, known)
    if not known and (column := table.column(_ID_NAMES, -1)) is not None and rows and exists(rows[0][column]):
        known[column] = 1
    if not known:
        raise NoImages(f"{file} names no images.")
    found = _from_rows(table, rows, file, label_column, wants_labels=True)
    if "" in found.paths:
        raise UserError(f"{file}, record {found.paths.index('') + 1:,}, names no image. Fix or remove it.")
    return found


def _lines(text: str, file: str) -> list[str]:
    """With their ends. Comments become empty lines, so that all keep their numbers."""
    lines = io.StringIO(text, newline=None).readlines()
    if "\0" in text or max(map(len, lines), default=0) > MAX_LINE:
        number = next(number for number, line in enumerate(lines, 1) if "\0" in line or len(line) > MAX_LINE)
        raise UserError(f"{file}, line {number}, is not a path. {FORM}")
    if "#" in text:
        return ["\n" if line.lstrip().startswith("#") else line for line in lines]
    return lines


def _is_blank(line: str) -> bool:
    return not line.strip(f"{SEPARATORS}\"' \n")


def _find_header(lines: Sequence[str]) -> tuple[Table, int] | None:
    """Return the header, with the columns that hold paths as `known`, and the place of the line below it."""
    headed = _header_by_its_names(lines)
    if headed is not None and _is_index(headed[0]):
        return headed
    first = next((at for at, line in enumerate(lines) if _PATH_END.search(line.strip())), None)
    if first is None:  # The files have no suffix, or are named without it.
        return headed
    above = [line for line in lines[:first] if not _is_blank(line)]
    table = find_table([*above, lines[first]], _is_path, (*LABEL_NAMES, *_PATH_NAMES)) if above else None
    if table is None or len(table.header) <= min(table.known):
        return None
    places = (
        at for at in reversed(range(first)) if next(split_cells([lines[at]], table.separator), []) == table.header
    )
    return table, next(places, first - 1) + 1


def _header_by_its_names(lines: Sequence[str]) -> tuple[Table, int] | None:
    for at, line in enumerate(lines[:_LINES_ABOVE_A_HEADER]):
        for separator in (separator for separator in SEPARATORS if separator in line):
            table = Table(separator, next(split_cells([line], separator)), [], Counter())
            column = table.column(_ID_NAMES, -1)
            if column is not None and sum(map(bool, table.header)) > 1:
                return replace(table, known=Counter([column])), at + 1
    return None


def _is_index(table: Table) -> bool:
    return all(table.column([name], -1) is not None for name in ("path", "split", "group"))


def _is_path(cell: str) -> bool:
    return suffix(cell.strip()) in _ENDINGS


def _from_lines(lines: Sequence[str]) -> PathTable:
    """A second path on a line is the image's mask, as in CamVid's lists."""
    paths, labels = [], []
    for line in map(str.strip, lines):
        ending = _PATH_END.search(line)
        end = len(line) if ending is None else ending.end()
        paths.append(line[:end].lstrip("\"'"))
        after = _LABEL.match(line, end) if end < len(line) else None
        labels.append((after[1] or after[2] or "").strip() if after else "")
    given = [label for label in labels[:1000] if label]
    if given and all(map(_is_path, given)):
        return PathTable(paths=_normal_paths(paths), label_files={"masks": _normal_paths(labels)})
    return PathTable(paths=_normal_paths(paths), labels=labels if any(labels) else None)


def _from_rows(
    table: Table, rows: Sequence[Sequence[str]], file: str, label_column: str | None, wants_labels: bool
) -> PathTable:
    def cells(column: int) -> list[str]:
        return [row[column].strip() if column < len(row) else "" for row in rows]

    first = next((row for row in rows if any(row)), [])
    arrays = {at for at, cell in enumerate(first) if suffix(cell.strip()) == "npy"}  # Labels, if beside images.
    path = min(table.known, key=lambda at: (table.heading(at) not in map(plain_name, _PATH_NAMES), at in arrays, at))
    split = table.column(_SPLIT_NAMES, path)
    splits = None if split is None else list(map(_split_name, cells(split)))
    if split is not None and table.heading(split) != "split" and not any(map(is_split_name, set(splits or ()))):
        split, splits = None, None
    group = table.column(GROUP_NAMES, path)
    others = [at for at, name in enumerate(table.header) if name and at not in (path, split)]
    is_index = _is_index(table)
    label = _label_column(table, path, others, group, file, label_column, wants_labels and not is_index)
    if group == label:
        group = None
    labels = None if label is None else cells(label)
    literal = {cell[1:] for cell in set(labels or ()) if cell.startswith(LITERAL)} if is_index else set()
    of_files = [at for at in others if at not in (label, group) and (is_index or at in table.known)]
    return PathTable(
        paths=_normal_paths(cells(path)),
        labels=_unescaped(labels, is_index),
        splits=_unescaped(splits, is_index) if any(splits or ()) else None,
        groups=None if group is None else _unescaped(cells(group), is_index),
        label_files={table.header[at].casefold(): _normal_paths(cells(at)) for at in of_files},
        literal_labels=literal,
        is_index=is_index,
    )


def _label_column(
    table: Table, path: int, others: Sequence[int], group: int | None, file: str, wanted: str | None, may_guess: bool
) -> int | None:
    """Return the one that is asked for, has a usual name, or is the only other one that holds no captions."""
    label = table.column(LABEL_NAMES if wanted is None else [wanted], path)
    names = ", ".join(table.header[at] for at in others)
    if label is None and wanted is not None:
        raise UserError(f"--label-column is {wanted!r}, which is no column of {file}: {names}.")
    candidates = [at for at in others if at != group]
    if label is not None or not may_guess or not candidates:
        return label
    only = candidates[0]
    if len(candidates) == 1 and table.heading(only) not in _CAPTION_NAMES and only not in table.known:
        log.info(f"The labels are those in the column {table.header[only]} of {file}.")
        return only
    log.info(f"No column of {file} is taken for the labels. --label-column chooses one of: {names}.")
    return None


def _unescaped(cells: list[str] | None, is_index: bool) -> list[str] | None:
    return [cell.removeprefix(LITERAL) for cell in cells] if is_index and cells is not None else cells


def _without_other_lines(
    table: PathTable, lines: Sequence[str], start: int, file: str, exists: Callable[[str], bool], header: str = ""
) -> PathTable:
    """Drop empty lines, a title, a repeated header and a footer. Any other line without an image is a mistake."""
    others = [at for at, path in enumerate(table.paths) if suffix(path) not in _ENDINGS and not (path and exists(path))]
    kept = np.delete(np.arange(len(table.paths)), others).tolist()
    if not kept:
        raise NoImages(f"{file} names no images. {FORM}")
    for at in others:
        line = lines[at]
        is_title = at < kept[0] and not header
        is_footer = at > kept[-1] and not _LIKE_A_PATH.search(line)
        if not (_is_blank(line) or is_title or is_footer or line.strip() == header.strip()):
            raise UserError(f"{file}, line {start + at + 1:,}, names no image: {line.strip()[:200]}\nFix or remove it.")
    return table.take(kept)


@lru_cache
def _split_name(cell: str) -> str:
    name = unicodedata.normalize("NFKC", cell).rstrip(".").lower()
    return name if is_split_name(name) else unicodedata.normalize("NFC", cell)


def _normal_paths(paths: list[str]) -> list[str]:
    return [_normal(path) if "\\" in path or path.startswith(("./", "~/", QUOTED_PATH)) else path for path in paths]


def _normal(path: str) -> str:
    if path.startswith(QUOTED_PATH):
        escaped = path.removeprefix(QUOTED_PATH).removeprefix("//").replace("%00", "%2500")  # No path holds a NUL.
        return unquote(escaped, errors="surrogateescape")
    path = path.replace("\\", "/").removeprefix("./")
    return str(Path(path).expanduser()) if path.startswith("~/") else path
