"""COCO's JSON as a `LabelReader`: which image files it describes, and the mask that each of them gets."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import MISSING
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing, image_rows, suffix
from ssl_models.data.sources.label_names import NAMED_AS_COCO, words
from ssl_models.data.sources.split_names import is_split_layout
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.classes.cells import MOST_VALUE
from ssl_models.dense.classes.legend import LegendEntry
from ssl_models.dense.classes.tables import FoundTables
from ssl_models.dense.labels.coco_json import CocoFile, CocoImage, parse_coco
from ssl_models.dense.labels.coco_masks import CocoMasks
from ssl_models.dense.labels.drawn_masks import Outlines
from ssl_models.dense.labels.files import UnusableLabels
from ssl_models.dense.labels.readers import ListedImages, read_required, split_in_path

log = logging.getLogger(__name__)

_WITHOUT_OUTLINES = re.compile(r"(^|/)(captions|person_keypoints|panoptic|image_info)[^/]*$", re.IGNORECASE)
_REQUIRED_KEYS = (b'"categories"', b'"annotations"', b'"images"')
_MOST_FILES_SEARCHED = 64


def coco_files(listing: Listing) -> list[int]:
    """Return the rows of the JSON files with COCO's outlines. One with an unusual name is known by its keys."""
    paths = listing.paths
    rows = [row for row, path in enumerate(paths) if suffix(path) == "json" and not _WITHOUT_OUTLINES.search(path)]
    named = [row for row in rows if NAMED_AS_COCO.search(paths[row])]
    others = sorted(set(rows) - set(named))
    if len(others) > _MOST_FILES_SEARCHED:
        return named
    return named + [row for row in others if _has_required_keys(read_required(listing, row))]


