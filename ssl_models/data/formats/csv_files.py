"""Tables of text as spreadsheets and people save them: with any separator, a title, empty rows, or no header.

The separator and the header are found from what the caller expects of the table: `find_table` goes by the cells that
the caller recognises, such as the names of its videos, and `find_header` by the name of a column. Python's `csv`
module splits the cells.
"""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from ssl_models.core.errors import UserError

MAX_BYTES = 256 << 20
SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 2000
_MAX_LINES_ABOVE_HEADER = 50

Row = list[str]


@dataclass(frozen=True)
class Table:
    """The cells of a table, and which of its columns hold what the caller was looking for."""

    separator: str
    header: Row
    """The headings as they are written. Empty where there is no header."""
    rows: list[Row]
    """The rows with two or more cells, from the first that has a known one. All are as wide as the widest."""
    known: Counter[int]
    """For each column, how many of its cells the caller knows."""

    def heading(self, column: int) -> str:
        """Return a column's heading as a `plain_name`, or "" if it has none."""
        return plain_name(self.header[column]) if column < len(self.header) else ""

    def column(self, names: Sequence[str], besides: int | None = None) -> int | None:
        """Return the column, other than `besides`, that is headed by the earliest of `names`, or None."""
        columns: dict[str, int] = {}
        for column in range(len(self.header)):
            if column != besides:
                columns.setdefault(self.heading(column), column)
        return next((columns[name] for name in map(plain_name, names) if name in columns), None)

    def filled(self, besides: Collection[int]) -> list[int]:
        """Return the columns that hold anything, other than those in `besides`."""
        columns = {column for row in self.rows for column, cell in enumerate(row) if cell}
        return sorted(columns.difference(besides))


class Header(NamedTuple):
    """Where a table begins in a text."""

    table: Table
    """Its separator, headings and known columns. The rows are left to `read_rows`, as there may be millions."""
    line_index: int


