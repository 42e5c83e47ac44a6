"""Which cells of a table's rows are the class's name, its number and its colour, with a header or without."""

import re
from collections.abc import Mapping, Sequence

from ssl_models.dense.classes.cells import (
    MOST_VALUE,
    UNNUMBERED,
    NoTable,
    OtherFile,
    Row,
    class_name,
    colour_of_levels,
    is_number,
    is_value,
    parse_colour,
    parse_number,
    parse_whole_number,
    quoted,
)
from ssl_models.dense.classes.legend import Colour, LegendEntry

KEY_HEADING = "key"
"""The heading that the keys of a JSON or YAML mapping are given."""
NAME_HEADINGS = ("name", "class name", "class names", "classname", "label name", "category name", "title")
NAME_OR_NUMBER_HEADINGS = ("class", "classes", "label", "category", KEY_HEADING)
NUMBER_HEADING = re.compile(
    r"#|(.*\b|class|label|cat|category|train)(id|idx|index|code|value|number|no|nr|gr[ae]y|level)\.?"
)
_STORED_VALUE_HEADINGS = ("pixel value", "value")
_ROW_NUMBER_HEADINGS = ("index", "#")
_QUANTITY_HEADING = re.compile(
    r"a|.*\b(alpha|opacity|counts?|pixels|images|instances|objects|samples|total|area|freq\w*|ratio|share|percent\w*|"
    r"weights?|num|n)\b.*"
)
_CHANNEL_HEADINGS = (("r", "red"), ("g", "green"), ("b", "blue"))
_OPAQUE = 255
_UNLABELLED_NUMBERS = (-1, 255)

_Columns = Mapping[int, Row]
"""The cells of some columns, by each column's index."""


def entries_without_header(rows: Sequence[Row]) -> list[LegendEntry]:
    """Read rows whose columns have no headings. One number in a row is the class's, and three are a colour."""
    if all(is_value(cell) for row in rows for cell in row if cell):
        raise OtherFile("it holds no names")
    entries = []
    for row in rows:
        numbers = list(filter(is_number, row))
        colour = next(filter(None, map(parse_colour, row)), None)
        if colour is None and len(numbers) in (3, 4):
            has_opacity = len(numbers) == 4 and all(parse_number(other[-1]) == _OPAQUE for other in rows)
            if has_opacity:
                numbers.pop()
            colour = colour_of_levels(numbers[-3:])
            numbers = numbers[:-3]
        name = next((cell for cell in row if cell and not is_value(cell)), "")
        if len(numbers) > 1:
            raise NoTable(f"the row {quoted(row)} has several numbers. Add a header, such as id,name,count")
        entries += _entries_of_row(row, name, numbers[0] if numbers else None, colour)
    return entries


def entries_under_header(header: Row, rows: Sequence[Row]) -> list[LegendEntry]:
    """Read rows by their columns' headings, which are in the form that `plain_name` gives."""
    width = max([len(header), *map(len, rows)])
    header = _padded(header, width)
    rows = [_padded(row, width) for row in rows]
    columns = {index: [row[index] for row in rows] for index in range(width) if any(row[index] for row in rows)}
    if not columns:
        return []

    channels = [index for headings in _CHANNEL_HEADINGS for index in columns if header[index] in headings]
    if len(channels) != 3:
        channels = []
    name_column = _name_column(header, columns)
    others = {index: cells for index, cells in columns.items() if index != name_column and index not in channels}
    colour_column = next((index for index, cells in others.items() if any(map(parse_colour, cells))), None)
    number_column = _number_column(header, others)

    entries = []
    for row in rows:
        colour = None
        if channels:
            colour = colour_of_levels([row[index] for index in channels])
        elif colour_column is not None:
            colour = parse_colour(row[colour_column])
        number = None if number_column is None else row[number_column]
        entries += _entries_of_row(row, row[name_column], number, colour)
    return entries


def _padded(row: Row, width: int) -> Row:
    return row + [""] * (width - len(row))


def _entries_of_row(row: Row, name: str, number: str | None, colour: Colour | None) -> list[LegendEntry]:
    """Return the row's one entry, or none for the number -1, which is never a class."""
    if not name:
        raise NoTable(f"the row {quoted(row)} has no name")
    if number is not None and parse_number(number) == -1:
        return []
    value = UNNUMBERED if number is None else parse_whole_number(number, MOST_VALUE)
    return [LegendEntry(value, class_name(name), colour)]


def _name_column(header: Row, columns: _Columns) -> int:
    """Return the column that is headed as the names, or else the first one that holds words."""
    with_words = [index for index, cells in columns.items() if not all(is_value(cell) for cell in cells if cell)]
    candidates = [index for heading in NAME_HEADINGS for index in columns if header[index] == heading]
    candidates += [index for heading in NAME_OR_NUMBER_HEADINGS for index in with_words if header[index] == heading]
    candidates += with_words
    if not candidates:
        raise OtherFile("it holds no names")
    return candidates[0]


def _number_column(header: Row, columns: _Columns) -> int | None:
    """Return the column of the numbers that the masks store, or None where the order of the rows gives them."""
    numeric = [index for index, cells in columns.items() if any(map(is_number, cells))]
    for index in numeric:
        if header[index] in _STORED_VALUE_HEADINGS:
            return index

    headed_as_ids = [index for index in numeric if _is_id_heading(header[index])]
    candidates = headed_as_ids or [index for index in numeric if not _QUANTITY_HEADING.fullmatch(header[index])]
    # A column that only counts the rows, as the one that pandas adds, says nothing against another.
    plausible = [
        index for index in candidates if _may_number_classes(columns[index]) and not _counts_rows(columns[index])
    ]
    numberings = {tuple(map(parse_number, columns[index])) for index in plausible}
    if headed_as_ids and len(numberings) < 2:
        # But one that counts the rows under a heading such as "id" may well be what the masks store.
        rivals = [
            index
            for index in headed_as_ids
            if _counts_rows(columns[index]) and header[index] not in _ROW_NUMBER_HEADINGS
        ]
        if not (plausible and rivals):
            return (plausible or rivals or headed_as_ids)[0]
        plausible += rivals
    if not plausible:
        return None

    headings = [repr(header[index]) if header[index] else f"column {index + 1}" for index in sorted(plausible)]
    raise NoTable(
        f"it does not say whether {' or '.join(headings)} holds the numbers that the masks store. "
        "Head the column that does with 'value', or remove those that do not"
    )


def _is_id_heading(heading: str) -> bool:
    return heading in NAME_OR_NUMBER_HEADINGS or bool(NUMBER_HEADING.fullmatch(heading))


def _may_number_classes(cells: Row) -> bool:
    """Return whether the cells are distinct whole numbers. Several rows may share those of unlabelled pixels."""
    numbers = [number for number in map(parse_number, cells) if number not in _UNLABELLED_NUMBERS]
    are_whole = all(number is not None and number.is_integer() and 0 <= number <= MOST_VALUE for number in numbers)
    return are_whole and len(set(numbers)) == len(numbers)


def _counts_rows(cells: Row) -> bool:
    return list(map(parse_number, cells)) == list(range(len(cells)))
