"""Finding and reading tables of classes, as data sets and labelling tools write them.

A table has the classes' names, with their numbers or colours or both.
"""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import yaml

from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import SUFFIXES, BrokenImage
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.dense.classes.cells import UNNUMBERED, NoTable, OtherFile
from ssl_models.dense.classes.legend import MOST_CLASSES, LegendEntry
from ssl_models.dense.classes.rows import entries_of_document, entries_of_text

log = logging.getLogger(__name__)

ClassTable = tuple[LegendEntry, ...]
FoundTables = Mapping[str, ClassTable | NoTable]
"""The tables that come with some data, by their names. A damaged one is given as its error."""

MOST_BYTES = 1 << 20
_MOST_FILES = 64
_TABLE_FILE = re.compile(
    r"(^|/)[^/]*(class|label|colou?r|palette|categor|legend|objectinfo)[^/]*\.(csv|tsv|txt|json|ya?ml)$", re.IGNORECASE
)
_ABOUT_CLASSES = re.compile(r"(readme|licen[cs]e|weight|count|stat(s|istic)|distribution|report)[^/]*$", re.IGNORECASE)
_IMAGE_FILE = re.compile(rf"\w\.({'|'.join(sorted(SUFFIXES))})\b", re.IGNORECASE)


def tables_in(listing: Listing) -> FoundTables:
    """Read the files that are named like tables of classes, except for those that prove to be something else."""
    rows = [row for row, path in enumerate(listing.paths) if _TABLE_FILE.search(path)]
    if len(rows) > _MOST_FILES:
        near_the_top = [row for row in rows if listing.paths[row].count("/") < 2]
        rows = near_the_top[:_MOST_FILES]
    if not rows:
        return {}

    image_stems = {_stem(path) for path in listing.paths if suffix(path) in SUFFIXES}
    tables: dict[str, ClassTable | NoTable] = {}
    for row in rows:
        path = listing.paths[row]
        try:
            tables[path] = read_class_table(listing.store.read(row), path, image_stems)
        except (NoTable, BrokenImage) as error:
            if isinstance(error, OtherFile) or _ABOUT_CLASSES.search(path):
                log.info(f"{listing.store.name(row)} is no table of classes: {error}.")
            else:
                tables[path] = NoTable(str(error))
    return tables


def read_class_table(content: bytes, name: str, images: Collection[str] = ()) -> ClassTable:
    """Return the entries of a table's file, or raise `NoTable`.

    `images` are the stems of the data's image files, which tell a list of images from a list of classes.
    """
    if len(content) > MOST_BYTES:
        raise OtherFile(f"it is larger than {MOST_BYTES:,} bytes")
    try:
        text = decode_text(content)
    except UnicodeError:
        raise NoTable("it is not UTF-8 text. Save it as 'CSV UTF-8'") from None

    entries = _parse_unless_it_lists_images(text, suffix(name), images)
    if len(entries) > 2 * MOST_CLASSES:
        raise OtherFile(f"it has {len(entries):,} rows")
    is_one_bare_name = len(entries) == 1 and entries[0].value == UNNUMBERED and entries[0].colour is None
    if is_one_bare_name:
        entries.insert(0, LegendEntry(UNNUMBERED, "background"))
    _check_entries(entries)
    return tuple(entries)


def _stem(path: str) -> str:
    file_name = path.rpartition("/")[2]
    return file_name.rpartition(".")[0].casefold()


def _parse_unless_it_lists_images(text: str, ending: str, image_stems: Collection[str]) -> list[LegendEntry]:
    """Parse a table. A file such as labels.csv often gives a class for each image instead, and raises `OtherFile`."""
    if _has_a_line_for_each_image(text, image_stems):
        raise OtherFile("it lists images")
    try:
        entries = _parse(text, ending)
    except NoTable:
        if _IMAGE_FILE.search(text):
            raise OtherFile("it lists images") from None
        raise
    mostly_names_images = 2 * len(_IMAGE_FILE.findall(text)) > len(entries)
    if mostly_names_images and not any(entry.colour for entry in entries):
        raise OtherFile("it lists images")
    return entries


def _has_a_line_for_each_image(text: str, image_stems: Collection[str]) -> bool:
    """Return whether most lines begin with the name of an image.

    A class's number or name may also be a file's, so only names with both letters and digits count.
    """
    lines = [line for line in text.splitlines() if line]
    first_cells = [re.split(r"[\s,;|]", line, maxsplit=1)[0].strip('"').casefold() for line in lines]
    of_images = [cell for cell in first_cells if cell in image_stems and not cell.isdecimal() and not cell.isalpha()]
    return 2 * len(of_images) > len(lines)


def _parse(text: str, ending: str) -> list[LegendEntry]:
    try:
        if ending == "json":
            return entries_of_document(json.loads(text, parse_int=str, parse_float=str))
        if ending in ("yaml", "yml"):
            return entries_of_document(yaml.load(text, yaml.BaseLoader))
        return entries_of_text(text, is_spreadsheet=ending in ("csv", "tsv"))
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise NoTable(f"it cannot be parsed ({reason})") from None


def _check_entries(entries: Sequence[LegendEntry]) -> None:
    if len(entries) < 2:
        raise NoTable("it lists fewer than two classes")
    forms = {(entry.value == UNNUMBERED, entry.colour is None) for entry in entries}
    if len(forms) > 1:
        raise NoTable("only some of its classes have a number or a colour")
    for value, count in Counter(entry.value for entry in entries).items():
        if count > 1 and value != UNNUMBERED:
            raise NoTable(f"it gives the number {value} twice")