class Body(NamedTuple):
    """The rows below a header."""

    rows: list[tuple[str, ...]]
    """One for each record, even an empty one. The cells keep any spaces at their ends."""
    lines: list[str]
    """The line on which each row ends, for messages."""


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the encoding that a byte order mark names."""
    text, _encoding = webencodings.decode(content, "utf-8", errors)
    return str(text)


def read_text(file: Path, flag: str, most_bytes: int = MAX_BYTES, errors: str = "strict") -> str:
    """Return the text of a file, or raise a `UserError` that names the `flag` which gave it."""
    try:
        if file.stat().st_size > most_bytes:
            raise UserError(f"{flag} {file} is larger than {most_bytes:,} bytes, the limit.")
        return decode_text(file.read_bytes(), errors)
    except OSError as error:
        raise UserError(f"{flag} is {file}, which cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise UserError(f"{flag} {file} is not UTF-8 text ({error}). Save it as 'CSV UTF-8'.") from None


def split_lines(text: str) -> list[str]:
    """Return the lines of a text with their ends, which become newlines whatever system wrote them."""
    return io.StringIO(text, newline=None).readlines()


def read_table(file: Path, flag: str, is_known: Callable[[str], bool], headings: Collection[str]) -> Table | None:
    """Return the table in the file that `flag` gave, as `find_table` finds it."""
    lines = split_lines(read_text(file, flag))
    try:
        return find_table(lines, is_known, headings)
    except csv.Error as error:
        raise UserError(f"{flag} {file} is not CSV text ({error}). Save it as 'CSV UTF-8'.") from None


def find_table(lines: Sequence[str], is_known: Callable[[str], bool], headings: Collection[str]) -> Table | None:
    """Return the table under the separator that gives most known cells, or None if no cell is known.

    Args:
        lines: The text.
        is_known: Says whether a cell is one that the caller expects, such as the name of one of its videos.
        headings: The usual names of the table's columns, by which its header is told from a title.
    """
    rows_by_separator = {
        separator: [row for row in split_cells(lines, separator) if len(row) > 1 and any(row)]
        for separator in SEPARATORS
        if any(separator in line for line in lines)
    }
    known = {
        separator: _count_known(rows[:: len(rows) // _SAMPLED_ROWS + 1], is_known)
        for separator, rows in rows_by_separator.items()
    }
    if not any(known.values()):  # The sample may have missed a few known cells.
        known = {separator: _count_known(rows, is_known) for separator, rows in rows_by_separator.items()}
    if not any(known.values()):
        return None

    separator = max(known, key=lambda separator: (known[separator].total(), len(rows_by_separator[separator])))
    rows = rows_by_separator[separator]
    first_known = next(index for index, row in enumerate(rows) if _count_known([row], is_known))
    width = max(map(len, rows))
    body = [row + [""] * (width - len(row)) for row in rows[first_known:]]
    return Table(separator, _likeliest_header(rows[:first_known], headings), body, known[separator])


def find_header(lines: Sequence[str], names: Sequence[str]) -> Header | None:
    """Return the first line that has several headings, one of which is among `names`. That column is the known one."""
    for line_index, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]):
        for separator in SEPARATORS:
            if separator not in line:
                continue
            headings = next(split_cells([line], separator))
            table = Table(separator, headings, rows=[], known=Counter())
            column = table.column(names)
            if column is not None and _has_several_cells(headings):
                table.known[column] = 1
                return Header(table, line_index)
    return None


def find_header_above(
    lines: Sequence[str], first_row: int, is_known: Callable[[str], bool], headings: Collection[str]
) -> Header | None:
    """Return the header above the line `first_row`, or None. The other arguments are those of `find_table`."""
    above = [line for line in lines[:first_row] if not is_blank(line)]
    if not above:
        return None
    table = find_table([*above, lines[first_row]], is_known, headings)
    if table is None or len(table.header) <= min(table.known):
        return None
    for line_index in reversed(range(first_row)):
        if next(split_cells([lines[line_index]], table.separator), []) == table.header:
            return Header(table, line_index)
    return Header(table, first_row - 1)


def read_rows(lines: Sequence[str], header: Header) -> Body:
    """Return everything below a header. A misplaced quotation mark raises `csv.Error`, as it would swallow rows."""
    reader = _reader(lines[header.line_index + 1 :], header.table.separator, strict=True)
    rows = []
    last_lines = []
    for row in reader:
        rows.append(tuple(row))  # The garbage collector soon stops visiting a tuple of strings.
        last_lines.append(lines[header.line_index + reader.line_num])
    return Body(rows, last_lines)


def split_cells(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Yield the cells of each row, without the spaces around them."""
    for row in _reader(lines, separator, strict=False):
        yield [cell.strip() for cell in row]


def is_blank(line: str) -> bool:
    """Return whether a line holds only empty cells, under any separator."""
    return not line.strip(f"{SEPARATORS}\"' \n")


def plain_name(name: str) -> str:
    """Return a spelling by which names can be compared.

    Spreadsheets drop leading zeros, people write spaces for underscores, and macOS splits accents off letters.
    """
    words = unicodedata.normalize("NFC", name).replace("_", " ").split()
    name = " ".join(words).casefold()
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return name


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _count_known(rows: Iterable[Row], is_known: Callable[[str], bool]) -> Counter[int]:
    """Return the number of known cells in each column."""
    return Counter(column for row in rows for column, cell in enumerate(row) if cell and is_known(cell))


def _has_several_cells(row: Row) -> bool:
    return len(row) - row.count("") > 1


def _likeliest_header(rows_above: Sequence[Row], headings: Collection[str]) -> Row:
    """Return the nearest row, but preferably one with a usual heading, with several cells, and naming no file."""
    usual_headings = set(map(plain_name, headings))

    def merit(row: Row) -> tuple[bool, bool, bool]:
        has_usual_heading = not usual_headings.isdisjoint(map(plain_name, row))
        names_file = any("." in cell or "/" in cell for cell in row)
        return has_usual_heading, _has_several_cells(row), not names_file

    return max(reversed(rows_above), key=merit, default=[])
