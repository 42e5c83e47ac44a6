"""The YAML file that describes a YOLO data set: the names of its classes, and the images of each split."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.dense.classes.cells import class_name
from ssl_models.dense.classes.legend import MOST_CLASSES
from ssl_models.dense.classes.tables import MOST_BYTES
from ssl_models.dense.labels.files import UnusableLabels
from ssl_models.dense.labels.readers import read_required

_SPLITS = ("train", "val", "test")
_MOST_FILES_READ = 16
_KEY_OF_CLASSES = re.compile(rb"^\W*(names|nc)\W*:", re.MULTILINE)


class YoloDescription(NamedTuple):
    """A data set's YAML file."""

    path: str
    settings: Mapping[str, Any]
    """Its mapping, with all values as text."""

    def class_names(self) -> dict[int, str]:
        """Return the names by their numbers, in order. With only a count `nc`, each number is its own name."""
        names = self.settings.get("names")
        try:
            if names is None:
                count = min(int(self.settings["nc"]), MOST_CLASSES + 1)
                names = [str(number) for number in range(count)]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            by_number = {int(number): class_name(name) or str(number) for number, name in pairs}
            if isinstance(names, str) or not by_number or min(by_number) < 0:
                raise ValueError
        except (ValueError, TypeError, AttributeError):
            raise UnusableLabels(
                f"In {self.path}, names must be a list of names, or map numbers from 0 to them."
            ) from None
        return dict(sorted(by_number.items()))

    def splits(self, listing: Listing, images: Sequence[int]) -> dict[str, list[int]]:
        """Return those of the listing's rows `images` that are in each split, without the splits that have none.

        A split is given as a folder, a text file that lists images, or a list of those.
        """
        resolver = _PathResolver(listing, images)
        folder = posixpath.dirname(self.path)
        root = str(self.settings.get("path", ""))
        rows_by_split = {}
        for split in _SPLITS:
            entries = self.settings.get(split) or []
            if not isinstance(entries, list):
                entries = [entries]
            rows = {row for entry in entries for row in resolver.images_of(str(entry), folder, root)}
            if rows:
                rows_by_split[split] = sorted(rows, key=listing.paths.__getitem__)
        return rows_by_split


def find_descriptions(listing: Listing, chosen: str | None) -> list[YoloDescription]:
    """Return the YAML files nearest to the top that give classes, or only the `chosen` one. Equal ones count once."""

    def depth(path: str) -> int:
        return path.count("/")

    paths = listing.paths
    rows = [row for row, path in enumerate(paths) if suffix(path) in ("yaml", "yml") and chosen in (None, path)]
    rows.sort(key=lambda row: depth(paths[row]))
    descriptions: list[YoloDescription] = []
    for row in rows[:_MOST_FILES_READ]:
        content = read_required(listing, row)[:MOST_BYTES]
        if descriptions and depth(paths[row]) > depth(descriptions[0].path):
            break
        settings = _parse_settings(content, listing.store.name(row))
        gives_classes = "names" in settings or "nc" in settings
        if gives_classes and all(settings != other.settings for other in descriptions):
            descriptions.append(YoloDescription(paths[row], settings))
    return descriptions


def _parse_settings(content: bytes, name: str) -> dict[str, Any]:
    """Return a YAML file's mapping, with all values as text. It is empty for a file of another kind."""
    try:
        document = yaml.load(decode_text(content), yaml.BaseLoader)
    except (UnicodeError, yaml.YAMLError, RecursionError) as error:
        if _KEY_OF_CLASSES.search(content):
            reason = " ".join(str(error).split())[:200]
            raise UnusableLabels(f"{name} is not YAML in UTF-8 ({reason}).") from None
        return {}
    return document if isinstance(document, dict) else {}


class _PathResolver:
    """Finds what a YAML file's paths mean. Often they are those of another machine, or begin with a spare ../."""

    def __init__(self, listing: Listing, images: Sequence[int]) -> None:
        self._listing = listing
        self._row_of_path = {path.casefold(): row for row, path in enumerate(listing.paths)}
        self._images = set(images)
        self._images_below: dict[str, list[int]] = defaultdict(list)
        for row in images:
            parts = listing.paths[row].casefold().split("/")
            for depth in range(len(parts)):
                self._images_below["/".join(parts[:depth]) or "."].append(row)

    def images_of(self, entry: str, folder: str, root: str) -> list[int]:
        """Return the rows of the images in a folder or a list. `folder` is the YAML file's, and `root` its `path`."""
        path = self._resolve(posixpath.join(root.replace("\\", "/"), entry.replace("\\", "/")), folder)
        if path is None:
            return []
        if path in self._images_below:
            return self._images_below[path]

        content = read_required(self._listing, self._row_of_path[path])
        rows = []
        for line in decode_text(content, "surrogateescape").splitlines():
            image = self._resolve(line.strip(), posixpath.dirname(path), folder) if line.strip() else None
            if image is not None and self._row_of_path.get(image) in self._images:
                rows.append(self._row_of_path[image])
        return rows

    def _resolve(self, path: str, *folders: str) -> str | None:
        """Return the longest end of `path` that exists in one of the `folders`, in lower case."""
        parts = path.replace("\\", "/").strip("/").split("/")
        for start in range(len(parts)):
            for folder in folders:
                candidate = posixpath.normpath(posixpath.join(folder, *parts[start:])).casefold()
                if candidate in self._images_below or candidate in self._row_of_path:
                    return candidate
        return None
