"""Write files so that a crash leaves the old content or the new, never a part."""

import errno
import fcntl
import os
import secrets
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ssl_models.core.errors import UserError

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR, errno.EISDIR), "Move the file or folder that is in the way"),
    errno.ENAMETOOLONG: "Shorten the name",
}
"""What the user can do about a failed write, by its error number."""

_MOST_WRITERS = 8
"""So many writers of one file at once have fixed temporary names. Any further ones take random names."""


def cache_folder() -> Path:
    """Return the folder in which ssl_models keeps what it can make again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ssl_models"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a `UserError` that names `path` and a remedy."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk and the folder's permissions")
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. What was saved earlier is untouched. "
            f"{remedy}, then run the same command again."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step. Of several processes that do so at once, the last one's content stays."""
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then takes the place of `path` in one step. After an error it is removed."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _temporary_file(path) as file:
            try:
                file.truncate(0)  # A killed writer may have left something in it.
                yield Path(file.name)
                os.fsync(file.fileno())
                rename_durably(Path(file.name), path)
            finally:
                if _still_has_its_name(file):
                    with suppress(OSError):
                        os.unlink(file.name)


def write_durably(path: Path, content: bytes) -> None:
    """Write a file in place, and wait until its content is on the disk."""
    with path.open("wb") as file:
        _write_to_disk(file, content)


def rename_durably(source: Path, target: Path) -> None:
    """Rename a file or folder, and wait until the new name is on the disk."""
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def path_in_utf8(path: Path) -> Iterator[Path]:
    """Yield `path`, or a link to it if it has bytes that are not UTF-8, which safetensors and TensorBoard refuse."""
    is_utf8 = os.fsencode(path).decode(errors="replace") == str(path)
    if is_utf8:
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path.absolute())
        yield link


def _temporary_file(path: Path) -> BinaryIO:
    """Open a file beside `path` that no other writer uses until it is closed.

    The names come in a fixed order, and a lock shows that one is in use. So what a killed writer has left is taken
    over by the next, and does not pile up.
    """
    # The name is hashed because it may be at the limit of length already. The host is part of it because some shared
    # file systems lock only within a machine.
    stem = zlib.crc32(os.fsencode(f"{socket.gethostname()}/{path.name}"))
    for number in range(_MOST_WRITERS):
        file = path.with_name(f".{stem:08x}-{number}.partial").open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # Another writer holds this one.
            file.close()
            continue
        except OSError:  # This file system has no locks.
            file.close()
            Path(file.name).unlink(missing_ok=True)
            break
        if _still_has_its_name(file):  # Its last holder may have renamed it just before letting go.
            return file
        file.close()
    return path.with_name(f".{secrets.token_hex(8)}.partial").open("xb")


def _still_has_its_name(file: BinaryIO) -> bool:
    """Return whether the name by which `file` was opened still leads to it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except FileNotFoundError:
        return False


def _write_to_disk(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())
