"""COCO's JSON as a `LabelReader`: which images it describes, and the class and outline of each of their objects."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, Images, Rows, Store, plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing, image_rows, suffix
from ssl_models.data.sources.label_names import words
from ssl_models.data.sources.split_names import is_split_layout, is_split_name
from ssl_models.dense.classes.legend import LegendEntry
from ssl_models.dense.classes.rows import MOST_VALUE, class_name
from ssl_models.dense.classes.tables import FoundTables
from ssl_models.dense.labels.coco_masks import CocoMasks, polygons_of
from ssl_models.dense.labels.drawn_masks import Outlines
from ssl_models.dense.labels.files import UnusableLabels

log = logging.getLogger(__name__)

NAMED_AS_COCO = re.compile(r"(instances_|stuff_|coco)[^/]*\.json$", re.IGNORECASE)
_WITHOUT_OUTLINES = re.compile(r"(^|/)(captions|person_keypoints|panoptic|image_info)[^/]*$", re.IGNORECASE)
_KEYS = (b'"categories"', b'"annotations"', b'"images"')
_MOST_FILES = 64


def coco_files(listing: Listing) -> list[int]:
    """Return their rows. A file with another name is known by its keys."""
    rows = [at for at, x in enumerate(listing.paths) if suffix(x) == "json" and not _WITHOUT_OUTLINES.search(x)]
    named = [row for row in rows if NAMED_AS_COCO.search(listing.paths[row])]
    others = sorted(set(rows) - set(named))
    if len(others) > _MOST_FILES:
        return named
    return named + [row for row in others if all(map(content_of(listing, row).__contains__, _KEYS))]


def content_of(listing: Listing, row: int) -> bytes:
    """Read a file that the data cannot do without."""
    try:
        return listing.store.read(row)
    except BrokenImage as error:
        raise UserError(f"{listing.store.name(row)} cannot be read: {error}.") from None


class _Object(NamedTuple):
    image: str
    category: int
    outline: str
    """As JSON, in which the outlines of COCO's training set take a tenth of the memory."""
    lacks_outline: bool


class _Image(NamedTuple):
    name: str
    size: tuple[int, int]
    """Height and width."""
    objects: list[_Object]


@dataclass(frozen=True)
class _File:
    name: str
    categories: dict[int, str]
    """Without a category 0 that only groups the others, as Roboflow's does."""
    images: list[_Image]


def _whole(number: Any) -> int:
    """Programs write a whole number as 7, 7.0 or "7"."""
    if not float(number).is_integer():
        raise ValueError(f"{number!r} is no whole number")
    return number if isinstance(number, int) else int(float(number))


def _image_id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _as_object(record: dict[str, Any]) -> Any:
    """Pack an annotation as soon as it is parsed, and leave other records as they are."""
    if "category_id" not in record or "image_id" not in record:
        return record
    outline = record.get("segmentation") or []
    box = record.get("bbox") or []
    covers_nothing = len(box) == 4 and 0 in box[2:]
    lacks_outline = not isinstance(outline, dict) and not polygons_of(outline) and not covers_nothing
    text = json.dumps(outline, separators=(",", ":"))
    return _Object(_image_id(record["image_id"]), _whole(record["category_id"]), text, lacks_outline)


