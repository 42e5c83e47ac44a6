"""Copying batches to a CUDA device through page-locked memory, so that each copy overlaps the step before it."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ssl_models.data.loading.batches import Batch, is_host_tensor

PIECE_BYTES = 16 * 2**20
"""torch keeps and reuses pinned blocks, but rounds each up to a power of two. Pieces of this size waste nothing."""


def send_without_waiting(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a small tensor of the host on any `device`. The host does not wait for a copy to a CUDA device."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def send_to_gpu(batches: Iterator[Batch], device: torch.device, ahead: bool) -> Generator[Batch, None, None]:
    """Yield the batches with their tensors on `device`. With `ahead`, a thread pins the next batch during the step.

    A DataLoader's own `pin_memory` would pin all the batches that its workers hold.
    """
    device_index = torch.cuda.current_device() if device.index is None else device.index
    stream = _copying_stream(device_index)
    pinned_batches = map(_PinnedBatch, batches)
    if not ahead:
        yield from (batch.send(stream) for batch in pinned_batches)
        return
    pinning_thread = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(stream.device,))
    try:
        next_batch = pinning_thread.submit(next, pinned_batches, None)
        while (batch := next_batch.result()) is not None:
            next_batch = pinning_thread.submit(next, pinned_batches, None)
            yield batch.send(stream)
    finally:
        pinning_thread.shutdown(wait=False)  # It may be waiting for a worker, which ends only after this.


class _PinnedBatch:
    """A batch's content in page-locked memory. Nothing of it lies in a worker's buffers any longer."""

    def __init__(self, batch: Batch) -> None:
        host_tensors: dict[str, Any] = {
            name: (value[0].clone(),) for name, value in vars(batch).items() if is_host_tensor(value)
        }
        # The outline is the batch with meta tensors. Their contents wait in the queue, in the order of the fields.
        self._pinned_tensors: deque[list[Tensor]] = deque()
        self._outline = replace(batch, **host_tensors).map_tensors(self._pin)

    def send(self, stream: torch.cuda.Stream) -> Batch:
        """Return the batch on the device. The host runs ahead, so a copy on its own stream overlaps the step before."""
        compute_stream = torch.cuda.current_stream(stream.device)

        def copy_to_device(outline: Tensor) -> Tensor:
            on_device = torch.empty(outline.shape, dtype=outline.dtype, device=stream.device)
            for target, source in zip(_split_into_pieces(on_device), self._pinned_tensors.popleft(), strict=True):
                target.copy_(source, non_blocking=True)
            on_device.record_stream(compute_stream)
            return on_device

        with torch.cuda.stream(stream):
            batch = self._outline.map_tensors(copy_to_device)
        compute_stream.wait_stream(stream)
        return batch

    def _pin(self, tensor: Tensor) -> Tensor:
        self._pinned_tensors.append([piece.pin_memory() for piece in _split_into_pieces(tensor)])
        return tensor.to("meta")


def _split_into_pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(PIECE_BYTES // tensor.itemsize)


@cache
def _copying_stream(device_index: int) -> torch.cuda.Stream:
    """Return the device's one stream for copies.

    torch keeps freed memory apart for each stream, so every new stream would reserve more.
    """
    return torch.cuda.Stream(device_index)
