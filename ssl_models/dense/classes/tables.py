"""Tables of classes, as data sets and labelling tools write them: names, with numbers or colours or both."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import yaml

from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import SUFFIXES, BrokenImage
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.dense.classes.legend import MOST_CLASSES, LegendEntry
from ssl_models.dense.classes.rows import UNNUMBERED, NoTable, OtherFile, entries_of_document, entries_of_text

log = logging.getLogger(__name__)

ClassTable = tuple[LegendEntry, ...]
FoundTables = Mapping[str, ClassTable | NoTable]
"""The tables that come with some data, by their names. A damaged one is given as its error."""

MOST_BYTES = 1 << 20
_MOST_FILES = 64
_FILE = re.compile(
    r"(^|/)[^/]*(class|label|colou?r|palette|categor|legend|objectinfo)[^/]*\.(csv|tsv|txt|json|ya?ml)$", re.IGNORECASE
)
_ABOUT_CLASSES = re.compile(r"(readme|licen[cs]e|weight|count|stat(s|istic)|distribution|report)[^/]*$", re.IGNORECASE)
_IMAGE_FILE = re.compile(rf"\w\.({'|'.join(sorted(SUFFIXES))})\b", re.IGNORECASE)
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


def _cityscapes() -> ClassTable:
    from torchvision.datasets import Cityscapes

    return tuple(
        LegendEntry(x.id, "void" if x.ignore_in_eval else x.name, x.color) for x in Cityscapes.classes if x.id >= 0
    )


def _voc() -> ClassTable:
    from torchvision.models.segmentation import FCN_ResNet50_Weights

    return tuple(LegendEntry(at, x.strip("_")) for at, x in enumerate(FCN_ResNet50_Weights.DEFAULT.meta["categories"]))


BUILT_IN: dict[str, Callable[[], ClassTable]] = {
    "cityscapes": _cityscapes,
    "cityscapes19": lambda: tuple(x._replace(value=UNNUMBERED) for x in _cityscapes() if x.name != "void"),
    "voc": _voc,
    "camvid": lambda: tuple(LegendEntry(at, *entry) for at, entry in enumerate(_CAMVID)),
}
"""For data sets whose downloads hold no table."""
IMPLIED_BY_PATH = {
    "cityscapes": re.compile(r"_gt(fine|coarse)_(labelids|color)\.png$", re.IGNORECASE),
    "cityscapes19": re.compile(r"_gt(fine|coarse)_labeltrainids\.png$", re.IGNORECASE),
    "voc": re.compile(r"segmentationclass(aug)?/(20\d\d_)?\d{6}\.png$", re.IGNORECASE),
}
_CAMVID_FRAME = re.compile(r"\b(0001TP|0006R0|0016E5|Seq05VD)_f?\d+\.png$", re.IGNORECASE)
CAMVID_VOID = len(_CAMVID) - 1


def is_camvid_frame(path: str) -> bool:
    """Whether a mask is named as in the 11-class form of CamVid that SegNet's authors published."""
    return bool(_CAMVID_FRAME.search(path))


def tables_in(listing: Listing) -> FoundTables:
    """Read the files that are named like tables of classes, but for those that prove to be something else."""
    rows = [row for row, path in enumerate(listing.paths) if _FILE.search(path)]
    if len(rows) > _MOST_FILES:
        rows = [row for row in rows if listing.paths[row].count("/") < 2][:_MOST_FILES]
    images = {_stem(path) for path in listing.paths if suffix(path) in SUFFIXES} if rows else set()
    tables: dict[str, ClassTable | NoTable] = {}
    for row in rows:
        path = listing.paths[row]
        try:
            tables[path] = read_class_table(listing.store.read(row), path, images)
        except (NoTable, BrokenImage) as error:
            if isinstance(error, OtherFile) or _ABOUT_CLASSES.search(path):
                log.info(f"{listing.store.name(row)} is no table of classes: {error}.")
            else:
                tables[path] = NoTable(str(error))
    return tables


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0].casefold()


def read_class_table(content: bytes, name: str, images: Collection[str] = ()) -> ClassTable:
    """Raises `NoTable`. `images` are the stems of the data's files, which tell a list of images from one of classes."""
    if len(content) > MOST_BYTES:
        raise OtherFile(f"it is larger than {MOST_BYTES:,} bytes")
    try:
        text = decode_text(content)
    except UnicodeError:
        raise NoTable("it is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    if _has_a_line_for_each_image(text, images):
        raise OtherFile("it lists images")
    try:
        entries = _parse(text, suffix(name))
    except NoTable:
        if _IMAGE_FILE.search(text):
            raise OtherFile("it lists images") from None
        raise
    if 2 * len(_IMAGE_FILE.findall(text)) > len(entries) and not any(entry.colour for entry in entries):
        raise OtherFile("it lists images")
    if len(entries) > 2 * MOST_CLASSES:
        raise OtherFile(f"it has {len(entries):,} rows")
    if len(entries) == 1 and entries[0] == LegendEntry(UNNUMBERED, entries[0].name):
        entries.insert(0, LegendEntry(UNNUMBERED, "background"))
    if len(entries) < 2:
        raise NoTable("it lists fewer than two classes")
    if len({(entry.value == UNNUMBERED, entry.colour is None) for entry in entries}) > 1:
        raise NoTable("only some of its classes have a number or a colour")
    for value, count in Counter(entry.value for entry in entries).items():
        if count > 1 and value != UNNUMBERED:
            raise NoTable(f"it gives the number {value} twice")
    return tuple(entries)


def _has_a_line_for_each_image(text: str, images: Collection[str]) -> bool:
    """A class's number or name may also be a file's, so only names with both letters and digits count."""
    starts = [re.split(r"[\s,;|]", line, maxsplit=1)[0].strip('"').casefold() for line in text.splitlines() if line]
    named = [start for start in starts if start in images and not start.isdecimal() and not start.isalpha()]
    return 2 * len(named) > len(starts)


def _parse(text: str, ending: str) -> list[LegendEntry]:
    try:
        if ending == "json":
            return entries_of_document(json.loads(text, parse_int=str, parse_float=str))
        if ending in ("yaml", "yml"):
            return entries_of_document(yaml.load(text, yaml.BaseLoader))
        return entries_of_text(text, is_spreadsheet=ending in ("csv", "tsv"))
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise NoTable(f"it cannot be parsed ({' '.join(str(error).split())[:200]})") from None
