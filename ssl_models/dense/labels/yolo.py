"""Ultralytics' YOLO format for segmentation as a `LabelReader`.

The label of images/a.jpg is labels/a.txt. Each line is an object: its class, and then the x and y of each corner as
shares of the image's width and height. An image with an empty file, or with none, shows only background.
"""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image, ImageDraw

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.formats.rasters import as_npy
from ssl_models.data.images import Images, Rows, Store, plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.sources.split_names import is_split_layout
from ssl_models.dense.classes.legend import MOST_CLASSES, LegendEntry
from ssl_models.dense.classes.rows import class_name
from ssl_models.dense.classes.tables import MOST_BYTES, FoundTables
from ssl_models.dense.labels.coco import content_of, split_in_path
from ssl_models.dense.labels.drawn_masks import DrawnMasks, Outlines, mask_type
from ssl_models.dense.labels.files import UnusableLabels

log = logging.getLogger(__name__)

SOURCE = "labels"
_SPLITS = ("train", "val", "test")
_LISTS_OF_NAMES = ("classes.txt", "obj.names")
_MOST_DESCRIPTIONS = 16
_OVERSHOOT = 0.01
"""How far a corner may lie outside the image, as a share of its side."""
_NUMBERS_OF_A_BOX = 4


class _Description(NamedTuple):
    """A data set's YAML file."""

    path: str
    settings: Mapping[str, Any]


class _Polygon(NamedTuple):
    number: int
    """Of its class."""
    corners: np.ndarray
    """(N, 2) x and y, from 0 to 1."""


class _OnlyABox(ValueError):
    """The line is one of a data set for detection."""


def find_yolo(listing: Listing, chosen: str | None = None) -> "YoloLabels | None":
    """Return None unless text files label the images. `chosen` is the path of the YAML file that the user gave."""
    texts = {path.casefold(): row for row, path in enumerate(listing.paths) if suffix(path) == "txt"}
    if not texts:
        return None
    descriptions = _descriptions(listing, chosen)
    images = [row for row, path in enumerate(listing.paths) if suffix(path) in SUFFIXES]
    # Without a YAML file, a text beside an image may be its caption.
    places = {row: _label_path(listing.paths[row], may_lie_beside=bool(descriptions)) for row in images}
    labels = {row: texts[place] for row, place in places.items() if place in texts}
    if not labels:
        return None
    if len(descriptions) > 1:
        raise UnusableLabels(
            f"{listing.location} has several descriptions of a data set. Give one as --data: "
            f"{', '.join(description.path for description in descriptions)}."
        )
    candidates = [row for row in images if places[row] is not None]
    return YoloLabels(listing, candidates, labels, descriptions[0] if descriptions else None)


def _label_path(image: str, may_lie_beside: bool) -> str | None:
    """Return it in lower case. The last folder named images is replaced by labels."""
    stem = f"/{image.casefold().rpartition('.')[0]}"
    before, found, after = stem.rpartition("/images/")
    if found:
        return f"{before}/labels/{after}.txt"[1:]
    return f"{stem[1:]}.txt" if may_lie_beside else None


def _descriptions(listing: Listing, chosen: str | None) -> list[_Description]:
    """Return the YAML files nearest to the top that have classes and splits. Equal ones count once."""
    rows = [row for row, path in enumerate(listing.paths) if suffix(path) in ("yaml", "yml") and chosen in (None, path)]
    found: list[_Description] = []
    for row in sorted(rows, key=lambda row: listing.paths[row].count("/"))[:_MOST_DESCRIPTIONS]:
        path = listing.paths[row]
        content = content_of(listing, row)[:MOST_BYTES]
        if found and path.count("/") > found[0].path.count("/"):
            break
        settings = _settings(content, listing.store.name(row))
        is_description = not settings.keys().isdisjoint(("names", "nc"))
        if is_description and all(settings != other.settings for other in found):
            found.append(_Description(path, settings))
    return found


