"""The work of an extraction's workers: decode videos, and send their frames in full batches."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ssl_models.core.randomness import Purpose, hash_keys, uniform
from ssl_models.data.loading.batches import Batch
from ssl_models.data.views import colour
from ssl_models.video.extraction.decoding import Damage, centre, decode_frames, duration
from ssl_models.video.features.store import StoredVideo
from ssl_models.video.features.videos import BrokenVideo

_SHORTEST, _LONGEST = 3.0, 120.0


class Alteration:
    """A span, a speed, a crop, a flip, other colours and perhaps borders, decided by the copy's id."""

    def __init__(self, name: str, duration: float) -> None:
        key = hash_keys(Purpose.VIEWS, zlib.crc32(name.encode(errors="surrogateescape")))
        draws = uniform(torch.from_numpy(key), 0, 18)[0]
        span, start, speed, side, top, left, flip, bordered, inset, all_round = draws[:10].tolist()
        length = min(max((0.4 + 0.6 * span) * duration, _SHORTEST), duration, _LONGEST)
        self._due = self._start = start * (duration - length)
        self._end, self._speed, self.count = self._start + length, 2 ** (speed - 0.5), 0
        self._side, self._corner, self._flipped = 0.6 + 0.4 * side, (top, left), flip < 0.5
        self._border, self._all_round = (0.05 + 0.15 * inset) * (bordered < 0.3), all_round < 0.5
        self._amounts = ((2 * draws[10:14] - 1) * draws.new_tensor([0.3, 0.3, 0.4, 0.05]))[None]
        self._order = draws[14:].argsort()[None]

    def wants(self, time: float) -> bool:
        """For each frame in turn: whether it is the copy's next, one of its own seconds after the last."""
        if time < self._due or (time > self._end and self.count):
            return False
        self._due += self._speed * (1 + (time - self._due) // self._speed)
        self.count += 1
        return True

    def __call__(self, pixels: Tensor, size: int) -> Tensor:
        height, width = (max(1, round(self._side * length)) for length in pixels.shape[1:])
        top, left = (np.multiply(self._corner, np.subtract(pixels.shape[1:], (height, width)))).astype(int)
        view = centre(pixels[:, top : top + height, left : left + width], size)[None].float()
        view = colour.jitter(view.flip(3) if self._flipped else view, self._amounts, self._order)
        if bar := round(self._border * size):
            inner = F.interpolate(view, size - 2 * bar, mode="bilinear", antialias=True)
            view = F.pad(inner, (bar,) * 4) if self._all_round else F.pad(view[:, :, bar:-bar], (0, 0, bar, bar))
        return view[0].round().to(torch.uint8)


def checksum_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:16]


class Job(NamedTuple):
    file: str
    entries: list[StoredVideo]
    """The video itself, its copies, or both."""


@dataclass(frozen=True, kw_only=True)
class FrameBatch(Batch):
    pixels: Tensor
    """(N, 3, S, S) uint8."""
    owners: list[tuple[str, float]] = field(default_factory=list)
    """Each frame's video, by its id, and its time."""
    ended: list[Job] = field(default_factory=list)
    """No later batch has frames of these. Those that failed are in `broken` too."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The files that lost some frames, with what they lost."""
    versions: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The checksum and date of each file that has ended and is not broken."""


def _version_of(file: str) -> tuple[str, int]:
    """Found before the decoding, so that an edit made meanwhile counts as a change."""
    try:
        modified = os.stat(file).st_mtime_ns
        return checksum_of(Path(file)), modified
    except OSError as error:
        raise BrokenVideo(error.strerror) from None


class FrameReader(IterableDataset[FrameBatch]):
    """A batch may hold several short videos, and a long video never lies in memory whole."""

    def __init__(self, jobs: Sequence[Job], size: int, batch_size: int) -> None:
        self._jobs, self._size, self._batch_size = jobs, size, batch_size

    def __iter__(self) -> Iterator[FrameBatch]:
        worker = get_worker_info()
        batch = self._empty()
        for job in self._jobs[worker.id :: worker.num_workers] if worker else self._jobs:
            try:
                damage = Damage()
                version = _version_of(job.file)
                for name, time, pixels in self._frames(job, damage):
                    batch.pixels[len(batch.owners)] = pixels
                    batch.owners.append((name, time))
                    if len(batch.owners) == self._batch_size:
                        yield batch
                        batch = self._empty()
                batch.versions[job.file] = version
                if str(damage):
                    batch.damaged[job.file] = str(damage)
            except BrokenVideo as error:
                batch.broken[job.file] = str(error)
            except Exception as error:  # The libraries raise many types on odd input, and the other videos must go on.
                batch.broken[job.file] = f"its decoding failed ({error!r})"
            batch.ended.append(job)
        yield batch.map_tensors(lambda pixels: pixels[: len(batch.owners)].clone())

    def _empty(self) -> FrameBatch:
        shape = self._batch_size, self._size, self._size, 3
        return FrameBatch(pixels=torch.empty(shape, dtype=torch.uint8).permute(0, 3, 1, 2))

    def _frames(self, job: Job, damage: Damage) -> Iterator[tuple[str, float, Tensor]]:
        originals, names = [x.id for x in job.entries if x.original is None], [x.id for x in job.entries if x.original]
        seconds = duration(job.file) if names else 0
        copies = {name: Alteration(name, seconds) for name in names}
        for frame in decode_frames(job.file, damage):
            wanting = [name for name, copy in copies.items() if copy.wants(frame.time)]
            if wanting or (originals and frame.is_kept):
                pixels = frame.pixels()
                yield from ((name, frame.time, centre(pixels, self._size)) for name in originals if frame.is_kept)
                yield from ((name, copies[name].count - 1, copies[name](pixels, self._size)) for name in wanting)
        for name in (name for name, copy in copies.items() if not copy.count):  # Fewer frames decoded than were listed.
            yield name, 0, copies[name](frame.pixels(), self._size)
