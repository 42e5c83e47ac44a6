"""Taking videos out of a feature store."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.outputs import claim_folder
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.video.features.names import Names
from ssl_models.video.features.shards import (
    StoredVideo,
    newest_entries,
    read_entries,
    rewrite_shard,
    shard_files,
)
from ssl_models.video.features.store import INDEX_FOLDER, RAW_FOLDER, StoreRecord

log = logging.getLogger(__name__)

_IDS_SHOWN = 10
_PENDING_FILE = "removing.json"
"""The ids of a removal until it ends, so that its repeat can tell a video that has gone from a mistyped name."""


def remove_videos(folder: Path, names: Sequence[str], missing: bool, missing_folders: bool = False) -> None:
    """Remove the videos that `names` give, by id or by path, and with `missing` those whose file has gone.

    With `missing_folders`, a video without a file goes even if no video of its folder is left.
    """
    record = StoreRecord.read(folder)
    with claim_folder(folder, "a feature store"):
        files = shard_files(folder) + shard_files(folder / RAW_FOLDER)
        entries = newest_entries(map(read_entries, files))
        ids = sorted(name for name, entry in entries.items() if entry.original is None)
        pending = _read_pending(folder)
        to_remove = _resolve_names(names, sorted({*ids, *pending}), record)
        out_of_reach: set[str] = set()
        if missing or missing_folders:
            absent = {name for name in ids if record.file_of(name) is None}
            deleted = absent if missing_folders else _surely_deleted(absent, ids, record)
            to_remove |= deleted
            out_of_reach = absent - to_remove

        write_atomically(folder / _PENDING_FILE, json.dumps(sorted(to_remove | pending)).encode())
        # Altered copies go first and newer shards last, so a kill leaves each video whole, or else removed.
        index_files = sorted((folder / INDEX_FOLDER).glob("**/shard-*.safetensors"))
        _drop_from_shards(files, lambda entry: entry.original in to_remove)
        _drop_from_shards(index_files + files, lambda entry: entry.id in to_remove)
        with writing_to(folder):
            (folder / _PENDING_FILE).unlink()

    if out_of_reach:
        log.info(
            f"{len(out_of_reach):,} video(s) without a file stay, as their disk may not be mounted"
            f"{_some_ids(out_of_reach)}. --missing-folders removes them too."
        )
    removed = to_remove.intersection(ids)
    log.info(
        f"Removed {len(removed):,} of the {len(ids):,} videos of {folder}{_some_ids(removed)}. "
        "No video file was touched."
    )


def _some_ids(names: Collection[str]) -> str:
    """Return a colon and the first few ids, to end a sentence with."""
    if not names:
        return ""
    more = ", ..." if len(names) > _IDS_SHOWN else ""
    return f": {', '.join(sorted(names)[:_IDS_SHOWN])}{more}"


def _read_pending(folder: Path) -> set[str]:
    """Return the ids of a removal that was stopped."""
    with suppress(OSError, ValueError):
        return set(json.loads((folder / _PENDING_FILE).read_bytes()))
    return set()


def _drop_from_shards(files: Sequence[Path], should_drop: Callable[[StoredVideo], bool]) -> None:
    for file in files:
        if not file.exists():  # An earlier pass has emptied it.
            continue
        is_kept = [not should_drop(entry) for entry in read_entries(file)]
        if not all(is_kept):
            rewrite_shard(file, is_kept)


def _resolve_names(names: Sequence[str], ids: Sequence[str], record: StoreRecord) -> set[str]:
    """Return the ids that `names` mean. Each must be exactly the id or the path of one video."""
    if not names:
        return set()
    known = set(ids)
    by_path = defaultdict(set)
    for video in ids:
        for path in record.possible_paths(video):
            by_path[os.path.abspath(path)].add(video)
    resolved = set()
    for name in names:
        meanings = by_path[os.path.abspath(os.path.expanduser(name))] | (known & {name})
        if len(meanings) > 1:
            raise UserError(
                f"--videos {name} may be {' or '.join(sorted(meanings))}, so nothing was removed. "
                "Give the absolute path of its file."
            )
        if not meanings:
            alike = [ids[index] for index in Names(ids).candidates(name)]
            hint = f" Did you mean {' or '.join(alike[:3])}?" if alike else did_you_mean(name, ids)
            raise UserError(
                f"--videos {name} is neither the id nor the path of a stored video, so nothing was removed.{hint}"
            )
        resolved |= meanings
    return resolved


def _surely_deleted(absent: Collection[str], ids: Sequence[str], record: StoreRecord) -> set[str]:
    """Return those of the videos without a file that cannot lie on a disk that is not mounted.

    Such a disk leaves a folder that is empty or gone, or a link that leads nowhere. So a video counts as deleted only
    if nothing has its name, and another stored video is still there in or below its folder.
    """
    folders_with_videos = set()
    for name in ids:
        if name not in absent:
            files = filter(os.path.isfile, record.possible_paths(name))
            folders_with_videos |= {folder for file in files for folder in file.parents}

    def is_deleted(name: str) -> bool:
        paths = record.possible_paths(name)
        return any(path.parent in folders_with_videos for path in paths) and all(map(_does_not_exist, paths))

    return set(filter(is_deleted, absent))


def _does_not_exist(path: Path) -> bool:
    """Return whether nothing has this name. It is False for a broken link, and on any other error of the disk."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
