"""A set of encoded images with random access, whatever holds their bytes."""

import hashlib
import logging
import os
import re
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import psutil
from numpy.typing import NDArray

from ssl_models.core.current_file import set_current_file
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.pixels.levels import Decoded, decode_as

log = logging.getLogger(__name__)

Rows = NDArray[np.int64]
UNLABELLED = -1
MISSING = -1
"""In place of a row, for an image that has no file of labels."""
ALONE = -1
"""In place of a group, for an image that is in none."""
LABEL_NAMES = ("label", "identity", "labels", "cls", "class", "fine_label", "target")
"""What tables usually call their column of labels, the likeliest first."""
NO_LABEL = ("-1", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None")
"""Beside an empty cell and the word unlabelled: `datasets`' -1, and what pandas reads as missing."""
_WORDS = re.compile(r"[^\W\d]{2,}([ -][^\W\d]+)*")


def class_name(label: object) -> str | None:
    """The one rule for every source. None stands for no label, and 3.0 is the class 3."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", "" if label is None else unicodedata.normalize("NFC", str(label).strip()))
    return None if text in NO_LABEL or text.lower() in ("", "unlabeled", "unlabelled") else text


class PackedBytes:
    """Reading a Python list changes reference counts, so each forked worker would end up with its own copy of it."""

    def __init__(self, items: Iterable[bytes]) -> None:
        self._content, self._ends = bytearray(), array("q", [0])
        for item in items:
            self._content += item
            self._ends.append(len(self._content))

    @classmethod
    def of_paths(cls, paths: Sequence[str]) -> "PackedBytes":
        """As from each path's bytes, but in one pass. No path holds a NUL."""
        packed = cls(())
        joined = os.fsencode("\0".join([*paths, ""]))
        ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0)
        packed._content += joined.replace(b"\0", b"")
        packed._ends.frombytes((ends - np.arange(len(ends))).astype(np.int64).tobytes())
        return packed

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(memoryview(self._content)[self._ends[index] : self._ends[index + 1]])


class Store(Protocol):
    """Files by row number. It must survive a fork, and hold no Python object for each row."""

    def read(self, row: int) -> bytes:
        """Raises `BrokenImage`."""

    def name(self, row: int) -> str: ...

    def byte_sizes(self, rows: Rows) -> Rows: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Groups:
    """Images that belong together, as a patient's slices do. A hold-out takes all of them or none."""

    codes: Rows
    """For each image, an index into `names`, or ALONE."""
    names: Sequence[str]
    kind: str
    """What they are, for messages."""
    are_given: bool
    """Whether a column or --name-pattern says so. Then they are not looked for anywhere else."""


def _one_spelling(names: Iterable[str]) -> dict[str, str]:
    """Map words that differ only in letter case to one of them. Single letters and codes with digits stay apart."""
    first: dict[str, str] = {}
    return {
        name: first.setdefault(name.casefold(), name) if _WORDS.fullmatch(name) else name
        for name in sorted(names, reverse=True)
    }