def _settings(content: bytes, name: str) -> dict[str, Any]:
    """Return a YAML file's mapping, with all values as text. It is empty for a file of another kind."""
    try:
        document = yaml.load(decode_text(content), yaml.BaseLoader)
    except (UnicodeError, yaml.YAMLError, RecursionError) as error:
        if re.search(rb"^\W*(names|nc)\W*:", content, re.MULTILINE):
            raise UnusableLabels(f"{name} is not YAML in UTF-8 ({' '.join(str(error).split())[:200]}).") from None
        return {}
    return document if isinstance(document, dict) else {}


class YoloLabels:
    """Its one source has the background as class 0, and each of YOLO's classes under its number plus 1."""

    kind = "YOLO folder"
    has_groups = False
    sources = (SOURCE,)

    def __init__(
        self, listing: Listing, images: Sequence[int], labels: Mapping[int, int], description: _Description | None
    ) -> None:
        """`images` are rows of the listing, and `labels` has the row of each one's text file, if it has one."""
        self.location = listing.location
        self._listing = listing
        self._labels = labels
        self._description = description
        self._all_images = sorted(images, key=listing.paths.__getitem__)
        self._members = self._labelled_splits(self._described_splits() or self._splits_by_folders())
        self.splits = list(self._members)

    def _splits_by_folders(self) -> dict[str, list[int]]:
        members = defaultdict(list)
        for row in self._all_images:
            members[split_in_path(posixpath.dirname(self._listing.paths[row]))].append(row)
        if not is_split_layout(members):
            return {WHOLE: self._all_images}
        return {name or "other": rows for name, rows in members.items()}

    def _described_splits(self) -> dict[str, list[int]]:
        """Each split of the YAML file is a folder, a text file that lists images, or a list of those."""
        if self._description is None or not self._description.settings.get("train"):
            return {}
        path, settings = self._description
        places = _Places(self._listing, self._all_images)
        members = {}
        for split in _SPLITS:
            entries = settings.get(split) or []
            rows: set[int] = set()
            for entry in entries if isinstance(entries, list) else [entries]:
                rows.update(places.images_of(str(entry), posixpath.dirname(path), str(settings.get("path", ""))))
            if rows:
                members[split] = sorted(rows, key=self._listing.paths.__getitem__)
        if "train" not in members:
            raise UnusableLabels(f"{path} gives train as {settings['train']}, where {self.location} has no images.")
        if "val" not in members and is_split_layout(self._splits_by_folders().keys() - {"test"}):
            raise UnusableLabels(f"{path} gives val as {settings.get('val')}, where {self.location} has no images.")
        # Small data sets name the training images as their other splits too.
        return {name: rows for name, rows in members.items() if name == "train" or rows != members["train"]}

    def _labelled_splits(self, members: Mapping[str, list[int]]) -> dict[str, list[int]]:
        """A split without any text file was published without its labels, and does not show only background."""
        labelled = {name: rows for name, rows in members.items() if any(row in self._labels for row in rows)}
        bare = sorted(members.keys() - labelled.keys())
        if "train" in bare or not labelled:
            raise UnusableLabels(f"No training image of {self.location} has a text file in labels/.")
        if bare:
            log.info(f"Splits of {self.location} without labels, which are left out: {', '.join(bare)}.")
        return labelled

    def why_absent(self, source: str) -> None:
        return None

    def images(self, split: str) -> Images:
        return plain_images(self._listing.store, np.array(self._members[split], np.int64))

    def paths(self, split: str) -> list[str]:
        return [self._listing.paths[row] for row in self._members[split]]

    def groups(self, split: str) -> list[str]:
        return []

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        return self._masks, self._image_rows.searchsorted(self._members[split])

    def class_tables(self, source: str) -> FoundTables:
        _, highest = self._texts
        names = self._names or {number: str(number) for number in range(highest + 1)}
        return {
            "names": (LegendEntry(0, "background"), *(LegendEntry(number + 1, name) for number, name in names.items()))
        }

    @cached_property
    def _image_rows(self) -> Rows:
        """Those of all splits, in the order of their masks."""
        return np.unique(np.concatenate(list(self._members.values())))

    @cached_property
    def _masks(self) -> Store:
        outlines, _ = self._texts
        return _YoloMasks(outlines, plain_images(self._listing.store, self._image_rows))

    @cached_property
    def _names(self) -> dict[int, str]:
        """By their numbers. It is empty where the data has none."""
        if self._description is not None:
            return _described_names(self._description)
        for row, path in enumerate(self._listing.paths):
            if posixpath.basename(path).casefold() in _LISTS_OF_NAMES:
                return dict(enumerate(map(class_name, self._text(row).strip().splitlines())))
        return {}

    def _text(self, row: int) -> str:
        try:
            return decode_text(content_of(self._listing, row))
        except UnicodeError:
            raise UnusableLabels(f"{self._listing.store.name(row)} is not UTF-8 text.") from None

    @cached_property
    def _texts(self) -> tuple[Outlines, int]:
        """The checked text of every image, and the highest class that occurs."""
        if self._description is not None and "kpt_shape" in self._description.settings:
            raise UserError(f"{self._description.path} describes keypoints. Dense tasks need polygons.")
        store = self._listing.store
        names, texts, boxes = [], [], []
        highest = -1
        for image in self._image_rows.tolist():
            row = self._labels.get(image)
            names.append(f"{store.name(image)}, which has no text file" if row is None else store.name(row))
            texts.append("" if row is None else self._text(row))
            for number, line in enumerate(texts[-1].splitlines(), 1):
                try:
                    highest = max(highest, self._checked_class(line))
                except _OnlyABox:
                    boxes.append(f"{names[-1]}, line {number}")
                except ValueError as error:
                    raise UnusableLabels(f"{names[-1]}, line {number}, is no YOLO polygon: {error}.") from None
        if boxes and highest < 0:
            raise UserError(f"{self.location} has only boxes. Dense tasks need polygons; export it as segmentation.")
        if boxes:
            raise UnusableLabels(
                f"{len(boxes):,} object(s) have a box and no polygon, such as that of {boxes[0]}, and would be learned "
                "as background. Outline them, or leave their images out with --exclude."
            )
        self._refuse_renamed_labels()
        return Outlines(names, texts), highest

    def _checked_class(self, line: str) -> int:
        """Return the class of a line's object, or -1 for an empty line."""
        if not line.strip():
            return -1
        number = _polygon(line).number
        if self._names and number not in self._names:
            raise ValueError(f"its class is {number}, and the data names only {len(self._names)} classes")
        return number

    def _refuse_renamed_labels(self) -> None:
        """An image whose text file has another name would pass for background."""
        paths = self._listing.paths
        bare = [row for row in self._image_rows.tolist() if row not in self._labels]
        by_folder = {posixpath.dirname(_label_path(paths[row], may_lie_beside=True) or ""): row for row in bare}
        used = set(self._labels.values())
        for row, path in enumerate(paths):
            image = by_folder.get(posixpath.dirname(path.casefold()))
            if image is not None and suffix(path) == "txt" and row not in used and _holds_polygons(self._text(row)):
                raise UnusableLabels(
                    f"{self._listing.store.name(row)} is named like no image, while {paths[image]} has no text file "
                    "and would be learned as background. Rename such labels, or leave them out with --exclude."
                )


