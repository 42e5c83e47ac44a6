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
from ssl_models.core.outputs import outputs_among, without_outputs
from ssl_models.core.storage import cache_folder, writing_to
from ssl_models.data.formats.photos import MAX_FILE_BYTES, BrokenImage
from ssl_models.data.images import PackedBytes, Rows
from ssl_models.data.sources.folders import Listing, is_hidden, suffix
from ssl_models.data.sources.shaping import Exclusion

log = logging.getLogger(__name__)

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DAMAGE = (OSError, EOFError, zlib.error, LZMAError, tarfile.TarError, zipfile.BadZipFile)
_IN_TAR = -1
_ENDING = re.compile(f"({'|'.join(map(re.escape, ENDINGS))})$", re.IGNORECASE)
_PART = re.compile(r"(shard|part|chunk|batch)[_ -]?\d[^/]*$", re.IGNORECASE)


class _Member(NamedTuple):
    archive: int
    offset: int
    size: int
    stored_size: int
    compression: int
    crc: int


class ArchiveStore:
    """Keeps only numbers for each member: an open `ZipFile` of a million images would cost each worker 500 MB."""

    def __init__(self, files: Sequence[tuple[Path, Path]], names: Sequence[str], members: Sequence[_Member]) -> None:
        self._files = files  # Each archive as the user knows it, and the file that is read.
        self._names = PackedBytes(map(os.fsencode, names))
        self._members = np.array(members, np.int64)

    def read(self, row: int) -> bytes:
        member = _Member(*self._members[row].tolist())
        if max(member.size, member.stored_size) > MAX_FILE_BYTES:
            raise BrokenImage(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        try:
            with self._files[member.archive][1].open("rb") as file:
                file.seek(member.offset)
                return file.read(member.size) if member.compression == _IN_TAR else _unzip(file, member)
        except (*DAMAGE, struct.error, NotImplementedError) as error:
            raise BrokenImage(str(error) or "the archive ends early") from None

    def name(self, row: int) -> str:
        return f"{self._files[self._members[row, 0]][0]}:{os.fsdecode(self._names[row])}"

    def byte_sizes(self, rows: Rows) -> Rows:
        return self._members[rows, 2]


def _unzip(file: io.BufferedReader, member: _Member) -> bytes:
    # A member's 30-byte header ends with the lengths of two fields that lie before its data.
    file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)
    info = zipfile.ZipInfo()
    info.file_size, info.compress_size = member.size, member.stored_size
    info.compress_type, info.CRC = member.compression, member.crc
    return zipfile.ZipExtFile(file, "r", info).read(member.size + 1)


def list_archives(
    archives: Sequence[Path], location: object, splits: Sequence[str | None], exclusion: Exclusion | None = None
) -> Listing:
    """Several archives count as folders of those names, so ImageNet's one tar for each class gives its labels.

    Numbered parts of one data set do not. `splits` has each archive's, where a README gives it.
    """
    files, names, members = [], [], []
    for number, archive in enumerate(archives):
        try:
            is_zip = suffix(archive.name) == "zip"
            file = archive if is_zip else _uncompressed(archive)
            entries = list(_zip_members(file, number) if is_zip else _tar_members(file, number))
        except DAMAGE as error:
            raise UserError(f"{archive} is damaged or incomplete ({error}). Copy or download it again.") from None
        files.append((archive, file))
        for name, member in entries:
            if not any(map(is_hidden, name.split("/"))):
                names.append(name)
                members.append(member)
    folders = _as_folders(archives, names, members)
    paths = [folders[member.archive] + name for name, member in zip(names, members, strict=True)]
    whole = ArchiveStore(files, names, members)

    def read(path: str, _count: int) -> bytes:
        with suppress(BrokenImage):
            return whole.read(paths.index(path))
        return b""

    rows = without_outputs(paths, outputs_among(paths, read), location)
    if exclusion:
        rows = [rows[at] for at in exclusion.kept([paths[row] for row in rows], location)]
    store = ArchiveStore(files, [names[row] for row in rows], [members[row] for row in rows])
    given = {paths[row]: split for row in rows if (split := splits[members[row].archive])}
    return Listing(store, [paths[row] for row in rows], location, given)


def _as_folders(archives: Sequence[Path], names: Sequence[str], members: Sequence[_Member]) -> list[str]:
    """Return what the paths of each archive's members begin with."""
    shared = len(os.path.join(os.path.commonpath([archive.parent for archive in archives]), ""))
    stems = [_ENDING.sub("", str(archive)[shared:]) for archive in archives]
    if len(archives) == 1:
        return [""]
    holders = defaultdict(set)
    for name, member in zip(names, members, strict=True):
        holders[name.rpartition("/")[0]].add(member.archive)
    share_folders = sum(len(found) > 1 for folder, found in holders.items() if folder) > 1
    is_numbered = len({re.sub(r"\d+", "", stem) for stem in stems}) == 1
    if is_numbered and (share_folders or _PART.search(stems[0])):
        return [""] * len(archives)
    return [f"{stem}/" for stem in stems]


def _zip_members(file: Path, number: int) -> Iterator[tuple[str, _Member]]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise UserError(f"{file} is protected by a password. Unpack it, and give the folder.")
            if not info.is_dir():
                sizes = info.file_size, info.compress_size
                name = info.filename.replace("\\", "/").removeprefix("./")
                yield name, _Member(number, info.header_offset, *sizes, info.compress_type, info.CRC)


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
            target = os.path.join(os.path.dirname(name) if info.issym() else "", info.linkname)
            info = infos.get(os.path.normpath(target), info)
        if not info.isdir():  # A link that leads nowhere has size 0, and so is reported as an empty file.
            yield name, _Member(number, info.offset_data, info.size, info.size, _IN_TAR, 0)


def _uncompressed(archive: Path) -> Path:
    """A compressed tar has no random access, so it is decompressed once into the user's cache."""
    with tarfile.open(archive) as tar:
        if isinstance(tar.fileobj, io.BufferedReader):
            return archive
        status = archive.stat()
        key = hashlib.sha256(os.fsencode(f"{archive} {status.st_size} {status.st_mtime_ns}")).hexdigest()[:24]
        plain = cache_folder() / f"{key}.tar"
        with writing_to(plain.parent):
            plain.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(plain.with_suffix(".lock")):
            if not plain.exists():
                log.info(f"Decompressing {archive} once, into {plain}. XDG_CACHE_HOME chooses another place.")
                _copy_stream(tar, plain)
        return plain


def _copy_stream(tar: tarfile.TarFile, plain: Path) -> None:
    assert tar.fileobj is not None
    partial = plain.with_suffix(".partial")
    try:
        tar.fileobj.seek(0)
        with partial.open("wb") as file:
            while block := tar.fileobj.read(1 << 24):
                if shutil.disk_usage(plain.parent).free < 2 * len(block):
                    raise UserError(f"{plain.parent} has no room to decompress {tar.name!s}. Set XDG_CACHE_HOME.")
                file.write(block)
        partial.replace(plain)
    finally:
        partial.unlink(missing_ok=True)
