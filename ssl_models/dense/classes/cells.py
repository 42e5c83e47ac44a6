"""The cells of a table of classes, as names, numbers and colours, and the errors for a file that is no such table."""

import re
import unicodedata
from collections.abc import Sequence

from ssl_models.dense.classes.legend import WHITE, Colour

Row = list[str]

UNNUMBERED = -1
"""The value of each entry in a table that gives only the classes' order."""
MOST_VALUE = 65_535
"""The highest number that a mask may store for a class."""

_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", re.IGNORECASE)
_LEVEL = r"(\d+)(?:\.0*)?"
_TRIPLE = re.compile(
    rf"(?:rgba?)?[(\[]?\s*{_LEVEL}[,; ]+{_LEVEL}[,; ]+{_LEVEL}(?:[,; ]+(?:255|1)(?:\.0*)?)?\s*[)\]]?", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,2})?")
_CHARACTERS_QUOTED = 80


class NoTable(Exception):
    """A file cannot be used as a table. The message continues the sentence "FILE is no table of classes: ..."."""


class OtherFile(NoTable):
    """The file was never meant as a table of classes."""


def class_name(text: str) -> str:
    """Return a name with single spaces and composed accents, so that names that look alike are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_value(cell: str) -> bool:
    """Return whether a cell is a number or a colour, and so no name."""
    return is_number(cell) or parse_colour(cell) is not None


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with a decimal point or comma or without."""
    return bool(_NUMBER.fullmatch(cell))


def parse_number(cell: str) -> float | None:
    """Return the number in a cell, or None if it holds something else."""
    return float(cell.replace(",", ".")) if is_number(cell) else None


def parse_whole_number(cell: str, highest: int) -> int:
    """Return the whole number from 0 to `highest` in a cell, or raise `NoTable`."""
    number = parse_number(cell)
    if number is None or not number.is_integer() or not 0 <= number <= highest:
        raise NoTable(f"{cell!r} is no whole number from 0 to {highest:,}")
    return int(number)


def parse_colour(cell: str) -> Colour | None:
    """Return the colour in a cell such as #804080 or (128, 64, 128), or None if it holds something else."""
    hexadecimal = _HEX.fullmatch(cell)
    if hexadecimal:
        red, green, blue = bytes.fromhex(hexadecimal[1])
        return red, green, blue
    triple = _TRIPLE.fullmatch(cell)
    return colour_of_levels(triple.groups()) if triple else None


def colour_of_levels(cells: Sequence[str]) -> Colour:
    """Return the colour whose red, green and blue are in three cells, or raise `NoTable`."""
    red, green, blue = (parse_whole_number(cell, WHITE) for cell in cells)
    return red, green, blue


def quoted(row: Row) -> str:
    """Return the start of a row, for a message."""
    return repr(", ".join(filter(None, row))[:_CHARACTERS_QUOTED])
