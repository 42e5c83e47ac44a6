"""A feature store's folder: its shards, and the backbone, whitening and settings that made them."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.errors import UserError, check_format_version
from ssl_models.methods.tca.features.videos import Videos
from ssl_models.storage import write_atomically, writing_to
from ssl_models.weights.files import read_metadata, read_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHARD_BYTES = 256 << 20
SHARD_VIDEOS = 20_000
RECORD_FILE = "store.json"
BACKBONE_FILE = "backbone.safetensors"
WHITENING_FILE = "whitening.safetensors"
RAW_FOLDER = "unwhitened"
"""Holds the features of an extraction until it ends."""
INDEX_FOLDER = "index"


class Entry(NamedTuple):
    id: str
    stamp: str
    """Changes when the video's file does."""
    original: str | None = None
    """The id of the video that this is an altered copy of."""


class Stored(NamedTuple):
    entry: Entry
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


def read_entries(file: Path) -> list[Entry]:
    metadata = read_metadata(file)
    check_format_version(metadata.get("format_version"), FORMAT_VERSION, file)
    try:
        return [Entry(*entry) for entry in json.loads(metadata["videos"])]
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


def _write_shard(file: Path, tensors: dict[str, Tensor], entries: Sequence[Entry]) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), "videos": json.dumps(entries)}
    write_atomically(file, safetensors.torch.save(tensors, metadata))


def newest_entries(files: Iterable[Path]) -> dict[str, tuple[Entry, int, int]]:
    """For each id: its entry, its file's place among `files`, and its own in that file. A later file wins."""
    found = {x.id: (x, number, at) for number, file in enumerate(files) for at, x in enumerate(read_entries(file))}
    stamps = {name: entry.stamp for name, (entry, *_) in found.items()}
    return {name: x for name, x in found.items() if stamps.get(x[0].original or name, x[0].stamp) == x[0].stamp}


class ShardedVideos(Videos):
    def __init__(self, location: str, files: Sequence[Path], identity: str | None = None) -> None:
        found = newest_entries(files)
        self.location, self.identity, self.ids = location, identity, sorted(found)
        self.entries = [found[name][0] for name in self.ids]
        self.stamps, place = [entry.stamp for entry in self.entries], {x: at for at, x in enumerate(self.ids)}
        self.originals = np.array([place.get(x.original or x.id, place[x.id]) for x in self.entries], np.int64)
        self._shards = [read_weights(file)[0] for file in files]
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
            raise UserError(f"The shards in {files[0].parent} are damaged, or belong to different stores.") from None

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        return self._rows("frames", index)[start:stop]

    def times(self, index: int) -> Tensor:
        return self._rows("times", index)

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
            check_format_version(stored.pop("format_version"), FORMAT_VERSION, file)
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged ({error!r}). Copy it again.") from None


def open_store(folder: Path) -> ShardedVideos:
    record, files = StoreRecord.read(folder), shard_files(folder)
    if not files:
        raise UserError(
            f"{folder} holds no videos. extract_video_features.py adds some, or finishes a stopped extraction."
        )
    if shard_files(folder / RAW_FOLDER):
        log.warning(f"An extraction into {folder} has not finished, so its newest videos are not there yet.")
    return ShardedVideos(str(folder), files, record.identity)
