"""The pairs that a run trains on, and the videos that it is evaluated on."""

import hashlib
import logging
import os
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from torch import Tensor

from ssl_models.core.distributed import local_process_count
from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import SourceConfig
from ssl_models.data.images import Rows
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.sources.locating import short_name
from ssl_models.methods.tca.config import DEMO_CLIPS, PairDataConfig, TcaConfig
from ssl_models.methods.tca.matching import check_features
from ssl_models.methods.tca.pairs.batches import PairDraws, PairReader, Windows
from ssl_models.methods.tca.pairs.evaluation import Families
from ssl_models.training.plan import usual_batch_size
from ssl_models.video.features.sources import open_videos
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations.related import Relations
from ssl_models.video.relations.sources import choose_pairs, open_relations
from ssl_models.video.retrieval.protocols import Protocol, of_relations, open_protocol
from ssl_models.video.retrieval.seen import read_seen, without_seen

log = logging.getLogger(__name__)

_NEGATIVES = 16
_SHARE_OF_MEMORY = 0.4


@dataclass(frozen=True, kw_only=True)
class PairData:
    kind: ClassVar[str] = "videos"
    unit: ClassVar[str] = "pairs"

    train: Rows
    """The videos that a batch may hold."""
    samples: int
    relations: Relations
    reader: PairReader
    seen: set[str]
    """The content keys of the videos that this run, or that of its starting weights, trains on."""
    offered: Protocol | None
    """All that is held out, or given for evaluation."""
    evaluation: Protocol | None
    """That, without the videos in `seen`. None if nothing is left to score."""

    @property
    def epoch_samples(self) -> int:
        return len(self.reader.draws)

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        return load_batches(self.reader, order, workers, device)

    def summary(self, config: SourceConfig) -> dict[str, Any]:
        return {"name": short_name(config.data or DEMO_CLIPS), "videos": len(self.train), "pairs": self.epoch_samples}

    def fingerprints(self) -> dict[str, str | None]:
        places = [self.train.searchsorted(x) for x in (*map(np.asarray, self.relations.groups), self.reader.pool)]
        pairs = hashlib.sha256(b"|".join(own.tobytes() for own in places)).hexdigest()
        found: dict[str, str | None] = {"data": self.reader.videos.fingerprint(self.train) + pairs}
        if self.offered is not None:
            found["eval_data"] = self.offered.videos.fingerprint(
                np.union1d(self.offered.queries, self.offered.database)
            )
        return found

    def on_device(self, wanted: bool | None, device: torch.device) -> Tensor | None:
        """All features that training takes, if they fit. Otherwise the workers read each batch's."""
        videos = self.reader.videos
        size = 2 * videos.width * int(videos.lengths[self.train].sum())
        free = (
            torch.cuda.mem_get_info(device)[0]
            if device.type == "cuda"
            else psutil.virtual_memory().available // local_process_count()
        )
        fits = size < _SHARE_OF_MEMORY * free if wanted is None else wanted
        log.info(
            f"The features take {size / 2**20:,.1f} MiB, and are {'kept on the device' if fits else 'prefetched'}."
        )
        return self.reader.load(self.train, device) if fits else None


