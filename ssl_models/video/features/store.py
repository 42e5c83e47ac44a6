"""A feature store's folder: its shards, and the record of the backbone, whitening and settings that made them."""

import errno
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.stores import upgrade_record
from ssl_models.core.storage import write_atomically
from ssl_models.video.features.shards import (
    FORMAT_VERSION,
    ShardedVideos,
    read_shards,
    shard_files,
)

RECORD_FILE = "store.json"
BACKBONE_FILE = "backbone.safetensors"
WHITENING_FILE = "whitening.safetensors"
RAW_FOLDER = "unwhitened"
"""Holds the features of an extraction until it ends."""
INDEX_FOLDER = "index"
"""Holds what searches compute once for each video."""


@dataclass(frozen=True, kw_only=True)
class StoreRecord:
    """The content of store.json: how a store's features are made, and where its videos came from."""

    weights: str
    backbone_digest: str
    image_size: int
    pooling: str
    components: int | None
    """The width of the whitened features, or None for features that are not whitened."""
    identity: str | None = None
    """A digest of the backbone, pooling and whitening together. It is None until the whitening is fitted."""
    fitted_on_videos: int | None = None
    keeps_whitening: bool = False
    """Whether the user has chosen to keep the whitening, however far the store outgrows it."""
    folders: dict[str, str] = field(default_factory=dict)
    """Each folder that videos came from, and the prefix of their ids."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The files that the last extraction skipped, with the reasons."""

    @classmethod
    def read(cls, folder: Path) -> "StoreRecord":
        """Read the record of the store in `folder`, or raise `UserError` if that is none."""
        file = folder / RECORD_FILE
        if not file.is_file():
            raise UserError(f"{folder} is no feature store. Make one from videos with extract_video_features.py.")
        try:
            document = json.loads(file.read_bytes())
            check_format_version(document["format_version"], FORMAT_VERSION, file)
            document = upgrade_record(document)
            del document["format_version"]
            return cls(**document)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged ({error!r}). Copy it again.") from None

    def write(self, folder: Path) -> None:
        """Write the record into a store's folder, atomically."""
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / RECORD_FILE, json.dumps(document, indent=2).encode())

    def file_of(self, name: str) -> Path | None:
        """Return the file of the video with this id, or None if it is no longer there."""
        return next((path for path in self.possible_paths(name) if os.path.isfile(path)), None)

    def possible_paths(self, name: str) -> list[Path]:
        """Return where the video with this id may lie: in several places if a folder has moved, or lies in another."""
        return [
            Path(root, name.removeprefix(prefix))
            for root, prefix in self.folders.items()
            if name.startswith(prefix) and not self._belongs_elsewhere(name, prefix)
        ]

    def _belongs_elsewhere(self, name: str, prefix: str) -> bool:
        """Return whether the id also begins with the longer prefix of a folder outside those that have `prefix`."""
        roots = [Path(root) for root, other in self.folders.items() if other == prefix]
        for other_root, other_prefix in self.folders.items():
            fits_better = len(other_prefix) > len(prefix) and name.startswith(other_prefix)
            if fits_better and not any(Path(other_root).is_relative_to(root) for root in roots):
                return True
        return False


def open_store(folder: Path) -> ShardedVideos:
    """Open a store's videos. Beside a running extraction or removal, they are those that it has at this moment."""
    StoreRecord.read(folder)  # Refuses a folder that is no store.
    raw_folder = folder / RAW_FOLDER
    # The second look is for an extraction that ended between the first one and the test of its lock.
    if shard_files(raw_folder) and not _is_being_written(folder) and shard_files(raw_folder):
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
    """Return whether another process holds the lock of `claim_folder`. The lock is tested, and not taken."""
    try:
        with (folder / ".lock").open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False