def _described_names(description: _Description) -> dict[int, str]:
    path, settings = description
    names = settings.get("names")
    try:
        if names is None:
            names = [str(number) for number in range(min(int(settings["nc"]), MOST_CLASSES + 1))]
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        found = {int(number): class_name(name) or str(number) for number, name in pairs}
        if isinstance(names, str) or not found or min(found) < 0:
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        raise UnusableLabels(f"In {path}, names must be a list of names, or map numbers from 0 to them.") from None
    return dict(sorted(found.items()))


class _Places:
    """Finds what a YAML file's paths mean. Often they are those of another machine, or begin with a spare ../."""

    def __init__(self, listing: Listing, images: Sequence[int]) -> None:
        self._listing = listing
        self._rows = {path.casefold(): row for row, path in enumerate(listing.paths)}
        self._images = set(images)
        self._below: dict[str, list[int]] = defaultdict(list)
        for row in images:
            parts = listing.paths[row].casefold().split("/")
            for depth in range(len(parts)):
                self._below["/".join(parts[:depth]) or "."].append(row)

    def images_of(self, entry: str, folder: str, root: str) -> list[int]:
        """`folder` is that of the YAML file, and `root` its `path`."""
        place = self._find(posixpath.join(root.replace("\\", "/"), entry.replace("\\", "/")), folder)
        if place is None or place in self._below:
            return self._below.get(place or "", [])
        lines = decode_text(content_of(self._listing, self._rows[place]), "surrogateescape").splitlines()
        listed = (self._find(line.strip(), posixpath.dirname(place), folder) for line in lines if line.strip())
        return [self._rows[path] for path in listed if path is not None and self._rows.get(path) in self._images]

    def _find(self, path: str, *folders: str) -> str | None:
        """Return the longest end of `path` that exists in one of the `folders`, in lower case."""
        parts = path.replace("\\", "/").strip("/").split("/")
        for start in range(len(parts)):
            for folder in folders:
                place = posixpath.normpath(posixpath.join(folder, *parts[start:])).casefold()
                if place in self._below or place in self._rows:
                    return place
        return None


