"""Ultralytics' YOLO format for segmentation as a `LabelReader`.

The label of images/a.jpg is labels/a.txt. An image with an empty text file, or with none, shows only background.
"""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.images import plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.split_names import is_split_layout
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.classes.cells import class_name
from ssl_models.dense.classes.legend import LegendEntry
from ssl_models.dense.classes.tables import FoundTables
from ssl_models.dense.labels.drawn_masks import Outlines
from ssl_models.dense.labels.files import UnusableLabels
from ssl_models.dense.labels.readers import ListedImages, read_required, split_in_path
from ssl_models.dense.labels.yolo_description import YoloDescription, find_descriptions
from ssl_models.dense.labels.yolo_masks import OnlyABox, YoloMasks, begins_with_polygon, parse_polygon

log = logging.getLogger(__name__)

_LISTS_OF_NAMES = ("classes.txt", "obj.names")
_NO_CLASS = -1


class _CheckedTexts(NamedTuple):
    """The text files of all images, once every line has proved to be a polygon."""

    outlines: Outlines
    highest_class: int


def find_yolo(listing: Listing, chosen: str | None = None) -> "YoloLabels | None":
    """Return a reader if text files label the images. `chosen` is the path of the YAML file that the user gave."""
    text_rows = {path.casefold(): row for row, path in enumerate(listing.paths) if suffix(path) == "txt"}
    if not text_rows:
        return None
    descriptions = find_descriptions(listing, chosen)
    may_lie_beside = bool(descriptions)  # Without a YAML file, a text beside an image may be its caption.
    label_paths = {
        row: label_path
        for row, path in enumerate(listing.paths)
        if suffix(path) in SUFFIXES and (label_path := _label_path(path, may_lie_beside))
    }
    label_rows = {row: text_rows[path] for row, path in label_paths.items() if path in text_rows}
    if not label_rows:
        return None
    if len(descriptions) > 1:
        raise UnusableLabels(
            f"{listing.location} has several descriptions of a data set. Give one as --data: "
            f"{', '.join(description.path for description in descriptions)}."
        )
    return YoloLabels(listing, list(label_paths), label_rows, descriptions[0] if descriptions else None)


