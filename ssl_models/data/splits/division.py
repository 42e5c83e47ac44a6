"""A job's images, divided into those to learn from and those to score on. A run stores its division."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.migrations.splits import stored_split
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import ALONE, Images
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.splits.copies import ALL_ARE_COPIES, find_copies, leave_out_copies
from ssl_models.data.splits.holdout import HoldOut
from ssl_models.data.stores import Rows

log = logging.getLogger(__name__)

ImagesT = TypeVar("ImagesT", bound=Images)

_NO_INDICES = np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Division(Generic[ImagesT]):
    """The images to learn from and those to score on, and how they were chosen."""

    train: ImagesT
    evaluation: ImagesT | None
    """None if there is nothing to score on."""
    samples: int
    """How many images there were to train on before any were held out."""
    copies: int
    """How many evaluation images were left out because training has them too."""
    record: dict[str, Any]
    """What a run stores, so that no later rule changes its division."""
    is_recalled: bool
    """Whether this is the stored division of the run that is continued."""
    earlier_fingerprints: Mapping[str, str | None]
    """The fingerprints of the run that is continued, by the name of their setting."""

    @property
    def holds_out_anew(self) -> bool:
        """Whether images are held out by today's choice, and not by that of the run that is continued."""
        return bool(self.record["held_out"]) and not self.is_recalled

    @property
    def remedy(self) -> str:
        """Sentences that say why there is no `evaluation`, and what to do."""
        if self.copies:
            return ALL_ARE_COPIES
        return (
            f"None can be held out: {self.record['description']}. Give --eval-data, raise --holdout-share, or say with "
            "--name-pattern which images belong together."
        )

    def tell(self, what: str, location: str | None, split: str) -> None:
        """Log what is trained on and what is scored on. `what` is a phrase such as "1,200 images in 10 classes"."""
        source = f"{location} ({split})" if split else location
        if self.evaluation is None:
            scored = f"none to score on, so no score needs labels. {self.remedy}"
        elif self.record["held_out"]:
            scored = f"{len(self.evaluation):,} held out for evaluation: {self.record['description']}."
        else:
            scored = f"{len(self.evaluation):,} others for evaluation."
        log.info(f"Data: {what} from {source}; {scored}")


def divide(
    train: ImagesT,
    evaluation: ImagesT | None,
    hold_out: Callable[[Images], HoldOut],
    earlier: Mapping[str, Any] | None = None,
    learned: Callable[[Images], Images] = lambda train: train,
    seen: Collection[str] = (),
) -> Division[ImagesT]:
    """Hold images out where there is no `evaluation`, and score on none that training has too. All processes call it.

    Args:
        train: All images that may be trained on.
        evaluation: Those that the source or the user has set apart.
        hold_out: Chooses among `train`.
        earlier: The identity of the run that is continued. Its division is kept.
        learned: From the training images to those that a score learns from, which are searched for copies.
        seen: The checksums of the images whose labels the starting weights have learned. They are not scored either.
    """

    def decide() -> dict[str, Any]:
        choice = hold_out(train) if evaluation is None else HoldOut(_NO_INDICES, "")
        trained, scored = _set_apart(train, evaluation, choice.indices)
        copies = _NO_INDICES if scored is None else find_copies(learned(trained), scored, seen)
        return _make_record(train, evaluation, choice.indices, copies, choice.description)

    recalled_record = None if earlier is None else _recall_record(earlier, train, evaluation)
    record = recalled_record or on_main(decide)
    trained, scored = _set_apart(train, evaluation, _parse_ranges(record["held_out"]))
    copies = _parse_ranges(record["copies"])
    return Division(
        train=trained,
        evaluation=None if scored is None else leave_out_copies(scored, copies),
        samples=len(train),
        copies=len(copies),
        record=record,
        is_recalled=recalled_record is not None,
        earlier_fingerprints={} if earlier is None else earlier["data"],
    )


def _set_apart(train: ImagesT, evaluation: ImagesT | None, held_out: Rows) -> tuple[ImagesT, ImagesT | None]:
    """Return the images to train on and those to score on, given the indices of `train` that are held out."""
    if not len(held_out):
        return train, evaluation
    remaining = np.delete(np.arange(len(train)), held_out)
    return train.take(remaining), train.take(held_out)


def _make_record(
    train: Images, evaluation: Images | None, held_out: Rows, copies: Rows, description: str
) -> dict[str, Any]:
    """Return a division as a run stores it. `held_out` are indices into `train`, `copies` into the scored images."""
    return {
        "samples": _sizes(train, evaluation),
        "held_out": _format_ranges(held_out),
        "copies": _format_ranges(copies),
        "description": description,
    }


def _sizes(train: Images, evaluation: Images | None) -> list[int]:
    return [len(train), 0 if evaluation is None else len(evaluation)]


def _recall_record(earlier: Mapping[str, Any], train: Images, evaluation: Images | None) -> dict[str, Any] | None:
    """Return the division that the run has, or None for data of another size, which the run then refuses."""

    def as_record(held_out: Rows) -> dict[str, Any]:
        return _make_record(train, evaluation, held_out, _NO_INDICES, "as when the run began")

    scenes = train.store.scenes_of(train.rows) if isinstance(train.store, TileStore) else None
    subset_keys = partial(hash_keys, Purpose.SUBSET)
    record = stored_split(earlier, train.labels, scenes, evaluation is not None, subset_keys, as_record)
    if record["samples"] != _sizes(train, evaluation):
        return None
    holds_out_identities = earlier["settings"].get("pairs", "views") != "views"
    if not holds_out_identities:
        _refuse_split_groups(train, _parse_ranges(record["held_out"]))
    return record


def _refuse_split_groups(train: Images, held_out: Rows) -> None:
    """Refuse groups that are given only now that a run is continued, since its stored hold-out would ignore them."""
    if train.groups is None or not train.groups.are_given:
        return
    held_out_codes = train.groups.codes[held_out]
    trained_codes = np.delete(train.groups.codes, held_out)
    on_both_sides = np.setdiff1d(np.intersect1d(held_out_codes, trained_codes), [ALONE])
    if len(on_both_sides):
        raise UserError(
            f"The run holds out a part of the group {train.groups.names[on_both_sides[0]]}, so it began without these "
            "groups. To hold them out whole, start a run in another --output-dir; --weights takes a checkpoint."
        )


def _format_ranges(indices: Rows) -> str:
    """Write sorted indices as in "3 7-9"."""
    if not len(indices):
        return ""
    run_starts = np.flatnonzero(np.diff(indices) != 1) + 1
    runs = np.split(indices, run_starts)
    return " ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _parse_ranges(text: str) -> Rows:
    """Return the indices that a text such as "3 7-9" stands for."""
    indices: list[int] = []
    for word in text.split():
        first, _, last = word.partition("-")
        indices.extend(range(int(first), int(last or first) + 1))
    return np.array(indices, np.int64)
