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

from ssl_models.core.console import with_progress
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.evaluation.report import print_table
from ssl_models.methods.tca.matching import open_encoder
from ssl_models.training.command import run_command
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

_FOLDS, _STORED, _SHORTEST = 3, 20, 3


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


class Asked(NamedTuple):
    edit: str
    truth: dict[str, list[Box]]
    """Empty where the store lacks the sources."""
    hits: list[Hit]


def run(script: str, *flags: object) -> None:
    command = [sys.executable, "-m", f"ssl_models.scripts.{script}", *map(str, flags)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def make_videos(config: VideoDecisions) -> dict[str, tuple[str, int, dict[str, list[Box]]]]:
    """For each query's file name: its edit, its fold, and its boxes."""
    clips, folder = {file.name: read_clip(file) for file in config.clips}, config.output_dir
    photos = sorted(x for x in config.photos.iterdir() if x.suffix.lower() in (".jpg", ".jpeg"))[:_STORED]
    for file in config.clips:
        (folder / "videos").mkdir(parents=True, exist_ok=True)
        (folder / "videos" / file.name).write_bytes(file.read_bytes())
    for at, photo in enumerate(photos):
        if not (file := folder / "videos" / f"pan-{at:02}.mp4").exists():
            write_clip(file, list(map(ImageOps.mirror, pan(photos[at + 2]))) if at < 2 else pan(photo))
    names, queries = list(clips), {}
    for at, name in enumerate(names):
        for edit, copy in copies_of(name, clips, [x for x in names[at % _FOLDS :: _FOLDS] if x != name][:2]):
            if not (file := folder / "queries" / f"{edit}-{name}").exists():
                write_clip(file, copy.frames, copy.quality)
            queries[file.name] = edit, at % _FOLDS, copy.boxes
    return queries


def make_store(config: VideoDecisions, fold: int) -> Collection:
    """As an extraction of its own videos would, but from the features that the three stores share."""
    raw, folder = open_store(config.output_dir / "raw"), config.output_dir / f"store-{fold}"
    clips = [file.name for at, file in enumerate(config.clips) if at % _FOLDS != fold]
    ids = [*clips, *(f"pan-{at:02}.mp4" for at in range(_STORED - len(clips)))]
    if not folder.exists():
        extractor, own = Extractor.of_store(Path(raw.location)), {x: raw.frames(raw.ids.index(x)) for x in ids}
        whitening = fit_to_videos(VideosInMemory("", own), min(raw.width, 1024), torch.device("cpu"))
        record = replace(extractor.record, components=len(whitening.variances))
        replace(extractor, record=record).with_whitening(whitening, len(ids)).write(folder)
        writer = ShardWriter(folder, 0)
        for index in map(raw.ids.index, ids):
            writer.add(Stored(raw.entries[index], whitening(raw.frames(index)), raw.times(index)))
        writer.flush()
    if config.train_tca is None:
        return open_collection(str(folder))
    copies, encoder = (config.output_dir / f"{name}-{fold}" for name in ("copies", "encoder"))
    (own_videos := config.output_dir / f"videos-{fold}").mkdir(exist_ok=True)
    for name in ids:
        (own_videos / name).write_bytes((config.output_dir / "videos" / name).read_bytes())
    run("extract_video_features", "--data", own_videos, "--like", folder, "--copies", 3, "--output-dir", copies)
    run("train_tca", "--data", copies, "--output-dir", encoder, *config.train_tca.split())
    return open_collection(str(folder), partial(open_encoder, str(encoder)))


def features_of(file: Path, extractor: Extractor) -> Query:
    kept = file.with_suffix(".npz")
    if not kept.exists():
        query = read_file(file, extractor.features, torch.device("cpu"))
        arrays: dict[str, Any] = {}
        for turn, part in enumerate([query, *query.turned]):
            arrays |= {f"views{turn}": part.views.numpy(), f"times{turn}": part.times, f"edges{turn}": part.edges}
        np.savez(kept, **arrays)
    with np.load(kept) as stored:
        upright, *turned = (
            Query(torch.from_numpy(stored[f"views{turn}"]), stored[f"times{turn}"], stored[f"edges{turn}"])
            for turn in range(4)
        )
    return replace(upright, turned=tuple(turned))


def scores_of(asked: list[Asked]) -> list[str]:
    pairs = [(hit.score, hit.video in one.truth) for one in asked for hit in one.hits]
    true: dict[Any, list[Box]] = {(at, x): boxes for at, one in enumerate(asked) for x, boxes in one.truth.items()}
    found: dict[Any, list[Box]] = {
        (at, hit.video): [(x.query_span, x.video_span) for x in hit.spans]
        for at, one in enumerate(asked)
        for hit in one.hits
    }
    short = {pair for pair, boxes in true.items() if min(end - start for start, end in boxes[0]) < _SHORTEST}
    long_enough = ({pair: boxes for pair, boxes in own.items() if pair not in short} for own in (found, true))
    scored = [
        (x.score, (at, hit.video), (x.query_span, x.video_span))
        for at, one in enumerate(asked)
        for hit in one.hits
        for x in hit.spans
    ]
    shares = (
        micro_ap(np.array([score for score, _ in pairs]), np.array([is_true for _, is_true in pairs]), len(true)),
        segment_scores(*long_enough)[2],
        localisation_ap(scored, true),
        np.mean([bool(found.get(pair)) for pair in true]),
        np.mean([any(hit.match for hit in one.hits) for one in asked if not one.truth]),
    )
    return [str(len(asked)), *(f"{100 * share:.1f}" for share in shares)]


def main(config: VideoDecisions) -> None:
    queries, raw = make_videos(config), config.output_dir / "raw"
    flags = ["--image-size", config.image_size, *(["--weights", config.backbone] if config.backbone else [])]
    run("extract_video_features", "--data", config.output_dir / "videos", "--output-dir", raw, "--no-whiten", *flags)
    stores, extractor = [make_store(config, fold) for fold in range(_FOLDS)], Extractor.of_store(raw)
    thresholds = [calibrate(store, 0.05).score for store in stores]
    logging.getLogger("ssl_models").info(f"Thresholds: {', '.join(f'{x:.2f}' for x in thresholds)}.")
    by_edit = defaultdict(list)
    for name, (edit, fold, boxes) in with_progress(queries.items(), len(queries), "Queries"):
        features = features_of(config.output_dir / "queries" / name, extractor)
        for at, truth in ((fold, {}), ((fold + 1) % _FOLDS, boxes)):
            query = stores[at].prepared(features.whitened(stores[at].extractor.whitening))
            by_edit[edit].append(Asked(edit, truth, search(stores[at], query, thresholds[at], 10).hits))
    rows = [[edit, *scores_of(by_edit[edit])] for edit in EDITS]
    rows.append(["all ten", *scores_of([asked for edit in EDITS for asked in by_edit[edit]])])
    rows.append([TURNED, *scores_of(by_edit[TURNED])])
    print_table(["edit", "queries", "micro-AP", "segment F1", "box AP", "found", "false alarms"], rows)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(VideoDecisions, sys.argv[1:], __doc__), resumable=False)
