"""The index: the one table that every source of data becomes. It has a row for each sample."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ssl_models.data.images import ALONE, Groups, Images
from ssl_models.data.stores import Rows, Store

Texts = NDArray[np.object_]
"""A column of strings, in which an empty one stands for no value."""

LabelFiles = Callable[[str], tuple[Store, Rows]]
"""From a task's name, which may end its files' names, to their store and each sample's row in it, or MISSING."""

Splits = dict[str, Callable[[], Images]]
"""For each split, a function that opens it."""

WHOLE = ""
"""The name for everything in a source that has no splits."""


def texts(values: Iterable[str]) -> Texts:
    """Return strings as a column of an index."""
    return np.array(list(values), dtype=object)


def numbered(values: Iterable[str]) -> tuple[Rows, list[str]]:
    """Return a code for each value, and the distinct values that the codes index, in the order of first occurrence."""
    values = list(values)
    code_of = {value: code for code, value in enumerate(dict.fromkeys(values))}
    codes = np.fromiter(map(code_of.__getitem__, values), np.int64, len(values))
    return codes, list(code_of)


@dataclass(frozen=True, kw_only=True, eq=False)
class Index:
    """The samples of a source: where each image is stored, and its path, label, split and group.

    A column is None where the source does not give it. `sources.layout` fills those in from the paths.
    """

    location: str
    """The name of the source, for messages."""
    store: Store
    rows: Rows
    """Where the store has each sample's image."""
    paths: Texts
    """Each sample's path within the source."""
    labels: Texts | None = None
    splits: Texts | None = None
    groups: Texts | None = None
    """Samples of one group, such as a patient's slices, stay on one side of a hold-out."""
    label_files: Mapping[str, LabelFiles] = field(default_factory=dict)
    """The labels for dense tasks, by the name of their folder or column."""
    declared_classes: Collection[str] = ()
    """Labels that are classes whatever they say, such as "None"."""
    group_kind: str = "groups"
    """What the groups are, for messages."""
    groups_are_given: bool = True
    """False where the groups were only taken from the folders."""
    folders: Sequence[str] = ()
    """The names of the innermost folders that hold all samples. See `Images.folders`."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Rows) -> "Index":
        """Return the index of these samples, in this order."""

        def take_cells(column: Texts | None) -> Texts | None:
            return None if column is None else column[indices]

        return replace(
            self,
            rows=self.rows[indices],
            paths=self.paths[indices],
            labels=take_cells(self.labels),
            splits=take_cells(self.splits),
            groups=take_cells(self.groups),
            label_files={name: partial(_take_files, files, indices) for name, files in self.label_files.items()},
        )

    def sorted_by_path(self) -> "Index":
        """Return the same samples in the order of their paths."""
        paths = self.paths.tolist()
        order = sorted(range(len(paths)), key=paths.__getitem__)
        return self.take(np.array(order, np.int64))

    def images(self) -> Images:
        """Return the samples as `Images`, in which labels and groups are numbers."""
        labels = [""] * len(self) if self.labels is None else self.labels.tolist()
        images = Images.with_class_names(self.store, self.rows, labels, self.declared_classes)
        return replace(images, groups=self._numbered_groups(), folders=self.folders)

    def _numbered_groups(self) -> Groups | None:
        """Number the groups. Names that differ only in letter case or in how accents are encoded are one group."""
        if self.groups is None:
            return None
        spelling_of_sample, spellings = numbered(self.groups.tolist())
        # To take two spellings for one group can only keep more images together.
        group_of_spelling, _ = numbered(unicodedata.normalize("NFC", name).casefold() for name in spellings)
        _, first_spellings = np.unique(group_of_spelling, return_index=True)
        names = [spellings[spelling] for spelling in first_spellings.tolist()]
        codes = group_of_spelling[spelling_of_sample]
        if "" in names:
            codes[codes == names.index("")] = ALONE
        return Groups(codes=codes, names=names, kind=self.group_kind, are_given=self.groups_are_given)


def _take_files(files: LabelFiles, indices: Rows, task: str) -> tuple[Store, Rows]:
    store, rows = files(task)
    return store, rows[indices]
