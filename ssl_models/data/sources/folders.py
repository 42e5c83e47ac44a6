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
from ssl_models.core.records import users_files
from ssl_models.data.formats.photos import (
    ARRAY_SUFFIXES,
    DICOM_SUFFIXES,
    MAX_FILE_BYTES,
    NIFTI_SUFFIXES,
    SUFFIXES,
    UNREADABLE_SUFFIXES,
    BrokenImage,
)
from ssl_models.data.formats.rasters import is_dicom
from ssl_models.data.stores import PackedBytes, Rows, Store

log = logging.getLogger(__name__)

_SYSTEM_FOLDERS = ("lost+found/", "System Volume Information/", "$RECYCLE.BIN/")
"""They belong to the file system, so it is no fault if they cannot be listed."""

_MIN_ARRAYS_PER_PHOTO = 10
"""Arrays and DICOM files are the images only where they outnumber the photos by more than this."""
_PHOTOS_PER_VOLUME = 10
"""Volumes are the images unless there are more photos for each than this, since photos beside them are previews."""
_TOLERATED_FILES = 10
_TOLERATED_SHARE = 0.01
"""So many images of another kind may be left out, or this share of those that are read if that is more."""
_MAX_REPORTED_SUFFIXES = 6

_UNKNOWN_SIZE = -1
_TIMED_FILES = 100
_LOCAL_DISK_SECONDS = 0.01
"""A local disk gives the sizes of `_TIMED_FILES` files within this time."""
_NETWORK_THREADS = 16
_SIZE_BATCHES = 64


@dataclass(frozen=True)
class Listing:
    """Every visible file of a folder or of archives. A path's index is its row of the store."""

    store: Store
    paths: Sequence[str]
    location: object
    """The name of the source, for messages."""
    splits: Mapping[str, str] = field(default_factory=dict)
    """For each path, the split that a README gives it."""


class FileStore:
    """Files on disk, by row. `paths` are absolute, or relative to `root`."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._root = os.fsencode(root) + b"/"
        self._paths = PackedBytes.of_paths(paths)
        self._known_sizes = np.full(len(paths), _UNKNOWN_SIZE)

    def read(self, row: int) -> bytes:
        """Return a file's bytes, or raise `BrokenImage`."""
        return read_file(self._path(row))

    def name(self, row: int) -> str:
        """Return a file's whole path."""
        return os.fsdecode(self._path(row))

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return the sizes of these files, with 0 for one that is missing. Each file is asked only once."""
        unknown = rows[self._known_sizes[rows] == _UNKNOWN_SIZE]
        self._known_sizes[unknown] = self._measure(unknown)
        return self._known_sizes[rows]

    def _path(self, row: int) -> bytes:
        # Not pathlib: it interns every name it sees, which would grow a worker's memory.
        path = self._paths[row]
        return path if path.startswith(b"/") else self._root + path

    def _measure(self, rows: Rows) -> Rows:
        """Return the sizes of these files, using threads if the first few are slow to answer."""
        began = perf_counter()
        first_sizes = self._sizes(rows[:_TIMED_FILES])
        is_on_network = perf_counter() - began > _LOCAL_DISK_SECONDS
        batches = np.array_split(rows[_TIMED_FILES:], _SIZE_BATCHES)
        # Threads hide a network file system's round trips, but slow a local disk threefold.
        with ThreadPoolExecutor(_NETWORK_THREADS if is_on_network else 1) as pool:
            return np.concatenate([first_sizes, *pool.map(self._sizes, batches)])

    def _sizes(self, rows: Rows) -> Rows:
        return np.fromiter(map(self._size, rows.tolist()), np.int64)

    def _size(self, row: int) -> int:
        try:
            return os.stat(self._path(row)).st_size
        except OSError:
            return 0


def read_file(path: str | bytes) -> bytes:
    """Return the bytes of a file. Raise `BrokenImage` if it cannot be read or is too large."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise BrokenImage(f"it is larger than {MAX_FILE_BYTES:,} bytes")
            return file.read()
    except OSError as error:
        raise BrokenImage(error.strerror) from None


