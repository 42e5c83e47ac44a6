"""Stores, which give the bytes of a file by its row number, and the two that need no source of their own."""

import hashlib
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ssl_models.data.formats.photos import BrokenImage

Rows = NDArray[np.int64]
"""An array of row numbers, indices or labels."""


class Store(Protocol):
    """Files by row number. A store must survive a fork, and hold no Python object for each row."""

    def read(self, row: int) -> bytes:
        """Return the file's bytes, or raise `BrokenImage`."""

    def name(self, row: int) -> str:
        """Return the name by which messages and outputs refer to the file."""

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return the size of each of these files."""


class Selection(Protocol):
    """Some rows of a store, such as a set of `Images`."""

    @property
    def store(self) -> Store: ...

    @property
    def rows(self) -> Rows: ...


def checksum(content: bytes) -> str:
    """Return 16 hexadecimal digits that identify a file's bytes, or "" for an empty file."""
    if not content:
        return ""
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()[:16]


class PackedBytes:
    """A read-only list of byte strings that lie end to end in one buffer.

    Reading a Python list changes reference counts, so each forked worker would end up with its own copy of it.
    """

    def __init__(self, items: Iterable[bytes]) -> None:
        self._content = bytearray()
        self._offsets = array("q", [0])
        for item in items:
            self._content += item
            self._offsets.append(len(self._content))

    @classmethod
    def of_paths(cls, paths: Sequence[str]) -> "PackedBytes":
        """Pack the bytes of these paths in one pass, without a Python loop over them."""
        # No path holds a NUL, so one after each path marks where it ends.
        terminated = os.fsencode("\0".join([*paths, ""]))
        terminators = np.flatnonzero(np.frombuffer(terminated, np.uint8) == 0)
        ends = terminators - np.arange(len(terminators))
        packed = cls(())
        packed._content += terminated.replace(b"\0", b"")
        packed._offsets.frombytes(ends.astype(np.int64).tobytes())
        return packed

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(memoryview(self._content)[self._offsets[index] : self._offsets[index + 1]])


class JoinedStore:
    """Several selections of files, end to end, as one store.

    Args:
        parts: The selections.
        order: Row n is the file at position `order[n]` of the joined parts. Unset: at position n.
    """

    def __init__(self, parts: Sequence[Selection], order: Rows | None = None) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(len(part.rows) for part in parts)])
        self._order = np.arange(self._starts[-1]) if order is None else order

    def read(self, row: int) -> bytes:
        store, inner_row = self._locate(row)
        return store.read(inner_row)

    def name(self, row: int) -> str:
        store, inner_row = self._locate(row)
        return store.name(inner_row)

    def byte_sizes(self, rows: Rows) -> Rows:
        positions = self._order[rows]
        sizes = np.zeros(len(rows), np.int64)
        for part, start in zip(self._parts, self._starts, strict=False):
            is_in_part = (start <= positions) & (positions < start + len(part.rows))
            if is_in_part.any():
                inner_rows = part.rows[positions[is_in_part] - start]
                sizes[is_in_part] = part.store.byte_sizes(inner_rows)
        return sizes

    def _locate(self, row: int) -> tuple[Store, int]:
        """Return the store that holds this row's file, and the file's row in that store."""
        position = int(self._order[row])
        part_number = int(self._starts.searchsorted(position, side="right")) - 1
        part = self._parts[part_number]
        return part.store, int(part.rows[position - self._starts[part_number]])


class MemoryStore:
    """Files that are read once and then held in memory. One that could not be read raises its error each time.

    Args:
        names: The name of each file.
        read: Gives the bytes of the file in a row, or raises `BrokenImage`.
    """

    def __init__(self, names: Iterable[str], read: Callable[[int], bytes]) -> None:
        self._names = PackedBytes(name.encode(errors="surrogateescape") for name in names)
        self._failures: dict[int, str] = {}
        self._files = PackedBytes(self._read_or_note_failure(read, row) for row in range(len(self._names)))

    def read(self, row: int) -> bytes:
        if row in self._failures:
            raise BrokenImage(self._failures[row])
        return self._files[row]

    def name(self, row: int) -> str:
        return self._names[row].decode(errors="surrogateescape")

    def byte_sizes(self, rows: Rows) -> Rows:
        return np.array([len(self._files[row]) for row in rows], np.int64)

    def _read_or_note_failure(self, read: Callable[[int], bytes], row: int) -> bytes:
        try:
            return read(row)
        except BrokenImage as error:
            self._failures[row] = str(error)
            return b""
