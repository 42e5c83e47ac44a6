"""The index: the one table that every source of data becomes. It has a row for each sample."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ssl_models.data.images import ALONE, Groups, Images, Rows, Store

Texts = NDArray[np.object_]
"""A column of strings, in which an empty one stands for no value."""

LabelFiles = Callable[[str], tuple[Store, Rows]]
"""From a task's name, which may end its files' names, to their store and each sample's row in it, or MISSING."""

Splits = dict[str, Callable[[], Images]]
"""For each split, a function that opens it."""

WHOLE = ""
"""The name for everything in a source that has no splits."""


def texts(values: Iterable[str]) -> Texts:
    return np.array(list(values), dtype=object)


def numbered(values: Iterable[str]) -> tuple[Rows, list[str]]:
    """Return each value's place among the distinct ones, and those in the order in which they first occur."""
    values = list(values)
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(places.__getitem__, values), np.int64, len(values)), list(places)


@dataclass(frozen=True, kw_only=True, eq=False)
class Index:
    """A column is None where the source does not give it. `layout.with_folders` fills those in from the paths."""

    location: str
    store: Store
    rows: Rows
    """Where the store has each sample's image."""
    paths: Texts
    """As the source knows them, without its own place."""
    labels: Texts | None = None
    splits: Texts | None = None
    groups: Texts | None = None
    label_files: Mapping[str, LabelFiles] = field(default_factory=dict)
    """For dense tasks, by the name of their folder or column."""
    declared_classes: Collection[str] = ()
    """Labels that are classes whatever they say, such as "None"."""
    group_kind: str = "groups"
    """What the groups are, for messages."""
    groups_are_given: bool = True
    """False where they were only taken from the folders."""
    folders: Sequence[str] = ()
    """See `Images.folders`."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Rows) -> "Index":
        def part(column: Texts | None) -> Texts | None:
            return None if column is None else column[indices]

        return replace(
            self,
            rows=self.rows[indices],
            paths=self.paths[indices],
            labels=part(self.labels),
            splits=part(self.splits),
            groups=part(self.groups),
            label_files={name: partial(_take_files, files, indices) for name, files in self.label_files.items()},
        )

    def sorted_by_path(self) -> "Index":
        paths = self.paths.tolist()
        return self.take(np.array(sorted(range(len(paths)), key=paths.__getitem__), np.int64))

    def images(self) -> Images:
        labels = [""] * len(self) if self.labels is None else self.labels.tolist()
        images = Images.with_class_names(self.store, self.rows, labels, self.declared_classes)
        return replace(images, groups=self._numbered_groups(), folders=self.folders)

    def _numbered_groups(self) -> Groups | None:
        if self.groups is None:
            return None
        codes, spellings = numbered(self.groups.tolist())
        # To take two spellings for one group can only keep more images together.
        merged, _ = numbered(unicodedata.normalize("NFC", name).casefold() for name in spellings)
        names = [spellings[first] for first in np.unique(merged, return_index=True)[1].tolist()]
        codes = merged[codes]
        if "" in names:
            codes[codes == names.index("")] = ALONE
        return Groups(codes=codes, names=names, kind=self.group_kind, are_given=self.groups_are_given)


def _take_files(files: LabelFiles, indices: Rows, task: str) -> tuple[Store, Rows]:
    store, rows = files(task)
    return store, rows[indices]
