"""The work of extract_video_features. Each process extracts a share, and the main one whitens and packs it all."""

import logging
import os
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

import torch
from accelerate import Accelerator

from ssl_models.console import with_progress
from ssl_models.data.folders import suffix, walk
from ssl_models.data.loader import load_batches
from ssl_models.distributed import gather_json, on_main, process_count, process_index
from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.config import ExtractionConfig
from ssl_models.methods.tca.extraction.extractor import Extractor, begin_store
from ssl_models.methods.tca.extraction.reader import FrameReader, Job
from ssl_models.methods.tca.extraction.whitening import fit_to_videos
from ssl_models.methods.tca.features.store import (
    RAW_FOLDER,
    Entry,
    ShardedVideos,
    ShardWriter,
    Stored,
    StoreRecord,
    newest_entries,
    next_number,
    open_store,
    shard_files,
)
from ssl_models.methods.tca.features.videos import VIDEO_SUFFIXES
from ssl_models.storage import writing_to
from ssl_models.training.hardware import count_workers
from ssl_models.training.run_folder import default_folder, lock_folder

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 60
_STAMPED_BYTES, _OUTGROWN, _ENOUGH_TO_FIT = 1 << 14, 10, 4000


def extract(config: ExtractionConfig, accelerator: Accelerator) -> None:
    """All processes call it."""
    folder = Path(config.output_dir or default_folder("features", config.data)).expanduser().absolute()
    with ExitStack() as resources:

        def begin() -> tuple[list[Job], int]:
            root, paths = _find_videos(config.data)
            resources.enter_context(lock_folder(folder))
            begin_store(config, folder)
            return _plan(folder, root, paths, config.copies), next_number(folder / RAW_FOLDER)

        planned, number = on_main(begin)
        jobs = [
            Job(file, [Entry(*x) for x in entries]) for file, entries in planned[process_index() :: process_count()]
        ]
        writer = ShardWriter(folder / RAW_FOLDER, number, f"-{process_index()}")
        own = _extract_share(jobs, Extractor.of_store(folder), writer, config, accelerator) if jobs else {}
        broken = dict(sorted(item for part in gather_json(own) for item in part.items()))
        for file, reason in broken.items():
            log.warning(f"Cannot read {file}: {reason}. It is skipped.")
        if process_index() == 0:  # The others are done, and need not wait for it.
            _finish(folder, broken, accelerator.device)


def _find_videos(location: str) -> tuple[Path, list[str]]:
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
    return path, [file for file in files if suffix(file) in VIDEO_SUFFIXES]


def _stamp(file: Path) -> str:
    """Unlike a date, it survives copying."""
    with suppress(OSError), file.open("rb") as opened:
        size, start = os.fstat(opened.fileno()).st_size, opened.read(_STAMPED_BYTES)
        opened.seek(max(size - _STAMPED_BYTES, 0))
        return f"{size}-{zlib.crc32(start + opened.read(_STAMPED_BYTES)):08x}"
    return "0-unreadable"


def _plan(folder: Path, root: Path, paths: list[str], copies: int) -> list[Job]:
    """What the store lacks, the largest file first so that the processes end together."""
    record, stamps = StoreRecord.read(folder), {path: _stamp(root / path) for path in paths}
    files = shard_files(folder) + shard_files(folder / RAW_FOLDER)
    stored = {name: entry for name, (entry, *_) in newest_entries(files).items()}
    prefix = _prefix(record.folders, root, stamps, stored)
    replace(record, folders={**record.folders, str(root): prefix}).write(folder)
    jobs = []
    for path in sorted(paths, key=lambda path: -int(stamps[path].partition("-")[0])):
        name, stamp = prefix + path, stamps[path]
        wanted = [Entry(name, stamp), *(Entry(f"{name}#{n}", stamp, name) for n in range(1, copies + 1))]
        if missing := [entry for entry in wanted if stored.get(entry.id) != entry]:
            jobs.append(Job(str(root / path), missing))
    log.info(f"{root} has {len(paths):,} video(s), of which {len(jobs):,} are to be extracted into {folder}.")
    return jobs


def _prefix(folders: Mapping[str, str], root: Path, stamps: Mapping[str, str], stored: Mapping[str, Entry]) -> str:
    """What the ids of the videos in `root` begin with. They never take another folder's."""
    if str(root) in folders:
        return folders[str(root)]
    for known, prefix in folders.items():
        if root.is_relative_to(known):
            return f"{prefix}{root.relative_to(known).as_posix()}/"
    for known, prefix in folders.items():
        shared = [stored[prefix + path].stamp == stamp for path, stamp in stamps.items() if prefix + path in stored]
        if shared and all(shared) and not Path(known).exists():  # That folder has moved here.
            return prefix
    taken = {name.partition("/")[0] for name in stored} | {prefix.partition("/")[0] for prefix in folders.values()}
    names = (root.name + (f"-{number}" if number > 1 else "") for number in range(1, len(taken) + 2))
    return f"{next(name for name in names if name not in taken)}/" if stored else ""


def _extract_share(
    jobs: list[Job], extractor: Extractor, writer: ShardWriter, config: ExtractionConfig, accelerator: Accelerator
) -> dict[str, str]:
    """Returns the broken files, with the reasons."""
    features, broken, saved = extractor.features.to(accelerator.device), dict[str, str](), monotonic()
    reader, workers = (
        FrameReader(jobs, features.size, config.batch_size),
        count_workers(config.num_workers, accelerator),
    )
    with closing(load_batches(reader, None, min(workers, len(jobs)), accelerator.device)) as batches:
        try:
            with accelerator.autocast():
                for videos in with_progress(features.of_videos(batches, broken), len(jobs), "Videos extracted"):
                    for video in videos:
                        writer.add(video)
                    if monotonic() - saved > SECONDS_BETWEEN_SAVES:
                        writer.flush()
                        saved = monotonic()
        finally:  # Also on a signal.
            writer.flush()
    return broken


def _finish(folder: Path, broken: dict[str, str], device: torch.device) -> None:
    extractor, files = Extractor.of_store(folder), shard_files(folder / RAW_FOLDER)
    if not files and not shard_files(folder):
        raise UserError("None of the videos can be read, so the store is empty.")
    if files:
        raw = ShardedVideos(str(folder), files)
        if extractor.record.identity is None:
            log.info(f"Fitting the whitening on {(count := len(raw.without_copies())):,} video(s).")
            extractor = extractor.with_whitening(fit_to_videos(raw, extractor.record.components or 0, device), count)
            extractor.write(folder)
        writer, whitening = (
            ShardWriter(folder, next_number(folder)),
            extractor.whitening and extractor.whitening.to(device),
        )
        for index, entry in with_progress(enumerate(raw.entries), len(raw), "Videos packed"):
            frames = raw.frames(index)
            writer.add(Stored(entry, frames if whitening is None else whitening(frames), raw.times(index)))
        writer.flush()
        with writing_to(folder):
            for file in files:
                file.unlink()
    with suppress(OSError):
        (folder / RAW_FOLDER).rmdir()
    replace(extractor.record, unreadable=broken).write(folder)
    store = open_store(folder)
    count, fitted = len(store.without_copies()), extractor.record.fitted_on_videos
    copies = f" and {len(store) - count:,} altered copies" if count < len(store) else ""
    log.info(f"{folder} holds {count:,} video(s){copies}: {store.lengths.sum():,} frames of {store.width:,} values.")
    if fitted is not None and fitted < _ENOUGH_TO_FIT and count > _OUTGROWN * fitted:
        log.warning(f"Its whitening was fitted on only {fitted:,}. A new store would fit a better one.")
