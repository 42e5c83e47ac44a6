"""A set of encoded images with their labels and groups, whichever store holds their bytes."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import psutil

from ssl_models.core.current_file import set_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.stores import MemoryStore, Rows, Store, checksum

log = logging.getLogger(__name__)

UNLABELLED = -1
"""In place of a class, for an image that has no label."""
MISSING = -1
"""In place of a row, for an image that has no file of labels."""
ALONE = -1
"""In place of a group, for an image that is in none."""
LABEL_NAMES = ("label", "identity", "labels", "cls", "class", "fine_label", "target")
"""What tables usually call their column of labels, the likeliest first."""
NO_LABEL = ("-1", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None")
"""Cells that stand for no label: the -1 of `datasets`, and what pandas reads as missing."""

_NO_LABEL_IN_ANY_CASE = ("", "unlabeled", "unlabelled")
_WHOLE_NUMBER_WITH_DECIMALS = re.compile(r"^(-?\d+)[.,]0+$")
_WORDS = re.compile(r"[^\W\d]{2,}([ -][^\W\d]+)*")
"""Class names whose letter case does not matter. It does in single letters, and in codes with digits."""
_MAX_SHARE_OF_MEMORY = 0.8


@dataclass(frozen=True, kw_only=True, eq=False)
class Groups:
    """Images that belong together, as a patient's slices do. A hold-out takes all of them or none."""

    codes: Rows
    """For each image, an index into `names`, or ALONE."""
    names: Sequence[str]
    kind: str
    """What the groups are, such as "DICOM patients", for messages."""
    are_given: bool
    """Whether they come from a column or from --name-pattern. Then they are not looked for anywhere else."""


@dataclass(frozen=True, eq=False)
class Images:
    """Some rows of a store, with their labels. Methods take an `index` from 0 to `len(images) - 1`, never a row."""

    store: Store
    rows: Rows
    """Where the store has each image."""
    labels: Rows
    """For each image, an index into `classes`, or UNLABELLED."""
    classes: Sequence[str]
    folders: Sequence[str] = field(default=(), kw_only=True)
    """The names of the innermost folders that hold all the images, below the folder of their split."""
    groups: Groups | None = field(default=None, kw_only=True)

    @classmethod
    def with_class_names(
        cls, store: Store, rows: Rows, names: Sequence[str | None], declared: Collection[str] = ()
    ) -> "Images":
        """Return images whose classes are numbered in sorted order.

        Args:
            store: Holds the images.
            rows: Where it has each one.
            names: Each image's label, as its source spells it.
            declared: Labels that are classes whatever they say, such as "None".
        """
        class_of = _classes_by_label(set(names), declared)
        classes = sorted({name for name in class_of.values() if name is not None})
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        numbers[None] = UNLABELLED
        number_of = {label: numbers[name] for label, name in class_of.items()}
        labels = np.array([number_of[label] for label in names], np.int64)
        return cls(store, rows, labels, classes)

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int) -> bytes:
        """Return an image's encoded bytes, or raise `BrokenImage`."""
        set_current_file(self.name(index))
        return self.store.read(int(self.rows[index]))

    def name(self, index: int) -> str:
        """Return the name by which messages and outputs refer to an image."""
        return self.store.name(int(self.rows[index]))

    def checksum(self, index: int) -> str:
        """Return the checksum of an image's bytes, or "" if it has none or cannot be read."""
        try:
            return checksum(self.read(index))
        except BrokenImage:
            return ""

    def take(self, indices: Rows) -> Self:
        """Return the images at these indices. The classes keep their numbers."""
        groups = self.groups
        if groups is not None:
            groups = replace(groups, codes=groups.codes[indices])
        return replace(self, rows=self.rows[indices], labels=self.labels[indices], groups=groups)

    def only(self, indices: Rows) -> "Images":
        """Return the images at these indices, without the classes that none of them has."""
        subset = self.take(indices)
        classes = [self.classes[label] for label in np.unique(subset.labels) if label != UNLABELLED]
        return replace(subset, labels=subset.labels_in(classes), classes=classes)

    def labels_in(self, classes: Sequence[str]) -> Rows:
        """Return the labels as indices into another set's `classes`, with UNLABELLED for a class that it lacks."""
        numbers = {name: number for number, name in enumerate(classes)}
        if numbers.keys().isdisjoint(self.classes):
            # Images of only one class have its name among their `folders`.
            for folder in self.folders:
                if folder in numbers:
                    return np.full(len(self), numbers[folder])
        in_any_case = {name.casefold(): number for name, number in numbers.items() if _WORDS.fullmatch(name)}
        new_labels = [numbers.get(name, in_any_case.get(name.casefold(), UNLABELLED)) for name in self.classes]
        # UNLABELLED is -1, and so picks the last entry.
        return np.array([*new_labels, UNLABELLED])[self.labels]

    def names_digest(self) -> str:
        """Return a hash of all the images' names, in their order."""
        digest = hashlib.sha256()
        for index in range(len(self)):
            digest.update(os.fsencode(self.name(index)) + b"\0")
        return digest.hexdigest()

    def in_memory(self, copies: int) -> Self:
        """Return the same images, read into memory. `copies` is how many processes on this machine do the same."""
        needed_bytes = int(self.store.byte_sizes(self.rows).sum()) * copies
        total_bytes = psutil.virtual_memory().total
        if needed_bytes > total_bytes * _MAX_SHARE_OF_MEMORY:
            raise UserError(
                f"--cache-in-memory needs {needed_bytes / 2**30:.1f} GiB for {copies} process(es), and this machine "
                f"has {total_bytes / 2**30:.1f} GiB. Leave it out."
            )
        names = map(self.name, range(len(self)))
        return replace(self, store=MemoryStore(names, self.read), rows=np.arange(len(self)))


def plain_images(store: Store, rows: Rows) -> Images:
    """Return these rows of a store as images without labels."""
    return Images(store, rows, np.full(len(rows), UNLABELLED), [])


def class_name(label: object) -> str | None:
    """Return the class that a label stands for, or None for no label. Every source follows this one rule."""
    if label is None:
        return None
    text = unicodedata.normalize("NFC", str(label).strip())
    text = _WHOLE_NUMBER_WITH_DECIMALS.sub(r"\1", text)  # 3.0 is the class 3.
    if text in NO_LABEL or text.lower() in _NO_LABEL_IN_ANY_CASE:
        return None
    return text


def _classes_by_label(labels: Collection[str | None], declared: Collection[str]) -> dict[str | None, str | None]:
    """Return the class of each distinct label, or None where it stands for no label."""
    class_of = {label: label if label in declared else class_name(label) for label in labels}
    # An empty cell and a -1 surprise nobody, but a word such as "None" may have been meant as a class.
    ignored_words = sorted(label for label, name in class_of.items() if label and name is None and label[0] != "-")
    if ignored_words:
        log.info(f"Images that are labelled {' or '.join(ignored_words)} count as having no label.")
    spellings = _common_spellings({name for name in class_of.values() if name is not None and name not in declared})
    return {label: None if name is None else spellings.get(name, name) for label, name in class_of.items()}


def _common_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map words that differ only in letter case to one of them. Single letters and codes with digits are left out."""
    first_spellings: dict[str, str] = {}
    spellings = {}
    for name in sorted(names, reverse=True):
        if _WORDS.fullmatch(name):
            spellings[name] = first_spellings.setdefault(name.casefold(), name)
    return spellings
