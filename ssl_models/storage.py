"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ssl_models.errors import UserError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ssl_models"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. What was saved earlier is untouched. "
            "Free some space or check the folder's permissions, then run the same command again."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing_to(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(partial, content)
            rename_durably(partial, path)
        finally:
            partial.unlink(missing_ok=True)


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
