"""A job's images, divided into those to learn from and those to score on. A run stores the division."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.migrations.splits import stored_split
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import ALONE, Images, Rows
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.splits.fingerprints import checksums
from ssl_models.data.splits.holdout import HoldOut

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Images)

_ALL_ARE_COPIES = "Every image to score on is also among those to learn from. Give other images as --eval-data."


@dataclass(frozen=True, kw_only=True)
class Division(Generic[S]):
    train: S
    evaluation: S | None
    """None if there is nothing to score on."""
    samples: int
    """How many images there were to train on before any were held out."""
    copies: int
    """How many evaluation images were left out because training has them too."""
    record: dict[str, Any]
    """What a run stores, so that no later rule changes its division."""
    is_recalled: bool
    """Whether it is that of the run which is continued."""
    earlier_fingerprints: Mapping[str, str | None]
    """Those of the run that is continued."""

    @property
    def remedy(self) -> str:
        """Why there is no `evaluation`, and what to do."""
        if self.copies:
            return _ALL_ARE_COPIES
        return (
            f"None can be held out: {self.record['description']}. Give --eval-data, raise --holdout-share, or say with "
            "--name-pattern which images belong together."
        )

    def tell(self, what: str, location: str | None, split: str) -> None:
        source = f"{location} ({split})" if split else location
        if self.evaluation is None:
            scored = f"none to score on, so no score needs labels. {self.remedy}"
        elif self.record["held_out"]:
            scored = f"{len(self.evaluation):,} held out for evaluation: {self.record['description']}."
        else:
            scored = f"{len(self.evaluation):,} others for evaluation."
        log.info(f"Data: {what} from {source}; {scored}")


def divide(
    train: S,
    evaluation: S | None,
    hold_out: Callable[[Images], HoldOut],
    earlier: Mapping[str, Any] | None = None,
    learned: Callable[[Images], Images] = lambda train: train,
) -> Division[S]:
    """Hold images out where there is no `evaluation`, and score on none that training has too. All processes call it.

    Args:
        train: All images that may be trained on.
        evaluation: Those that the source or the user has set apart.
        hold_out: Chooses among `train`.
        earlier: The identity of the run that is continued. Its division is kept.
        learned: From the training images to those that a score learns from, which are searched for copies.
    """

    def parts(held: Rows) -> tuple[S, S | None]:
        if not len(held):
            return train, evaluation
        return train.take(np.delete(np.arange(len(train)), held)), train.take(held)

    def decide() -> dict[str, Any]:
        chosen = hold_out(train) if evaluation is None else HoldOut(np.zeros(0, np.int64), "")
        trained, scored = parts(chosen.indices)
        copies = np.zeros(0, np.int64) if scored is None else find_copies(learned(trained), scored)
        return _record(train, evaluation, chosen.indices, copies, chosen.description)

    recalled = None if earlier is None else _recall(earlier, train, evaluation)
    record = recalled or on_main(decide)
    trained, scored = parts(_from_ranges(record["held_out"]))
    copies = _from_ranges(record["copies"])
    return Division(
        train=trained,
        evaluation=None if scored is None else _leaving_out(scored, copies),
        samples=len(train),
        copies=len(copies),
        record=record,
        is_recalled=recalled is not None,
        earlier_fingerprints={} if earlier is None else earlier["data"],
    )


def without_copies(learned: Images, scored: S) -> tuple[S, int]:
    """Return the images to score on that are not among those to learn from, and how many are. All processes call it."""
    copies = np.array(on_main(lambda: find_copies(learned, scored).tolist()), np.int64)
    others = _leaving_out(scored, copies)
    if others is None:
        raise UserError(f"There is nothing to score on. {_ALL_ARE_COPIES}")
    return others, len(copies)


def _record(train: Images, evaluation: Images | None, held: Rows, copies: Rows, description: str) -> dict[str, Any]:
    return {
        "samples": [len(train), len(evaluation or ())],
        "held_out": _as_ranges(held),
        "copies": _as_ranges(copies),
        "description": description,
    }


def _recall(earlier: Mapping[str, Any], train: Images, evaluation: Images | None) -> dict[str, Any] | None:
    """Return the division that the run has, or None for data of another size, which the run then refuses."""
    scenes = train.store.scenes_of(train.rows) if isinstance(train.store, TileStore) else None

    def as_record(held: Rows) -> dict[str, Any]:
        return _record(train, evaluation, held, np.zeros(0, np.int64), "as when the run began")

    keys = partial(hash_keys, Purpose.SUBSET)
    record = stored_split(earlier, train.labels, scenes, evaluation is not None, keys, as_record)
    if record["samples"] != [len(train), len(evaluation or ())]:
        return None
    if earlier["settings"].get("pairs", "views") == "views":
        _refuse_split_groups(train, _from_ranges(record["held_out"]))
    return record


def _refuse_split_groups(train: Images, held: Rows) -> None:
    """Groups that are given only now would be ignored by the stored hold-out."""
    if train.groups is None or not train.groups.are_given:
        return
    codes = train.groups.codes
    on_both_sides = np.setdiff1d(np.intersect1d(codes[held], np.delete(codes, held)), [ALONE])
    if len(on_both_sides):
        raise UserError(
            f"The run holds out a part of the group {train.groups.names[on_both_sides[0]]}, so it began without these "
            "groups. To hold them out whole, start a run in another --output-dir; --weights takes a checkpoint."
        )


def find_copies(learned: Images, scored: Images) -> Rows:
    """Return the indices of the images of `scored` that `learned` has too, byte for byte."""
    learned_sizes = learned.store.byte_sizes(learned.rows)
    scored_sizes = scored.store.byte_sizes(scored.rows)
    candidates = np.flatnonzero(np.isin(scored_sizes, learned_sizes))
    of_candidates = list(checksums(scored, candidates))
    unseen = set(of_candidates) - {""}
    for checksum in checksums(learned, np.flatnonzero(np.isin(learned_sizes, scored_sizes))):
        unseen.discard(checksum)
        if not unseen:
            break
    return candidates[np.array([checksum not in unseen and checksum != "" for checksum in of_candidates], bool)]


def _leaving_out(scored: S, copies: Rows) -> S | None:
    if not len(copies):
        return scored
    log.info(
        f"{len(copies):,} of the {len(scored):,} images to score on are also among those to learn from, byte for byte, "
        f"such as {scored.name(int(copies[0]))}. They are not scored."
    )
    kept = np.setdiff1d(np.arange(len(scored)), copies)
    return scored.take(kept) if len(kept) else None


def _as_ranges(indices: Rows) -> str:
    """Write sorted indices as in "3 7-9"."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return " ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs if len(run))


def _from_ranges(text: str) -> Rows:
    ends = [[int(end) for end in word.split("-")] for word in text.split()]
    return np.array([index for run in ends for index in range(run[0], run[-1] + 1)], np.int64)