@dataclass(frozen=True, eq=False)
class Images:
    """Some rows of a store, with their labels."""

    store: Store
    rows: Rows
    labels: Rows
    """Indices into `classes`, or UNLABELLED."""
    classes: Sequence[str]
    folders: Sequence[str] = field(default=(), kw_only=True)
    """The names of the innermost folders that hold them all, below that of their split."""
    values: ValueMap | None = field(default=None, kw_only=True)
    """How they are decoded. None reads them as 8-bit photos."""
    groups: Groups | None = field(default=None, kw_only=True)

    @classmethod
    def with_class_names(
        cls, store: Store, rows: Rows, names: Sequence[str | None], declared: Collection[str] = ()
    ) -> "Images":
        """A `declared` name is a class, whatever it says."""
        meant = {name: name if name in declared else class_name(name) for name in set(names)}
        if words := sorted(name for name, own in meant.items() if name and own is None and name[0] != "-"):
            log.info(f"Images that are labelled {' or '.join(words)} count as having no label.")
        spelling = _one_spelling({name for name in meant.values() if name is not None and name not in declared})
        meant = {name: spelling.get(meaning or "", meaning) for name, meaning in meant.items()}
        classes = sorted({name for name in meant.values() if name is not None})
        place: dict[str | None, int] = {None: UNLABELLED, **{name: i for i, name in enumerate(classes)}}
        index = {name: place[own] for name, own in meant.items()}
        return cls(store, rows, np.array([index[name] for name in names], np.int64), classes)

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, index: int) -> bytes:
        set_current_file(self.name(index))
        return self.store.read(int(self.rows[index]))

    def name(self, index: int) -> str:
        return self.store.name(int(self.rows[index]))

    def decode(self, index: int, longest: int, exact: bool = False) -> tuple[Decoded, tuple[int, int]]:
        return decode_as(self.read(index), self.values, longest, exact)

    def read_as(self, values: ValueMap | None) -> Self:
        return replace(self, values=values)

    def checksum(self, index: int) -> str:
        """Of a file's bytes; empty if it has none or cannot be read."""
        with suppress(BrokenImage):
            return checksum(self.read(index))
        return ""

    def take(self, indices: Rows) -> Self:
        groups = None if self.groups is None else replace(self.groups, codes=self.groups.codes[indices])
        return replace(self, rows=self.rows[indices], labels=self.labels[indices], groups=groups)

    def only(self, indices: Rows) -> "Images":
        """As `take`, and without the classes that no image has any more."""
        taken = self.take(indices)
        classes = [self.classes[label] for label in np.unique(taken.labels) if label != UNLABELLED]
        return replace(taken, labels=taken.labels_in(classes), classes=classes)

    def labels_in(self, classes: Sequence[str]) -> Rows:
        """The labels as indices into another set's classes. Those it lacks are UNLABELLED.

        Images of only one class have it in their `folders`.
        """
        index = {name: i for i, name in enumerate(classes)}
        if index.keys().isdisjoint(self.classes) and (sole := [index[x] for x in self.folders if x in index]):
            return np.full(len(self), sole[0])
        any_case = {name.casefold(): i for name, i in index.items() if _WORDS.fullmatch(name)}
        places = [index.get(name, any_case.get(name.casefold(), UNLABELLED)) for name in self.classes]
        return np.array([*places, UNLABELLED])[self.labels]

    def names_digest(self) -> str:
        digest = hashlib.sha256()
        for index in range(len(self)):
            digest.update(os.fsencode(self.name(index)) + b"\0")
        return digest.hexdigest()

    def in_memory(self, copies: int) -> Self:
        """The same images, read once. `copies` processes on this machine do the same."""
        needed, total = int(self.store.byte_sizes(self.rows).sum()) * copies, psutil.virtual_memory().total
        if needed > total * 0.8:
            raise UserError(
                f"--cache-in-memory needs {needed / 2**30:.1f} GiB for {copies} process(es), and this machine has "
                f"{total / 2**30:.1f} GiB. Leave it out."
            )
        store = MemoryStore(map(self.name, range(len(self))), self.read)
        return replace(self, store=store, rows=np.arange(len(self)))


def checksum(content: bytes) -> str:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()[:16] if content else ""


def plain_images(store: Store, rows: Rows) -> Images:
    return Images(store, rows, np.full(len(rows), UNLABELLED), [])


class JoinedStore:
    """Several sets of images, end to end. With an `order`, row n is the one at the place `order[n]` among them."""

    def __init__(self, parts: Sequence[Images], order: Rows | None = None) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self._order = np.arange(self._starts[-1]) if order is None else order

    def _locate(self, row: int) -> tuple[Images, int]:
        place = int(self._order[row])
        part = int(self._starts.searchsorted(place, side="right")) - 1
        return self._parts[part], place - self._starts[part]

    def read(self, row: int) -> bytes:
        return Images.read(*self._locate(row))

    def name(self, row: int) -> str:
        return Images.name(*self._locate(row))

    def byte_sizes(self, rows: Rows) -> Rows:
        places, sizes = self._order[rows], np.zeros(len(rows), np.int64)
        for part, start in zip(self._parts, self._starts, strict=False):
            is_inside = (start <= places) & (places < start + len(part))
            if is_inside.any():
                sizes[is_inside] = part.store.byte_sizes(part.rows[places[is_inside] - start])
        return sizes


class MemoryStore:
    """Holds what `read` gives for each of `names`."""

    def __init__(self, names: Iterable[str], read: Callable[[int], bytes]) -> None:
        self._names = PackedBytes(name.encode(errors="surrogateescape") for name in names)
        self._failures: dict[int, str] = {}
        self._files = PackedBytes(self._attempt(read, row) for row in range(len(self._names)))

    def _attempt(self, read: Callable[[int], bytes], row: int) -> bytes:
        try:
            return read(row)
        except BrokenImage as error:
            self._failures[row] = str(error)
            return b""

    def read(self, row: int) -> bytes:
        if row in self._failures:
            raise BrokenImage(self._failures[row])
        return self._files[row]

    def name(self, row: int) -> str:
        return self._names[row].decode(errors="surrogateescape")

    def byte_sizes(self, rows: Rows) -> Rows:
        return np.array([len(self._files[row]) for row in rows], np.int64)
