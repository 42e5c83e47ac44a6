"""How well a search decides whether an edited clip is in a store, and where.

python benchmarks/video_decisions.py --clips A.mp4 B.mp4 ... --photos PHOTOS --output-dir decisions

Each clip gives a query for each of ten edits, and one that is turned. The clips fall into three folds, and each of
three stores lacks one fold, also in its whitening. So each query is asked once where its sources are stored, and once
where they are not. Pans over photos bring each store to 20 videos, two of which are copies of others. What was made
and extracted is kept.
"""

import logging
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from copy_measures import Box, localisation_ap, micro_ap, segment_scores
from made_copies import EDITS, TURNED, copies_of, pan, read_clip, write_clip
from PIL import ImageOps

from ssl_models.core.progress import with_progress
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.evaluation.report import print_table
from ssl_models.methods.tca.matching import open_encoder
from ssl_models.training.command.running import run_command
from ssl_models.video.extraction.extractor import Extractor
from ssl_models.video.extraction.whitening import fit_to_videos
from ssl_models.video.features.shards import ShardWriter, Stored
from ssl_models.video.features.store import open_store
from ssl_models.video.features.videos import VideosInMemory
from ssl_models.video.search.calibration import calibrate
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.hits import Hit, search
from ssl_models.video.search.opening import open_collection
from ssl_models.video.search.queries import Query
from ssl_models.video.search.query_files import read_file

_FOLDS = 3
_VIDEOS_PER_STORE = 20
_SHORTEST_SECONDS = 3
"""A pair with a shorter copy does not count towards the segment F1."""


@dataclass(frozen=True, kw_only=True)
class VideoDecisions:
    clips: tuple[Path, ...]
    photos: Path
    """A folder of at least 20 JPEG files."""
    output_dir: Path
    backbone: str | None = None
    """The --weights of the extraction. Another one needs another --output-dir."""
    image_size: int = 224
    train_tca: str | None = None
    """Search with an encoder that is trained on each store's altered copies, with these flags."""


class MadeQuery(NamedTuple):
    """An edited copy of a clip."""

    edit: str
    fold: int
    """The fold of its sources, and so the store that lacks them."""
    boxes: dict[str, list[Box]]


class Outcome(NamedTuple):
    """One search, with what it should have found."""

    truth: dict[str, list[Box]]
    """Empty where the store lacks the sources."""
    hits: list[Hit]


