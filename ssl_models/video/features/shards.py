"""Shards: the safetensors files that hold many videos' frames end to end, in a store and in its index.

A shard has "frames" (N, C) in half precision, "times" (N,), "lengths" (V,) and perhaps "vectors" (V, D). Its metadata
lists the videos. Where several shards have an id, the latest one counts.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.stores import upgrade_entries
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.video.features.videos import Videos
from ssl_models.weights.files import read_metadata, read_weights

FORMAT_VERSION = 2
"""The version of all files of a store."""
SHARD_BYTES = 256 << 20
SHARD_VIDEOS = 20_000


class StoredVideo(NamedTuple):
    """A video's entry in the metadata of its shard."""

    id: str
    stamp: str
    """A text that changes when the video's file does. It is quick to find, and covers only the size and the ends."""
    original: str | None = None
    """The id of the video that this is an altered copy of."""
    checksum: str | None = None
    """A digest of all of the file."""
    modified: int | None = None
    """The file's date in nanoseconds. While that stays, the checksum is not computed again."""


class Stored(NamedTuple):
    """A video to write: its entry, its (T, C) frames, their (T,) seconds and, in an index, its (D,) vector."""

    entry: StoredVideo
    frames: Tensor
    times: Tensor
    vector: Tensor | None = None


class Shard(NamedTuple):
    """An opened shard."""

    entries: list[StoredVideo]
    tensors: dict[str, Tensor]
    """Mapped into memory. They stay as they are when the file is replaced."""


def shard_files(folder: Path) -> list[Path]:
    """Return the shards of a folder, the oldest first."""
    return sorted(folder.glob("shard-*.safetensors"))


def next_number(folder: Path) -> int:
    """Return the number for a shard that comes after all those of `folder`."""
    numbers = [int(file.stem.split("-")[1]) for file in shard_files(folder)]
    return max(numbers, default=-1) + 1


class ShardWriter:
    """Collects videos, and writes them once they fill a shard. Writers that work at once need different `suffix`es."""

    def __init__(self, folder: Path, number: int, suffix: str = "") -> None:
        self._folder = folder
        self._number = number
        self._suffix = suffix
        self._pending: list[Stored] = []
        self._pending_bytes = 0

    def add(self, video: Stored) -> None:
        """Take a copy of a video's frames, in half precision."""
        frames = video.frames.to("cpu", torch.float16, copy=True)
        self._pending.append(video._replace(frames=frames))
        self._pending_bytes += frames.nbytes
        if self._pending_bytes >= SHARD_BYTES or len(self._pending) >= SHARD_VIDEOS:
            self.flush()

    def flush(self) -> None:
        """Write the videos collected so far, if there are any, as one shard."""
        videos = self._pending
        if not videos:
            return
        tensors = {
            "frames": torch.cat([video.frames for video in videos]),
            "times": torch.cat([video.times for video in videos]).float(),
            "lengths": torch.tensor([len(video.frames) for video in videos]),
        }
        vectors = [video.vector for video in videos if video.vector is not None]
        if vectors:
            tensors["vectors"] = torch.stack(vectors).to("cpu", torch.float16)
        file = self._folder / f"shard-{self._number:06}{self._suffix}.safetensors"
        _write_shard(file, tensors, [video.entry for video in videos])
        self._pending = []
        self._pending_bytes = 0
        self._number += 1


def rewrite_shard(file: Path, is_kept: Sequence[bool]) -> None:
    """Replace a shard atomically by one with only some of its videos, or delete it if none is left."""
    if not any(is_kept):
        with writing_to(file):
            file.unlink()
        return
    tensors = read_weights(file)[0]
    video_mask = torch.tensor(is_kept)
    frame_mask = video_mask.repeat_interleave(tensors["lengths"])
    for name, values in tensors.items():
        if len(values):  # An index keeps no times.
            tensors[name] = values[frame_mask if name in ("frames", "times") else video_mask]
    _write_shard(file, tensors, list(compress(read_entries(file), is_kept)))


def _write_shard(file: Path, tensors: dict[str, Tensor], entries: Sequence[StoredVideo]) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), "videos": json.dumps(entries)}
    write_atomically(file, safetensors.torch.save(tensors, metadata))


def read_entries(file: Path) -> list[StoredVideo]:
    """Return the entries of a shard's videos, without opening its tensors."""
    metadata = read_metadata(file)
    check_format_version(metadata.get("format_version"), FORMAT_VERSION, file)
    try:
        rows = upgrade_entries(json.loads(metadata["videos"]), int(metadata["format_version"]))
        return [StoredVideo(*row) for row in rows]
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{file} is damaged. Remove it, and the command that wrote it will make it again.") from None


def newest_entries(shards: Iterable[Sequence[StoredVideo]]) -> dict[str, StoredVideo]:
    """Return the current entry for each id, given the entries of each shard, the oldest first.

    A later shard wins. An altered copy is dropped if its original has changed since the copy was made.
    """
    newest = {entry.id: entry for entries in shards for entry in entries}
    return {
        name: entry for name, entry in newest.items() if newest.get(entry.original or name, entry).stamp == entry.stamp
    }