def _parse(content: bytes, name: str) -> _File:
    try:
        document = json.loads(content, object_hook=_as_object)
        objects = list(document["annotations"])
        if not all(isinstance(found, _Object) for found in objects):
            raise KeyError("an annotation has no image_id or category_id")
        named = {(_whole(record["id"]), class_name(str(record["name"]))) for record in document["categories"]}
        groups = {record.get("supercategory") for record in document["categories"] if _whole(record["id"])}
        listed = [
            (_image_id(record["id"]), str(record["file_name"]), (_whole(record["height"]), _whole(record["width"])))
            for record in document["images"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(f"{name} is not COCO's JSON with images, annotations and categories ({error!r}).") from None
    if objects and all(found.lacks_outline for found in objects):
        raise UserError(
            f"{name} has only boxes. Dense tasks need polygons or run lengths; export it as segmentation, or leave the "
            "file out with --exclude."
        )

    categories = dict(named)
    if len(categories) < len(named):
        raise UnusableLabels(f"{name} gives one id to several categories. Give each its own.")
    images: dict[str, _Image] = {}
    for number, file_name, size in listed:
        if images.setdefault(number, _Image(file_name, size, [])).name != file_name:
            raise UnusableLabels(f"{name} gives the id {number} to both {images[number].name} and {file_name}.")
    for found in objects:
        if found.category not in categories:
            raise UnusableLabels(
                f"{name} has objects of the category {found.category}, which is not among its categories."
            )
        if found.image not in images:
            raise UnusableLabels(
                f"{name} has objects with the image_id {found.image}, which is not among its images. "
                "List that image, or remove its objects."
            )
        images[found.image].objects.append(found)
    if categories.get(0, "") in groups and all(found.category for found in objects):
        categories.pop(0, None)
    return _File(name, categories, list(images.values()))


class _ImageFinder:
    """Finds the file that a JSON means by a name, in a time that does not grow with the number of files."""

    def __init__(self, paths: Sequence[str], rows: Sequence[int]) -> None:
        self._paths = paths
        self._by_path = {paths[row].casefold(): row for row in rows}
        self._by_ending: dict[str, list[int]] = defaultdict(list)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        for row in rows:
            endings = _endings(paths[row].casefold())
            for ending in endings:
                self._by_ending[ending].append(row)
            self._by_stem[endings[-1].rpartition(".")[0]].append(row)

    def find(self, name: str, listed_in: str) -> list[int]:
        """Where names repeat, the rest of the path decides, then the JSON's own folder, and then its split."""
        folder = listed_in.rpartition("/")[0]
        path = name.replace("\\", "/").casefold().removeprefix("./")
        beside = self._by_path.get(f"{folder.casefold()}/{path}")
        if beside is not None:
            return [beside]
        endings = _endings(path)
        rows = next((self._by_ending[ending] for ending in endings if ending in self._by_ending), None)
        if rows is None:  # The images may have been converted to another format.
            rows = self._by_stem.get(endings[-1].rpartition(".")[0] or endings[-1], [])
        if len(rows) > 1:
            rows = [row for row in rows if self._paths[row].startswith(f"{folder}/")] or rows
            rows = [row for row in rows if split_in_path(self._paths[row]) == split_in_path(listed_in)] or rows
        return rows


def _endings(path: str) -> list[str]:
    """Return the path, and what is left of it without each further folder."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class CocoLabels:
    """The source `coco` has the objects, and `coco_stuff` the files that are named stuff.

    An image that several files of a source describe has the objects of them all.
    """

    kind = "COCO file"
    has_groups = False

    def __init__(self, listing: Listing, files: Sequence[int], usable: Sequence[int]) -> None:
        if not find_spec("pycocotools"):
            raise UserError(f"{listing.location} has its labels in COCO's JSON, which needs: pip install pycocotools")
        paths = listing.paths
        self.location = listing.location
        self._listing = listing
        self._files: dict[str, list[int]] = defaultdict(list)
        for row in sorted(files, key=paths.__getitem__):
            self._files["coco_stuff" if "stuff" in words(paths[row].rpartition("/")[2]) else "coco"].append(row)
        images = [usable[at] for at in image_rows([paths[row] for row in usable], self.location)]
        self._finder = _ImageFinder(paths, images)
        self._parse = cache(lambda row: _parse(content_of(listing, row), listing.store.name(row)))
        self._image_rows = cache(self._find_images)
        self._masks = cache(self._collect)

        main_files = self._files[min(self._files)]
        names = [split_in_path(paths[row]) for row in main_files]
        has_splits = is_split_layout(names)
        members: dict[str, set[int]] = defaultdict(set)
        for row, name in zip(main_files, names, strict=True):
            members[(name or "other") if has_splits else WHOLE].update(self._image_rows(row))
        self._members = {name: sorted(rows - {MISSING}, key=paths.__getitem__) for name, rows in members.items()}
        self.splits = [name for name, rows in self._members.items() if rows]
        if not self.splits:
            raise UserError(f"None of the images that {self._parse(main_files[0]).name} lists is in {self.location}.")
        self._refuse_renamed_images(main_files, images)

    def _find_images(self, row: int) -> list[int]:
        """Return the listing's row, or MISSING, for each image of a JSON file."""
        file = self._parse(row)
        found = []
        for image in file.images:
            rows = self._finder.find(image.name, self._listing.paths[row])
            if len(rows) > 1:
                raise UnusableLabels(f"{file.name} lists {image.name}, and several images have that name. Rename them.")
            found.append(rows[0] if rows else MISSING)
        return found

    def _refuse_renamed_images(self, files: Sequence[int], images: Sequence[int]) -> None:
        """A part of a data set lacks some images. But where others stand in their place, the names have gone wrong."""
        paths = self._listing.paths
        listed = {image for row in files for image in self._image_rows(row)}
        for row in files:
            file = self._parse(row)
            found = self._image_rows(row)
            if MISSING not in found:
                continue
            example = file.images[found.index(MISSING)].name
            problem = f"{found.count(MISSING):,} image(s) that {file.name} lists are missing, such as {example}"
            folders = {paths[image].rpartition("/")[0] for image in found if image != MISSING}
            for image in images:
                if image not in listed and paths[image].rpartition("/")[0] in folders:
                    raise UnusableLabels(
                        f"{problem}, while images such as {paths[image]} are not listed. Give those their listed "
                        "names, or leave them out with --exclude."
                    )
            log.info(f"{problem}. Every image beside them has its labels.")

    @property
    def sources(self) -> list[str]:
        return sorted(self._files)

    def why_absent(self, source: str) -> None:
        return None

    def images(self, split: str) -> Images:
        return plain_images(self._listing.store, np.array(self._members[split], np.int64))

    def paths(self, split: str) -> list[str]:
        return [self._listing.paths[row] for row in self._members[split]]

    def groups(self, split: str) -> list[str]:
        return []

    def class_tables(self, source: str) -> FoundTables:
        values = self._values(source)
        return {
            "categories": (LegendEntry(0, "background"), *(LegendEntry(x, name) for name, x in values.items() if x))
        }

    def _values(self, source: str) -> dict[str, int]:
        """A category keeps its id, unless an object's id is 0 or the files number them differently."""
        pairs = {pair for row in self._files[source] for pair in self._parse(row).categories.items()}
        ids = {name: number for number, name in sorted(pairs) if name.casefold().strip("_") != "background"}
        is_consistent = len(pairs) == len({x for x, _ in pairs}) == len({x for _, x in pairs})
        if not is_consistent or not all(0 < number <= MOST_VALUE for number in ids.values()):
            ids = {name: at for at, name in enumerate(ids, 1)}
        return {name: ids.get(name, 0) for _, name in sorted(pairs)}

    def _collect(self, source: str) -> tuple[Store, dict[int, int]]:
        """Return the store of a source's masks, and by each image's row in the listing, its mask's row."""
        described: dict[int, list[tuple[_File, _Image]]] = defaultdict(list)
        for row in self._files[source]:
            file = self._parse(row)
            present = [pair for pair in zip(self._image_rows(row), file.images, strict=True) if pair[0] != MISSING]
            _refuse_boxes(file, [image for _, image in present])
            for image_row, image in present:
                described[image_row].append((file, image))
        values = self._values(source)
        names = [f"{file.name}, image {image.name}" for (file, image), *_ in described.values()]
        outlines = Outlines(names, (_outlines_of(entries, values) for entries in described.values()))
        return CocoMasks(outlines), {image_row: place for place, image_row in enumerate(described)}

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        store, places = self._masks(source)
        return store, np.array([places.get(row, MISSING) for row in self._members[split]], np.int64)


def _refuse_boxes(file: _File, images: Sequence[_Image]) -> None:
    boxes = [(image, found) for image in images for found in image.objects if found.lacks_outline]
    if boxes:
        image, found = boxes[0]
        raise UnusableLabels(
            f"{len(boxes):,} object(s) of {file.name} have no polygon or run lengths, such as a "
            f"{file.categories[found.category]} in {image.name}, and would be learned as background. "
            "Outline them, or leave their images out with --exclude."
        )


def _outlines_of(entries: Sequence[tuple[_File, _Image]], values: Mapping[str, int]) -> str:
    """Return one image's row for `CocoMasks`, from all that the files say of it."""
    first_file, first = entries[0]
    objects = []
    for file, image in entries:
        if image.size != first.size:
            raise UnusableLabels(
                f"{first_file.name} and {file.name} give {image.name} different sizes. Leave one out with --exclude."
            )
        objects += [f"[{values[file.categories[found.category]]},{found.outline}]" for found in image.objects]
    return f"[{first.size[0]},{first.size[1]},[{','.join(objects)}]]"


def split_in_path(path: str) -> str:
    """Return the last word of a split in it, with any year."""
    return next(filter(is_split_name, reversed(re.findall(r"[a-z]+(?:\d{4}(?!\d))?", path.lower()))), WHOLE)
