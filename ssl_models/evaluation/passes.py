"""One pass of a network over images. The processes share them, and each image counts once."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import gather_rows, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import Images, Rows
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading, load_batches
from ssl_models.data.loading.readers import BatchReader, ChecksumReader

Measure = Callable[[ImageBatch], Tensor]
"""Gives one row for each sample of a batch."""


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradient, so that no statistic moves and nothing random is drawn.

    cuDNN does not time its kernels here, as it would for every new size of image.
    """
    times_kernels = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    modes = {part: part.training for part in module.modules()}  # Frozen parts were in eval mode already.
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.benchmark = times_kernels
        for part, was_training in modes.items():
            part.training = was_training


@dataclass(frozen=True)
class Passes:
    """All processes call each method together, and all get the whole result."""

    network: nn.Module
    """Is in eval mode while a batch is measured."""
    loading: Loading
    batch_size: int
    """Images that one device takes at once."""
    canvas_size: int

    def stream(self, images: Images, measure: Measure, samples: Rows | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The indices of the readable samples and their rows, on the host: in order, a few batches at a time.

        `samples` are (N,) indices or (N, 2) pairs, which are known by their first index. Unset: every image.
        """
        samples = np.arange(len(images)) if samples is None else samples
        for indices, rows, _ in self._measured(BatchReader(images, self.canvas_size, replace=False), measure, samples):
            yield indices, rows

    def stream_with_checksums(
        self, images: Images, measure: Measure, samples: Rows
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """As `stream`, for single images, with the checksum of the bytes that each row was made from."""
        for indices, rows, batch in self._measured(ChecksumReader(images, self.canvas_size), measure, samples):
            yield indices, rows, torch.cat(gather_rows(torch.tensor(batch.checksums, dtype=torch.int64)))

    def _measured(
        self, reader: BatchReader, measure: Measure, samples: Rows
    ) -> Iterator[tuple[Tensor, Tensor, ImageBatch]]:
        """Yield the indices and rows of all processes, and this one's batch."""
        members = math.prod(samples.shape[1:])
        at_once = max(1, self.batch_size // members) * process_count()
        parts = [
            np.array_split(samples[start : start + at_once], process_count())[process_index()]
            for start in range(0, len(samples), at_once)
        ]
        with closing(self._batches(reader, parts, self.loading.workers)) as batches:
            for batch in with_progress(batches, len(parts), "Batches evaluated"):
                self.loading.broken.note(batch.broken)
                with evaluating(self.network):
                    rows = measure(batch).to("cpu", torch.get_default_dtype()) if batch else torch.zeros(0)
                indices = torch.cat(gather_rows(torch.tensor(batch.indices[::members], dtype=torch.int64)))
                if len(indices):
                    # Flat, because a process without images does not know the width of a row.
                    yield indices, torch.cat(gather_rows(rows.flatten())).view(len(indices), -1), batch

    def collect(self, images: Images, measure: Measure, samples: Rows | None = None) -> tuple[Tensor, Tensor]:
        """All that `stream` gives."""
        found = list(self.stream(images, measure, samples))
        if not found:
            raise self.nothing_readable(images)
        return torch.cat([indices for indices, _ in found]), torch.cat([rows for _, rows in found])

    def nothing_readable(self, images: Images) -> UserError:
        self.loading.broken.report(len(images))
        return UserError(f"None of the {len(images)} images to evaluate on can be read. check_data says why.")

    def batch(self, images: Images, samples: Rows) -> ImageBatch | None:
        """A few samples, on this process alone; None if none of them can be read."""
        reader = BatchReader(images, self.canvas_size, replace=False)
        with closing(self._batches(reader, [samples], workers=0)) as batches:
            return next(batches) or None

    def _batches(self, reader: BatchReader, parts: Sequence[Rows], workers: int) -> Generator[ImageBatch, None, None]:
        requests = [(part, hash_keys(Purpose.VIEWS, part)) for part in parts]
        return load_batches(reader, requests, min(workers, len(requests)), self.loading.device)
