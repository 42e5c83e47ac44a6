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
from ssl_models.video.features.store import (
    INDEX_FOLDER,
    RAW_FOLDER,
    StoredVideo,
    StoreRecord,
    newest_entries,
    read_entries,
    rewrite_shard,
    shard_files,
)
from ssl_models.video.features.videos import Names

log = logging.getLogger(__name__)

_SHOWN = 10
_UNDER_WAY_FILE = "removing.json"
"""The ids of a removal until it ends, so that its repeat can tell a video that has gone from a mistyped name."""


def remove_videos(folder: Path, names: Sequence[str], missing: bool, missing_folders: bool = False) -> None:
    """Remove the videos that `names` give, by id or by path, and with `missing` those whose file has gone.

    With `missing_folders`, those go too of whose folder no video is left.
    """
    record = StoreRecord.read(folder)
    with claim_folder(folder, "a feature store"):
        files = shard_files(folder) + shard_files(folder / RAW_FOLDER)
        entries = newest_entries(map(read_entries, files))
        ids = sorted(name for name, (entry, *_) in entries.items() if entry.original is None)
        under_way = _under_way(folder)
        doomed = _named(names, sorted({*ids, *under_way}), record)
        out_of_reach: set[str] = set()
        if missing or missing_folders:
            absent = {name for name in ids if record.file_of(name) is None}
            deleted = absent if missing_folders else _surely_deleted(absent, ids, record)
            doomed |= deleted
            out_of_reach = absent - doomed

        write_atomically(folder / _UNDER_WAY_FILE, json.dumps(sorted(doomed | under_way)).encode())
        # Altered copies go first and newer shards last, so a kill leaves each video whole, or else removed.
        indexed = sorted((folder / INDEX_FOLDER).glob("**/shard-*.safetensors"))
        _rewrite(files, lambda entry: entry.original in doomed)
        _rewrite(indexed + files, lambda entry: entry.id in doomed)
        with writing_to(folder):
            (folder / _UNDER_WAY_FILE).unlink()

    if out_of_reach:
        log.info(
            f"{len(out_of_reach):,} video(s) without a file stay, as their disk may not be mounted"
            f"{_listed(out_of_reach)}. --missing-folders removes them too."
        )
    removed = doomed.intersection(ids)
    log.info(
        f"Removed {len(removed):,} of the {len(ids):,} videos of {folder}{_listed(removed)}. No video file was touched."
    )


def _listed(names: Collection[str]) -> str:
    if not names:
        return ""
    more = ", ..." if len(names) > _SHOWN else ""
    return f": {', '.join(sorted(names)[:_SHOWN])}{more}"


def _under_way(folder: Path) -> set[str]:
    with suppress(OSError, ValueError):
        return set(json.loads((folder / _UNDER_WAY_FILE).read_bytes()))
    return set()


def _rewrite(files: Sequence[Path], goes: Callable[[StoredVideo], bool]) -> None:
    for file in files:
        is_kept = [not goes(entry) for entry in read_entries(file)] if file.exists() else []
        if not all(is_kept):
            rewrite_shard(file, is_kept)


def _named(names: Sequence[str], ids: Sequence[str], record: StoreRecord) -> set[str]:
    """Each name must be exactly the id or the path of one video."""
    if not names:
        return set()
    known = set(ids)
    by_path = defaultdict(set)
    for video in ids:
        for path in record.places(video):
            by_path[os.path.abspath(path)].add(video)
    found = set()
    for name in names:
        readings = by_path[os.path.abspath(os.path.expanduser(name))] | (known & {name})
        if len(readings) > 1:
            raise UserError(
                f"--videos {name} may be {' or '.join(sorted(readings))}, so nothing was removed. "
                "Give the absolute path of its file."
            )
        if not readings:
            alike = [ids[index] for index in Names(ids).candidates(name)]
            hint = f" Did you mean {' or '.join(alike[:3])}?" if alike else did_you_mean(name, ids)
            raise UserError(
                f"--videos {name} is neither the id nor the path of a stored video, so nothing was removed.{hint}"
            )
        found |= readings
    return found


def _surely_deleted(absent: Collection[str], ids: Sequence[str], record: StoreRecord) -> set[str]:
    """Return those of the videos without a file that cannot lie on a disk that is not mounted.

    Such a disk leaves a folder that is empty or gone, or a link that leads nowhere. So a video counts as deleted only
    if nothing has its name, and another stored video is still there in or below its folder.
    """
    inhabited = set()
    for name in ids:
        if name not in absent:
            inhabited |= {folder for place in record.places(name) if os.path.isfile(place) for folder in place.parents}

    def is_deleted(name: str) -> bool:
        places = record.places(name)
        return any(place.parent in inhabited for place in places) and all(map(_does_not_exist, places))

    return set(filter(is_deleted, absent))


def _does_not_exist(path: Path) -> bool:
    """False for a link, and where the file system gives any other error."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
