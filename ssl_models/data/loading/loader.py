"""Worker processes, and the copy of their batches to the device, which overlaps the step before."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ssl_models.core.errors import UserError
from ssl_models.core.signals import STOP_SIGNALS
from ssl_models.data.loading.batches import READ_AHEAD, Batch
from ssl_models.data.loading.broken import BrokenFiles

log = logging.getLogger(__name__)

PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
"""Whatever Python's default is. Forked workers share the lists of files, and are this process's own children."""
PIECE_BYTES = 16 * 2**20
"""torch keeps and reuses pinned blocks, but rounds each up to a power of two. Pieces of this size waste nothing."""


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How samples reach the device, and the precision that they meet there."""

    workers: int
    device: torch.device
    autocast: Callable[[], AbstractContextManager[Any]]
    broken: BrokenFiles

    def for_scoring(self, features: Tensor) -> Tensor:
        """On the GPU, which would otherwise idle beside a process's one thread. Apple's has no float64."""
        return features.to(self.device) if self.device.type == "cuda" else features


def load_batches(
    reader: Dataset[Any],
    requests: Iterable[Any] | None,
    workers: int,
    device: torch.device,
    complete: Callable[[Any], Any] | None = None,
) -> Generator[Any, None, None]:
    """`reader`'s batches, on `device`, where `complete` may finish each. Closing the generator ends the workers."""
    closed = PROCESSES.RawValue("b", 0)
    # A scheduler signals every process of a job. Workers inherit this mask, and so live until the run has saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                reader,
                batch_size=None,
                sampler=requests,
                num_workers=workers,
                prefetch_factor=READ_AHEAD if workers else None,
                multiprocessing_context=PROCESSES if workers else None,
                collate_fn=_ready_to_send,
                worker_init_fn=partial(_begin_worker, os.getpid(), closed),
                generator=torch.Generator(),  # Otherwise starting a loader would draw from the model's generator.
            )
            batches = map(_raise_if_error, loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if device.type == "cuda":
        arriving = send_to_gpu(batches, device, ahead=workers > 0)
    else:  # A worker will write to its buffers again.
        arriving = (batch.map_tensors(lambda x: x.to(device, copy=workers > 0)) for batch in batches)
    try:
        for batch in arriving:
            yield batch if complete is None else complete(batch)
    finally:
        closed.value = 1
        arriving.close()
        del batches


def _raise_if_error(batch: Batch | UserError) -> Batch:
    if isinstance(batch, UserError):
        raise batch
    if batch.is_piped:
        _warn_of_pipes()
    return batch


@cache
def _warn_of_pipes() -> None:
    log.warning("Shared memory is full, so batches travel more slowly. Enlarge /dev/shm, as with docker --shm-size 8g.")


class _Piped:
    """Arrives as the tensor, by value."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._values,)


def _ready_to_send(batch: Any) -> Any:
    """torch would share the tensors in a thread whose failure nobody hears of, and the run would hang."""
    if not get_worker_info() or not isinstance(batch, Batch):
        return batch
    tensors = {name: x for name, x in vars(batch).items() if isinstance(x, Tensor) or _stays_on_host(x)}
    try:
        tree_map_only(Tensor, Tensor.share_memory_, tensors)
    except RuntimeError:
        return replace(batch, **tree_map_only(Tensor, _Piped, tensors), is_piped=True)
    return batch


def _begin_worker(parent: int, closed: Any, _worker: int) -> None:
    def report(kind: type[BaseException], *details: Any) -> None:
        """A signal, or another worker's death, can make the parent hang up while it takes a batch. It says why."""
        if not issubclass(kind, ConnectionError | EOFError):
            sys.__excepthook__(kind, *details)

    sys.excepthook = report  # The thread that hands shared memory over calls it.
    end_with_parent(parent, closed)


def end_with_parent(parent: int, closed: Any) -> None:
    """Deaf to SIGTERM, a worker stuck in a read must end itself."""

    def watch() -> None:
        while os.getppid() == parent and not closed.value:
            time.sleep(0.2)
        if closed.value:
            time.sleep(1)  # Time for the loader's orderly shutdown.
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


class _Pinned:
    """A batch's content in page-locked memory. Nothing of it lies in a worker's buffers any longer."""

    def __init__(self, batch: Batch) -> None:
        self._pieces = deque[list[Tensor]]()
        on_host: dict[str, Any] = {name: (x[0].clone(),) for name, x in vars(batch).items() if _stays_on_host(x)}
        self._shapes = replace(batch, **on_host).map_tensors(self._pin)

    def _pin(self, x: Tensor) -> Tensor:
        self._pieces.append([piece.pin_memory() for piece in _pieces_of(x)])
        return x.to("meta")

    def send(self, stream: torch.cuda.Stream) -> Batch:
        """The host runs ahead of the device, so a copy on a stream of its own overlaps the step before."""
        compute = torch.cuda.current_stream(stream.device)

        def copy(like: Tensor) -> Tensor:
            target = torch.empty(like.shape, dtype=like.dtype, device=stream.device)
            for place, piece in zip(_pieces_of(target), self._pieces.popleft(), strict=True):
                place.copy_(piece, non_blocking=True)
            target.record_stream(compute)
            return target

        with torch.cuda.stream(stream):
            batch = self._shapes.map_tensors(copy)
        compute.wait_stream(stream)
        return batch


def _pieces_of(x: Tensor) -> tuple[Tensor, ...]:
    return x.flatten().split(PIECE_BYTES // x.itemsize)


def _stays_on_host(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 1 and isinstance(value[0], Tensor)


@cache
def _copying_stream(device_index: int) -> torch.cuda.Stream:
    """One for each device: torch keeps freed memory apart for each stream, so every new one would reserve more."""
    return torch.cuda.Stream(device_index)


def send_to_gpu(batches: Iterator[Batch], device: torch.device, ahead: bool) -> Generator[Batch, None, None]:
    """With `ahead`, a thread pins the next batch during the step. A DataLoader would pin all that its workers hold."""
    stream = _copying_stream(torch.cuda.current_device() if device.index is None else device.index)
    pinned = map(_Pinned, batches)
    if not ahead:
        yield from (batch.send(stream) for batch in pinned)
        return
    thread = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(stream.device,))
    try:
        coming = thread.submit(next, pinned, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, pinned, None)
            yield batch.send(stream)
    finally:
        thread.shutdown(wait=False)  # It may be waiting for a worker, which ends only after this.