class YoloLabels(ListedImages):
    """A `LabelReader` whose one source has the background as 0, and each of YOLO's classes as its number plus 1."""

    kind = "YOLO folder"
    sources = ("labels",)

    def __init__(
        self,
        listing: Listing,
        images: Sequence[int],
        label_rows: Mapping[int, int],
        description: YoloDescription | None,
    ) -> None:
        """`images` are rows of the listing, and `label_rows` has the row of each one's text file, if it has one."""
        super().__init__(listing)
        self._label_rows = label_rows
        self._description = description
        self._all_images = sorted(images, key=listing.paths.__getitem__)
        self._rows_by_split = self._labelled_splits(self._described_splits() or self._splits_by_folders())

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        return self._masks, self._image_rows.searchsorted(self._rows_by_split[split])

    def class_tables(self, source: str) -> FoundTables:
        highest_class = self._texts.highest_class
        names = self._class_names or {number: str(number) for number in range(highest_class + 1)}
        classes = [LegendEntry(number + 1, name) for number, name in names.items()]
        return {"names": (LegendEntry(0, "background"), *classes)}

    def _splits_by_folders(self) -> dict[str, list[int]]:
        rows_by_split = defaultdict(list)
        for row in self._all_images:
            folder = posixpath.dirname(self._listing.paths[row])
            rows_by_split[split_in_path(folder)].append(row)
        if not is_split_layout(rows_by_split):
            return {WHOLE: self._all_images}
        return {split or "other": rows for split, rows in rows_by_split.items()}

    def _described_splits(self) -> dict[str, list[int]]:
        """Return the splits that the YAML file gives, or none if it gives no training images."""
        if self._description is None or not self._description.settings.get("train"):
            return {}
        path, settings = self._description
        splits = self._description.splits(self._listing, self._all_images)
        if "train" not in splits:
            raise UnusableLabels(f"{path} gives train as {settings['train']}, where {self.location} has no images.")
        if "val" not in splits and is_split_layout(self._splits_by_folders().keys() - {"test"}):
            raise UnusableLabels(f"{path} gives val as {settings.get('val')}, where {self.location} has no images.")
        # Small data sets name the training images as their other splits too.
        return {split: rows for split, rows in splits.items() if split == "train" or rows != splits["train"]}

    def _labelled_splits(self, splits: Mapping[str, list[int]]) -> dict[str, list[int]]:
        """Leave out a split without any text file: it was published without labels, and is not all background."""
        labelled = {split: rows for split, rows in splits.items() if any(row in self._label_rows for row in rows)}
        unlabelled = sorted(splits.keys() - labelled.keys())
        if "train" in unlabelled or not labelled:
            raise UnusableLabels(f"No training image of {self.location} has a text file in labels/.")
        if unlabelled:
            log.info(f"Splits of {self.location} without labels, which are left out: {', '.join(unlabelled)}.")
        return labelled

    @cached_property
    def _image_rows(self) -> Rows:
        """The listing's rows of the images of all splits, sorted, which is the order of their masks."""
        return np.unique(np.concatenate(list(self._rows_by_split.values())))

    @cached_property
    def _masks(self) -> Store:
        return YoloMasks(self._texts.outlines, plain_images(self._listing.store, self._image_rows))

    @cached_property
    def _class_names(self) -> dict[int, str]:
        """The names by their numbers, from the YAML file or a list. It is empty where the data has neither."""
        if self._description is not None:
            return self._description.class_names()
        for row, path in enumerate(self._listing.paths):
            if posixpath.basename(path).casefold() in _LISTS_OF_NAMES:
                lines = self._read_text(row).strip().splitlines()
                return {number: class_name(line) for number, line in enumerate(lines)}
        return {}

    @cached_property
    def _texts(self) -> _CheckedTexts:
        if self._description is not None and "kpt_shape" in self._description.settings:
            raise UserError(f"{self._description.path} describes keypoints. Dense tasks need polygons.")
        names = []
        texts = []
        lines_with_boxes = []
        highest_class = _NO_CLASS
        for image_row in self._image_rows.tolist():
            name, text = self._label_of(image_row)
            names.append(name)
            texts.append(text)
            for line_number, line in enumerate(text.splitlines(), 1):
                try:
                    highest_class = max(highest_class, self._checked_class(line))
                except OnlyABox:
                    lines_with_boxes.append(f"{name}, line {line_number}")
                except ValueError as error:
                    raise UnusableLabels(f"{name}, line {line_number}, is no YOLO polygon: {error}.") from None

        if lines_with_boxes and highest_class == _NO_CLASS:
            raise UserError(f"{self.location} has only boxes. Dense tasks need polygons; export it as segmentation.")
        if lines_with_boxes:
            raise UnusableLabels(
                f"{len(lines_with_boxes):,} object(s) have a box and no polygon, such as that of "
                f"{lines_with_boxes[0]}, and would be learned as background. Outline them, or leave their images out "
                "with --exclude."
            )
        self._refuse_renamed_labels()
        return _CheckedTexts(Outlines(names, texts), highest_class)

    def _label_of(self, image_row: int) -> tuple[str, str]:
        """Return the name of an image's label, for messages, and its text."""
        store = self._listing.store
        row = self._label_rows.get(image_row)
        if row is None:
            return f"{store.name(image_row)}, which has no text file", ""
        return store.name(row), self._read_text(row)

    def _read_text(self, row: int) -> str:
        try:
            return decode_text(read_required(self._listing, row))
        except UnicodeError:
            raise UnusableLabels(f"{self._listing.store.name(row)} is not UTF-8 text.") from None

    def _checked_class(self, line: str) -> int:
        """Return the class of a line's object, or _NO_CLASS for an empty line. A wrong line raises a ValueError."""
        if not line.strip():
            return _NO_CLASS
        number = parse_polygon(line).class_number
        if self._class_names and number not in self._class_names:
            raise ValueError(f"its class is {number}, and the data names only {len(self._class_names)} classes")
        return number

    def _refuse_renamed_labels(self) -> None:
        """Refuse a text file of polygons that no image has, where an image without one would pass for background."""
        paths = self._listing.paths
        unlabelled_by_label_folder = {
            posixpath.dirname(_label_path(paths[row], may_lie_beside=True) or ""): row
            for row in self._image_rows.tolist()
            if row not in self._label_rows
        }
        used_rows = set(self._label_rows.values())
        for row, path in enumerate(paths):
            image = unlabelled_by_label_folder.get(posixpath.dirname(path.casefold()))
            if image is None or suffix(path) != "txt" or row in used_rows:
                continue
            if begins_with_polygon(self._read_text(row)):
                raise UnusableLabels(
                    f"{self._listing.store.name(row)} is named like no image, while {paths[image]} has no text file "
                    "and would be learned as background. Rename such labels, or leave them out with --exclude."
                )


def _label_path(image_path: str, may_lie_beside: bool) -> str | None:
    """Return where an image's text file would be, in lower case: the last folder named images becomes labels."""
    stem = image_path.casefold().rpartition(".")[0]
    before, images_folder, after = f"/{stem}".rpartition("/images/")
    if images_folder:
        return f"{before}/labels/{after}.txt".removeprefix("/")
    return f"{stem}.txt" if may_lie_beside else None
