"""From the text of a table of classes to its rows: which lines are classes, and which are titles or comments."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from ssl_models.data.formats.csv_files import plain_name, split_cells
from ssl_models.dense.classes.cells import (
    UNNUMBERED,
    NoTable,
    OtherFile,
    Row,
    class_name,
    is_value,
    parse_colour,
    quoted,
)
from ssl_models.dense.classes.columns import (
    KEY_HEADING,
    NAME_HEADINGS,
    NAME_OR_NUMBER_HEADINGS,
    NUMBER_HEADING,
    entries_under_header,
    entries_without_header,
)
from ssl_models.dense.classes.legend import LegendEntry

_KEYS_OF_LISTS = ("classes", "labels", "categories", "names", "id2label")
"""The keys under which a JSON or YAML file may hold its classes."""
_SEPARATORS = "\t;|:,"
_MOST_TITLES_OF_A_TABLE = 10
_MOST_TITLES_OF_A_LIST = 3
_ROWS_SEARCHED_FOR_A_HEADER = 5
_TITLE = re.compile(
    r".*\b(classes|class (list|names?)|labels|label ?map|categories|legend)\b.*|.*:|(id|index) (name|class|label)"
)
_HEADING_OF_A_LIST = re.compile(r"((class|label|category) ?)?names?|class|label|category")
_COMMENT_AT_THE_TOP = re.compile(r"\s*#(?![0-9a-f]{6}\b)", re.IGNORECASE)
_COMMENT = re.compile(r"#+(\s|$)")
_IN_BRACKETS = re.compile(r"(?:rgba?)?[(\[][\d.,; ]+[)\]]", re.IGNORECASE)


def entries_of_document(node: Any) -> list[LegendEntry]:
    """Read parsed JSON or YAML, whose numbers are text.

    It is a list of names or of records, or a mapping between names and numbers, colours or records.
    """
    if isinstance(node, dict):
        nested = {plain_name(key): value for key, value in node.items() if isinstance(value, dict | list)}
        for key in _KEYS_OF_LISTS:
            if key in nested:
                return entries_of_document(nested[key])
        items = list(node.items())
    elif isinstance(node, list):
        items = [("", value) for value in node]
    else:
        raise OtherFile("it holds no list of classes")

    if items and all(isinstance(value, dict) for _, value in items):
        return _entries_of_records(items)
    if isinstance(node, list) and all(isinstance(value, str) for value in node):
        return _entries_in_order(node)
    return entries_without_header([[key, *_as_cells(value)] for key, value in items])


def entries_of_text(text: str, is_spreadsheet: bool) -> list[LegendEntry]:
    """Read lines with any separator. A spreadsheet's single column may have a heading, and a text file's has none."""
    lines = [line.strip(" \n") for line in io.StringIO(text, newline=None) if line.strip(" \t,;|\n")]
    lines = _without_comments(lines)
    with_hex_colours = [_IN_BRACKETS.sub(_as_hex_if_colour, line) for line in lines]
    separator = _separator_of(with_hex_colours)
    if separator is not None:
        rows = list(split_cells(with_hex_colours, separator))
        if any(map(_has_values, rows)) or any(map(_is_header, rows[:_ROWS_SEARCHED_FOR_A_HEADER])):
            return _entries_of_rows(rows)
        if len(rows) == 1:
            return _entries_in_order([name for name in rows[0] if name])
    else:
        entries = _entries_of_words([line.split() for line in with_hex_colours])
        if entries is not None:
            return entries

    # What is left is a list with one name on each line.
    if is_spreadsheet:
        names = [next(filter(None, row), "") for row in split_cells(lines, separator or "\t")]
    else:
        names = [line.strip(" \t,;|") for line in lines]
    return _entries_in_order(_without_heading(names, is_spreadsheet))


def _entries_of_records(items: Sequence[tuple[str, dict[str, Any]]]) -> list[LegendEntry]:
    """Read records as the rows of a table, with their fields' names as its header."""
    records = []
    for key, fields in items:
        cells = {plain_name(name): _as_cell(value) for name, value in fields.items()}
        records.append({KEY_HEADING: key} | cells)
    header = list(dict.fromkeys(heading for record in records for heading in record))
    return entries_under_header(header, [[record.get(heading, "") for heading in header] for record in records])


def _as_cells(value: Any) -> Row:
    return [_as_cell(cell) for cell in value] if isinstance(value, list) else [_as_cell(value)]


def _as_cell(value: Any) -> str:
    """Return text as it is, a short list such as a colour's levels as one cell, and anything else as an empty one."""
    if isinstance(value, list) and len(value) <= 4 and all(isinstance(level, str) for level in value):
        return " ".join(value)
    return value if isinstance(value, str) else ""


def _without_comments(lines: Sequence[str]) -> list[str]:
    """Drop comments. Below the top, a comment has a space after its mark, since a class may be called #2."""
    comments_at_the_top = len(list(takewhile(_COMMENT_AT_THE_TOP.match, lines)))
    return [line for line in lines[comments_at_the_top:] if not _COMMENT.match(line)]


def _as_hex_if_colour(brackets: re.Match[str]) -> str:
    """Rewrite a colour in brackets so that it is one cell, whatever the separator. Other brackets belong to a name."""
    colour = parse_colour(brackets[0])
    return brackets[0] if colour is None else f"#{bytes(colour).hex()}"


