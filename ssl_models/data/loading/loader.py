"""The loader: worker processes that read batches, and the hand-over of those batches to the training process."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from ctypes import c_byte
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ssl_models.core.errors import UserError
from ssl_models.core.signals import STOP_SIGNALS
from ssl_models.data.loading.batches import READ_AHEAD, Batch, is_host_tensor
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.gpu_transfer import send_to_gpu
from ssl_models.data.workers import PROCESSES, end_with_parent

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a pass over a data set brings its samples to the device, and the precision that they meet there."""

    workers: int
    device: torch.device
    autocast: Callable[[], AbstractContextManager[Any]]
    broken: BrokenFiles
    """Collects the files that the pass cannot read."""

    def for_scoring(self, features: Tensor) -> Tensor:
        """Move features to a CUDA device, which would otherwise idle while the process's one thread scores them.

        Apple's GPU has no float64, so there they stay where they are.
        """
        return features.to(self.device) if self.device.type == "cuda" else features


def load_batches(
    reader: Dataset[Any],
    requests: Iterable[Any] | None,
    workers: int,
    device: torch.device,
    complete: Callable[[Any], Any] | None = None,
) -> Generator[Any, None, None]:
    """Yield a reader's batches on the device. Closing the generator ends the workers.

    Args:
        reader: Gives a whole `Batch`, or a `UserError` to raise, for each request.
        requests: What to ask of it, in order. None for a reader that is iterated.
        workers: How many processes read. With 0, this one does.
        device: Where the batches' tensors go.
        complete: Finishes each batch once it is on the device.
    """
    is_closed = PROCESSES.RawValue("b", 0)
    on_host = _start_loader(reader, requests, workers, is_closed)
    if device.type == "cuda":
        on_device = send_to_gpu(on_host, device, ahead=workers > 0)
    else:
        # A worker will write to its buffers again, so its batches are copied even where the device is the CPU.
        on_device = (batch.map_tensors(lambda tensor: tensor.to(device, copy=workers > 0)) for batch in on_host)
    try:
        for batch in on_device:
            yield batch if complete is None else complete(batch)
    finally:
        is_closed.value = 1
        on_device.close()
        del on_host  # A DataLoader shuts its workers down when its iterator is freed.


def _start_loader(
    reader: Dataset[Any], requests: Iterable[Any] | None, workers: int, is_closed: c_byte
) -> Iterator[Batch]:
    """Start the workers at once, and return an iterator over their batches."""
    # A scheduler signals every process of a job. Workers inherit this mask, and so live until the run has saved.
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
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
                collate_fn=_share_or_pipe,
                worker_init_fn=partial(_start_worker, os.getpid(), is_closed),
                generator=torch.Generator(),  # Otherwise starting a loader would draw from the model's generator.
            )
            return map(_receive, loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def _start_worker(parent_pid: int, is_closed: c_byte, _worker_id: int) -> None:
    sys.excepthook = _report_unless_hung_up  # The thread that hands shared memory over calls it.
    end_with_parent(parent_pid, is_closed)


def _report_unless_hung_up(error_type: type[BaseException], *details: Any) -> None:
    """Print a worker's uncaught error, unless it only means that the parent hung up.

    A signal, or another worker's death, can make the parent hang up while it takes a batch. The parent says why.
    """
    if not issubclass(error_type, ConnectionError | EOFError):
        sys.__excepthook__(error_type, *details)


def _share_or_pipe(batch: Any) -> Any:
    """Move a worker's batch into shared memory or, where that is full, prepare it to travel by value.

    torch would share the tensors in a thread whose failure nobody hears of, and the run would hang.
    """
    if not get_worker_info() or not isinstance(batch, Batch):
        return batch
    tensors = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor) or is_host_tensor(value)}
    try:
        tree_map_only(Tensor, Tensor.share_memory_, tensors)
    except RuntimeError:
        return replace(batch, **tree_map_only(Tensor, _PipedTensor, tensors), is_piped=True)
    return batch


class _PipedTensor:
    """A tensor that is pickled by value, and is a tensor again when it is unpickled."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._values,)


def _receive(batch: Batch | UserError) -> Batch:
    """Return the batch that a worker sent, or raise the error that it sent instead."""
    if isinstance(batch, UserError):
        raise batch
    if batch.is_piped:
        _warn_once_of_full_shared_memory()
    return batch


@cache
def _warn_once_of_full_shared_memory() -> None:
    log.warning("Shared memory is full, so batches travel more slowly. Enlarge /dev/shm, as with docker --shm-size 8g.")
