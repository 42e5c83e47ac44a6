"""Giving a folder's videos their ids, and finding which of them a store lacks."""

import filecmp
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.video.extraction.files import current_stamp, stamp_of
from ssl_models.video.extraction.reader import Job
from ssl_models.video.features.shards import StoredVideo, newest_entries, read_entries, shard_files
from ssl_models.video.features.store import RAW_FOLDER, StoreRecord

log = logging.getLogger(__name__)

_MAX_GROWTH = 10
"""A store may hold this many times the videos that its whitening was fitted on."""
_VIDEOS_FOR_ANY_SIZE = 4000
"""A whitening that was fitted on so many videos serves a store of any size."""


def plan_jobs(folder: Path, root: Path, paths: list[str], copies: int, keep_whitening: bool) -> list[Job]:
    """Return what the store lacks, the largest file first so that the processes end together.

    Args:
        folder: The store. Its record is updated with `root`.
        root: The folder of the videos.
        paths: The videos below it.
        copies: How many altered copies each video should have.
        keep_whitening: Whether the store may outgrow its whitening.
    """
    record = StoreRecord.read(folder)
    stamps = {path: stamp_of(root / path) for path in paths}
    stored = newest_entries(map(read_entries, shard_files(folder) + shard_files(folder / RAW_FOLDER)))
    count_before = _count_originals(stored)
    prefix = _choose_prefix(record.folders, root, stamps, stored)
    folders = {**record.folders, str(root): prefix}
    from_other_folders = _VideosFromOtherFolders(folders, prefix, stored)

    jobs = []
    stored_as: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: -_size_in(stamps[path])):
        name = prefix + path
        other_name = None if name in stored else from_other_folders.find(root / path, stamps[path])
        if other_name is not None:
            stored_as[path] = other_name
            name = other_name
        stamp = current_stamp(root / path, stamps[path], stored.get(name))
        wanted = [StoredVideo(name, stamp)]
        wanted += [StoredVideo(f"{name}#{number}", stamp, original=name) for number in range(1, copies + 1)]
        missing = [entry for entry in wanted if entry.id not in stored or stored[entry.id].stamp != stamp]
        if missing:
            jobs.append(Job(str(root / path), missing))
            stored |= {entry.id: entry for entry in missing}

    record = replace(record, folders=folders, keeps_whitening=record.keeps_whitening or keep_whitening)
    count_after = _count_originals(stored)
    if count_after > count_before:
        _refuse_to_outgrow_whitening(record, folder, count_after)
    record.write(folder)
    if stored_as:
        example = min(stored_as)
        log.info(f"{len(stored_as):,} video(s) are stored under other ids, such as {example} as {stored_as[example]}.")
    log.info(f"{root} has {len(paths):,} video(s), of which {len(jobs):,} are to be extracted into {folder}.")
    return jobs


def _size_in(stamp: str) -> int:
    return int(stamp.partition("-")[0])


def _count_originals(stored: Mapping[str, StoredVideo]) -> int:
    return sum(entry.original is None for entry in stored.values())


def _refuse_to_outgrow_whitening(record: StoreRecord, folder: Path, count: int) -> None:
    """Refuse a store of `count` videos whose whitening was fitted on far fewer.

    A whitening cannot be fitted anew in place: the stored features and any trained encoders rest on it.
    """
    fitted = record.fitted_on_videos
    if record.keeps_whitening or fitted is None or fitted >= _VIDEOS_FOR_ANY_SIZE or count <= _MAX_GROWTH * fitted:
        return
    raise UserError(
        f"The whitening of {folder} was fitted on only {fitted:,} video(s), which would give worse answers among "
        f"{count:,}. Extract them all into a new --output-dir, or add --keep-whitening to go on with this one, as "
        "encoders that were trained on it need."
    )


class _VideosFromOtherFolders:
    """Recognises a file that is stored already, from another folder. Equal files within one folder keep their ids."""

    def __init__(self, folders: Mapping[str, str], current_prefix: str, stored: Mapping[str, StoredVideo]) -> None:
        self._stored = stored
        self._by_stamp: dict[str, list[tuple[str, list[Path]]]] = defaultdict(list)
        roots_by_prefix = defaultdict(list)
        for root, prefix in folders.items():
            roots_by_prefix[prefix].append(root)
        for name, entry in stored.items():
            prefix = max(filter(name.startswith, roots_by_prefix), key=len, default="")
            if entry.original is None and prefix != current_prefix:
                size_and_crc = "-".join(entry.stamp.split("-")[:2])
                paths = [Path(root, name.removeprefix(prefix)) for root in roots_by_prefix.get(prefix, ())]
                self._by_stamp[size_and_crc].append((name, paths))

    def find(self, file: Path, stamp: str) -> str | None:
        """Return the id under which `file` is stored, if any, preferring one with the same file name.

        A stamp covers only a file's ends, so all of it is compared with the stored video's file or checksum.
        """
        candidates = sorted(self._by_stamp.get(stamp, ()), key=lambda candidate: Path(candidate[0]).name != file.name)
        for name, paths in candidates:
            with suppress(OSError):
                existing = [path for path in paths if path.is_file()]
                if any(file.samefile(path) or filecmp.cmp(file, path, shallow=False) for path in existing):
                    return name
                entry = self._stored[name]
                if not existing and current_stamp(file, stamp, entry) == entry.stamp:
                    return name
        return None


def _choose_prefix(
    folders: Mapping[str, str], root: Path, stamps: Mapping[str, str], stored: Mapping[str, StoredVideo]
) -> str:
    """Return what the ids of the videos in `root` begin with, so that they never take another folder's."""
    if str(root) in folders:
        return folders[str(root)]
    for known, prefix in folders.items():
        for inner, outer in ((root, Path(known)), (root.resolve(), Path(known).resolve())):
            if inner.is_relative_to(outer):
                return prefix + "".join(f"{part}/" for part in inner.relative_to(outer).parts)
    for known, prefix in folders.items():
        are_same = [
            stored[prefix + path].stamp.startswith(stamp) for path, stamp in stamps.items() if prefix + path in stored
        ]
        has_moved_here = are_same and all(are_same) and not Path(known).exists()
        if has_moved_here:
            return prefix
    if not stored:
        return ""

    names_in_use = {name.partition("/")[0] for name in (*stored, *folders.values())}
    name = root.name
    number = 1
    while name in names_in_use:
        number += 1
        name = f"{root.name}-{number}"
    return f"{name}/"