def walk(root: Path, is_excluded: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Return the paths of the visible files below `root`, relative to it, without the output of our jobs.

    Links are followed, and each folder is read once. A folder that cannot be listed is refused unless it `is_excluded`.
    """
    paths: list[str] = []
    visited: set[tuple[int, int]] = set()
    pending = deque([""])
    while pending:
        folder = pending.pop()
        try:
            status = (root / folder).stat()
            identity = (status.st_dev, status.st_ino)
            if identity in visited:
                continue
            visited.add(identity)
            with os.scandir(root / folder) as scan:
                entries = sorted((entry for entry in scan if not is_hidden(entry.name)), key=lambda entry: entry.name)
        except OSError as error:
            if folder.endswith(_SYSTEM_FOLDERS) or is_excluded(folder):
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


def suffix(path: str) -> str:
    """Return a file's last suffix in lower case and without its dot, or "" if it has none. nii.gz is one."""
    before, dot, after = path.rpartition(".")
    last = after.lower() if dot and "/" not in after else ""
    return "nii.gz" if last == "gz" and before.lower().endswith(".nii") else last


def without_suffix(path: str) -> str:
    """Return a path without its `suffix` and the dot before that."""
    ending = suffix(path)
    return path[: -len(ending) - 1] if ending else path


def is_hidden(name: str) -> bool:
    """Return whether one part of a path is hidden, or is a folder in which macOS or Synology keeps thumbnails."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def image_suffixes(suffixes: Sequence[str], read: Callable[[int], bytes] | None = None) -> set[str]:
    """Return the suffixes that count as images in a source whose files have these `suffixes`.

    With `read`, which gives the bytes of a file by its index, DICOM files count that have a number or no suffix.
    """
    counts = Counter(suffixes)

    def count_files(kinds: Collection[str]) -> int:
        return sum(counts[kind] for kind in kinds)

    enough_to_outweigh_photos = _MIN_ARRAYS_PER_PHOTO * count_files(SUFFIXES)
    numbers_or_none = {kind for kind in counts if not kind.strip("0123456789")}
    if read and count_files(numbers_or_none) > enough_to_outweigh_photos:
        rows = [row for row, kind in enumerate(suffixes) if kind in numbers_or_none]
        with suppress(BrokenImage):
            if is_dicom(read(rows[len(rows) // 2])):
                return numbers_or_none | DICOM_SUFFIXES
    array_suffixes = max(DICOM_SUFFIXES, {"npy"}, key=count_files)
    if _PHOTOS_PER_VOLUME * count_files(NIFTI_SUFFIXES) > count_files(SUFFIXES) and not count_files(DICOM_SUFFIXES):
        return NIFTI_SUFFIXES
    return array_suffixes if count_files(array_suffixes) > enough_to_outweigh_photos else SUFFIXES


def image_rows(
    paths: Sequence[str], location: object, used: Collection[int] = (), read: Callable[[int], bytes] | None = None
) -> list[int]:
    """Return the indices of the paths that are images, and report the other files. Refuse a source without images.

    Args:
        paths: All files of the source.
        location: The name of the source, for messages.
        used: The indices of files that serve otherwise, such as tables of labels. They are not reported.
        read: Gives the bytes of a file by its index. See `image_suffixes`.
    """
    suffixes = list(map(suffix, paths))
    image_kinds = image_suffixes(suffixes, read)
    rows = [row for row, kind in enumerate(suffixes) if kind in image_kinds and not paths[row].endswith("DICOMDIR")]
    other_counts = Counter(kind for row, kind in enumerate(suffixes) if kind not in image_kinds and row not in used)

    unreadable_messages = [
        f"{count:,} .{kind} file(s) in {location} cannot be read and are left out: {UNREADABLE_SUFFIXES[kind]}."
        for kind, count in other_counts.items()
        if kind in UNREADABLE_SUFFIXES
    ]
    ignored = _describe_ignored(other_counts)
    if not rows:
        other_files = f" (other files: {ignored})" if ignored else ""
        definition = f"Images are files that end in {', '.join(sorted(SUFFIXES | ARRAY_SUFFIXES))}."
        raise UserError(f"{location} holds no images{other_files}. {' '.join(unreadable_messages) or definition}")

    _refuse_many_other_images(paths, suffixes, rows, location)
    for message in unreadable_messages:
        log.info(message)
    if ignored:
        log.info(f"Not images, and ignored, in {location}: {ignored}.")
    return rows


def _describe_ignored(counts: Counter[str]) -> str:
    """Describe the commonest kinds of files that are no images, as in "12 .txt, 3 without a suffix"."""
    descriptions = [
        f"{count:,} .{kind}" if kind else f"{count:,} without a suffix"
        for kind, count in counts.most_common()
        if kind not in UNREADABLE_SUFFIXES
    ]
    return ", ".join(descriptions[:_MAX_REPORTED_SUFFIXES])


def _refuse_many_other_images(
    paths: Sequence[str], suffixes: Sequence[str], rows: Sequence[int], location: object
) -> None:
    """Refuse to read only `rows` where many files of another kind are images too."""
    read_kinds = {suffixes[row] for row in rows}
    other_kinds = (UNREADABLE_SUFFIXES.keys() | SUFFIXES | ARRAY_SUFFIXES) - read_kinds
    other_rows = [row for row, kind in enumerate(suffixes) if kind in other_kinds]
    if len(other_rows) <= _TOLERATED_FILES:
        return
    # A raw file beside its JPEG is the same image, and so is not lost.
    read_stems = {_stem(paths[row]) for row in rows}
    lost_counts = Counter(suffixes[row] for row in other_rows if _stem(paths[row]) not in read_stems)
    for kind, count in lost_counts.most_common():
        # Arrays also hold labels and features, and a set of scans may come with previews.
        is_plainly_an_image = kind in UNREADABLE_SUFFIXES or kind in DICOM_SUFFIXES | NIFTI_SUFFIXES
        tolerated = max(_TOLERATED_FILES, _TOLERATED_SHARE * len(rows)) if is_plainly_an_image else len(rows)
        if count <= tolerated:
            continue
        exclude_other = f"--exclude '*.{kind}'"
        if kind in UNREADABLE_SUFFIXES:
            raise UserError(
                f"{count:,} .{kind} file(s) in {location} cannot be read: {UNREADABLE_SUFFIXES[kind]}. "
                f"To go on with the other {len(rows):,} image(s), add {exclude_other}."
            )
        exclude_read = "--exclude " + " ".join(f"'*.{read_kind}'" for read_kind in sorted(read_kinds))
        raise UserError(
            f"{location} holds {len(rows):,} image(s) such as {paths[rows[0]]}, and {count:,} .{kind} file(s) that "
            f"may be the images instead. For the first add {exclude_other}, and for the second {exclude_read}."
        )


def _stem(path: str) -> str:
    return without_suffix(path).rpartition("/")[2].casefold()
