"""The copy of batches to a GPU, which overlaps the step before and never makes the host wait."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ssl_models.data.batches import Batch

PIECE_BYTES = 16 * 2**20
"""torch keeps and reuses pinned blocks, but rounds each up to a power of two. Pieces of this size waste nothing."""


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


def send_to_gpu(batches: Iterator[Batch], device: torch.device, ahead: bool) -> Generator[Batch, None, None]:
    """With `ahead`, a thread pins the next batch during the step. A DataLoader would pin all that its workers hold."""
    stream = torch.cuda.Stream(device)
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
