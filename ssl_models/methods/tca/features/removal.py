"""Taking videos out of a feature store."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ssl_models.errors import UserError
from ssl_models.methods.tca.features.store import (
    INDEX_FOLDER,
    RAW_FOLDER,
    Entry,
    StoreRecord,
    newest_entries,
    read_entries,
    rewrite_shard,
    shard_files,
)
from ssl_models.methods.tca.features.videos import Names
from ssl_models.outputs import claim_folder

log = logging.getLogger(__name__)

_SHOWN = 10


def remove_videos(folder: Path, names: Sequence[str], missing: bool) -> None:
    """Those that `names` give, by id or by path, and with `missing` those whose file has gone."""
    record = StoreRecord.read(folder)
    with claim_folder(folder, "a feature store"):
        files = shard_files(folder) + shard_files(folder / RAW_FOLDER)
        ids = sorted(name for name, (entry, *_) in newest_entries(files).items() if entry.original is None)
        gone = _named(names, ids, record) | (_without_a_file(ids, record) if missing else set())
        if names and not gone:
            raise UserError(f"Nothing was removed from {folder}.")
        # Altered copies go first and newer shards last, so a kill leaves each video whole, or else removed.
        indexed = sorted((folder / INDEX_FOLDER).glob("**/shard-*.safetensors"))
        _rewrite(files, lambda entry: entry.original in gone)
        _rewrite(indexed + files, lambda entry: entry.id in gone)
    listed = f": {', '.join(sorted(gone)[:_SHOWN])}{', ...' * (len(gone) > _SHOWN)}" * bool(gone)
    log.info(f"Removed {len(gone):,} of the {len(ids):,} videos of {folder}{listed}. No video file was touched.")


def _rewrite(files: Sequence[Path], goes: Callable[[Entry], bool]) -> None:
    for file in files:
        if file.exists() and any(marks := list(map(goes, read_entries(file)))):
            rewrite_shard(file, [not mark for mark in marks])


def _named(names: Sequence[str], ids: Sequence[str], record: StoreRecord) -> set[str]:
    """A name that is not in the store is passed over, so that the same command can finish a removal."""
    by_path = {str(path): name for name in ids for path in record.places(name)} if names else {}
    known, found = Names(ids), set()
    for name in names:
        if (own := by_path.get(str(Path(name).expanduser().absolute()))) is None:
            index = known.find(name)
            own = None if index is None or name.count("/") > ids[index].count("/") else ids[index]
        if own is None:
            log.warning(f"{name} is not in the store{f', whose ids are like {ids[0]}' if ids else ''}.")
        found |= {own} if own else set()
    return found


def _without_a_file(ids: Collection[str], record: StoreRecord) -> set[str]:
    """A folder of which nothing is left may be a disk that is not mounted, so its videos stay."""
    by_folder: dict[str, dict[str, bool]] = defaultdict(dict)
    for name in ids:
        by_folder[", ".join(record.roots(name))][name] = record.file_of(name) is not None
    for root, found in by_folder.items():
        if not any(found.values()):
            log.warning(
                f"None of the {len(found):,} video(s) of {root or 'an unknown folder'} is there. They stay, as its "
                "disk may not be mounted. --videos removes them by name."
            )
    return {name for found in by_folder.values() if any(found.values()) for name in found if not found[name]}