class CocoLabels(ListedImages):
    """A `LabelReader` of COCO's JSON. The source `coco` has the objects, and `coco_stuff` the files named stuff.

    An image that several files of a source describe has the objects of them all.
    """

    kind = "COCO file"

    def __init__(self, listing: Listing, json_rows: Sequence[int], usable: Sequence[int]) -> None:
        """`json_rows` are the listing's rows of the JSON files, and `usable` those of the files that may be images."""
        if not find_spec("pycocotools"):
            raise UserError(f"{listing.location} has its labels in COCO's JSON, which needs: pip install pycocotools")
        super().__init__(listing)
        paths = listing.paths
        self._json_rows: dict[str, list[int]] = defaultdict(list)
        """The rows of each source's files."""
        for row in sorted(json_rows, key=paths.__getitem__):
            file_name = paths[row].rpartition("/")[2]
            self._json_rows["coco_stuff" if "stuff" in words(file_name) else "coco"].append(row)

        images = [usable[index] for index in image_rows([paths[row] for row in usable], self.location)]
        self._finder = _ImageFinder(paths, images)
        self._file = cache(self._parse_file)
        self._images_of_file = cache(self._find_images)
        self._masks = cache(self._collect_masks)

        main_files = self._json_rows[min(self._json_rows)]
        self._rows_by_split = self._find_splits(main_files)
        if not self._rows_by_split:
            raise UserError(f"None of the images that {self._file(main_files[0]).name} lists is in {self.location}.")
        self._refuse_renamed_images(main_files, images)

    @property
    def sources(self) -> list[str]:
        return sorted(self._json_rows)

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        store, mask_row_of = self._masks(source)
        return store, np.array([mask_row_of.get(row, MISSING) for row in self._rows_by_split[split]], np.int64)

    def class_tables(self, source: str) -> FoundTables:
        categories = [LegendEntry(value, name) for name, value in self._values_by_name(source).items() if value != 0]
        return {"categories": (LegendEntry(0, "background"), *categories)}

    def _parse_file(self, json_row: int) -> CocoFile:
        return parse_coco(read_required(self._listing, json_row), self._listing.store.name(json_row))

    def _find_images(self, json_row: int) -> list[int]:
        """Return the listing's row, or MISSING, for each image that a JSON file lists."""
        file = self._file(json_row)
        rows = []
        for image in file.images:
            matches = self._finder.find(image.name, self._listing.paths[json_row])
            if len(matches) > 1:
                raise UnusableLabels(f"{file.name} lists {image.name}, and several images have that name. Rename them.")
            rows.append(matches[0] if matches else MISSING)
        return rows

    def _find_splits(self, json_rows: Sequence[int]) -> dict[str, list[int]]:
        """Return the images of each split that has any. An image is in the split that its JSON file's path names."""
        paths = self._listing.paths
        names = [split_in_path(paths[row]) for row in json_rows]
        splits = [name or "other" for name in names] if is_split_layout(names) else [WHOLE] * len(names)
        members: dict[str, set[int]] = defaultdict(set)
        for row, split in zip(json_rows, splits, strict=True):
            members[split].update(image for image in self._images_of_file(row) if image != MISSING)
        return {split: sorted(rows, key=paths.__getitem__) for split, rows in members.items() if rows}

    def _refuse_renamed_images(self, json_rows: Sequence[int], images: Sequence[int]) -> None:
        """Refuse data in which listed images are missing while unlisted ones stand in their place.

        A part of a data set simply lacks some images, but there the names have gone wrong.
        """
        paths = self._listing.paths
        listed = {image for row in json_rows for image in self._images_of_file(row)}
        for json_row in json_rows:
            file = self._file(json_row)
            rows = self._images_of_file(json_row)
            if MISSING not in rows:
                continue
            example = file.images[rows.index(MISSING)].name
            problem = f"{rows.count(MISSING):,} image(s) that {file.name} lists are missing, such as {example}"
            folders = {_folder_of(paths[row]) for row in rows if row != MISSING}
            for image in images:
                if image not in listed and _folder_of(paths[image]) in folders:
                    raise UnusableLabels(
                        f"{problem}, while images such as {paths[image]} are not listed. Give those their listed "
                        "names, or leave them out with --exclude."
                    )
            log.info(f"{problem}. Every image beside them has its labels.")

    def _values_by_name(self, source: str) -> dict[str, int]:
        """Return the number that masks store for each category, with 0 for one that is named background.

        A category keeps its id, unless an object's id is 0 or the files number the categories differently.
        """
        pairs = sorted({pair for row in self._json_rows[source] for pair in self._file(row).categories.items()})
        is_one_to_one = len(pairs) == len({number for number, _ in pairs}) == len({name for _, name in pairs})
        values = {name: number for number, name in pairs if name.casefold().strip("_") != "background"}
        if not is_one_to_one or not all(0 < number <= MOST_VALUE for number in values.values()):
            values = {name: number for number, name in enumerate(values, 1)}
        return {name: values.get(name, 0) for _, name in pairs}

    def _collect_masks(self, source: str) -> tuple[Store, dict[int, int]]:
        """Return the store of a source's masks, and by each image's row in the listing, its mask's row."""
        descriptions: dict[int, list[tuple[CocoFile, CocoImage]]] = defaultdict(list)
        for json_row in self._json_rows[source]:
            file = self._file(json_row)
            listed = zip(self._images_of_file(json_row), file.images, strict=True)
            present = [(row, image) for row, image in listed if row != MISSING]
            _refuse_boxes(file, [image for _, image in present])
            for row, image in present:
                descriptions[row].append((file, image))

        values = self._values_by_name(source)
        first_descriptions = [of_image[0] for of_image in descriptions.values()]
        names = [f"{file.name}, image {image.name}" for file, image in first_descriptions]
        outlines = Outlines(names, (_outlines_as_json(of_image, values) for of_image in descriptions.values()))
        return CocoMasks(outlines), {image_row: mask_row for mask_row, image_row in enumerate(descriptions)}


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
            file_name = endings[-1]
            self._by_stem[file_name.rpartition(".")[0]].append(row)

    def find(self, name: str, json_path: str) -> list[int]:
        """Return the rows of the files that `name` may mean.

        Where names repeat, the rest of the path decides, then the JSON's own folder, and then its split.
        """
        folder = _folder_of(json_path)
        path = name.replace("\\", "/").casefold().removeprefix("./")
        beside_json = self._by_path.get(f"{folder.casefold()}/{path}")
        if beside_json is not None:
            return [beside_json]
        endings = _endings(path)
        rows = next((self._by_ending[ending] for ending in endings if ending in self._by_ending), None)
        if rows is None:  # The images may have been converted to another format.
            file_name = endings[-1]
            rows = self._by_stem.get(file_name.rpartition(".")[0] or file_name, [])
        if len(rows) > 1:
            rows = [row for row in rows if self._paths[row].startswith(f"{folder}/")] or rows
            rows = [row for row in rows if split_in_path(self._paths[row]) == split_in_path(json_path)] or rows
        return rows


def _has_required_keys(content: bytes) -> bool:
    return all(key in content for key in _REQUIRED_KEYS)


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _endings(path: str) -> list[str]:
    """Return the path, and what is left of it without each further folder, down to the file's name."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _refuse_boxes(file: CocoFile, images: Sequence[CocoImage]) -> None:
    boxes = [(image, annotation) for image in images for annotation in image.objects if annotation.lacks_outline]
    if boxes:
        image, annotation = boxes[0]
        raise UnusableLabels(
            f"{len(boxes):,} object(s) of {file.name} have no polygon or run lengths, such as a "
            f"{file.categories[annotation.category]} in {image.name}, and would be learned as background. "
            "Outline them, or leave their images out with --exclude."
        )


def _outlines_as_json(descriptions: Sequence[tuple[CocoFile, CocoImage]], values: Mapping[str, int]) -> str:
    """Return one image's row for `CocoMasks`, from all that the files say of it."""
    first_file, first_image = descriptions[0]
    objects = []
    for file, image in descriptions:
        if image.size != first_image.size:
            raise UnusableLabels(
                f"{first_file.name} and {file.name} give {image.name} different sizes. Leave one out with --exclude."
            )
        for annotation in image.objects:
            value = values[file.categories[annotation.category]]
            objects.append(f"[{value},{annotation.outline}]")
    height, width = first_image.size
    return f"[{height},{width},[{','.join(objects)}]]"
