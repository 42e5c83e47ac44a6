"""A feature store's folder: its shards, and the backbone, whitening and settings that made them."""

import errno
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.stores import upgrade_entries, upgrade_record
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.video.features.videos import Videos
from ssl_models.weights.files import read_metadata, read_weights

FORMAT_VERSION = 2
SHARD_BYTES = 256 << 20
SHARD_VIDEOS = 20_000
RECORD_FILE = "store.json"
BACKBONE_FILE = "backbone.safetensors"
WHITENING_FILE = "whitening.safetensors"
RAW_FOLDER = "unwhitened"
"""Holds the features of an extraction until it ends."""
INDEX_FOLDER = "index"


class StoredVideo(NamedTuple):
    id: str
    stamp: str
    """Changes when the video's file does."""
    original: str | None = None
    """The id of the video that this is an altered copy of."""
    checksum: str | None = None
    """Of all of the file. The stamp is quick to find, and covers only the size and the ends."""
    modified: int | None = None
    """The file's date in nanoseconds. While that stays, the checksum is not found again."""


class Stored(NamedTuple):
    entry: StoredVideo
    frames: Tensor
    times: Tensor
    vector: Tensor | None = None


def shard_files(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(folder.glob("shard-*.safetensors"))


def next_number(folder: Path) -> int:
    return 1 + max((int(file.stem.split("-")[1]) for file in shard_files(folder)), default=-1)


class ShardWriter:
    """Collects videos, and writes them once they fill a shard. Writers that work at once need different `suffix`es."""

    def __init__(self, folder: Path, number: int, suffix: str = "") -> None:
        self._folder, self._number, self._suffix = folder, number, suffix
        self._waiting: list[Stored] = []
        self._bytes = 0

    def add(self, video: Stored) -> None:
        self._waiting.append(video._replace(frames=video.frames.to("cpu", torch.float16, copy=True)))
        self._bytes += 2 * video.frames.numel()
        if self._bytes >= SHARD_BYTES or len(self._waiting) >= SHARD_VIDEOS:
            self.flush()

    def flush(self) -> None:
        if not (videos := self._waiting):
            return
        tensors = {
            "frames": torch.cat([video.frames for video in videos]),
            "times": torch.cat([video.times for video in videos]).float(),
            "lengths": torch.tensor([len(video.frames) for video in videos]),
        }
        if vectors := [video.vector for video in videos if video.vector is not None]:
            tensors["vectors"] = torch.stack(vectors).to("cpu", torch.float16)
        file = self._folder / f"shard-{self._number:06}{self._suffix}.safetensors"
        _write_shard(file, tensors, [video.entry for video in videos])
        self._waiting, self._bytes, self._number = [], 0, self._number + 1


def read_entries(file: Path) -> list[StoredVideo]:
    metadata = read_metadata(file)
    check_format_version(metadata.get("format_version"), FORMAT_VERSION, file)
    try:
        rows = upgrade_entries(json.loads(metadata["videos"]), int(metadata["format_version"]))
        return [StoredVideo(*row) for row in rows]
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{file} is damaged. Remove it, and the command that wrote it will make it again.") from None


def rewrite_shard(file: Path, is_kept: Sequence[bool]) -> None:
    """In one step, without some of its videos. It is deleted if none is left."""
    if not any(is_kept):
        with writing_to(file):
            return file.unlink()
    tensors, videos = read_weights(file)[0], torch.tensor(is_kept)
    frames = videos.repeat_interleave(tensors["lengths"])
    for name, values in tensors.items():
        if len(values):  # An index keeps no times.
            tensors[name] = values[frames if name in ("frames", "times") else videos]
    _write_shard(file, tensors, list(compress(read_entries(file), is_kept)))


def _write_shard(file: Path, tensors: dict[str, Tensor], entries: Sequence[StoredVideo]) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), "videos": json.dumps(entries)}
    write_atomically(file, safetensors.torch.save(tensors, metadata))


def newest_entries(shards: Iterable[Sequence[StoredVideo]]) -> dict[str, tuple[StoredVideo, int, int]]:
    """For each id: its entry, the place of its shard, and its own place in that shard. A later shard wins."""
    found = {x.id: (x, number, at) for number, entries in enumerate(shards) for at, x in enumerate(entries)}
    stamps = {name: entry.stamp for name, (entry, *_) in found.items()}
    return {name: x for name, x in found.items() if stamps.get(x[0].original or name, x[0].stamp) == x[0].stamp}


class Shard(NamedTuple):
    entries: list[StoredVideo]
    tensors: dict[str, Tensor]
    """Mapped into memory. They stay as they are when the file is replaced."""


def read_shards(folder: Path) -> list[Shard]:
    """Return the shards as they all were at one moment, the oldest first, whatever other processes write meanwhile."""
    opened: dict[tuple[Path, int, int, int], Shard] = {}
    while True:
        versions = _versions(folder)
        try:
            for version in versions:
                if version not in opened:
                    opened[version] = Shard(read_entries(version[0]), read_weights(version[0])[0])
        except (UserError, RuntimeError):  # torch raises the latter for a file that shrinks while it is opened.
            if _versions(folder) == versions:
                raise
        else:
            if _versions(folder) == versions:
                return [opened[version] for version in versions]


