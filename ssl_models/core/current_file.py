"""Which file each process is reading, so that the death of a worker can name it."""

import mmap
import os
import threading

_SLOTS, _SLOT_BYTES = 4096, 1024
_shared = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)  # Forked workers share it. Only the pages that are used take memory.
_own = threading.local()


def set_current_file(name: str) -> None:
    _own.name, pid = name, os.getpid()
    entry = b"%d %s\0" % (pid, os.fsencode(name)[32 - _SLOT_BYTES :])
    start = pid % _SLOTS * _SLOT_BYTES
    _shared[start : start + len(entry)] = entry


def get_current_file() -> str:
    return getattr(_own, "name", "a file")


def worker_died(pid: int | None) -> str:
    """The message for it."""
    start = (pid or 0) % _SLOTS * _SLOT_BYTES
    owner, _, name = _shared[start : start + _SLOT_BYTES].partition(b"\0")[0].partition(b" ")
    file = f" Its last file was {os.fsdecode(name)}." if owner == b"%d" % (pid or 0) else ""
    return (
        f"A worker process died.{file} If it happens there again, move that file away. Otherwise memory has most "
        "likely run out: lower --num-workers."
    )
