"""Tables of classes, as data sets and labelling tools write them: names, with numbers or colours or both."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import yaml

from ssl_models.data.csv_files import decode_text, plain_name, split_cells
from ssl_models.data.decode import SUFFIXES, BrokenImage
from ssl_models.data.folders import Listing, suffix
from ssl_models.legend import Colour, Entry

log = logging.getLogger(__name__)

ClassTable = tuple[Entry, ...]

UNNUMBERED = -1
"""The value of each entry in a table that gives only their order."""
MOST_BYTES = 1 << 20
MOST_VALUE = 65_535
_MOST_FILES = 64
_FILE = re.compile(
    r"(^|/)[^/]*(class|label|colou?r|palette|categor|legend|objectinfo)[^/]*\.(csv|tsv|txt|json|ya?ml)$", re.IGNORECASE
)
_NAMES = ("name", "class name", "class names", "classname", "title", "class", "classes", "label", "category")
_NUMBERS = ("pixel value", "value", "id", "idx", "index", "class id", "label id", "number", "class", "label")
_CHANNELS = (("r", "red"), ("g", "green"), ("b", "blue"))
_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", re.IGNORECASE)
_TRIPLE = re.compile(r"(?:rgba?)?[(\[]?\s*(\d+)[,; ]+(\d+)[,; ]+(\d+)(?:[,; ]+255)?\s*[)\]]?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,2})?")
_CAMVID = (
    ("sky", (128, 128, 128)),
    ("building", (128, 0, 0)),
    ("pole", (192, 192, 128)),
    ("road", (128, 64, 128)),
    ("pavement", (60, 40, 222)),
    ("tree", (128, 128, 0)),
    ("sign", (192, 128, 128)),
    ("fence", (64, 64, 128)),
    ("car", (64, 0, 128)),
    ("pedestrian", (64, 64, 0)),
    ("bicyclist", (0, 128, 192)),
    ("unlabelled", (0, 0, 0)),
)


class NoTable(Exception):
    """Continues the sentence "FILE is no table of classes: ..."."""


def _cityscapes() -> ClassTable:
    from torchvision.datasets import Cityscapes

    return tuple(Entry(x.id, "void" if x.ignore_in_eval else x.name, x.color) for x in Cityscapes.classes if x.id >= 0)


def _voc() -> ClassTable:
    from torchvision.models.segmentation import FCN_ResNet50_Weights

    return tuple(Entry(at, x.strip("_")) for at, x in enumerate(FCN_ResNet50_Weights.DEFAULT.meta["categories"]))


BUILT_IN: dict[str, Callable[[], ClassTable]] = {
    "cityscapes": _cityscapes,
    "cityscapes19": lambda: tuple(x._replace(value=UNNUMBERED) for x in _cityscapes() if x.name != "void"),
    "voc": _voc,
    "camvid": lambda: tuple(Entry(at, *entry) for at, entry in enumerate(_CAMVID)),
}
"""For data sets whose downloads hold no table."""
IMPLIED_BY_PATH = {
    "cityscapes": re.compile(r"_gt(fine|coarse)_(labelids|color)\.png$", re.IGNORECASE),
    "cityscapes19": re.compile(r"_gt(fine|coarse)_labeltrainids\.png$", re.IGNORECASE),
    "voc": re.compile(r"segmentationclass(aug)?/(20\d\d_)?\d{6}\.png$", re.IGNORECASE),
}


def tables_in(listing: Listing) -> dict[str, ClassTable]:
    """By their paths."""
    rows = [row for row, path in enumerate(listing.paths) if _FILE.search(path)]
    tables = {}
    for row in rows if len(rows) <= _MOST_FILES else [x for x in rows if listing.paths[x].count("/") < 2][:_MOST_FILES]:
        try:
            tables[listing.paths[row]] = read_class_table(listing.store.read(row), listing.paths[row])
        except (NoTable, BrokenImage) as error:
            log.info(f"{listing.store.name(row)} is not used as a table of classes: {error}.")
    return tables


def read_class_table(content: bytes, name: str) -> ClassTable:
    if len(content) > MOST_BYTES:
        raise NoTable(f"it is larger than {MOST_BYTES:,} bytes")
    try:
        text = decode_text(content)
        if suffix(name) == "json":
            entries = list(_of_document(json.loads(text, parse_int=str, parse_float=str)))
        elif suffix(name) in ("yaml", "yml"):
            entries = list(_of_document(yaml.load(text, yaml.BaseLoader)))
        else:
            entries = _of_lines([line for line in io.StringIO(text, newline=None) if line.strip(" \t,;|\n")])
    except UnicodeError:
        raise NoTable("it is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise NoTable(f"it cannot be parsed ({' '.join(str(error).split())[:200]})") from None
    if len(entries) < 2:
        raise NoTable("it lists fewer than two classes")
    if any(suffix(word) in SUFFIXES for entry in entries for word in entry.name.split()):
        raise NoTable("it lists images")
    if len({(entry.value == UNNUMBERED, entry.colour is None) for entry in entries}) > 1:
        raise NoTable("only some of its classes have a number or a colour")
    if repeated := [x for x, count in Counter(x.value for x in entries).items() if count > 1 and x != UNNUMBERED]:
        raise NoTable(f"it gives the number {repeated[0]} twice")
    return tuple(entries)


def _of_document(node: Any) -> Iterator[Entry]:
    """A list of names or of records, or a mapping between names and numbers, colours or records."""
    if isinstance(node, dict):
        inner = {plain_name(key): value for key, value in node.items() if isinstance(value, dict | list)}
        if lists := [inner[x] for x in ("classes", "labels", "categories", "names", "id2label") if x in inner]:
            yield from _of_document(lists[0])
            return
    if not isinstance(node, dict | list):
        raise NoTable("it holds no list of classes")
    for key, value in node.items() if isinstance(node, dict) else (("", value) for value in node):
        record = value if isinstance(value, dict) else {"": value}
        cells = {plain_name(name): _as_cell(cell) for name, cell in record.items()}
        yield _entry([*cells.values(), key], [*cells, ""], is_headed=isinstance(value, dict) and not _is_number(key))


def _as_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 4 and all(isinstance(x, str) for x in value):
        return " ".join(value)
    return value if isinstance(value, str) else ""


def _of_lines(lines: Sequence[str]) -> list[Entry]:
    """Titles and a header come before the first row that has the shape of most."""
    if not (lines := [x for x in lines if not re.match(r"\s*#(?![0-9a-f]{6}\b)", x, re.IGNORECASE)]):
        return []
    # A colour in brackets is one cell, whatever the separator.
    lines = [re.sub(r"[(\[]([\d,; ]+)[)\]]", lambda x: re.sub(r"[,; ]+", " ", x[1]).strip(), line) for line in lines]
    separator = next((x for x in "\t;|:," if 2 * sum(x in line for line in lines) > len(lines)), None)
    rows = list(split_cells(lines, separator)) if separator else [_spaced(line) for line in lines]
    shapes = [(sum(map(_is_number, row)), any(map(_colour, row))) for row in rows]
    usual = Counter(reversed(shapes)).most_common(1)[0][0]
    first = shapes.index(usual)
    last = next((at for at in range(5) if usual == (0, False) and rows[at:] and _is_header(rows[at])), first - 1)
    headers = [at for at, row in enumerate(rows[: last + 1]) if _is_header(row)]
    header = rows[headers[-1]] if headers else []
    if sum(map(bool, header)) > 1 or (header and usual == (0, False)):  # Otherwise it is a title.
        first = headers[-1] + 1
    else:
        header = []
    if header and separator is None:
        header = []  # Words and numbers are told apart without one.
    return [_entry(row, list(map(plain_name, header)), bool(header)) for row in rows[first:]]


def _spaced(line: str) -> list[str]:
    """Its numbers and colours, and the rest as one name. A name alone may end in a number."""
    cells = line.split()
    plain = [cell for cell in cells if not _is_number(cell) and not _colour(cell)]
    return [*(cell for cell in cells if cell not in plain), " ".join(plain)]


def _is_header(row: Sequence[str]) -> bool:
    return any(plain_name(cell) in _NAMES for cell in row)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _colour(cell: str) -> Colour | None:
    if found := _HEX.fullmatch(cell):
        return _checked([str(level) for level in bytes.fromhex(found[1])])
    return _checked(found.groups()) if (found := _TRIPLE.fullmatch(cell)) else None


def _checked(levels: Sequence[str]) -> Colour:
    red, green, blue = (_whole(level, 255) for level in levels)
    return red, green, blue


def _whole(cell: str, most: int) -> int:
    number = float(cell.replace(",", ".")) if _is_number(cell) else -1
    if number % 1 or not 0 <= number <= most:
        raise NoTable(f"{cell!r} is no whole number from 0 to {most:,}")
    return int(number)


def _entry(row: Sequence[str], header: Sequence[str], is_headed: bool) -> Entry:
    """Under a header, only a column with a usual name holds the number. Without, three numbers are a colour."""
    cells, numbers = dict(zip(header, row, strict=False)), list(filter(_is_number, row))
    colour = next(filter(None, map(_colour, row)), None)
    levels = [next((cells[x] for x in names if x in cells), None) for names in _CHANNELS]
    if None not in levels:
        colour = _checked([str(level) for level in levels])
    elif colour is None and len(numbers) in (3, 4) and not is_headed:
        colour, numbers = _checked(numbers[-3:]), numbers[:-3]
    if is_headed or None not in levels:
        numbers = [cells[x] for x in _NUMBERS if _is_number(cells.get(x, ""))][:1] or [row[-1]] * _is_key(row, header)
    texts = [*(cells[x] for x in _NAMES if x in cells), *([row[-1]] * (header[-1:] == [""])), *row]
    name = next((x for x in texts if x and not _is_number(x) and not _colour(x)), None)
    if name is None or len(numbers) > 1:
        raise NoTable(f"the row {', '.join(filter(None, row))[:80]!r} is not a name with a number or a colour")
    return Entry(_whole(numbers[0], MOST_VALUE) if numbers else UNNUMBERED, " ".join(name.split()), colour)


def _is_key(row: Sequence[str], header: Sequence[str]) -> bool:
    """Whether a mapping's key, which comes last and has no heading, is a number."""
    return header[-1:] == [""] and len(header) == len(row) and _is_number(row[-1])
