"""A function over many items, in several processes or threads."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from ssl_models.core.current_file import worker_died
from ssl_models.core.errors import UserError
from ssl_models.core.signals import STOP_SIGNALS
from ssl_models.data.loading.loader import PROCESSES, end_with_parent

A = TypeVar("A")
R = TypeVar("R")

_work: list[Callable[[Any], Any]] = []
"""A worker's function, which is passed once and not with each item."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[A], R], items: Iterable[A], workers: int) -> Iterator[R]:
    """The results in order. Only a few items wait at a time, so `items` may be made as they are needed."""
    if not workers:
        yield from map(work, items)
        return
    earlier, own = set(multiprocessing.active_children()), list[Any]()

    def noting_workers() -> Iterator[A]:
        for item in items:
            yield item
            if len(own) < workers:
                own[:] = set(multiprocessing.active_children()) - earlier | {*own}

    try:
        with ProcessPoolExecutor(workers, PROCESSES, _begin, (work, os.getpid(), PROCESSES.RawValue("b", 0))) as pool:
            yield from _in_order(pool, _work_in_worker, noting_workers(), 2 * workers)
    except BrokenProcessPool:  # The pool has ended the others with SIGTERM.
        dead = min(own, key=lambda worker: worker.exitcode == -signal.SIGTERM, default=None)
        raise UserError(worker_died(dead and dead.pid)) from None


def in_threads(work: Callable[[A], R], items: Iterable[A], workers: int) -> Iterator[R]:
    """The same, for work that lets go of the interpreter's lock, as Pillow's does."""
    if not workers:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        yield from _in_order(pool, work, items, workers)


def _in_order(pool: Executor, work: Callable[[A], R], items: Iterable[A], ahead: int) -> Iterator[R]:
    waiting: deque[Future[R]] = deque()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _work_in_worker(item: Any) -> Any:
    return _work[0](item)


def _begin(work: Callable[[Any], Any], parent: int, closed: Any) -> None:
    _work[:] = [work]
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    end_with_parent(parent, closed)
