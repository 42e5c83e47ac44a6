"""The files of a folder, and what the paths of a folder, archive or list say: images, splits and classes."""

import logging
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from time import perf_counter

import numpy as np

from ssl_models.data.decode import (
    ARRAY_SUFFIXES,
    DICOM_SUFFIXES,
    MAX_FILE_BYTES,
    SUFFIXES,
    UNREADABLE_SUFFIXES,
    BrokenImage,
)
from ssl_models.data.images import Images, PackedBytes, Rows, Store
from ssl_models.data.rasters import is_dicom
from ssl_models.data.splits import WHOLE, is_split_layout
from ssl_models.errors import UserError
from ssl_models.outputs import users_files

log = logging.getLogger(__name__)

Splits = dict[str, Callable[[], Images]]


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
    for message in unreadable:
        log.warning(message)
    if arrays := sum(others[x] for x in DICOM_SUFFIXES):
        log.warning(
            f"{arrays:,} DICOM file(s) in {location} lie among other images, and are left out. Give them alone."
        )
    if ignored:
        log.info(f"Not images, and ignored, in {location}: {ignored}.")
    return rows


def split_by_folders(
    store: Store,
    paths: Sequence[str],
    rows: Iterable[int],
    labels: Mapping[int, str] = {},
    given: Mapping[int, Collection[str]] = {},
    location: str = "",
) -> Splits:
    """The `given` splits of the rows. Else each top folder and, unless those form a train/val layout, all as `WHOLE`.

    In a split without `labels`, an image's class is the first folder below those that all its images share.
    """
    order = sorted(rows, key=paths.__getitem__)
    members: dict[str | None, list[int]] = defaultdict(list)
    for row, folder in zip(order, _first_folders(paths, order), strict=True):
        for name in given.get(row, [None]) if given else [folder]:
            members[name].append(row)

    def select(rows: list[int], split: str) -> Images:
        if any(row in labels for row in rows):
            return Images.with_class_names(store, np.array(rows, np.int64), list(map(labels.get, rows)))
        found = Images.with_class_names(store, np.array(rows, np.int64), list(_first_folders(paths, rows)))
        shared = _shared_folder(paths, rows).split("/")[-2::-1]
        if split == WHOLE:
            return replace(found, folders=[*shared, os.path.basename(location)][:2])
        return replace(found, folders=list(takewhile(lambda name: name != split, shared))[:2])

    splits: Splits = {name: partial(select, own, name) for name, own in members.items() if name is not None}
    if not given and not is_split_layout(splits):
        splits[WHOLE] = partial(select, order, WHOLE)
    elif None in members:
        log.warning(f"{len(members[None]):,} image(s) belong to none of the splits, and are left out.")
    return splits


def _shared_folder(paths: Sequence[str], sorted_rows: Sequence[int]) -> str:
    """With its last slash."""
    shared = os.path.commonprefix([paths[sorted_rows[0]], paths[sorted_rows[-1]]])  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def _first_folders(paths: Sequence[str], sorted_rows: Sequence[int]) -> Iterable[str | None]:
    shared = len(_shared_folder(paths, sorted_rows))
    for row in sorted_rows:
        end = paths[row].find("/", shared)
        yield paths[row][shared:end] if end > shared else None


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
            log.warning(f"{root / folder} cannot be listed and is left out: {error.strerror}.")
            continue
        for entry in entries:
            if entry.is_symlink() and os.path.isdir(entry):
                pending.appendleft(f"{folder}{entry.name}/")  # Last, so that a folder is known by its real name.
            elif entry.is_symlink() or entry.is_file():
                paths.append(folder + entry.name)
            elif entry.is_dir():
                pending.append(f"{folder}{entry.name}/")
    return users_files(root, paths)
