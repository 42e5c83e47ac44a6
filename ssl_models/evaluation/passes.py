"""One pass of a network over images, without training. The processes share the images, and each counts once."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ssl_models.core.distributed import gather_rows, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.progress import with_progress
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading, load_batches
from ssl_models.data.loading.readers import BatchReader, ChecksumReader
from ssl_models.data.stores import Rows

Measure = Callable[[ImageBatch], Tensor]
"""Returns one row of values, such as its features, for each sample of a batch."""


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put `module` into eval mode without gradients, so that no statistic moves and nothing random is drawn.

    cuDNN does not time its kernels meanwhile, as it would for every new size of image.
    """
    was_benchmarking = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    # Each part gets its own mode back, because the frozen ones were in eval mode already.
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking
        for part, was_training in modes.items():
            part.training = was_training


@dataclass(frozen=True)
class Passes:
    """Applies a `Measure` to images, a batch at a time, and leaves out those that cannot be read.

    Except for `batch`, all processes must call each method together, and all get the whole result.
    """

    network: nn.Module
    """The module that is put into eval mode while a batch is measured."""
    loading: Loading
    batch_size: int
    """Images that one device takes at once."""
    canvas_size: int
    """The side, in pixels, of the canvas that each image is decoded onto."""
    value_map: ValueMap | None
    """How stored values become channels. None reads the images as 8-bit photos."""

    def collect(self, images: Images, measure: Measure, samples: Rows | None = None) -> tuple[Tensor, Tensor]:
        """Return all the indices and rows that `stream` yields. Raise a `UserError` if there are none."""
        parts = list(self.stream(images, measure, samples))
        if not parts:
            raise self.nothing_readable(images)
        index_parts, row_parts = zip(*parts, strict=True)
        return torch.cat(index_parts), torch.cat(row_parts)

    def stream(self, images: Images, measure: Measure, samples: Rows | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices of the readable samples and their rows, on the host, in order and a few batches at a time.

        `samples` are (N,) indices, or (N, 2) pairs that are known by their first index. Unset, they are all images.
        """
        if samples is None:
            samples = np.arange(len(images))
        reader = BatchReader(images, self.value_map, self.canvas_size, replace=False)
        for indices, rows, _ in self._measure_batches(reader, measure, samples):
            yield indices, rows

    def stream_with_checksums(
        self, images: Images, measure: Measure, samples: Rows
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield what `stream` does for (N,) `samples`, and the checksum of the bytes that each row was made from."""
        reader = ChecksumReader(images, self.value_map, self.canvas_size)
        for indices, rows, local_batch in self._measure_batches(reader, measure, samples):
            yield indices, rows, _gather_integers(local_batch.checksums)

    def batch(self, images: Images, samples: Rows) -> ImageBatch | None:
        """Read a few samples as one batch, on this process alone. Return None if none of them can be read."""
        reader = BatchReader(images, self.value_map, self.canvas_size, replace=False)
        with closing(self._load(reader, [samples], workers=0)) as batches:
            return next(batches) or None

    def nothing_readable(self, images: Images) -> UserError:
        """Report the unreadable files, and return the error for a pass in which no image could be read."""
        self.loading.broken.report(len(images))
        return UserError(f"None of the {len(images)} images to evaluate on can be read. check_data says why.")

    def _measure_batches(
        self, reader: BatchReader, measure: Measure, samples: Rows
    ) -> Iterator[tuple[Tensor, Tensor, ImageBatch]]:
        """Yield for each step the indices and rows of all processes, and this process's batch."""
        images_per_sample = math.prod(samples.shape[1:])
        samples_per_step = max(1, self.batch_size // images_per_sample) * process_count()
        local_samples = [
            np.array_split(samples[start : start + samples_per_step], process_count())[process_index()]
            for start in range(0, len(samples), samples_per_step)
        ]
        with closing(self._load(reader, local_samples, self.loading.workers)) as batches:
            for batch in with_progress(batches, len(local_samples), "Batches evaluated"):
                self.loading.broken.note(batch.broken)
                with evaluating(self.network):
                    local_rows = measure(batch).to("cpu", torch.get_default_dtype()) if batch else torch.zeros(0)
                indices = _gather_integers(batch.indices[::images_per_sample])
                if len(indices):
                    # The rows are gathered flat, because a process without images does not know their width.
                    rows = torch.cat(gather_rows(local_rows.flatten())).view(len(indices), -1)
                    yield indices, rows, batch

    def _load(self, reader: BatchReader, batches: Sequence[Rows], workers: int) -> Generator[ImageBatch, None, None]:
        """Decode each batch of samples. The keys for random views depend on the samples alone, not on the step."""
        requests = [(samples, hash_keys(Purpose.VIEWS, samples)) for samples in batches]
        return load_batches(reader, requests, min(workers, len(requests)), self.loading.device)


def _gather_integers(values: Sequence[int]) -> Tensor:
    """Return the values of all processes, one after another."""
    return torch.cat(gather_rows(torch.tensor(values, dtype=torch.int64)))
