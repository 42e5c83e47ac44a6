"""Images inside zip and tar files, read in place."""

import hashlib
import io
import logging
import os
import re
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from lzma import LZMAError
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ssl_models.core.errors import UserError
from ssl_models.core.records import outputs_among, without_outputs
from ssl_models.core.storage import cache_folder, writing_to
from ssl_models.data.formats.photos import MAX_FILE_BYTES, BrokenImage
from ssl_models.data.sources.folders import Listing, is_hidden, suffix
from ssl_models.data.sources.shaping import Exclusion
from ssl_models.data.stores import PackedBytes, Rows

log = logging.getLogger(__name__)

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DAMAGE = (OSError, EOFError, zlib.error, LZMAError, tarfile.TarError, zipfile.BadZipFile)
"""What reading a damaged archive may raise."""

_ENDING = re.compile(f"({'|'.join(map(re.escape, ENDINGS))})$", re.IGNORECASE)
_NUMBERED_PART = re.compile(r"(shard|part|chunk|batch)[_ -]?\d[^/]*$", re.IGNORECASE)
_IN_TAR = -1
"""In place of a zip's method of compression."""
_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the two fields that lie between it and the member's data."""
_ZIP_ENCRYPTED_FLAG = 1
_COPY_BLOCK_BYTES = 1 << 24


class _Archive(NamedTuple):
    path: Path
    """The archive as the user knows it."""
    file: Path
    """The file that is read. For a compressed tar, that is its decompressed copy."""


class _Member(NamedTuple):
    """Where an archive keeps one file."""

    archive: int
    """An index into the store's archives."""
    offset: int
    """The position of its header in a zip, and of its data in a tar."""
    size: int
    stored_size: int
    compression: int
    crc: int


_ARCHIVE_FIELD = _Member._fields.index("archive")
_SIZE_FIELD = _Member._fields.index("size")


