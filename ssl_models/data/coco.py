"""COCO's JSON as a `LabelReader`: each image's polygons and run lengths are drawn as a mask of its classes."""

import json
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from ssl_models.data.class_tables import MOST_VALUE, ClassTable
from ssl_models.data.decode import BrokenImage
from ssl_models.data.folders import Listing, image_rows, suffix
from ssl_models.data.images import MISSING, Images, PackedBytes, Rows, Store, plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.label_names import words
from ssl_models.data.rasters import as_npy
from ssl_models.data.splits import is_split_layout, is_split_name
from ssl_models.errors import UserError
from ssl_models.legend import Entry

log = logging.getLogger(__name__)

NAMED_AS_COCO = re.compile(r"(instances_|stuff_|coco)[^/]*\.json$", re.IGNORECASE)
_WITHOUT_OUTLINES = re.compile(r"(^|/)(captions|person_keypoints|panoptic|image_info)[^/]*$", re.IGNORECASE)
_MOST_FILES = 64
_MOST_PIXELS = 1 << 28


def coco_files(listing: Listing) -> list[int]:
    """Their rows. A file with another name is known by its keys."""
    rows = [at for at, x in enumerate(listing.paths) if suffix(x) == "json" and not _WITHOUT_OUTLINES.search(x)]
    if named := [row for row in rows if NAMED_AS_COCO.search(listing.paths[row])]:
        return named
    keys = (b'"categories"', b'"annotations"', b'"images"')
    return [row for row in rows if len(rows) <= _MOST_FILES and all(map(_content(listing, row).__contains__, keys))]


def _content(listing: Listing, row: int) -> bytes:
    try:
        return listing.store.read(row)
    except BrokenImage as error:
        raise UserError(f"{listing.store.name(row)} cannot be read: {error}.") from None


@dataclass(frozen=True)
class _File:
    name: str
    categories: dict[int, str]
    """Without a category 0 that only groups the others, as Roboflow's does."""
    images: list[tuple[str, int, int, list[tuple[int, str]]]]
    """Each one's file name, height and width, and its objects' categories and outlines as JSON."""


def _packed_outline(record: dict[str, Any]) -> Any:
    """As text, the outlines of COCO's training set take a tenth of the memory."""
    if "category_id" not in record or "image_id" not in record:
        return record
    return (
        record["image_id"],
        record["category_id"],
        json.dumps(record.get("segmentation") or [], separators=(",", ":")),
    )


