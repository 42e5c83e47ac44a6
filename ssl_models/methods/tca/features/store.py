"""A feature store's folder: its shards, and the backbone, whitening and settings that made them."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ssl_models.errors import UserError, check_format_version
from ssl_models.methods.tca.features.shards import FORMAT_VERSION, ShardedVideos, shard_files
from ssl_models.storage import write_atomically

log = logging.getLogger(__name__)

RECORD_FILE = "store.json"
BACKBONE_FILE = "backbone.safetensors"
WHITENING_FILE = "whitening.safetensors"
RAW_FOLDER = "unwhitened"
"""Holds the features of an extraction until it ends."""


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
        raise UserError(f"{folder} holds no finished features. Run its extract_video_features.py command again.")
    if shard_files(folder / RAW_FOLDER):
        log.warning(f"An extraction into {folder} has not finished, so its newest videos are not there yet.")
    return ShardedVideos(str(folder), files, record.identity)
