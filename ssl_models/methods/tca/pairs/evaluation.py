"""Which videos a run keeps out of training, and what it is scored on."""

import logging
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.sources.split_names import FEWEST_HELD_OUT
from ssl_models.data.stores import Rows
from ssl_models.methods.tca.config import DEFAULT_HOLDOUT_SHARE, PairDataConfig
from ssl_models.methods.tca.matching import check_features
from ssl_models.video.features.sources import open_videos
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations.related import Relations
from ssl_models.video.relations.sources import choose_pairs
from ssl_models.video.retrieval.protocols import Protocol, of_relations, open_protocol
from ssl_models.video.retrieval.seen import without_seen

log = logging.getLogger(__name__)

_SHARES_TO_TRY = (DEFAULT_HOLDOUT_SHARE, 0.15, 0.2, 0.25, 0.3, 0.35)


@dataclass(frozen=True)
class Families:
    """The videos of `--data`. A family is all that any chain of relations or copies joins, and is never parted."""

    relations: Relations
    numbers: Rows
    """Each video's family."""
    is_usable: np.ndarray
    """For each video, whether the run may take it at all."""

    def hold_out(self, share: float | None, max_videos: int) -> tuple[np.ndarray, float]:
        """Return for each video whether it is held out, and the share. An unset one is the first that is enough."""
        shares = _SHARES_TO_TRY if share is None else (share,)
        for candidate in shares:
            is_held_out = self._first_families(candidate, max_videos)
            if self._leaves_enough(is_held_out):
                return is_held_out, candidate
        return np.zeros(len(self.numbers), bool), shares[0]

    def named_by(self, protocol: Protocol) -> np.ndarray:
        """Return for each video whether its family has a query of `protocol`, or an answer to one."""
        answers = [question.relevant for query in protocol.queries.tolist() for question in protocol.ask(query)]
        return self._shares_family_with(np.concatenate([protocol.queries, *answers]))

    def count_among(self, videos: Rows) -> int:
        """Return how many families these videos belong to."""
        return len(np.unique(self.numbers[videos]))

    def _shares_family_with(self, videos: Rows) -> np.ndarray:
        return np.isin(self.numbers, self.numbers[videos])

    def _first_families(self, share: float, max_videos: int) -> np.ndarray:
        """Choose whole families, in an order that ignores the seed: a share of the related videos, then of the rest."""
        is_related = self._shares_family_with(np.concatenate(self.relations.groups))
        is_chosen = np.zeros(len(self.numbers), bool)
        for is_candidate in (self.is_usable & is_related, self.is_usable & ~is_related):
            candidates = np.flatnonzero(is_candidate)
            order = candidates[np.argsort(hash_keys(Purpose.SUBSET, self.numbers[candidates]), kind="stable")]
            room = max(max_videos - int(is_chosen.sum()), 0)
            count = min(round(share * len(order)), room)
            is_chosen |= self.is_usable & self._shares_family_with(order[:count])
        return is_chosen

    def _leaves_enough(self, is_held_out: np.ndarray) -> bool:
        """Return whether there are enough queries to score, and several families on both sides."""
        eval_queries = self.relations.within(is_held_out).queries()
        train_queries = self.relations.within(self.is_usable & ~is_held_out).queries()
        has_families = self.count_among(eval_queries) > 1 and self.count_among(train_queries) > 1
        return len(eval_queries) >= FEWEST_HELD_OUT and has_families


class EvaluationSplit(NamedTuple):
    """What a run is evaluated on."""

    protocol: Protocol | None
    """None if too few videos can be held out."""
    is_held_out: np.ndarray
    """For each video of `--data`, whether it is kept out of training."""
    settings: PairDataConfig
    """The data's settings, with what was chosen here filled in."""


def hold_out_a_share(config: PairDataConfig, videos: Videos, families: Families, max_videos: int) -> EvaluationSplit:
    """Evaluate on whole families of `--data`, about `max_videos` at most."""
    is_held_out, share = families.hold_out(config.holdout_share, max_videos)
    protocol = None
    if is_held_out.any():
        protocol = of_relations(videos, families.relations.within(is_held_out), np.flatnonzero(is_held_out))
    return EvaluationSplit(protocol, is_held_out, replace(config, holdout_share=share))


def open_given_evaluation(config: PairDataConfig, videos: Videos, families: Families) -> EvaluationSplit:
    """Evaluate on what `--eval-data` and `--eval-pairs` name."""
    eval_videos = videos if config.eval_data is None else open_videos(config.eval_data, "--eval-data")
    check_features(f"--eval-data {config.eval_data}", eval_videos.width, eval_videos.identity, videos)
    eval_pairs = choose_pairs(config.eval_pairs, eval_videos)
    protocol = open_protocol(eval_pairs, eval_videos, "--eval-pairs")
    is_same_store = os.path.realpath(eval_videos.location) == os.path.realpath(videos.location)
    is_held_out = families.named_by(protocol) if is_same_store and config.hold_out_eval else np.zeros(len(videos), bool)
    return EvaluationSplit(protocol, is_held_out, replace(config, eval_pairs=eval_pairs))


def unseen_part(protocol: Protocol | None, seen: set[str], is_required: bool) -> Protocol | None:
    """Return `protocol` without the videos whose content keys are in `seen`, and tell the user what is left.

    If nothing is left to score, it returns None or, where scores are required, raises `UserError`.
    """
    left_out = 0
    if protocol is not None:
        protocol, left_out = without_seen(protocol, seen)
    if protocol is not None:
        without = f", without {left_out:,} that are also trained on" if left_out else ""
        log.info(f"Evaluation: {len(protocol.database):,} other videos{without}.")
        return protocol
    if is_required:
        raise UserError(
            f"Of the videos to evaluate on, {left_out:,} are training videos, and no related ones are left without "
            "them. Give other videos as --eval-data, or leave it out to hold out a share of --data."
        )
    log.info("No related videos lie outside training, so the run has no score. --eval-data can give some.")
    return None
