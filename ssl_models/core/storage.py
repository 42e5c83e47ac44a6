"""Writing files so that a crash leaves the old content or the new, never a part."""

import errno
import fcntl
import os
import secrets
import socket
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
_MOST_WRITERS = 8
"""Any further writers of one file take random temporary names."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ssl_models"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a message."""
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
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _temporary_file(path) as file:
            try:
                file.truncate(0)
                _write_through(file, content)
                rename_durably(Path(file.name), path)
            finally:
                if _has_its_name(file):
                    with suppress(OSError):
                        os.unlink(file.name)


def _temporary_file(path: Path) -> BinaryIO:
    """Open a file beside `path` that no other writer uses until it is closed.

    The names come in a fixed order, and a lock shows that one is in use. So what a killed writer has left is taken
    over by the next, and does not pile up.
    """
    # The file's own name may be at the limit of length. Some shared file systems lock only within a machine.
    stem = zlib.crc32(os.fsencode(f"{socket.gethostname()}/{path.name}"))
    for number in range(_MOST_WRITERS):
        file = path.with_name(f".{stem:08x}-{number}.partial").open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError:  # This file system has no locks.
            file.close()
            Path(file.name).unlink(missing_ok=True)
            break
        else:
            if _has_its_name(file):  # Its last holder may have renamed it just before letting go.
                return file
        file.close()
    return path.with_name(f".{secrets.token_hex(8)}.partial").open("xb")


def _has_its_name(file: BinaryIO) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except FileNotFoundError:
        return False


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        _write_through(file, content)


def _write_through(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
