"""Keep track of the file that each process is reading, so that a warning or the death of a worker can name it.

A worker that crashes in a decoder reports nothing. Each therefore writes its process id and its file's name into a
slot of shared memory, where the parent finds them.
"""

import mmap
import os
import threading

_SLOTS = 4096
_SLOT_BYTES = 1024
_NAME_BYTES = _SLOT_BYTES - 32
"""How much of the end of a name is kept. The rest of a slot is room for the process id."""

_shared = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)  # Forked workers share it. Only the pages that are used take memory.
_this_thread = threading.local()


def set_current_file(name: str) -> None:
    """Note that this thread is about to read the file `name`."""
    _this_thread.name = name
    pid = os.getpid()
    entry = b"%d %s\0" % (pid, os.fsencode(name)[-_NAME_BYTES:])
    start = pid % _SLOTS * _SLOT_BYTES
    _shared[start : start + len(entry)] = entry


def get_current_file() -> str:
    """Return the name of the file that this thread is reading, or "a file" if it has noted none."""
    return getattr(_this_thread, "name", "a file")


def worker_died(pid: int | None) -> str:
    """Return the message for the death of the worker `pid`, with its last file where that is known."""
    name = _last_file_of(pid or 0)
    about_file = "" if name is None else f" Its last file was {name}."
    return (
        f"A worker process died.{about_file} If it happens there again, move that file away. Otherwise memory has most "
        "likely run out: lower --num-workers."
    )


def _last_file_of(pid: int) -> str | None:
    """Return the file that a process noted last, or None if its slot is empty or another process has taken it."""
    start = pid % _SLOTS * _SLOT_BYTES
    entry = _shared[start : start + _SLOT_BYTES].partition(b"\0")[0]
    owner, _, name = entry.partition(b" ")
    return os.fsdecode(name) if owner == b"%d" % pid else None
