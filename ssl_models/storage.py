"""Writing files so that a crash leaves the old content or the new, never a part."""

import errno
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssl_models.errors import UserError

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR, errno.EISDIR), "Move the file or folder that is in the way"),
    errno.ENAMETOOLONG: "Shorten the name",
}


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
    partial = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")  # Its own name may be at the limit.
    with writing_to(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(partial, content)
            rename_durably(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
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