def _separator_of(lines: Sequence[str]) -> str | None:
    """Return the first separator that most lines have."""
    for separator in _SEPARATORS:
        if 2 * sum(separator in line for line in lines) > len(lines):
            return separator
    return None


def _without_heading(names: Sequence[str], is_spreadsheet: bool) -> Sequence[str]:
    """Drop the titles and the heading at the top of a list. Further down, "label" is a class like any other."""
    title_count = len(list(takewhile(_is_title, names[:_MOST_TITLES_OF_A_LIST])))
    names = names[title_count:]
    if is_spreadsheet and names:
        heading = plain_name(names[0])
        if _HEADING_OF_A_LIST.fullmatch(heading) or (NUMBER_HEADING.fullmatch(heading) and is_value(names[-1])):
            return names[1:]
    return names


def _is_title(text: str) -> bool:
    return bool(_TITLE.fullmatch(plain_name(text)))


def _entries_in_order(names: Sequence[str]) -> list[LegendEntry]:
    """Return the entries of a list that has only names."""
    if names and all(map(is_value, names)):
        raise OtherFile("it holds no names")
    if names and names[0] == "__ignore__":  # LabelMe counts this row as -1.
        names = names[1:]
    return [LegendEntry(UNNUMBERED, class_name(name)) for name in names]


def _entries_of_words(lines: Sequence[Row]) -> list[LegendEntry] | None:
    """Read lines of words whose numbers and colours stand before or after a name.

    Return None if the lines have no numbers, or if those belong to the names.
    """
    titles = list(takewhile(lambda words: not is_value(words[0]) and not is_value(words[-1]), lines))
    body = lines[len(titles) :]
    if not body:
        return None
    values_before = min(_count_leading_values(words) for words in body)
    values_after = min(_count_leading_values(reversed(words[values_before:])) for words in body)
    if values_before and values_after < 3 and not any(parse_colour(words[-1]) for words in body):
        values_after = 0  # In "1 Grade 1", the last number is part of the name.
    if not values_before and not values_after:
        return None

    rows = []
    for words in body:
        name_end = len(words) - values_after
        rows.append([*words[:values_before], " ".join(words[values_before:name_end]), *words[name_end:]])
    has_one_number = values_before + values_after == 1 and not (parse_colour(rows[0][0]) or parse_colour(rows[0][-1]))
    if has_one_number and _is_number_part_of_name(rows, titles, comes_first=values_before > 0):
        return None
    return entries_without_header(rows)


def _count_leading_values(words: Iterable[str]) -> int:
    return len(list(takewhile(is_value, words)))


def _is_number_part_of_name(rows: Sequence[Row], titles: Sequence[Row], comes_first: bool) -> bool:
    """Return whether rows of one number and one name are really only names, as "Grade 1" and "Grade 2" are."""
    numbers = [row[0] if comes_first else row[-1] for row in rows]
    names = {row[-1] if comes_first else row[0] for row in rows}
    begins_at_zero = "0" in numbers
    if names == {""} or (len(names) == 1 and len(rows) > 1):
        return True
    repeats_a_number = len(set(numbers)) < len(rows)
    repeats_a_name = len(names) < len(rows)
    if not comes_first and (repeats_a_number or (repeats_a_name and not begins_at_zero)):
        return True
    # A line above the numbered ones that is no title must be a class, and it has no number.
    return not begins_at_zero and not all(_is_title(" ".join(words)) for words in titles)


def _entries_of_rows(rows: Sequence[Row]) -> list[LegendEntry]:
    """Read rows of cells. Titles and a header come before the first row with a number or a colour."""
    top = list(takewhile(lambda row: not _has_values(row), rows))
    body = rows[len(top) :]
    header_index = _find_header(top, body)
    if header_index is not None:
        header = top[header_index]
        below_header = [row for row in rows[header_index + 1 :] if row != header]
        return entries_under_header([plain_name(cell) for cell in header], below_header)

    entries = entries_without_header(body)
    if all(entry.value != 0 for entry in entries):
        # A single word at the top may then be the class 0, which has lost its number.
        for row in top:
            title = " ".join(row).strip()
            if " " not in title and not _is_title(title):
                raise NoTable(f"the row {quoted([title])} has no number or colour")
    return entries


def _find_header(top: Sequence[Row], body: Sequence[Row]) -> int | None:
    """Return which of the `top` rows is the header: the last with a known heading, or one as wide as a class's row."""
    with_known_heading = [index for index, row in enumerate(top[:_MOST_TITLES_OF_A_TABLE]) if _is_header(row)]
    if with_known_heading:
        return with_known_heading[-1]
    if not top or not body or not _count_filled(top[-1]) >= _count_filled(body[0]) > 1:
        return None
    if any(re.search(r"\b\d", cell) for cell in top[-1]):  # Digits make it a damaged class, and no header.
        raise NoTable(f"the row {quoted(top[-1])} has no number or colour")
    return len(top) - 1


def _count_filled(row: Row) -> int:
    return len(row) - row.count("")


def _has_values(row: Row) -> bool:
    return any(map(is_value, row))


def _is_header(row: Row) -> bool:
    has_known_heading = any(plain_name(cell) in (*NAME_HEADINGS, *NAME_OR_NUMBER_HEADINGS) for cell in row)
    return has_known_heading and _count_filled(row) > 1 and not _has_values(row)
