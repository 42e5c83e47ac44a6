"""Mapping a function over many items in worker processes or threads, and ending workers with their parent.

Batches for a device come from a DataLoader instead. It deals its items to the workers in turn, which leaves them idle
where the items take unequal times, as videos do. Here a worker takes the next item as soon as it is free.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from ctypes import c_byte
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from ssl_models.core.current_file import worker_died
from ssl_models.core.errors import UserError
from ssl_models.core.signals import STOP_SIGNALS

Item = TypeVar("Item")
Result = TypeVar("Result")

PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
"""How workers start, whatever Python's default is. Forked ones share the lists of files, and are our own children."""

_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 1
"""How long a worker waits for its loader's orderly shutdown before it ends itself."""

_worker_function: Callable[[Any], Any]
"""In a worker process, the function that it applies. It is passed once, and not with each item."""


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Yield `work(item)` for each item, in order, computed by that many processes or, with 0, by this one.

    Only a few items wait at a time, so `items` may be made as they are needed.
    """
    if not workers:
        yield from map(work, items)
        return
    earlier_children = set(multiprocessing.active_children())
    pool_workers: set[BaseProcess] = set()

    def items_while_noting_workers() -> Iterator[Item]:
        # The pool starts its workers as items arrive, and does not say which of them died.
        for item in items:
            yield item
            if len(pool_workers) < workers:
                pool_workers.update(set(multiprocessing.active_children()) - earlier_children)

    try:
        with ProcessPoolExecutor(workers, PROCESSES, _start_worker, (work, os.getpid())) as pool:
            yield from _map_in_order(pool, _call_worker_function, items_while_noting_workers(), ahead=2 * workers)
    except BrokenProcessPool:
        # The pool has ended the other workers with SIGTERM.
        first_to_die = min(pool_workers, key=lambda worker: worker.exitcode == -signal.SIGTERM, default=None)
        raise UserError(worker_died(None if first_to_die is None else first_to_die.pid)) from None


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Yield `work(item)` for each item, in order, computed by that many threads or, with 0, by this one.

    It suits work that lets go of the interpreter's lock, as reading files and Pillow's decoding do.
    """
    if not workers:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        yield from _map_in_order(pool, work, items, ahead=workers)


def end_with_parent(parent_pid: int, is_closed: c_byte | None = None) -> None:
    """Make this worker exit once its parent has gone, or has set the shared flag `is_closed`.

    A loader's worker does not hear SIGTERM, so one that is stuck in a read must end itself.
    """

    def watch() -> None:
        while os.getppid() == parent_pid:
            if is_closed is not None and is_closed.value:
                time.sleep(_SHUTDOWN_SECONDS)
                break
            time.sleep(_POLL_SECONDS)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _map_in_order(
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Yield the results as `pool.map` does, but submit only `ahead` items beyond the one that is awaited."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _start_worker(work: Callable[[Any], Any], parent_pid: int) -> None:
    global _worker_function
    _worker_function = work
    # The parent answers a request to stop. SIGTERM must still work, since the pool ends its workers with it.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_DFL if stop_signal == signal.SIGTERM else signal.SIG_IGN)
    end_with_parent(parent_pid)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
