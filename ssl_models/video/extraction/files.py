"""Listing a folder's video files, and telling whether a file has changed since it was stored."""

import hashlib
import logging
import os
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.data.sources.folders import suffix, walk
from ssl_models.video.features.names import VIDEO_SUFFIXES
from ssl_models.video.features.shards import StoredVideo

log = logging.getLogger(__name__)

_STAMPED_BYTES = 1 << 14


def find_videos(location: str) -> tuple[Path, list[str]]:
    """Return the folder of `location`, which may also be one file, and the sorted paths of its videos below it."""
    root = Path(os.path.abspath(Path(location).expanduser()))
    if root.is_file():
        return root.parent, [root.name]
    if not root.is_dir():
        raise UserError(f"--data is {location}, which does not exist. Give a folder of videos.")
    files = sorted(walk(root))
    ignored = Counter(suffix(file) or "?" for file in files if suffix(file) not in VIDEO_SUFFIXES)
    if ignored:
        counts = ", ".join(f"{count:,} .{ending}" for ending, count in ignored.most_common(6))
        log.info(f"Not videos, and ignored: {counts}.")
    videos = [file for file in files if suffix(file) in VIDEO_SUFFIXES]
    if not videos:
        raise UserError(f"{location} holds no videos. Those are files that end in {', '.join(sorted(VIDEO_SUFFIXES))}.")

    by_real_path: dict[str, str] = {}
    for file in sorted(videos, key=lambda file: os.path.islink(root / file)):  # A file wins over the links to it.
        by_real_path.setdefault(os.path.realpath(root / file), file)
    repeats = len(videos) - len(by_real_path)
    if repeats:
        log.info(f"{repeats:,} link(s) lead to videos that are listed already, and are left out.")
    return root, sorted(by_real_path.values())


def stamp_of(file: Path) -> str:
    """Return "SIZE-CRC" for a file, from its size and both its ends. Unlike a date, that survives copying."""
    with suppress(OSError), file.open("rb") as opened:
        size = os.fstat(opened.fileno()).st_size
        head = opened.read(_STAMPED_BYTES)
        opened.seek(max(size - _STAMPED_BYTES, 0))
        tail = opened.read(_STAMPED_BYTES)
        return f"{size}-{zlib.crc32(head + tail):08x}"
    return "0-unreadable"


def checksum_of(file: Path) -> str:
    """Return a digest of all of a file."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:16]


def current_stamp(file: Path, stamp: str, stored: StoredVideo | None) -> str:
    """Return the stamp of `stored` if the file is still that video, and otherwise another.

    `stamp` is from `stamp_of`, which misses an edit in the middle of a file that keeps its size. After such an edit
    the result is "SIZE-CRC-CHECKSUM".
    """
    if stored is None or not stored.stamp.startswith(stamp):
        return stamp
    with suppress(OSError):
        if stored.checksum is not None and file.stat().st_mtime_ns != stored.modified:
            checksum = checksum_of(file)
            if checksum != stored.checksum:
                return f"{stamp}-{checksum}"
    return stored.stamp