def _versions(folder: Path) -> list[tuple[Path, int, int, int]]:
    """Each shard's file, with numbers that change when it is replaced."""
    versions = []
    for file in shard_files(folder):
        with suppress(FileNotFoundError):
            status = file.stat()
            versions.append((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return versions


class ShardedVideos(Videos):
    def __init__(self, location: str, shards: Sequence[Shard], identity: str | None = None) -> None:
        found = newest_entries([shard.entries for shard in shards])
        self.location, self.identity, self.ids = location, identity, sorted(found)
        self.entries = [found[name][0] for name in self.ids]
        self.stamps, place = [entry.stamp for entry in self.entries], {x: at for at, x in enumerate(self.ids)}
        self.originals = np.array([place.get(x.original or x.id, place[x.id]) for x in self.entries], np.int64)
        self._shards = [shard.tensors for shard in shards]
        self._shard, self._place = np.array([found[name][1:] for name in self.ids], np.int64).reshape(-1, 2).T
        try:
            self.width = self._shards[0]["frames"].shape[1]
            lengths = [shard["lengths"].numpy() for shard in self._shards]
            at = np.cumsum([0, *map(len, lengths)])[self._shard] + self._place
            self.lengths, self._starts = (
                np.concatenate(lengths)[at],
                np.concatenate([x.cumsum() - x for x in lengths])[at],
            )
            if any(x["frames"].shape != (n.sum(), self.width) for x, n in zip(self._shards, lengths, strict=True)):
                raise ValueError
        except (KeyError, IndexError, ValueError):
            raise UserError(f"The shards in {location} are damaged, or belong to different stores.") from None

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        return self._rows("frames", index)[start:stop]

    def times(self, index: int) -> Tensor:
        return self._rows("times", index)

    def content_key(self, index: int) -> str:
        """A file's stamp is the same in any store, and its altered copies have it too."""
        return self.stamps[index] or super().content_key(index)

    def _rows(self, name: str, index: int) -> Tensor:
        return self._shards[self._shard[index]][name].narrow(0, int(self._starts[index]), int(self.lengths[index]))

    def all_frames(self, indices: np.ndarray) -> Tensor:
        """Those of many videos, end to end."""
        lengths, shards = self.lengths[indices], self._shard[indices].repeat(self.lengths[indices])
        rows = np.arange(lengths.sum()) + (self._starts[indices] - lengths.cumsum() + lengths).repeat(lengths)
        found = torch.empty(len(rows), self.width, dtype=torch.float16)
        for number in np.unique(self._shard[indices]).tolist():
            own = np.flatnonzero(shards == number)
            found[own] = self._shards[number]["frames"][rows[own]]
        return found

    def vectors(self, indices: np.ndarray) -> Tensor:
        """(len(indices), D) float32."""
        found = torch.empty(len(indices), self._shards[0]["vectors"].shape[1])
        for number, shard in enumerate(self._shards):
            own = np.flatnonzero(self._shard[indices] == number)
            found[own] = shard["vectors"][self._place[indices[own]]].to(found.dtype)
        return found


@dataclass(frozen=True, kw_only=True)
class StoreRecord:
    weights: str
    backbone_digest: str
    image_size: int
    pooling: str
    components: int | None
    """None for features that are not whitened."""
    identity: str | None = None
    """Of the backbone, pooling and whitening together. Known once the whitening is."""
    fitted_on_videos: int | None = None
    keeps_whitening: bool = False
    """Whether the user has chosen to keep the whitening, however far the store outgrows it."""
    folders: dict[str, str] = field(default_factory=dict)
    """Each folder that videos came from, and what their ids begin with."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The files that the last extraction skipped, with the reasons."""

    def roots(self, name: str) -> list[str]:
        """The folders that a video may have come from. There are several where one has moved, or lies in another."""
        return [root for root, prefix in self.folders.items() if name.startswith(prefix) and self._owns(prefix, name)]

    def _owns(self, prefix: str, name: str) -> bool:
        """Unless the id begins with the name of another folder that was added from elsewhere."""
        own = [Path(root) for root, other in self.folders.items() if other == prefix]
        longer = [root for root, other in self.folders.items() if len(other) > len(prefix) and name.startswith(other)]
        return all(any(Path(root).is_relative_to(x) for x in own) for root in longer)

    def places(self, name: str) -> list[Path]:
        return [Path(root, name.removeprefix(self.folders[root])) for root in self.roots(name)]

    def file_of(self, name: str) -> Path | None:
        return next((place for place in self.places(name) if os.path.isfile(place)), None)

    def write(self, folder: Path) -> None:
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / RECORD_FILE, json.dumps(document, indent=2).encode())

    @classmethod
    def read(cls, folder: Path) -> "StoreRecord":
        file = folder / RECORD_FILE
        if not file.is_file():
            raise UserError(f"{folder} is no feature store. Make one from videos with extract_video_features.py.")
        try:
            stored = json.loads(file.read_bytes())
            check_format_version(stored["format_version"], FORMAT_VERSION, file)
            stored = upgrade_record(stored)
            del stored["format_version"]
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged ({error!r}). Copy it again.") from None


def open_store(folder: Path) -> ShardedVideos:
    """Beside an extraction or a removal that is running, it gives the videos that the store has at that moment."""
    StoreRecord.read(folder)
    if shard_files(folder / RAW_FOLDER) and not _is_being_written(folder) and shard_files(folder / RAW_FOLDER):
        raise UserError(
            f"An extraction into {folder} was stopped, so the store lacks its newest videos. "
            "Run that extract_video_features.py command again to finish it."
        )
    shards = read_shards(folder)
    if not shards:
        raise UserError(
            f"{folder} holds no videos. extract_video_features.py adds some, or finishes a stopped extraction."
        )
    # The record is read last, as a first extraction completes it before it writes a shard.
    return ShardedVideos(str(folder), shards, StoreRecord.read(folder).identity)


def _is_being_written(folder: Path) -> bool:
    """Whether another process holds the lock of `claim_folder`. It is tested, and not taken."""
    try:
        with (folder / ".lock").open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False
