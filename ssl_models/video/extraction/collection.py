"""A folder's video files, their ids, and which of them a store lacks."""

import filecmp
import logging
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.data.sources.folders import suffix, walk
from ssl_models.video.extraction.reader import Job, checksum_of
from ssl_models.video.features.store import (
    RAW_FOLDER,
    StoredVideo,
    StoreRecord,
    newest_entries,
    read_entries,
    shard_files,
)
from ssl_models.video.features.videos import VIDEO_SUFFIXES

log = logging.getLogger(__name__)

_STAMPED_BYTES = 1 << 14
_OUTGROWN = 10
_ENOUGH_TO_FIT = 4000


def find_videos(location: str) -> tuple[Path, list[str]]:
    path = Path(os.path.abspath(Path(location).expanduser()))
    if path.is_file():
        return path.parent, [path.name]
    if not path.is_dir():
        raise UserError(f"--data is {location}, which does not exist. Give a folder of videos.")
    files = sorted(walk(path))
    others = Counter(suffix(file) or "?" for file in files if suffix(file) not in VIDEO_SUFFIXES)
    if others:
        log.info(f"Not videos, and ignored: {', '.join(f'{n:,} .{name}' for name, n in others.most_common(6))}.")
    if others.total() == len(files):
        raise UserError(f"{location} holds no videos. Those are files that end in {', '.join(sorted(VIDEO_SUFFIXES))}.")
    videos = sorted((x for x in files if suffix(x) in VIDEO_SUFFIXES), key=lambda x: os.path.islink(path / x))
    real = {os.path.realpath(path / file): file for file in reversed(videos)}
    if len(real) < len(videos):
        log.info(f"{len(videos) - len(real):,} link(s) lead to videos that are listed already, and are left out.")
    return path, sorted(real.values())


def stamp_of(file: Path) -> str:
    """Unlike a date, it survives copying."""
    with suppress(OSError), file.open("rb") as opened:
        size, start = os.fstat(opened.fileno()).st_size, opened.read(_STAMPED_BYTES)
        opened.seek(max(size - _STAMPED_BYTES, 0))
        return f"{size}-{zlib.crc32(start + opened.read(_STAMPED_BYTES)):08x}"
    return "0-unreadable"


def current_stamp(file: Path, stamp: str, stored: StoredVideo | None) -> str:
    """Return the stamp of `stored` if the file is still that video, and otherwise another.

    `stamp` is from `stamp_of`, which misses an edit in the middle of a file that keeps its size.
    """
    if stored is None or not stored.stamp.startswith(stamp):
        return stamp
    with suppress(OSError):
        if stored.checksum is not None and file.stat().st_mtime_ns != stored.modified:
            checksum = checksum_of(file)
            if checksum != stored.checksum:
                return f"{stamp}-{checksum}"
    return stored.stamp


def plan_jobs(folder: Path, root: Path, paths: list[str], copies: int, keep_whitening: bool) -> list[Job]:
    """What the store lacks, the largest file first so that the processes end together."""
    record = StoreRecord.read(folder)
    stamps = {path: stamp_of(root / path) for path in paths}
    files = shard_files(folder) + shard_files(folder / RAW_FOLDER)
    stored = {name: entry for name, (entry, *_) in newest_entries(map(read_entries, files)).items()}
    earlier_count = sum(entry.original is None for entry in stored.values())
    prefix = _prefix(record.folders, root, stamps, stored)
    folders = {**record.folders, str(root): prefix}
    elsewhere = _Elsewhere(folders, prefix, stored)
    jobs = []
    known = {}
    for path in sorted(paths, key=lambda path: -int(stamps[path].partition("-")[0])):
        name = prefix + path
        twin = None if name in stored else elsewhere.find(root / path, stamps[path])
        if twin is not None:
            name = known[path] = twin
        stamp = current_stamp(root / path, stamps[path], stored.get(name))
        wanted = [StoredVideo(name, stamp), *(StoredVideo(f"{name}#{n}", stamp, name) for n in range(1, copies + 1))]
        missing = [entry for entry in wanted if entry.id not in stored or stored[entry.id].stamp != stamp]
        if missing:
            jobs.append(Job(str(root / path), missing))
            stored |= {entry.id: entry for entry in missing}

    record = replace(record, folders=folders, keeps_whitening=record.keeps_whitening or keep_whitening)
    count = sum(entry.original is None for entry in stored.values())
    if count > earlier_count:
        _refuse_to_outgrow_whitening(record, folder, count)
    record.write(folder)
    if known:
        log.info(f"{len(known):,} video(s) are stored under other ids, such as {min(known)} as {known[min(known)]}.")
    log.info(f"{root} has {len(paths):,} video(s), of which {len(jobs):,} are to be extracted into {folder}.")
    return jobs


