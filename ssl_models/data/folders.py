"""Images that are files on disk."""

import logging
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np

from ssl_models.data.decode import MAX_FILE_BYTES, BrokenImage
from ssl_models.data.images import Rows
from ssl_models.data.listing import Listing, is_hidden
from ssl_models.data.packed import PackedBytes

log = logging.getLogger(__name__)


class FileStore:
    """`paths` are absolute, or relative to `root`."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._root = os.fsencode(root) + b"/"
        self._paths = PackedBytes(map(os.fsencode, paths))

    def _path(self, row: int) -> bytes:
        # Not pathlib: it interns every name it sees, which would grow a worker's memory.
        path = self._paths[row]
        return path if path.startswith(b"/") else self._root + path

    def read(self, row: int) -> bytes:
        return read_file(self._path(row))

    def name(self, row: int) -> str:
        return os.fsdecode(self._path(row))

    def byte_sizes(self, rows: Rows) -> Rows:
        began, (few, rest) = perf_counter(), np.split(rows, [100])
        first = self._sizes(few)
        # Threads hide a network file system's round trips, but slow a local disk threefold.
        with ThreadPoolExecutor(16 if perf_counter() - began > 0.01 else 1) as pool:
            return np.concatenate([first, *pool.map(self._sizes, np.array_split(rest, 64))])

    def _sizes(self, rows: Rows) -> Rows:
        return np.fromiter(map(self._size, rows.tolist()), np.int64)

    def _size(self, row: int) -> int:
        try:
            return os.path.getsize(self._path(row))
        except OSError:
            return 0


def read_file(path: str | bytes) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise BrokenImage(f"it is larger than {MAX_FILE_BYTES:,} bytes")
            return file.read()
    except OSError as error:
        raise BrokenImage(error.strerror) from None


def walk(root: Path) -> list[str]:
    """The visible files below `root`, relative to it. Links are followed, and each folder is read once."""
    paths: list[str] = []
    seen: set[tuple[int, int]] = set()
    pending = deque([""])
    while pending:
        folder = pending.pop()
        try:
            status = (root / folder).stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(root / folder) as scan:
                entries = sorted((entry for entry in scan if not is_hidden(entry.name)), key=lambda entry: entry.name)
        except OSError as error:
            log.warning(f"{root / folder} cannot be listed and is left out: {error.strerror}.")
            continue
        for entry in entries:
            if entry.is_symlink() and os.path.isdir(entry):
                pending.appendleft(f"{folder}{entry.name}/")  # Last, so that a folder is known by its real name.
            elif entry.is_symlink() or entry.is_file():
                paths.append(folder + entry.name)
            elif entry.is_dir():
                pending.append(f"{folder}{entry.name}/")
    return paths


def list_files(root: Path, paths: Sequence[str]) -> Listing:
    return Listing(FileStore(root, paths), paths, root)
