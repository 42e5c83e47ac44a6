"""From the text of a table of classes to its entries: which rows are classes, and what each column means."""

import io
import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ssl_models.data.formats.csv_files import plain_name, split_cells
from ssl_models.dense.classes.legend import Colour, LegendEntry

Row = list[str]

UNNUMBERED = -1
"""The value of each entry in a table that gives only their order."""
MOST_VALUE = 65_535

_MOST_TITLES = 10
_LISTS = ("classes", "labels", "categories", "names", "id2label")
_KEY = "key"
"""The heading of a mapping's keys."""
_NAMES = ("name", "class name", "class names", "classname", "label name", "category name", "title")
_NAMES_OR_NUMBERS = ("class", "classes", "label", "category", _KEY)
_STORED_VALUES = ("pixel value", "value")
_NUMBERS = re.compile(r"#|(.*\b|class|label|cat|category|train)(id|idx|index|code|value|number|no|nr|gr[ae]y|level)\.?")
_QUANTITIES = re.compile(
    r"a|.*\b(alpha|opacity|counts?|pixels|images|instances|objects|samples|total|area|freq\w*|ratio|share|percent\w*|"
    r"weights?|num|n)\b.*"
)
_CHANNELS = (("r", "red"), ("g", "green"), ("b", "blue"))
_TITLE = re.compile(
    r".*\b(classes|class (list|names?)|labels|label ?map|categories|legend)\b.*|.*:|(id|index) (name|class|label)"
)
_HEADING_OF_A_LIST = re.compile(r"((class|label|category) ?)?names?|class|label|category")
_COMMENT = re.compile(r"\s*#(?![0-9a-f]{6}\b)", re.IGNORECASE)
_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", re.IGNORECASE)
_LEVEL = r"(\d+)(?:\.0*)?"
_TRIPLE = re.compile(
    rf"(?:rgba?)?[(\[]?\s*{_LEVEL}[,; ]+{_LEVEL}[,; ]+{_LEVEL}(?:[,; ]+(?:255|1)(?:\.0*)?)?\s*[)\]]?", re.IGNORECASE
)
_IN_BRACKETS = re.compile(r"(?:rgba?)?[(\[][\d.,; ]+[)\]]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,2})?")


class NoTable(Exception):
    """Continues the sentence "FILE is no table of classes: ..."."""


class OtherFile(NoTable):
    """The file was never meant as a table of classes."""


def class_name(text: str) -> str:
    """Return it with single spaces and composed accents, so that names that look alike are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def entries_of_document(node: Any) -> list[LegendEntry]:
    """Read JSON or YAML, with its numbers as text.

    It is a list of names or of records, or a mapping between names and numbers, colours or records.
    """
    if isinstance(node, dict):
        inner = {plain_name(key): value for key, value in node.items() if isinstance(value, dict | list)}
        for name in _LISTS:
            if name in inner:
                return entries_of_document(inner[name])
    if not isinstance(node, dict | list):
        raise OtherFile("it holds no list of classes")
    items = list(node.items()) if isinstance(node, dict) else [("", value) for value in node]
    if items and all(isinstance(value, dict) for _, value in items):
        records = [
            {_KEY: key} | {plain_name(name): _as_cell(cell) for name, cell in record.items()} for key, record in items
        ]
        header = list(dict.fromkeys(name for record in records for name in record))
        return _under_header(header, [[record.get(name, "") for name in header] for record in records])
    if isinstance(node, list) and all(isinstance(value, str) for value in node):
        return _in_order(node)
    return _without_header([[key, *_as_cells(value)] for key, value in items])


def _as_cells(value: Any) -> Row:
    return [_as_cell(cell) for cell in value] if isinstance(value, list) else [_as_cell(value)]


def _as_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 4 and all(isinstance(level, str) for level in value):
        return " ".join(value)
    return value if isinstance(value, str) else ""


def entries_of_text(text: str, is_spreadsheet: bool) -> list[LegendEntry]:
    """Read lines with any separator. A spreadsheet's single column may have a heading, and a text file's has none."""
    lines = _without_comments([line.strip(" \n") for line in io.StringIO(text, newline=None) if line.strip(" \t,;|\n")])
    with_plain_colours = [_IN_BRACKETS.sub(_as_hex_if_colour, line) for line in lines]
    separator = next((x for x in "\t;|:," if 2 * sum(x in line for line in with_plain_colours) > len(lines)), None)
    if separator is not None:
        rows = list(split_cells(with_plain_colours, separator))
        if any(map(_has_values, rows)) or any(map(_is_header, rows[:5])):
            return _of_rows(rows)
        if len(rows) == 1:
            return _in_order(list(filter(None, rows[0])))
    else:
        entries = _of_words([line.split() for line in with_plain_colours])
        if entries is not None:
            return entries
    if is_spreadsheet:
        names = [next(filter(None, row), "") for row in split_cells(lines, separator or "\t")]
    else:
        names = [line.strip(" \t,;|") for line in lines]
    return _in_order(_without_heading(names, is_spreadsheet))


def _without_comments(lines: Sequence[str]) -> list[str]:
    """Below the top, a comment has a space after its mark, since a class may be called #2."""
    top = len(list(takewhile(_COMMENT.match, lines)))
    return [line for line in lines[top:] if not re.match(r"#+(\s|$)", line)]


