"""The pairs that a run trains on, and the videos that it is evaluated on."""

import hashlib
import logging
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from torch import Tensor

from ssl_models.config.data import SourceConfig
from ssl_models.data.images import Rows
from ssl_models.data.loader import load_batches
from ssl_models.data.randomness import Purpose, hash_keys
from ssl_models.data.sampler import StepSampler
from ssl_models.data.sources import short_name
from ssl_models.data.splits import FEWEST_HELD_OUT
from ssl_models.distributed import local_process_count
from ssl_models.errors import UserError
from ssl_models.methods.tca.config import DEMO_CLIPS, TcaConfig
from ssl_models.methods.tca.features.sources import open_videos
from ssl_models.methods.tca.loading import check_features
from ssl_models.methods.tca.pairs.batches import PairDraws, PairReader, Windows
from ssl_models.methods.tca.pairs.relations import Relations
from ssl_models.methods.tca.pairs.sources import choose_pairs, open_relations
from ssl_models.methods.tca.retrieval.protocols import Protocol, of_relations, open_protocol
from ssl_models.training.plan import usual_batch_size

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
    evaluation: Protocol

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
        scored = np.union1d(self.evaluation.queries, self.evaluation.database)
        return {
            "data": self.reader.videos.fingerprint(self.train) + pairs,
            "eval_data": self.evaluation.videos.fingerprint(scored),
        }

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
    place, location = config.data, config.data.data or DEMO_CLIPS
    if location == DEMO_CLIPS:
        log.info("This is the built-in demo, on clips of digits. To train on your own videos, add --data STORE.")
    videos = open_videos(location)
    relations = open_relations(pairs := choose_pairs(place.pairs, videos), videos)
    families, usable = relations.families(videos), np.full(len(videos), pairs == "copies")
    usable[videos.without_copies()] = True
    samples, eval_pairs, held = int(usable.sum()), None, np.zeros(len(videos), bool)

    if place.eval_data is not None or place.eval_pairs is not None:
        others = videos if place.eval_data is None else open_videos(place.eval_data, "--eval-data")
        check_features(f"--eval-data {place.eval_data}", others.width, others.identity, videos.width, videos.identity)
        eval_pairs = choose_pairs(place.eval_pairs, others)
        evaluation, purpose = open_protocol(eval_pairs, others, "--eval-pairs"), "others for evaluation"
    else:
        held = _hold_out(relations, families, usable, place.holdout_share, config.monitor.eval_samples)
        scored = held if held.any() else _first_families(relations, families, usable, 1, config.monitor.eval_samples)
        evaluation = of_relations(videos, relations.within(scored), np.flatnonzero(scored))
        purpose = "held out for evaluation" if held.any() else "of them also serve for evaluation, as none is held out"
    relations = relations.within(usable & ~held)
    pool = np.flatnonzero(usable & ~held) if relations.negatives is None else relations.negatives
    if len(np.unique(families[np.union1d(pool, relations.queries())])) < 2 or not len(pool):
        raise UserError(f"By --pairs {pairs}, no video of {location} can serve as a negative. Add unrelated videos.")
    negatives = config.sampling.negatives or min(_NEGATIVES, len(pool))
    if negatives > len(pool):
        raise UserError(f"--negatives is {negatives}, and there are only {len(pool):,} videos to draw them from.")

    train, draws = np.union1d(np.concatenate(relations.groups), pool), PairDraws(relations)
    longest = min(config.sampling.max_frames, int(videos.lengths[train].max()))
    windows = Windows(longest=longest, scattered=config.sampling.random_frames)
    log.info(
        f"Data: {len(train):,} videos from {location}, in {len(draws):,} pairs by {pairs}; "
        f"{len(evaluation.database):,} {purpose}."
    )
    reader = PairReader(videos, draws, pool, families, negatives, windows)
    batch_size = config.run.batch_size or max(2, usual_batch_size(len(draws)))
    return PairData(train=train, samples=samples, relations=relations, reader=reader, evaluation=evaluation), replace(
        config,
        data=replace(place, pairs=pairs, eval_pairs=eval_pairs),
        sampling=replace(config.sampling, negatives=negatives),
        run=replace(config.run, batch_size=batch_size),
    )


def _first_families(relations: Relations, families: Rows, usable: np.ndarray, share: float, most: int) -> np.ndarray:
    """Whole families, in an order that ignores the seed: that share of the related videos, and then of the others."""
    is_related, chosen = np.isin(families, families[np.concatenate(relations.groups)]), np.zeros(len(families), bool)
    for candidates in (np.flatnonzero(usable & is_related), np.flatnonzero(usable & ~is_related)):
        order = candidates[np.argsort(hash_keys(Purpose.SUBSET, families[candidates]), kind="stable")]
        count = min(round(share * len(order)), max(most - int(chosen.sum()), 0))
        chosen |= usable & np.isin(families, families[order[:count]])
    return chosen


def _hold_out(relations: Relations, families: Rows, usable: np.ndarray, share: float, most: int) -> np.ndarray:
    held = _first_families(relations, families, usable, share, most)
    asking, left = (relations.within(x).queries() for x in (held, usable & ~held))
    is_enough = len(asking) >= FEWEST_HELD_OUT and min(len(np.unique(families[x])) for x in (asking, left)) > 1
    return held & is_enough
