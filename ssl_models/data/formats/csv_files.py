"""Tables of text as spreadsheets and people save them: with any separator, a title, empty rows, or no header."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import webencodings

from ssl_models.core.errors import UserError

MAX_BYTES = 256 << 20
SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 2000

Row = list[str]


@dataclass(frozen=True)
class Table:
    separator: str
    header: Row
    """As it is written. Empty where there is none."""
    rows: list[Row]
    """Those with two or more cells, from the first that has a known one. All are as wide as the widest."""
    known: Counter[int]
    """For each column, how many of its cells the caller knows."""

    def heading(self, column: int) -> str:
        return plain_name(self.header[column]) if column < len(self.header) else ""

    def column(self, names: Sequence[str], besides: int) -> int | None:
        """The one that is headed by the earliest of `names`."""
        headings = {self.heading(at): at for at in reversed(range(len(self.header))) if at != besides}
        return next((headings[name] for name in map(plain_name, names) if name in headings), None)

    def filled(self, besides: Collection[int]) -> list[int]:
        """The other columns that hold anything."""
        return sorted({at for row in self.rows for at, cell in enumerate(row) if cell and at not in besides})


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says."""
    return str(webencodings.decode(content, "utf-8", errors)[0])


def read_text(file: Path, flag: str, most_bytes: int = MAX_BYTES, errors: str = "strict") -> str:
    try:
        if file.stat().st_size > most_bytes:
            raise UserError(f"{flag} {file} is larger than {most_bytes:,} bytes, the limit.")
        return decode_text(file.read_bytes(), errors)
    except OSError as error:
        raise UserError(f"{flag} is {file}, which cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise UserError(f"{flag} {file} is not UTF-8 text ({error}). Save it as 'CSV UTF-8'.") from None


def read_table(file: Path, flag: str, is_known: Callable[[str], bool], headings: Collection[str]) -> Table | None:
    text = read_text(file, flag)
    try:
        return find_table(io.StringIO(text, newline=None).readlines(), is_known, headings)
    except csv.Error as error:
        raise UserError(f"{flag} {file} is not CSV text ({error}). Save it as 'CSV UTF-8'.") from None


def find_table(lines: Sequence[str], is_known: Callable[[str], bool], headings: Collection[str]) -> Table | None:
    """The table under the separator that gives most known cells, such as the names of videos. None if there are none.

    Its header is the nearest row above the first known cell, but preferably one with one of the usual `headings`, or
    else one that names no file.
    """

    def count(rows: Iterable[Row]) -> Counter[int]:
        return Counter(at for row in rows for at, cell in enumerate(row) if cell and is_known(cell))

    used = [x for x in SEPARATORS if any(x in line for line in lines)]
    tables = {x: [row for row in split_cells(lines, x) if len(row) > 1 and any(row)] for x in used}
    counts = {x: count(rows[:: len(rows) // _SAMPLED_ROWS + 1]) for x, rows in tables.items()}
    if not any(counts.values()):
        counts = {x: count(rows) for x, rows in tables.items()}
    if not any(counts.values()):
        return None
    separator = max(counts, key=lambda x: (counts[x].total(), len(tables[x])))
    rows, usual = tables[separator], set(map(plain_name, headings))
    first = next(at for at, row in enumerate(rows) if count([row]))

    def merit(row: Row) -> tuple[bool, bool, bool]:
        names_file = any("." in cell or "/" in cell for cell in row)
        return not usual.isdisjoint(map(plain_name, row)), sum(map(bool, row)) > 1, not names_file

    width = max(map(len, rows))
    body = [row + [""] * (width - len(row)) for row in rows[first:]]
    return Table(separator, max(reversed(rows[:first]), key=merit, default=[]), body, counts[separator])


def split_cells(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[Row]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ([cell.strip() for cell in row] for row in rows)


def plain_name(name: str) -> str:
    """Spreadsheets drop leading zeros, people write spaces for underscores, and macOS splits accents off letters."""
    name = " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()
    return name.lstrip("0") or "0" if name.isdecimal() else name