def _as_hex_if_colour(match: re.Match[str]) -> str:
    """A colour in brackets is one cell, whatever the separator. Other brackets belong to a name."""
    colour = _colour(match[0])
    return match[0] if colour is None else f"#{bytes(colour).hex()}"


def _without_heading(names: Sequence[str], is_spreadsheet: bool) -> Sequence[str]:
    """Only the top of a list can be a title or a heading. Further down, label and title are classes like any other."""
    start = len(list(takewhile(_is_title, names[:3])))
    if is_spreadsheet and names[start:]:
        heading = plain_name(names[start])
        if _HEADING_OF_A_LIST.fullmatch(heading) or (_NUMBERS.fullmatch(heading) and _is_value(names[-1])):
            start += 1
    return names[start:]


def _is_title(text: str) -> bool:
    return bool(_TITLE.fullmatch(plain_name(text)))


def _in_order(names: Sequence[str]) -> list[LegendEntry]:
    if names and all(map(_is_value, names)):
        raise OtherFile("it holds no names")
    if names and names[0] == "__ignore__":  # LabelMe counts this row as -1.
        names = names[1:]
    return [LegendEntry(UNNUMBERED, class_name(name)) for name in names]


def _of_words(lines: Sequence[Row]) -> list[LegendEntry] | None:
    """Read lines whose numbers and colours stand before or after a name. None if the numbers belong to the names."""
    titles = list(takewhile(lambda words: not (_is_value(words[0]) or _is_value(words[-1])), lines))
    body = lines[len(titles) :]
    if not body:
        return None
    before = min(len(list(takewhile(_is_value, words))) for words in body)
    after = min(len(list(takewhile(_is_value, reversed(words[before:])))) for words in body)
    if before and after < 3 and not any(_colour(words[-1]) for words in body):
        after = 0  # As in "1 Grade 1".
    if not before and not after:
        return None
    rows = []
    for words in body:
        end = len(words) - after
        rows.append([*words[:before], " ".join(words[before:end]), *words[end:]])
    if before + after > 1 or _colour(rows[0][0]) or _colour(rows[0][-1]):
        return _without_header(rows)

    numbers = [row[0] if before else row[-1] for row in rows]
    names = {row[-1] if before else row[0] for row in rows}
    begins_at_zero = "0" in numbers
    if names == {""} or (len(names) == 1 and len(rows) > 1):
        return None  # As in "Grade 1" and "Grade 2".
    if after and (len(set(numbers)) < len(rows) or (len(names) < len(rows) and not begins_at_zero)):
        return None
    if not begins_at_zero and not all(_is_title(" ".join(words)) for words in titles):
        return None
    return _without_header(rows)


def _of_rows(rows: Sequence[Row]) -> list[LegendEntry]:
    """Titles and a header come before the first row with a number or a colour."""
    top = list(takewhile(lambda row: not _has_values(row), rows))
    headers = [at for at, row in enumerate(top[:_MOST_TITLES]) if _is_header(row)]
    is_as_wide_as_a_class = 0 < len(top) < len(rows) and _filled(top[-1]) >= _filled(rows[len(top)]) > 1
    if not headers and is_as_wide_as_a_class:
        if any(re.search(r"\b\d", cell) for cell in top[-1]):  # So it is a damaged class, and no header.
            raise NoTable(f"the row {_shown(top[-1])} has no number or colour")
        headers = [len(top) - 1]
    if headers:
        header = top[headers[-1]]
        body = [row for row in rows[headers[-1] + 1 :] if row != header]
        return _under_header([plain_name(cell) for cell in header], body)
    entries = _without_header(rows[len(top) :])
    if all(entry.value != 0 for entry in entries):
        for title in (" ".join(row).strip() for row in top):
            if " " not in title and not _is_title(title):
                raise NoTable(f"the row {title[:80]!r} has no number or colour")
    return entries


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _has_values(row: Row) -> bool:
    return any(map(_is_value, row))


def _is_header(row: Row) -> bool:
    is_named = any(plain_name(cell) in (*_NAMES, *_NAMES_OR_NUMBERS) for cell in row)
    return is_named and _filled(row) > 1 and not _has_values(row)


def _without_header(rows: Sequence[Row]) -> list[LegendEntry]:
    """One number is the class's, and three are a colour."""
    if all(_is_value(cell) for row in rows for cell in row if cell):
        raise OtherFile("it holds no names")
    entries = []
    for row in rows:
        numbers = list(filter(_is_number, row))
        colour = next(filter(None, map(_colour, row)), None)
        if colour is None and len(numbers) in (3, 4):
            has_opacity = len(numbers) == 4 and all(_number(other[-1]) == 255 for other in rows)
            numbers = numbers[:3] if has_opacity else numbers
            colour = _levels(numbers[-3:])
            numbers = numbers[:-3]
        name = next((cell for cell in row if cell and not _is_value(cell)), "")
        if len(numbers) > 1:
            raise NoTable(f"the row {_shown(row)} has several numbers. Add a header, such as id,name,count")
        entries += _entry(row, name, numbers[0] if numbers else None, colour)
    return entries


