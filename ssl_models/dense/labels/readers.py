"""What a reader of one layout of dense labels offers, and the parts that the readers of outlines share."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images, plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing
from ssl_models.data.sources.split_names import is_split_name
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.classes.tables import FoundTables

_WORD_WITH_YEAR = re.compile(r"[a-z]+(?:\d{4}(?!\d))?")


class LabelReader(Protocol):
    """Reads one layout of images with dense labels. `open_labelled` makes an index of what it gives.

    A source is one kind of labels in the data: a folder, a file ending or a column.
    """

    kind: str
    """What holds one source, for messages: "folder", "column", "COCO file" or "YOLO folder"."""
    location: object
    has_groups: bool

    @property
    def sources(self) -> Sequence[str]:
        """The names of its sources, in lower case."""

    @property
    def splits(self) -> Collection[str]:
        """The names of its splits."""

    def why_absent(self, source: str) -> str | None:
        """Return why a folder that is there is not among the `sources`, or None if there is no such folder."""

    def images(self, split: str) -> Images:
        """Return the images of a split."""

    def paths(self, split: str) -> Sequence[str]:
        """Return the path of each image of a split, below the data's location."""

    def groups(self, split: str) -> Sequence[str]:
        """Return the group of each image of a split, if the reader `has_groups`."""

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        """Return a store, and the row there of each image's label, or MISSING. `task` may end a label's name."""

    def class_tables(self, source: str) -> FoundTables:
        """Return the tables of classes that come with the data, by their names."""


class ListedImages:
    """The images' half of a `LabelReader` whose splits are rows of a listing, as COCO's and YOLO's are."""

    has_groups = False

    def __init__(self, listing: Listing) -> None:
        self.location: object = listing.location
        self._listing = listing
        self._rows_by_split: Mapping[str, list[int]] = {}
        """The listing's rows of each split's images, which a subclass finds."""

    @property
    def splits(self) -> list[str]:
        return list(self._rows_by_split)

    def why_absent(self, source: str) -> None:
        return None

    def images(self, split: str) -> Images:
        return plain_images(self._listing.store, np.array(self._rows_by_split[split], np.int64))

    def paths(self, split: str) -> list[str]:
        return [self._listing.paths[row] for row in self._rows_by_split[split]]

    def groups(self, split: str) -> list[str]:
        return []


def read_required(listing: Listing, row: int) -> bytes:
    """Read a file that the data cannot do without, so that a failure is the user's to fix."""
    try:
        return listing.store.read(row)
    except BrokenImage as error:
        raise UserError(f"{listing.store.name(row)} cannot be read: {error}.") from None


def split_in_path(path: str) -> str:
    """Return the last word of a path that names a split, with any year as in train2017, or else WHOLE."""
    words = _WORD_WITH_YEAR.findall(path.lower())
    return next(filter(is_split_name, reversed(words)), WHOLE)