def _parse(content: bytes, name: str) -> _File:
    try:
        document = json.loads(content, object_hook=_packed_outline)
        objects = defaultdict(list)
        for image, category, outline in document["annotations"]:
            objects[str(image)].append((int(category), outline))
        used = {category for own in objects.values() for category, _ in own}
        groups = {x.get("supercategory") for x in document["categories"] if int(x["id"])}
        categories = {int(x["id"]): str(x["name"]) for x in document["categories"]}
        if 0 not in used and categories.get(0, "") in groups:
            categories.pop(0, None)
        images = [
            (str(x["file_name"]), int(x["height"]), int(x["width"]), objects[str(x["id"])]) for x in document["images"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{name} is not COCO's JSON with images, annotations and categories ({error!r}).") from None
    if unknown := used - categories.keys():
        raise UserError(f"{name} has objects of the category {min(unknown)}, which is not among its categories.")
    outlines = [outline for own in objects.values() for _, outline in own]
    if (boxes := outlines.count("[]")) and boxes == len(outlines):
        raise UserError(f"{name} has only boxes. Dense tasks need polygons or run lengths; export it as segmentation.")
    if boxes:
        log.warning(f"{boxes:,} object(s) of {name} have no polygon or run lengths, and count as background.")
    return _File(name, categories, images)


class _Masks:
    """A `Store`. Each row is JSON: a height, a width, and each object's class and outline."""

    def __init__(self, names: Iterable[str], rows: Iterable[str]) -> None:
        self._names, self._rows = (PackedBytes(x.encode(errors="replace") for x in own) for own in (names, rows))

    def read(self, row: int) -> bytes:
        """Smaller objects lie on top of larger ones."""
        from pycocotools import mask as coco

        height, width, objects = json.loads(self._rows[row])
        if not 0 < height * width <= _MOST_PIXELS or height < 0:
            raise BrokenImage(f"its size is given as {width}x{height}")
        classes = np.zeros((height, width), np.uint16)
        try:
            encoded = [(value, x) for value, outline in objects if (x := _run_lengths(coco, outline, height, width))]
            with warnings.catch_warnings(action="ignore"):  # pycocotools uses NumPy's old interface.
                for value, runs in sorted(encoded, key=lambda x: -int(coco.area(x[1]))):
                    classes[coco.decode(runs) > 0] = value
        except (ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
            raise BrokenImage(f"an outline is damaged ({error})") from None
        return as_npy(classes)

    def name(self, row: int) -> str:
        return self._names[row].decode()

    def byte_sizes(self, rows: Rows) -> Rows:
        return np.array([len(self._rows[row]) for row in rows.tolist()], np.int64)


def _run_lengths(coco: Any, outline: Any, height: int, width: int) -> Any:
    """Checked first, as pycocotools trusts its input."""
    if isinstance(outline, dict):
        if list(outline["size"]) != [height, width]:
            raise ValueError(f"its size is {outline['size']}, and the image's [{height}, {width}]")
        if isinstance(outline["counts"], str):
            return outline
        if sum(outline["counts"]) != height * width or min(outline["counts"]) < 0:
            raise ValueError("its run lengths do not add up to the image")
        return coco.frPyObjects(outline, height, width)
    polygons = [x for x in (outline if not outline or isinstance(outline[0], list) else [outline]) if len(x) >= 6]
    if not all(abs(x) <= 10 * max(height, width) for polygon in polygons for x in polygon):
        raise ValueError("a corner lies far outside the image")
    return coco.merge(coco.frPyObjects(polygons, height, width)) if polygons else None


class CocoLabels:
    """The source `coco` has the objects, and `coco_stuff` the files that are named stuff."""

    kind = "COCO file"
    has_groups = False

    def __init__(self, listing: Listing, files: Sequence[int], usable: Sequence[int]) -> None:
        if not find_spec("pycocotools"):
            raise UserError(f"{listing.location} has its labels in COCO's JSON, which needs: pip install pycocotools")
        self.location, self._listing, paths = listing.location, listing, listing.paths
        self._files: dict[str, list[int]] = defaultdict(list)
        for row in sorted(files, key=paths.__getitem__):
            self._files["coco_stuff" if "stuff" in words(paths[row].rpartition("/")[2]) else "coco"].append(row)
        self._by_name = defaultdict(list)
        for at in image_rows([paths[row] for row in usable], self.location):
            self._by_name[paths[usable[at]].rpartition("/")[2].casefold()].append(usable[at])
        self._parse = cache(lambda row: _parse(_content(listing, row), listing.store.name(row)))
        self._image_rows, self._masks = cache(self._find_images), cache(self._draw)
        own = self._files[min(self._files)]
        names = [_split_of(paths[row]) for row in own]
        members: dict[str, set[int]] = defaultdict(set)
        for row, name in zip(own, names if is_split_layout(names) else [WHOLE] * len(own), strict=True):
            members[name or "other" * is_split_layout(names)].update(self._image_rows(row))
        self._members = {name: sorted(rows - {MISSING}, key=paths.__getitem__) for name, rows in members.items()}
        self.splits = [name for name, rows in self._members.items() if rows]
        if not self.splits:
            first = self._parse(own[0])
            raise UserError(f"None of the images that {first.name} lists is in {self.location}.")

    def _find_images(self, row: int) -> list[int]:
        """Where names repeat, the rest of the path decides, then the file's own folder, and then its split."""
        file, paths, found = self._parse(row), self._listing.paths, []
        folder, split = paths[row].rpartition("/")[0], _split_of(paths[row])
        for name, *_ in file.images:
            path = name.replace("\\", "/").casefold().removeprefix("./")
            rows = self._by_name.get(path.rpartition("/")[2], [])
            rows = [x for x in rows if f"/{paths[x].casefold()}".endswith(f"/{path}")] or rows
            rows = [x for x in rows if paths[x].startswith(f"{folder}/")] or rows
            rows = [x for x in rows if len(rows) == 1 or _split_of(paths[x]) == split] or rows
            if len(rows) > 1:
                raise UserError(f"{file.name} lists {name}, and several images have that name. Rename them.")
            found.append(rows[0] if rows else MISSING)
        if MISSING in found:
            example = file.images[found.index(MISSING)][0]
            log.warning(f"{found.count(MISSING):,} image(s) that {file.name} lists are missing, such as {example}.")
        return found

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

    def class_tables(self, source: str) -> dict[str, ClassTable]:
        values = self._values(source)
        return {"categories": (Entry(0, "background"), *(Entry(x, name) for name, x in values.items() if x))}

    def _values(self, source: str) -> dict[str, int]:
        """A category keeps its id, unless an object's id is 0 or the files number them differently."""
        pairs = {pair for row in self._files[source] for pair in self._parse(row).categories.items()}
        ids = {name: number for number, name in sorted(pairs) if name.casefold().strip("_") != "background"}
        is_consistent = len(pairs) == len({x for x, _ in pairs}) == len({x for _, x in pairs})
        if not is_consistent or not all(0 < number <= MOST_VALUE for number in ids.values()):
            ids = {name: at for at, name in enumerate(ids, 1)}
        return {name: ids.get(name, 0) for _, name in sorted(pairs)}

    def _draw(self, source: str) -> tuple[Store, dict[int, int]]:
        values, texts, places = self._values(source), [], {}
        names: list[str] = []
        for row in self._files[source]:
            file = self._parse(row)
            for image, (name, height, width, objects) in zip(self._image_rows(row), file.images, strict=True):
                places[image] = len(names)
                names.append(f"{file.name}, image {name}")
                drawn = ",".join(f"[{values[file.categories[category]]},{outline}]" for category, outline in objects)
                texts.append(f"[{height},{width},[{drawn}]]")
        return _Masks(names, texts), places

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        store, places = self._masks(source)
        return store, np.array([places.get(row, MISSING) for row in self._members[split]], np.int64)


def _split_of(path: str) -> str:
    """The last word of a split in it, with any year."""
    return next(filter(is_split_name, reversed(re.findall(r"[a-z]+(?:\d{4}(?!\d))?", path.lower()))), WHOLE)