class ArchiveStore:
    """The members of some archives, by row.

    It keeps only numbers for each member: an open `ZipFile` of a million images would cost each worker 500 MB.
    """

    def __init__(self, archives: Sequence[_Archive], names: Sequence[str], members: Sequence[_Member]) -> None:
        self._archives = archives
        self._names = PackedBytes(map(os.fsencode, names))
        self._members = np.array(members, np.int64)  # (members, fields of _Member)

    def read(self, row: int) -> bytes:
        """Return a member's bytes, or raise `BrokenImage`."""
        member = _Member(*self._members[row].tolist())
        if max(member.size, member.stored_size) > MAX_FILE_BYTES:
            raise BrokenImage(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        try:
            with self._archives[member.archive].file.open("rb") as file:
                file.seek(member.offset)
                return file.read(member.size) if member.compression == _IN_TAR else _unzip(file, member)
        except (*DAMAGE, struct.error, NotImplementedError) as error:
            raise BrokenImage(str(error) or "the archive ends early") from None

    def name(self, row: int) -> str:
        """Return a member's address, such as photos.zip:cat/1.jpg."""
        archive = self._archives[self._members[row, _ARCHIVE_FIELD]]
        return f"{archive.path}:{os.fsdecode(self._names[row])}"

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return the sizes of these members when unpacked."""
        return self._members[rows, _SIZE_FIELD]


def list_archives(
    archives: Sequence[Path], location: object, splits: Sequence[str | None], exclusion: Exclusion | None = None
) -> Listing:
    """List the visible files in some archives. `splits` has each archive's split, where a README gives it.

    Several archives count as folders of those names, so ImageNet's one tar for each class gives its labels. Numbered
    parts of one data set do not.
    """
    opened = []
    names = []
    members = []
    for number, path in enumerate(archives):
        archive, entries = _read_directory(path, number)
        opened.append(archive)
        for name, member in entries:
            if not any(map(is_hidden, name.split("/"))):
                names.append(name)
                members.append(member)
    prefixes = _path_prefixes(archives, names, members)
    paths = [prefixes[member.archive] + name for name, member in zip(names, members, strict=True)]

    rows = _rows_without_outputs(ArchiveStore(opened, names, members), paths, location)
    if exclusion:
        rows = [rows[index] for index in exclusion.kept([paths[row] for row in rows], location)]
    store = ArchiveStore(opened, [names[row] for row in rows], [members[row] for row in rows])
    declared_splits = {paths[row]: split for row in rows if (split := splits[members[row].archive])}
    return Listing(store, [paths[row] for row in rows], location, declared_splits)


def _read_directory(path: Path, number: int) -> tuple[_Archive, list[tuple[str, _Member]]]:
    """Return an archive, and the name and position of each of its files. `number` is its index in the store."""
    try:
        if suffix(path.name) == "zip":
            return _Archive(path, path), list(_zip_members(path, number))
        file = _uncompressed(path)
        return _Archive(path, file), list(_tar_members(file, number))
    except DAMAGE as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Copy or download it again.") from None


def _rows_without_outputs(store: ArchiveStore, paths: list[str], location: object) -> list[int]:
    """Return the rows of the files that are not the output of one of our jobs, packed along with the data."""

    def read(path: str, _count: int) -> bytes:
        with suppress(BrokenImage):
            return store.read(paths.index(path))
        return b""

    return without_outputs(paths, outputs_among(paths, read), location)


def _path_prefixes(archives: Sequence[Path], names: Sequence[str], members: Sequence[_Member]) -> list[str]:
    """Return what the paths of each archive's members begin with: the archive's name as a folder, or nothing."""
    if len(archives) == 1:
        return [""]
    shared_folder = os.path.join(os.path.commonpath([archive.parent for archive in archives]), "")
    stems = [_ENDING.sub("", str(archive)[len(shared_folder) :]) for archive in archives]

    archives_with_folder = defaultdict(set)
    for name, member in zip(names, members, strict=True):
        archives_with_folder[name.rpartition("/")[0]].add(member.archive)
    spread_folders = [folder for folder, numbers in archives_with_folder.items() if folder and len(numbers) > 1]
    differ_only_in_numbers = len({re.sub(r"\d+", "", stem) for stem in stems}) == 1
    if differ_only_in_numbers and (len(spread_folders) > 1 or _NUMBERED_PART.search(stems[0])):
        return [""] * len(archives)
    return [f"{stem}/" for stem in stems]


def _unzip(file: io.BufferedReader, member: _Member) -> bytes:
    """Return the bytes of the zip member at whose header `file` stands."""
    name_length, extra_length = _ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size))
    file.seek(name_length + extra_length, os.SEEK_CUR)
    info = zipfile.ZipInfo()
    info.file_size = member.size
    info.compress_size = member.stored_size
    info.compress_type = member.compression
    info.CRC = member.crc
    return zipfile.ZipExtFile(file, "r", info).read(member.size + 1)


def _zip_members(file: Path, number: int) -> Iterator[tuple[str, _Member]]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise UserError(f"{file} is protected by a password. Unpack it, and give the folder.")
            if info.is_dir():
                continue
            name = info.filename.replace("\\", "/").removeprefix("./")
            member = _Member(
                archive=number,
                offset=info.header_offset,
                size=info.file_size,
                stored_size=info.compress_size,
                compression=info.compress_type,
                crc=info.CRC,
            )
            yield name, member


def _tar_members(file: Path, number: int) -> Iterator[tuple[str, _Member]]:
    with tarfile.open(file, "r:") as archive:
        infos = {os.path.normpath(info.name): info for info in archive}
        end = archive.offset
    with file.open("rb") as raw:
        raw.seek(end)
        # tarfile takes a header that is cut short or spoiled for the archive's end, which really is a block of zeros.
        if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no proper end")

    for name, info in infos.items():
        if info.islnk() or info.issym():
            start = os.path.dirname(name) if info.issym() else ""  # A hard link's target starts at the archive's top.
            target = os.path.normpath(os.path.join(start, info.linkname))
            info = infos.get(target, info)  # A link that leads nowhere has size 0, and is reported as an empty file.
        if not info.isdir():
            yield name, _Member(number, info.offset_data, info.size, stored_size=info.size, compression=_IN_TAR, crc=0)


def _uncompressed(archive: Path) -> Path:
    """Return a plain tar. A compressed one has no random access, so it is decompressed once into the user's cache."""
    with tarfile.open(archive) as tar:
        is_plain = isinstance(tar.fileobj, io.BufferedReader)
        if is_plain:
            return archive
        status = archive.stat()
        key = hashlib.sha256(os.fsencode(f"{archive} {status.st_size} {status.st_mtime_ns}")).hexdigest()[:24]
        copy = cache_folder() / f"{key}.tar"
        with writing_to(copy.parent):
            copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):
            if not copy.exists():
                log.info(f"Decompressing {archive} once, into {copy}. XDG_CACHE_HOME chooses another place.")
                _decompress(tar, copy)
        return copy


def _decompress(tar: tarfile.TarFile, copy: Path) -> None:
    """Write a tar's decompressed bytes to `copy`, which appears only when it is whole."""
    assert tar.fileobj is not None
    unfinished = copy.with_suffix(".partial")
    try:
        tar.fileobj.seek(0)
        with unfinished.open("wb") as file:
            while block := tar.fileobj.read(_COPY_BLOCK_BYTES):
                if shutil.disk_usage(copy.parent).free < 2 * len(block):
                    raise UserError(f"{copy.parent} has no room to decompress {tar.name!s}. Set XDG_CACHE_HOME.")
                file.write(block)
        unfinished.replace(copy)
    finally:
        unfinished.unlink(missing_ok=True)