def _refuse_to_outgrow_whitening(record: StoreRecord, folder: Path, count: int) -> None:
    """A whitening cannot be fitted anew in place: the stored features and any trained encoders rest on it."""
    fitted = record.fitted_on_videos
    if record.keeps_whitening or fitted is None or fitted >= _ENOUGH_TO_FIT or count <= _OUTGROWN * fitted:
        return
    raise UserError(
        f"The whitening of {folder} was fitted on only {fitted:,} video(s), which would give worse answers among "
        f"{count:,}. Extract them all into a new --output-dir, or add --keep-whitening to go on with this one, as "
        "encoders that were trained on it need."
    )


class _Elsewhere:
    """The stored videos that came from other folders. Equal files within one folder keep their own ids."""

    def __init__(self, folders: Mapping[str, str], prefix: str, stored: Mapping[str, StoredVideo]) -> None:
        self._stored = stored
        self._by_stamp: dict[str, list[tuple[str, list[Path]]]] = defaultdict(list)
        roots = defaultdict(list)
        for root, own in folders.items():
            roots[own].append(root)
        for name, entry in stored.items():
            own = max((x for x in roots if name.startswith(x)), key=len, default="")
            if entry.original is None and own != prefix:
                quick_stamp = "-".join(entry.stamp.split("-")[:2])
                self._by_stamp[quick_stamp].append(
                    (name, [Path(x, name.removeprefix(own)) for x in roots.get(own, ())])
                )

    def find(self, file: Path, stamp: str) -> str | None:
        """A stamp covers only a file's ends, so all of it is compared with the stored one's, or with its checksum."""
        for name, places in sorted(self._by_stamp.get(stamp, ()), key=lambda x: Path(x[0]).name != file.name):
            with suppress(OSError):
                there = [place for place in places if place.is_file()]
                if any(file.samefile(x) or filecmp.cmp(file, x, shallow=False) for x in there):
                    return name
                if not there and current_stamp(file, stamp, self._stored[name]) == self._stored[name].stamp:
                    return name
        return None


def _prefix(
    folders: Mapping[str, str], root: Path, stamps: Mapping[str, str], stored: Mapping[str, StoredVideo]
) -> str:
    """What the ids of the videos in `root` begin with. They never take another folder's."""
    if str(root) in folders:
        return folders[str(root)]
    for known, prefix in folders.items():
        for own, other in ((root, Path(known)), (root.resolve(), Path(known).resolve())):
            if own.is_relative_to(other):
                return prefix + "".join(f"{part}/" for part in own.relative_to(other).parts)
    for known, prefix in folders.items():
        shared = [stored[prefix + x].stamp.startswith(stamp) for x, stamp in stamps.items() if prefix + x in stored]
        if shared and all(shared) and not Path(known).exists():  # That folder has moved here.
            return prefix
    taken = {name.partition("/")[0] for name in stored} | {prefix.partition("/")[0] for prefix in folders.values()}
    names = (root.name + (f"-{number}" if number > 1 else "") for number in range(1, len(taken) + 2))
    return f"{next(name for name in names if name not in taken)}/" if stored else ""