def open_pair_data(config: TcaConfig) -> tuple[PairData, TcaConfig]:
    """The data, and `config` with the settings that follow from it filled in."""
    location = config.data.data or DEMO_CLIPS
    if location == DEMO_CLIPS:
        log.info("This is the built-in demo, on clips of digits. To train on your own videos, add --data STORE.")
    videos = open_videos(location)
    pairs = choose_pairs(config.data.pairs, videos)
    relations = open_relations(pairs, videos)
    usable = np.full(len(videos), pairs == "copies")
    usable[videos.without_copies()] = True
    families = Families(relations, relations.families(videos), usable)
    is_given = config.data.eval_data is not None or config.data.eval_pairs is not None
    offered, held, place = (_given_evaluation if is_given else _held_out_evaluation)(config, videos, families)

    relations = relations.within(usable & ~held)
    if not relations.groups:
        raise UserError(
            f"--eval-pairs {place.eval_pairs} names all the related videos of {location}, so none is left to train on. "
            "Leave out --eval-pairs and --eval-data to hold out a share, or give other videos as --eval-data."
        )
    pool = np.flatnonzero(usable & ~held) if relations.negatives is None else relations.negatives
    if len(np.unique(families.numbers[np.union1d(pool, relations.queries())])) < 2 or not len(pool):
        raise UserError(f"By --pairs {pairs}, no video of {location} can serve as a negative. Add unrelated videos.")
    negatives = config.sampling.negatives or min(_NEGATIVES, len(pool))
    if negatives > len(pool):
        raise UserError(f"--negatives is {negatives}, and there are only {len(pool):,} videos to draw them from.")
    train = np.union1d(np.concatenate(relations.groups), pool)
    draws = PairDraws(relations)
    log.info(f"Data: {len(train):,} videos from {location}, in {len(draws):,} pairs by {pairs}.")

    seen = {videos.content_key(index) for index in train.tolist()} | read_seen(config.network.weights)
    evaluation = _unseen_part(offered, seen, is_required=is_given and place.hold_out_eval)
    longest = min(config.sampling.max_frames, int(videos.lengths[train].max()))
    windows = Windows(longest=longest, scattered=config.sampling.random_frames)
    data = PairData(
        train=train,
        samples=int(usable.sum()),
        relations=relations,
        reader=PairReader(videos, draws, pool, families.numbers, negatives, windows),
        seen=seen,
        offered=offered,
        evaluation=evaluation,
    )
    return data, replace(
        config,
        data=replace(place, pairs=pairs),
        sampling=replace(config.sampling, negatives=negatives),
        run=replace(config.run, batch_size=config.run.batch_size or max(2, usual_batch_size(len(draws)))),
    )


_Choice = tuple[Protocol | None, np.ndarray, PairDataConfig]
"""What to evaluate on, for each video of `--data` whether it is held out, and the settings filled in."""


def _held_out_evaluation(config: TcaConfig, videos: Videos, families: Families) -> _Choice:
    held, share = families.hold_out(config.data.holdout_share, config.monitor.eval_samples)
    protocol = of_relations(videos, families.relations.within(held), np.flatnonzero(held)) if held.any() else None
    return protocol, held, replace(config.data, holdout_share=share)


def _given_evaluation(config: TcaConfig, videos: Videos, families: Families) -> _Choice:
    place = config.data
    others = videos if place.eval_data is None else open_videos(place.eval_data, "--eval-data")
    check_features(f"--eval-data {place.eval_data}", others.width, others.identity, videos)
    eval_pairs = choose_pairs(place.eval_pairs, others)
    protocol = open_protocol(eval_pairs, others, "--eval-pairs")
    is_within = os.path.realpath(others.location) == os.path.realpath(videos.location)
    held = families.named_by(protocol) if is_within and place.hold_out_eval else np.zeros(len(videos), bool)
    return protocol, held, replace(place, eval_pairs=eval_pairs)


def _unseen_part(offered: Protocol | None, seen: set[str], is_required: bool) -> Protocol | None:
    evaluation, left_out = (None, 0) if offered is None else without_seen(offered, seen)
    if evaluation is None and is_required:
        raise UserError(
            f"Of the videos to evaluate on, {left_out:,} are training videos, and no related ones are left without "
            "them. Give other videos as --eval-data, or leave it out to hold out a share of --data."
        )
    if evaluation is None:
        log.info("No related videos lie outside training, so the run has no score. --eval-data can give some.")
    else:
        others = f", without {left_out:,} that are also trained on" if left_out else ""
        log.info(f"Evaluation: {len(evaluation.database):,} other videos{others}.")
    return evaluation