def _under_header(header: Row, rows: Sequence[Row]) -> list[LegendEntry]:
    width = max([len(header), *map(len, rows)])
    rows = [row + [""] * (width - len(row)) for row in rows]
    header = header + [""] * (width - len(header))
    columns = {at: [row[at] for row in rows] for at in range(width) if any(row[at] for row in rows)}
    if not columns:
        return []
    channels = [at for names in _CHANNELS for at in columns if header[at] in names]
    if len(channels) != 3:
        channels = []
    name_column = _name_column(header, columns)
    others = {at: cells for at, cells in columns.items() if at != name_column and at not in channels}
    colour_column = next((at for at, cells in others.items() if any(map(_colour, cells))), None)
    number_column = _number_column(header, others)

    entries = []
    for row in rows:
        if channels:
            colour: Colour | None = _levels([row[at] for at in channels])
        else:
            colour = None if colour_column is None else _colour(row[colour_column])
        entries += _entry(row, row[name_column], None if number_column is None else row[number_column], colour)
    return entries


def _name_column(header: Row, columns: dict[int, Row]) -> int:
    with_words = [at for at, cells in columns.items() if not all(_is_value(cell) for cell in cells if cell)]
    candidates = [at for name in _NAMES for at in columns if header[at] == name]
    candidates += [at for name in _NAMES_OR_NUMBERS for at in with_words if header[at] == name]
    candidates += with_words
    if not candidates:
        raise OtherFile("it holds no names")
    return candidates[0]


def _number_column(header: Row, columns: dict[int, Row]) -> int | None:
    """Return the column of the numbers that the masks store, or None where the order of the rows gives them."""
    numeric = [at for at, cells in columns.items() if any(map(_is_number, cells))]
    for at in numeric:
        if header[at] in _STORED_VALUES:
            return at
    named = [at for at in numeric if header[at] in _NAMES_OR_NUMBERS or _NUMBERS.fullmatch(header[at])]
    unknown = [at for at in numeric if not _QUANTITIES.fullmatch(header[at])]
    # A column that only counts the rows, as the one that pandas adds, says nothing against another.
    telling = [at for at in named or unknown if _may_number_classes(columns[at]) and not _counts_rows(columns[at])]
    if named and len({tuple(map(_number, columns[at])) for at in telling}) < 2:
        rivals = [at for at in named if _counts_rows(columns[at]) and header[at] not in ("index", "#")]
        if not (telling and rivals):
            return next(iter(telling or rivals or named))
        telling += rivals
    if not telling:
        return None
    headings = " or ".join(repr(header[at]) if header[at] else f"column {at + 1}" for at in sorted(telling))
    raise NoTable(
        f"it does not say whether {headings} holds the numbers that the masks store. "
        "Head the column that does with 'value', or remove those that do not"
    )


def _may_number_classes(cells: Row) -> bool:
    """Several rows may share the numbers that mark unlabelled pixels."""
    numbers = [number for number in map(_number, cells) if number not in (-1, 255)]
    are_whole = all(number is not None and number.is_integer() and 0 <= number <= MOST_VALUE for number in numbers)
    return are_whole and len(set(numbers)) == len(numbers)


def _counts_rows(cells: Row) -> bool:
    return list(map(_number, cells)) == list(range(len(cells)))


def _entry(row: Row, name: str, number: str | None, colour: Colour | None) -> list[LegendEntry]:
    """Return the row's entry, or none for the number -1, which is never a class."""
    if not name:
        raise NoTable(f"the row {_shown(row)} has no name")
    if number is not None and _number(number) == -1:
        return []
    return [LegendEntry(UNNUMBERED if number is None else _whole(number, MOST_VALUE), class_name(name), colour)]


def _shown(row: Row) -> str:
    return repr(", ".join(filter(None, row))[:80])


def _is_value(cell: str) -> bool:
    return _is_number(cell) or _colour(cell) is not None


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _is_number(cell) else None


def _whole(cell: str, most: int) -> int:
    number = _number(cell)
    if number is None or not number.is_integer() or not 0 <= number <= most:
        raise NoTable(f"{cell!r} is no whole number from 0 to {most:,}")
    return int(number)


def _colour(cell: str) -> Colour | None:
    hexadecimal = _HEX.fullmatch(cell)
    if hexadecimal:
        return _levels([str(level) for level in bytes.fromhex(hexadecimal[1])])
    triple = _TRIPLE.fullmatch(cell)
    return _levels(triple.groups()) if triple else None


def _levels(cells: Sequence[str]) -> Colour:
    red, green, blue = (_whole(cell, 255) for cell in cells)
    return red, green, blue
