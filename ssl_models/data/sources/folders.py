"""The files of a folder, and which of the paths of a folder, archive or list are images."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.outputs import users_files
from ssl_models.data.formats.photos import (
    ARRAY_SUFFIXES,
    DICOM_SUFFIXES,
    MAX_FILE_BYTES,
    SUFFIXES,
    UNREADABLE_SUFFIXES,
    BrokenImage,
)
from ssl_models.data.formats.rasters import is_dicom
from ssl_models.data.images import PackedBytes, Rows, Store

log = logging.getLogger(__name__)

_OF_THE_FILE_SYSTEM = ("lost+found/", "System Volume Information/", "$RECYCLE.BIN/")
_TOLERATED_FILES, _TOLERATED_SHARE = 10, 0.01


@dataclass(frozen=True)
class Listing:
    """Every visible file of a folder or of archives. Each path's place is its row of the store."""

    store: Store
    paths: Sequence[str]
    location: object
    splits: Mapping[str, str] = field(default_factory=dict)
    """For each path, the split that a README gives it."""


def suffix(path: str) -> str:
    _, dot, after = path.rpartition(".")
    return after.lower() if dot and "/" not in after else ""


def is_hidden(name: str) -> bool:
    """For one part of a path. macOS and Synology keep thumbnails under the two names."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def image_suffixes(suffixes: Sequence[str], read: Callable[[int], bytes] | None = None) -> set[str]:
    """Those that count as images among these. With `read`, DICOM files count that have a number or no suffix."""
    counts = Counter(suffixes)
    known = SUFFIXES
    bare, most_photos = {x for x in counts if not x.strip("0123456789")}, sum(counts[x] for x in known) * 10
    if read and sum(counts[x] for x in bare) > most_photos:
        rows = [row for row, ending in enumerate(suffixes) if ending in bare]
        with suppress(BrokenImage):
            if is_dicom(read(rows[len(rows) // 2])):
                return bare | DICOM_SUFFIXES
    arrays = max(DICOM_SUFFIXES, {"npy"}, key=lambda own: sum(counts[x] for x in own))
    return arrays if sum(counts[x] for x in arrays) > most_photos else known


def image_rows(
    paths: Sequence[str], location: object, used: Collection[int] = (), read: Callable[[int], bytes] | None = None
) -> list[int]:
    """Which paths are images. Reports the rest that are not `used`, and refuses a source with none."""
    suffixes = list(map(suffix, paths))
    known = image_suffixes(suffixes, read)
    rows = [row for row, ending in enumerate(suffixes) if ending in known and not paths[row].endswith("DICOMDIR")]
    others = Counter(ending for row, ending in enumerate(suffixes) if ending not in known and row not in used)
    unreadable = [
        f"{count:,} .{ending} file(s) in {location} cannot be read and are left out: {UNREADABLE_SUFFIXES[ending]}."
        for ending, count in others.items()
        if ending in UNREADABLE_SUFFIXES
    ]
    rest = [(ending, count) for ending, count in others.most_common() if ending not in UNREADABLE_SUFFIXES]
    ignored = ", ".join(f"{count:,} {'.' + ending if ending else 'without a suffix'}" for ending, count in rest[:6])
    if not rows:
        remedy = " ".join(unreadable) or f"Images are files that end in {', '.join(sorted(SUFFIXES | ARRAY_SUFFIXES))}."
        raise UserError(f"{location} holds no images{f' (other files: {ignored})' if ignored else ''}. {remedy}")
    _refuse_passing_over(paths, suffixes, rows, location)
    for message in unreadable:
        log.info(message)
    if ignored:
        log.info(f"Not images, and ignored, in {location}: {ignored}.")
    return rows


def _refuse_passing_over(paths: Sequence[str], suffixes: Sequence[str], rows: Sequence[int], location: object) -> None:
    """Refuse where many files of another kind are images too. A raw file beside its JPEG is the same image."""
    taken = {suffixes[row] for row in rows}
    other_kinds = (UNREADABLE_SUFFIXES.keys() | DICOM_SUFFIXES | SUFFIXES | {"npy"}) - taken
    others = [row for row, ending in enumerate(suffixes) if ending in other_kinds]
    if len(others) <= _TOLERATED_FILES:
        return
    stems = {_stem(paths[row]) for row in rows}
    counts = Counter(suffixes[row] for row in others if _stem(paths[row]) not in stems)
    for ending, count in counts.most_common():
        # Arrays also hold labels and features, and a set of scans may come with previews.
        is_plainly_an_image = ending in UNREADABLE_SUFFIXES or ending in DICOM_SUFFIXES
        tolerated = max(_TOLERATED_FILES, _TOLERATED_SHARE * len(rows)) if is_plainly_an_image else len(rows)
        if count <= tolerated:
            continue
        without_them = f"--exclude '*.{ending}'"
        if ending in UNREADABLE_SUFFIXES:
            raise UserError(
                f"{count:,} .{ending} file(s) in {location} cannot be read: {UNREADABLE_SUFFIXES[ending]}. "
                f"To go on with the other {len(rows):,} image(s), add {without_them}."
            )
        without_these = "--exclude " + " ".join(f"'*.{kind}'" for kind in sorted(taken))
        raise UserError(
            f"{location} holds {len(rows):,} image(s) such as {paths[rows[0]]}, and {count:,} .{ending} file(s) that "
            f"may be the images instead. For the first add {without_them}, and for the second {without_these}."
        )


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0].casefold()


class FileStore:
    """`paths` are absolute, or relative to `root`."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._root = os.fsencode(root) + b"/"
        self._paths = PackedBytes.of_paths(paths)
        self._known_sizes = np.full(len(paths), -1)

    def _path(self, row: int) -> bytes:
        # Not pathlib: it interns every name it sees, which would grow a worker's memory.
        path = self._paths[row]
        return path if path.startswith(b"/") else self._root + path

    def read(self, row: int) -> bytes:
        return read_file(self._path(row))

    def name(self, row: int) -> str:
        return os.fsdecode(self._path(row))

    def byte_sizes(self, rows: Rows) -> Rows:
        unknown = rows[self._known_sizes[rows] < 0]
        self._known_sizes[unknown] = self._measure(unknown)
        return self._known_sizes[rows]

    def _measure(self, rows: Rows) -> Rows:
        began, (few, rest) = perf_counter(), np.split(rows, [100])
        first = self._sizes(few)
        # Threads hide a network file system's round trips, but slow a local disk threefold.
        with ThreadPoolExecutor(16 if perf_counter() - began > 0.01 else 1) as pool:
            return np.concatenate([first, *pool.map(self._sizes, np.array_split(rest, 64))])

    def _sizes(self, rows: Rows) -> Rows:
        return np.fromiter(map(self._size, rows.tolist()), np.int64)

    def _size(self, row: int) -> int:
        try:
            return os.stat(self._path(row)).st_size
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


def walk(root: Path, is_excluded: Callable[[str], bool] = lambda _: False) -> list[str]:
    """The visible files below `root`, relative to it, but for our own output.

    Links are followed, and each folder is read once.
    """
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
            if folder.endswith(_OF_THE_FILE_SYSTEM) or is_excluded(folder):
                continue
            raise UserError(
                f"{root / folder} cannot be listed: {error.strerror}. Fix that, or leave it out with --exclude."
            ) from None
        for entry in entries:
            if entry.is_symlink() and os.path.isdir(entry):
                pending.appendleft(f"{folder}{entry.name}/")  # Last, so that a folder is known by its real name.
            elif entry.is_symlink() or entry.is_file():
                paths.append(folder + entry.name)
            elif entry.is_dir():
                pending.append(f"{folder}{entry.name}/")
    return users_files(root, paths)