class _FileVersion(NamedTuple):
    """A shard's file, with numbers that change when it is replaced."""

    file: Path
    inode: int
    size: int
    modified: int


def read_shards(folder: Path) -> list[Shard]:
    """Return the shards as they all were at one moment, the oldest first, whatever other processes write meanwhile."""
    opened: dict[_FileVersion, Shard] = {}
    while True:
        versions = _file_versions(folder)
        try:
            for version in versions:
                if version not in opened:
                    opened[version] = Shard(read_entries(version.file), read_weights(version.file)[0])
        except (UserError, RuntimeError):  # torch raises the latter for a file that shrinks while it is opened.
            if _file_versions(folder) == versions:
                raise
        else:
            if _file_versions(folder) == versions:
                return [opened[version] for version in versions]


def _file_versions(folder: Path) -> list[_FileVersion]:
    versions = []
    for file in shard_files(folder):
        with suppress(FileNotFoundError):
            status = file.stat()
            versions.append(_FileVersion(file, status.st_ino, status.st_size, status.st_mtime_ns))
    return versions


class ShardedVideos(Videos):
    """The current videos of some shards. `entries` has each one's `StoredVideo`."""

    def __init__(self, location: str, shards: Sequence[Shard], identity: str | None = None) -> None:
        newest = newest_entries(shard.entries for shard in shards)
        self.location = location
        self.identity = identity
        self.ids = sorted(newest)
        self.entries = [newest[name] for name in self.ids]
        self.stamps = [entry.stamp for entry in self.entries]
        index_of = {name: index for index, name in enumerate(self.ids)}
        originals = [index_of.get(entry.original or entry.id, index) for index, entry in enumerate(self.entries)]
        self.originals = np.array(originals, np.int64)

        self._shards = [shard.tensors for shard in shards]
        addresses = {
            entry.id: (number, position)
            for number, shard in enumerate(shards)
            for position, entry in enumerate(shard.entries)
        }
        self._shard_of, self._position_in_shard = (
            np.array([addresses[name] for name in self.ids], np.int64).reshape(-1, 2).T
        )
        try:
            self.width = self._shards[0]["frames"].shape[1]
            self.lengths, self._first_rows = self._locate_frames()
        except (KeyError, IndexError, ValueError):
            raise UserError(f"The shards in {location} are damaged, or belong to different stores.") from None

    def _locate_frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each video's number of frames, and the row of its shard at which they begin."""
        lengths_by_shard = [shard["lengths"].numpy() for shard in self._shards]
        for shard, lengths in zip(self._shards, lengths_by_shard, strict=True):
            if shard["frames"].shape != (lengths.sum(), self.width):
                raise ValueError("the frames do not fit the lengths")
        videos_before_shard = np.cumsum([0, *map(len, lengths_by_shard)])
        positions = videos_before_shard[self._shard_of] + self._position_in_shard
        first_rows = np.concatenate([lengths.cumsum() - lengths for lengths in lengths_by_shard])
        return np.concatenate(lengths_by_shard)[positions], first_rows[positions]

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        return self._rows("frames", index)[start:stop]

    def times(self, index: int) -> Tensor:
        return self._rows("times", index)

    def content_key(self, index: int) -> str:
        """Return the file's stamp, which is the same in any store, and which its altered copies have too."""
        return self.stamps[index] or super().content_key(index)

    def all_frames(self, indices: np.ndarray) -> Tensor:
        """Return the (N, C) frames of many videos, end to end, with one read from each shard."""
        lengths = self.lengths[indices]
        shard_of_row = self._shard_of[indices].repeat(lengths)
        output_starts = lengths.cumsum() - lengths
        source_rows = np.arange(lengths.sum()) + (self._first_rows[indices] - output_starts).repeat(lengths)
        frames = torch.empty(len(source_rows), self.width, dtype=torch.float16)
        for number in np.unique(self._shard_of[indices]).tolist():
            in_shard = np.flatnonzero(shard_of_row == number)
            frames[in_shard] = self._shards[number]["frames"][source_rows[in_shard]]
        return frames

    def vectors(self, indices: np.ndarray) -> Tensor:
        """Return the (len(indices), D) float32 vectors that an index keeps."""
        vectors = torch.empty(len(indices), self._shards[0]["vectors"].shape[1])
        for number, shard in enumerate(self._shards):
            in_shard = np.flatnonzero(self._shard_of[indices] == number)
            vectors[in_shard] = shard["vectors"][self._position_in_shard[indices[in_shard]]].to(vectors.dtype)
        return vectors

    def _rows(self, name: str, index: int) -> Tensor:
        shard = self._shards[self._shard_of[index]]
        return shard[name].narrow(0, int(self._first_rows[index]), int(self.lengths[index]))
