"""The folders that keep compiled code between jobs.

torch's own place is in /tmp, which a requeued job does not find again. Ours is in the user's cache. On a cluster that
is often one network file system, where two jobs that compile into the same folder damage each other's files. So each
machine of a job locks a folder for itself, and a run reserves its folders until it has finished, for its resume.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO

from ssl_models.core.distributed import gather_json
from ssl_models.core.storage import cache_folder

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_RESERVATION_FILE = "reserved-for"
_RESERVATION_SECONDS = 14 * 86_400


@dataclass(frozen=True)
class _Claim:
    """A folder, and the open file whose lock keeps other jobs out of it."""

    folder: Path
    lock: IO[bytes]


class CompileCache:
    """The compiler's folder. Only the first process on each machine holds a claim, and the others use its folder."""

    def __init__(self) -> None:
        self._claim: _Claim | None = None

    def open(self) -> None:
        """Compile into a folder that no other job uses, unless the user has named one. All processes call it."""
        is_chosen = os.environ.get(_VARIABLE) not in (None, _torchs_own_folder())
        if not is_chosen and os.environ.get("LOCAL_RANK", "0") == "0":
            with suppress(OSError):  # A container's home may be read-only.
                self._take_first(_unreserved_folders())
        self._tell_the_machine()

    def return_to(self, run_folder: Path) -> None:
        """Change to the folder that this run has reserved, if any. All processes call it, before they compile."""
        if self._claim is not None:
            folders = self._claim.folder.parent.glob("job-*")
            with suppress(OSError):
                self._take_first(folder for folder in folders if _reservation(folder) == _name_of(run_folder))
        self._tell_the_machine()

    def reserve(self, run_folder: Path) -> None:
        """Keep other jobs out of the folder while this run is stopped."""
        if self._claim is not None:
            with suppress(OSError):
                (self._claim.folder / _RESERVATION_FILE).write_bytes(_name_of(run_folder))

    def end_reservation(self) -> None:
        """Let other jobs have the folder once this one ends."""
        if self._claim is not None:
            with suppress(OSError):
                (self._claim.folder / _RESERVATION_FILE).unlink()

    def close(self) -> None:
        if self._claim is not None:
            self._claim.lock.close()
            self._claim = None

    def _take_first(self, folders: Iterator[Path]) -> None:
        """Claim the first of the folders that no other job has locked."""
        for folder in folders:
            if self._claim is not None and folder == self._claim.folder:
                return
            lock = _lock(folder)
            if lock is not None:
                self.close()
                self._claim = _Claim(folder, lock)
                return

    def _tell_the_machine(self) -> None:
        """Point every process at the folder that the first one of its machine has claimed."""
        claimed = None if self._claim is None else str(self._claim.folder)
        for machine, folder in gather_json((_machine(), claimed)):
            if machine == _machine() and folder is not None:
                os.environ[_VARIABLE] = folder


def _machine() -> str:
    return os.environ.get("GROUP_RANK", "0")


def _name_of(run_folder: Path) -> bytes:
    return os.fsencode(f"machine {_machine()} of {run_folder}")


def _reservation(folder: Path) -> bytes | None:
    """Return the name of the run that has reserved the folder, if any has."""
    with suppress(OSError):
        return (folder / _RESERVATION_FILE).read_bytes()
    return None


def _unreserved_folders() -> Iterator[Path]:
    """Yield existing folders and then new ones, without end. The reservation of an abandoned run lapses."""
    for number in count():
        folder = cache_folder() / "compiled" / f"job-{number}"
        file = folder / _RESERVATION_FILE
        if not file.exists() or time.time() - file.stat().st_mtime > _RESERVATION_SECONDS:
            yield folder


def _lock(folder: Path) -> IO[bytes] | None:
    """Return the open file that holds the lock, or None if another job has it.

    Raises:
        OSError: The folder cannot be written, or its file system has no locks.
    """
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return None
        raise
    return file


compile_cache = CompileCache()
"""The compiler's folder belongs to the process, so there is one."""


def _torchs_own_folder() -> str | None:
    """Return the folder that torch itself writes into the variable. Its name is private to torch."""
    try:
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    except ImportError:
        return None
    return default_cache_dir()
