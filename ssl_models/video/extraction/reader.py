"""The work of an extraction's workers: decode videos, and send their frames in full batches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ssl_models.data.loading.batches import Batch
from ssl_models.video.extraction.alteration import Alteration
from ssl_models.video.extraction.crops import centre_crop
from ssl_models.video.extraction.decoding import Damage, decode_frames, duration
from ssl_models.video.extraction.files import checksum_of
from ssl_models.video.features.shards import StoredVideo
from ssl_models.video.features.videos import BrokenVideo


class Job(NamedTuple):
    """A file to decode, and what to make of it."""

    file: str
    entries: list[StoredVideo]
    """The video itself, its altered copies, or both."""


@dataclass(frozen=True, kw_only=True)
class FrameBatch(Batch):
    """Frames of one or more videos, with news of the files that ended among them."""

    pixels: Tensor
    """(N, 3, S, S) uint8."""
    owners: list[tuple[str, float]] = field(default_factory=list)
    """For each frame, the id of its video and its time in seconds."""
    ended: list[Job] = field(default_factory=list)
    """The jobs of which no later batch has frames. Those that failed are in `broken` too."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The files that lost some frames, with what they lost."""
    versions: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The checksum and date of each file that has ended and is not broken."""


class FrameReader(IterableDataset[FrameBatch]):
    """Yields the jobs' frames as squares of `size`. Each worker takes a share of the jobs.

    A batch may hold several short videos, and a long video never lies in memory whole.
    """

    def __init__(self, jobs: Sequence[Job], size: int, batch_size: int) -> None:
        self._jobs = jobs
        self._size = size
        self._batch_size = batch_size

    def __iter__(self) -> Iterator[FrameBatch]:
        worker = get_worker_info()
        jobs = self._jobs[worker.id :: worker.num_workers] if worker else self._jobs
        batch = self._empty_batch()
        for job in jobs:
            try:
                damage = Damage()
                version = _version_of(job.file)  # Before the decoding, so that an edit meanwhile counts as a change.
                for name, time, pixels in self._frames(job, damage):
                    batch.pixels[len(batch.owners)] = pixels
                    batch.owners.append((name, time))
                    if len(batch.owners) == self._batch_size:
                        yield batch
                        batch = self._empty_batch()
                batch.versions[job.file] = version
                if str(damage):
                    batch.damaged[job.file] = str(damage)
            except BrokenVideo as error:
                batch.broken[job.file] = str(error)
            except Exception as error:  # The libraries raise many types on odd input, and the other videos must go on.
                batch.broken[job.file] = f"its decoding failed ({error!r})"
            batch.ended.append(job)
        yield batch.map_tensors(lambda pixels: pixels[: len(batch.owners)].clone())

    def _empty_batch(self) -> FrameBatch:
        channels_last = torch.empty((self._batch_size, self._size, self._size, 3), dtype=torch.uint8)
        return FrameBatch(pixels=channels_last.permute(0, 3, 1, 2))

    def _frames(self, job: Job, damage: Damage) -> Iterator[tuple[str, float, Tensor]]:
        """Yield the id, the time and the pixels of each frame of a job's entries, from one pass over its file."""
        originals = [entry.id for entry in job.entries if entry.original is None]
        copy_names = [entry.id for entry in job.entries if entry.original]
        seconds = duration(job.file) if copy_names else 0
        copies = {name: Alteration(name, seconds) for name in copy_names}
        for frame in decode_frames(job.file, damage):
            for_originals = originals if frame.is_kept else []
            for_copies = [name for name, copy in copies.items() if copy.takes(frame.time)]
            if not for_originals and not for_copies:
                continue
            pixels = frame.pixels()
            for name in for_originals:
                yield name, frame.time, centre_crop(pixels, self._size)
            for name in for_copies:
                yield name, copies[name].frame_count - 1, copies[name](pixels, self._size)
        for name, copy in copies.items():
            if not copy.frame_count:  # Fewer frames were decoded than listed, so it takes the last one.
                yield name, 0, copy(frame.pixels(), self._size)


def _version_of(file: str) -> tuple[str, int]:
    """Return a file's checksum, and its date in nanoseconds."""
    try:
        modified = os.stat(file).st_mtime_ns
        return checksum_of(Path(file)), modified
    except OSError as error:
        raise BrokenVideo(error.strerror) from None
