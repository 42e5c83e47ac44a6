"""The work of an extraction's workers: decode videos, and send their frames in full batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ssl_models.data.batches import Batch
from ssl_models.methods.tca.extraction.copies import Alteration
from ssl_models.methods.tca.extraction.decoding import centre, decode_frames, duration
from ssl_models.methods.tca.features.shards import Entry
from ssl_models.methods.tca.features.videos import BrokenVideo


class Job(NamedTuple):
    file: str
    entries: list[Entry]
    """The video itself, its copies, or both."""


@dataclass(frozen=True, kw_only=True)
class FrameBatch(Batch):
    pixels: Tensor
    """(N, 3, S, S) uint8."""
    owners: list[tuple[str, float]] = field(default_factory=list)
    """Each frame's video, by its id, and its time."""
    ended: list[Job] = field(default_factory=list)
    """No later batch has frames of these. Those that failed are in `broken` too."""


class FrameReader(IterableDataset[FrameBatch]):
    """A batch may hold several short videos, and a long video never lies in memory whole."""

    def __init__(self, jobs: Sequence[Job], size: int, batch_size: int) -> None:
        self._jobs, self._size, self._batch_size = jobs, size, batch_size

    def __iter__(self) -> Iterator[FrameBatch]:
        worker = get_worker_info()
        batch = self._empty()
        for job in self._jobs[worker.id :: worker.num_workers] if worker else self._jobs:
            try:
                for name, time, pixels in self._frames(job):
                    batch.pixels[len(batch.owners)] = pixels
                    batch.owners.append((name, time))
                    if len(batch.owners) == self._batch_size:
                        yield batch
                        batch = self._empty()
            except BrokenVideo as error:
                batch.broken[job.file] = str(error)
            batch.ended.append(job)
        yield batch.map_tensors(lambda pixels: pixels[: len(batch.owners)].clone())

    def _empty(self) -> FrameBatch:
        shape = self._batch_size, self._size, self._size, 3
        return FrameBatch(pixels=torch.empty(shape, dtype=torch.uint8).permute(0, 3, 1, 2))

    def _frames(self, job: Job) -> Iterator[tuple[str, float, Tensor]]:
        originals, names = [x.id for x in job.entries if x.original is None], [x.id for x in job.entries if x.original]
        seconds = duration(job.file) if names else 0
        copies = {name: Alteration(name, seconds) for name in names}
        for frame in decode_frames(job.file):
            wanting = [name for name, copy in copies.items() if copy.wants(frame.time)]
            if wanting or (originals and frame.is_kept):
                pixels = frame.pixels()
                yield from ((name, frame.time, centre(pixels, self._size)) for name in originals if frame.is_kept)
                yield from ((name, copies[name].count - 1, copies[name](pixels, self._size)) for name in wanting)
        for name in (name for name, copy in copies.items() if not copy.count):  # Fewer frames decoded than were listed.
            yield name, 0, copies[name](frame.pixels(), self._size)