def _holds_polygons(text: str) -> bool:
    with suppress(ValueError):
        _polygon(text.strip().partition("\n")[0])
        return True
    return False


def _polygon(line: str) -> _Polygon:
    """Raises a ValueError that says what is wrong with the line."""
    try:
        number, *coordinates = map(float, line.split())
    except ValueError:
        raise ValueError("it must hold only numbers, with spaces between them") from None
    if not number.is_integer() or not 0 <= number < MOST_CLASSES:
        raise ValueError(f"it begins with {number:g}, and a class is a whole number from 0 to {MOST_CLASSES - 1}")
    if len(coordinates) == _NUMBERS_OF_A_BOX:
        raise _OnlyABox
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(f"{len(coordinates)} numbers follow its class, and not an x and y for three or more corners")
    corners = np.array(coordinates).reshape(-1, 2)
    if not -_OVERSHOOT <= corners.min() <= corners.max() <= 1 + _OVERSHOOT:
        raise ValueError("its corners must be shares of the image's width and height, from 0 to 1")
    return _Polygon(int(number), corners)


class _YoloMasks(DrawnMasks):
    """The outlines of an image are its text file."""

    def __init__(self, outlines: Outlines, images: Images) -> None:
        super().__init__(outlines)
        self._images = images

    def read(self, row: int) -> bytes:
        """As in Ultralytics, a corner is the pixel that it lies in, and a polygon includes its border."""
        height, width = Scene(self._images, row).shape
        polygons = [_polygon(line) for line in self.outlines.read(row).decode().splitlines() if line.strip()]
        dtype = mask_type(height, width, max((polygon.number + 1 for polygon in polygons), default=0))
        mask = np.zeros((height, width), dtype)
        for number, corners in sorted(polygons, key=_area, reverse=True):
            _fill(mask, (corners * (width, height)).astype(np.int64), number + 1)
        return as_npy(mask)


def _area(polygon: _Polygon) -> float:
    x, y = polygon.corners.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _fill(mask: np.ndarray, corners: np.ndarray, value: int) -> None:
    """Draw within the polygon's box alone, so that a small object costs little."""
    left, top = corners.min(axis=0).clip(min=0)
    right, bottom = corners.max(axis=0).clip(min=0) + 1
    window = mask[top:bottom, left:right]
    if window.size:
        inside = Image.new("1", window.shape[::-1])
        ImageDraw.Draw(inside).polygon((corners - (left, top)).ravel().tolist(), fill=1)
        np.putmask(window, np.asarray(inside), value)
