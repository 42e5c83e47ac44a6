"""The work of extract_video_features. Each process extracts a share, and the main one whitens and packs it all."""

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

import torch
from accelerate import Accelerator

from ssl_models.core.distributed import gather_json, on_main, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import claim_folder
from ssl_models.core.progress import with_progress
from ssl_models.core.signals import stop_request
from ssl_models.core.storage import writing_to
from ssl_models.data.loading.loader import load_batches
from ssl_models.training.machine.hardware import count_workers
from ssl_models.training.run_folder import default_folder
from ssl_models.video.extraction.beginning import begin_store
from ssl_models.video.extraction.config import ExtractionConfig
from ssl_models.video.extraction.extractor import Extractor, warn_of_damage
from ssl_models.video.extraction.files import find_videos
from ssl_models.video.extraction.planning import plan_jobs
from ssl_models.video.extraction.reader import FrameReader, Job
from ssl_models.video.extraction.whitening import Whitening, fit_to_videos
from ssl_models.video.features.shards import (
    ShardedVideos,
    ShardWriter,
    Stored,
    StoredVideo,
    next_number,
    read_shards,
    shard_files,
)
from ssl_models.video.features.store import RAW_FOLDER, open_store

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 60

_ReasonByFile = dict[str, str]


def extract(config: ExtractionConfig, accelerator: Accelerator) -> None:
    """Add to a store the videos of `config.data` that it lacks. All processes must call it."""
    folder = Path(config.output_dir or default_folder("features", config.data)).expanduser().absolute()
    with ExitStack() as resources:

        def claim_and_plan() -> tuple[list[Job], int]:
            root, paths = find_videos(config.data)
            resources.enter_context(claim_folder(folder, "a feature store"))
            begin_store(config, folder)
            jobs = plan_jobs(folder, root, paths, config.copies, config.keep_whitening)
            return jobs, next_number(folder / RAW_FOLDER)

        all_jobs, shard_number = on_main(claim_and_plan)
        share = all_jobs[process_index() :: process_count()]
        # The plan has travelled as JSON, which keeps no named tuples.
        jobs = [Job(file, [StoredVideo(*entry) for entry in entries]) for file, entries in share]
        writer = ShardWriter(folder / RAW_FOLDER, shard_number, suffix=f"-{process_index()}")
        broken, damaged = _extract_share(jobs, folder, writer, config, accelerator)

        warn_of_damage(_of_all_processes(damaged))
        broken = _of_all_processes(broken)
        for file, reason in broken.items():
            log.warning(f"Cannot read {file}: {reason}. It is skipped.")
        if process_index() == 0:  # The others are done, and need not wait for it.
            _finish_store(folder, broken, accelerator.device)


def _extract_share(
    jobs: list[Job], folder: Path, writer: ShardWriter, config: ExtractionConfig, accelerator: Accelerator
) -> tuple[_ReasonByFile, _ReasonByFile]:
    """Write the unwhitened features of this process's jobs, and return the broken files and the damaged ones."""
    broken: _ReasonByFile = {}
    damaged: _ReasonByFile = {}
    if not jobs:
        return broken, damaged
    features = Extractor.of_store(folder).features.to(accelerator.device)
    reader = FrameReader(jobs, features.size, config.batch_size)
    workers = min(count_workers(config.num_workers, accelerator), len(jobs))
    last_save = monotonic()
    with closing(load_batches(reader, None, workers, accelerator.device)) as batches:
        try:
            with accelerator.autocast():
                videos_by_file = features.of_videos(batches, broken, damaged)
                for videos in with_progress(videos_by_file, len(jobs), "Videos extracted"):
                    for video in videos:
                        writer.add(video)
                        stop_request.has_progress = True
                    if monotonic() - last_save > SECONDS_BETWEEN_SAVES:
                        writer.flush()
                        last_save = monotonic()
        finally:  # Also on a signal.
            writer.flush()
    return broken, damaged


def _of_all_processes(reasons: _ReasonByFile) -> _ReasonByFile:
    return dict(sorted(item for of_process in gather_json(reasons) for item in of_process.items()))


def _finish_store(folder: Path, broken: _ReasonByFile, device: torch.device) -> None:
    """Fit the whitening if there is none yet, and move the unwhitened features into the store's shards."""
    extractor = Extractor.of_store(folder)
    raw_files = shard_files(folder / RAW_FOLDER)
    if not raw_files and not shard_files(folder):
        raise UserError("None of the videos can be read, so the store is empty.")
    if raw_files:
        raw = ShardedVideos(str(folder), read_shards(folder / RAW_FOLDER))
        if extractor.record.identity is None:
            count = len(raw.without_copies())
            log.info(f"Fitting the whitening on {count:,} video(s).")
            extractor = extractor.with_whitening(fit_to_videos(raw, extractor.record.components or 0, device), count)
            extractor.write(folder)
        _pack(raw, extractor.whitening, folder, device)
        with writing_to(folder):
            for file in raw_files:
                file.unlink()
    with suppress(OSError):
        (folder / RAW_FOLDER).rmdir()
    replace(extractor.record, unreadable=broken).write(folder)
    _report_size(folder)


def _pack(raw: ShardedVideos, whitening: Whitening | None, folder: Path, device: torch.device) -> None:
    writer = ShardWriter(folder, next_number(folder))
    if whitening is not None:
        whitening = whitening.to(device)
    for index, entry in with_progress(enumerate(raw.entries), len(raw), "Videos packed"):
        frames = raw.frames(index)
        writer.add(Stored(entry, frames if whitening is None else whitening(frames), raw.times(index)))
    writer.flush()


def _report_size(folder: Path) -> None:
    store = open_store(folder)
    count = len(store.without_copies())
    copies = f" and {len(store) - count:,} altered copies" if count < len(store) else ""
    log.info(f"{folder} holds {count:,} video(s){copies}: {store.lengths.sum():,} frames of {store.width:,} values.")
