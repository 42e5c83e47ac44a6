"""The work of extract_video_features. Each process extracts a share, and the main one whitens and packs it all."""

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

import torch
from accelerate import Accelerator

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import gather_json, on_main, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import claim_folder
from ssl_models.core.signals import stop_request
from ssl_models.core.storage import writing_to
from ssl_models.data.loading.loader import load_batches
from ssl_models.training.hardware import count_workers
from ssl_models.training.run_folder import default_folder
from ssl_models.video.extraction.collection import find_videos, plan_jobs
from ssl_models.video.extraction.config import ExtractionConfig
from ssl_models.video.extraction.extractor import Extractor, begin_store, warn_of_damage
from ssl_models.video.extraction.reader import FrameReader, Job
from ssl_models.video.extraction.whitening import fit_to_videos
from ssl_models.video.features.store import (
    RAW_FOLDER,
    ShardedVideos,
    ShardWriter,
    Stored,
    StoredVideo,
    next_number,
    open_store,
    read_shards,
    shard_files,
)

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 60


def extract(config: ExtractionConfig, accelerator: Accelerator) -> None:
    """All processes call it."""
    folder = Path(config.output_dir or default_folder("features", config.data)).expanduser().absolute()
    with ExitStack() as resources:

        def begin() -> tuple[list[Job], int]:
            root, paths = find_videos(config.data)
            resources.enter_context(claim_folder(folder, "a feature store"))
            begin_store(config, folder)
            missing = plan_jobs(folder, root, paths, config.copies, config.keep_whitening)
            return missing, next_number(folder / RAW_FOLDER)

        planned, number = on_main(begin)
        jobs = [
            Job(file, [StoredVideo(*x) for x in entries])
            for file, entries in planned[process_index() :: process_count()]
        ]
        writer = ShardWriter(folder / RAW_FOLDER, number, f"-{process_index()}")
        own = _extract_share(jobs, Extractor.of_store(folder), writer, config, accelerator) if jobs else ({}, {})
        broken, damaged = (
            dict(sorted(x for part in kind for x in part.items())) for kind in zip(*gather_json(own), strict=True)
        )
        warn_of_damage(damaged)
        for file, reason in broken.items():
            log.warning(f"Cannot read {file}: {reason}. It is skipped.")
        if process_index() == 0:  # The others are done, and need not wait for it.
            _finish(folder, broken, accelerator.device)


def _extract_share(
    jobs: list[Job], extractor: Extractor, writer: ShardWriter, config: ExtractionConfig, accelerator: Accelerator
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the broken files and the damaged ones, with the reasons."""
    features, saved = extractor.features.to(accelerator.device), monotonic()
    broken, damaged = dict[str, str](), dict[str, str]()
    reader, workers = (
        FrameReader(jobs, features.size, config.batch_size),
        count_workers(config.num_workers, accelerator),
    )
    with closing(load_batches(reader, None, min(workers, len(jobs)), accelerator.device)) as batches:
        try:
            with accelerator.autocast():
                for videos in with_progress(
                    features.of_videos(batches, broken, damaged), len(jobs), "Videos extracted"
                ):
                    for video in videos:
                        writer.add(video)
                        stop_request.has_progress = True
                    if monotonic() - saved > SECONDS_BETWEEN_SAVES:
                        writer.flush()
                        saved = monotonic()
        finally:  # Also on a signal.
            writer.flush()
    return broken, damaged


def _finish(folder: Path, broken: dict[str, str], device: torch.device) -> None:
    extractor, files = Extractor.of_store(folder), shard_files(folder / RAW_FOLDER)
    if not files and not shard_files(folder):
        raise UserError("None of the videos can be read, so the store is empty.")
    if files:
        raw = ShardedVideos(str(folder), read_shards(folder / RAW_FOLDER))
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
    count = len(store.without_copies())
    copies = f" and {len(store) - count:,} altered copies" if count < len(store) else ""
    log.info(f"{folder} holds {count:,} video(s){copies}: {store.lengths.sum():,} frames of {store.width:,} values.")