def run(script: str, *flags: object) -> None:
    """Run one of the package's scripts, without its output."""
    command = [sys.executable, "-m", f"ssl_models.scripts.{script}", *map(str, flags)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def make_videos(config: VideoDecisions) -> None:
    """Put the clips, and a pan over each photo, into videos/. The first two pans mirror the next two."""
    folder = config.output_dir / "videos"
    folder.mkdir(parents=True, exist_ok=True)
    for file in config.clips:
        (folder / file.name).write_bytes(file.read_bytes())
    photos = sorted(file for file in config.photos.iterdir() if file.suffix.lower() in (".jpg", ".jpeg"))
    for number, photo in enumerate(photos[:_VIDEOS_PER_STORE]):
        file = folder / f"pan-{number:02}.mp4"
        if not file.exists():
            write_clip(file, list(map(ImageOps.mirror, pan(photos[number + 2]))) if number < 2 else pan(photo))


def make_queries(config: VideoDecisions) -> dict[Path, MadeQuery]:
    """Put each clip's edited copies into queries/, and return them by their files."""
    clips = {file.name: read_clip(file) for file in config.clips}
    names = list(clips)
    queries = {}
    for number, name in enumerate(names):
        fold = number % _FOLDS
        partners = [other for other in names[fold::_FOLDS] if other != name][:2]
        for edit, copy in copies_of(name, clips, partners):
            file = config.output_dir / "queries" / f"{edit}-{name}"
            if not file.exists():
                write_clip(file, copy.frames, copy.quality)
            queries[file] = MadeQuery(edit, fold, copy.boxes)
    return queries


def open_fold(config: VideoDecisions, fold: int) -> Collection:
    """Open the store that lacks a fold's clips, with an encoder if one is asked for."""
    store = config.output_dir / f"store-{fold}"
    clips = [file.name for number, file in enumerate(config.clips) if number % _FOLDS != fold]
    ids = [*clips, *(f"pan-{number:02}.mp4" for number in range(_VIDEOS_PER_STORE - len(clips)))]
    if not store.exists():
        write_store(store, config.output_dir / "raw", ids)
    if config.train_tca is None:
        return open_collection(str(store))

    videos = config.output_dir / f"videos-{fold}"
    copies = config.output_dir / f"copies-{fold}"
    encoder = config.output_dir / f"encoder-{fold}"
    videos.mkdir(exist_ok=True)
    for name in ids:
        (videos / name).write_bytes((config.output_dir / "videos" / name).read_bytes())
    run("extract_video_features", "--data", videos, "--like", store, "--copies", 3, "--output-dir", copies)
    run("train_tca", "--data", copies, "--output-dir", encoder, *config.train_tca.split())
    return open_collection(str(store), partial(open_encoder, str(encoder)))


def write_store(folder: Path, raw_folder: Path, ids: list[str]) -> None:
    """Write what an extraction of these videos would, but from the unwhitened features that all stores share."""
    raw = open_store(raw_folder)
    features = VideosInMemory("", {name: raw.frames(raw.ids.index(name)) for name in ids})
    whitening = fit_to_videos(features, min(raw.width, 1024), torch.device("cpu"))
    extractor = Extractor.of_store(raw_folder)
    record = replace(extractor.record, components=len(whitening.variances))
    replace(extractor, record=record).with_whitening(whitening, len(ids)).write(folder)
    writer = ShardWriter(folder, 0)
    for index in map(raw.ids.index, ids):
        writer.add(Stored(raw.entries[index], whitening(raw.frames(index)), raw.times(index)))
    writer.flush()


def features_of(file: Path, extractor: Extractor) -> Query:
    """Return a file's unwhitened query, which is kept beside it."""
    cache = file.with_suffix(".npz")
    if not cache.exists():
        query = read_file(file, extractor.features, torch.device("cpu"))
        arrays: dict[str, Any] = {}
        for turn, part in enumerate([query, *query.turned]):
            arrays |= {f"views{turn}": part.views.numpy(), f"times{turn}": part.times, f"edges{turn}": part.edges}
        np.savez(cache, **arrays)
    with np.load(cache) as stored:
        upright, *turned = (
            Query(torch.from_numpy(stored[f"views{turn}"]), stored[f"times{turn}"], stored[f"edges{turn}"])
            for turn in range(4)
        )
    return replace(upright, turned=tuple(turned))


def table_cells(outcomes: list[Outcome]) -> list[str]:
    """Return the number of searches, and their five measures in percent."""
    true: dict[Any, list[Box]] = {}
    predicted: dict[Any, list[Box]] = {}
    scored_boxes = []
    pair_scores = []
    is_true_pair = []
    for number, outcome in enumerate(outcomes):
        true |= {(number, video): boxes for video, boxes in outcome.truth.items()}
        for hit in outcome.hits:
            pair = number, hit.video
            predicted[pair] = [(span.query_span, span.video_span) for span in hit.spans]
            scored_boxes += [(span.score, pair, (span.query_span, span.video_span)) for span in hit.spans]
            pair_scores.append(hit.score)
            is_true_pair.append(pair in true)

    short = {pair for pair, boxes in true.items() if min(end - start for start, end in boxes[0]) < _SHORTEST_SECONDS}
    _, _, segment_f1 = segment_scores(
        {pair: boxes for pair, boxes in predicted.items() if pair not in short},
        {pair: boxes for pair, boxes in true.items() if pair not in short},
    )
    found = np.mean([bool(predicted.get(pair)) for pair in true])
    false_alarms = np.mean([any(hit.match for hit in outcome.hits) for outcome in outcomes if not outcome.truth])
    pair_ap = micro_ap(np.array(pair_scores), np.array(is_true_pair), len(true))
    shares = pair_ap, segment_f1, localisation_ap(scored_boxes, true), found, false_alarms
    return [str(len(outcomes)), *(f"{100 * share:.1f}" for share in shares)]


def main(config: VideoDecisions) -> None:
    make_videos(config)
    queries = make_queries(config)
    raw = config.output_dir / "raw"
    flags = ["--output-dir", raw, "--no-whiten", "--image-size", config.image_size]
    if config.backbone:
        flags += ["--weights", config.backbone]
    run("extract_video_features", "--data", config.output_dir / "videos", *flags)
    extractor = Extractor.of_store(raw)
    stores = [open_fold(config, fold) for fold in range(_FOLDS)]
    thresholds = [calibrate(store, 0.05).score for store in stores]
    logging.getLogger("ssl_models").info(f"Thresholds: {', '.join(f'{score:.2f}' for score in thresholds)}.")

    by_edit = defaultdict(list)
    for file, made in with_progress(queries.items(), len(queries), "Queries"):
        features = features_of(file, extractor)
        truth_by_store = {made.fold: {}, (made.fold + 1) % _FOLDS: made.boxes}
        for fold, truth in truth_by_store.items():
            store = stores[fold]
            query = store.prepared(features.whitened(store.extractor.whitening))
            by_edit[made.edit].append(Outcome(truth, search(store, query, thresholds[fold], top=10).hits))

    rows = [[edit, *table_cells(by_edit[edit])] for edit in EDITS]
    rows.append(["all ten", *table_cells([outcome for edit in EDITS for outcome in by_edit[edit]])])
    rows.append([TURNED, *table_cells(by_edit[TURNED])])
    print_table(["edit", "queries", "micro-AP", "segment F1", "box AP", "found", "false alarms"], rows)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(VideoDecisions, sys.argv[1:], __doc__), resumable=False)
