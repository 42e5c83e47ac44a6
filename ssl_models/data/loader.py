"""Worker processes, whose batches arrive on the device."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ssl_models.data.batches import READ_AHEAD, Batch
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.transfer import send_to_gpu
from ssl_models.errors import UserError
from ssl_models.signals import STOP_SIGNALS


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
    closed = multiprocessing.RawValue("b", 0)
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
                collate_fn=_unchanged,
                worker_init_fn=partial(end_with_parent, os.getpid(), closed),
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
    return batch


def _unchanged(batch: Any) -> Any:
    return batch


def end_with_parent(parent: int, closed: Any, _worker: int = 0) -> None:
    """Deaf to SIGTERM, a worker stuck in a read must end itself."""

    def watch() -> None:
        while os.getppid() == parent and not closed.value:
            time.sleep(0.2)
        if closed.value:
            time.sleep(1)  # Time for the loader's orderly shutdown.
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
