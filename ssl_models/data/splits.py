"""Which part of a source is for training and which for evaluation: named splits, or images that are held out."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import TypeVar

import numpy as np

from ssl_models.data.identities import by_identity
from ssl_models.data.images import Images, Rows, count_shared
from ssl_models.data.randomness import Purpose, hash_keys, permutation
from ssl_models.data.tiles import TileStore
from ssl_models.distributed import on_main
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

WHOLE = ""
"""The name for everything in a source that has no splits."""

_TRAINING = ("train", "training")
_EVALUATION = ("validation", "val", "valid", "dev", "test", "testing", "eval", "evaluation")
"""`datasets`' words for these splits, the preferred first."""
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_TRAINING + _EVALUATION)})(?![a-z])")
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")
S = TypeVar("S", bound=Images)

FEWEST_HELD_OUT = 20
_MOST_HELD_OUT = 1000


def _word(name: str) -> str:
    """Letter case and a year, as in `train2017`, do not matter."""
    return re.sub(r"\d{4}$", "", name).lower()


def is_split_name(name: str) -> bool:
    return _word(name) in _TRAINING + _EVALUATION


def _words(names: Collection[str]) -> dict[str, str]:
    """For each name of a split, its word. `seg_train` and `seg_test` count, as they differ in nothing else."""
    found = {name: _word(name) for name in names if is_split_name(name)}
    if set(found.values()).isdisjoint(_TRAINING):
        parts = {name: _WORD.split(name.lower(), maxsplit=1) for name in names if _WORD.search(name.lower())}
        rests = [{(a, b) for a, word, b in parts.values() if word in kind} for kind in (_TRAINING, _EVALUATION)]
        paired = {name: word for name, (a, word, b) in parts.items() if (a, b) in rests[0] & rests[1]}
        found = paired or found
    return found


def _first(names: Collection[str], kinds: tuple[str, ...], besides: str | None = None) -> str | None:
    words = _words(names)
    return next((name for kind in kinds for name in sorted(words) if words[name] == kind and name != besides), None)


def is_split_layout(folders: Collection[str]) -> bool:
    """A folder named `train` among others such as `car` and `ship` is a class."""
    return _first(folders, _TRAINING) is not None and _first(folders, _EVALUATION) is not None


def splits_of_shards(paths: Sequence[str]) -> list[str]:
    """The split that each table file's path names, as in `data/train-00000-of-00002.parquet`; else all are `WHOLE`."""
    words = [_WORD.findall(path.lower()) for path in paths]
    named = [found[1] if (found := _SHARD.search(path)) else None for path in paths]
    by_names = "train" in named  # Then train_extra is a split of its own.
    now = [
        name if name and (by_names or not own) else own[-1] if own else "other"
        for name, own in zip(named, words, strict=True)
    ]
    is_split = len({*now}) > 1 and ({*now} & {*_TRAINING} or ("other" not in now and any(map(is_split_name, now))))
    return now if is_split else [WHOLE] * len(paths)


def warn_of_shared(train: Images, scored: Images) -> int:
    """How many of the images to score on are also among those to learn from. All processes call it."""
    if count := on_main(lambda: count_shared(train, scored)):
        log.warning(
            f"{count:,} of the {len(scored):,} images to score on are also among those to learn from, byte for byte, "
            "so the scores are too high for other images."
        )
    return count


def training_split(names: Collection[str], wanted: str | None, location: str) -> str:
    if wanted is not None:
        return _named(names, wanted, "--split", location)
    if WHOLE in names or len(names) == 1:
        return min(names)
    if (found := _first(names, _TRAINING)) is None:
        raise UserError(f"{location} has no train split. Choose one with --split: {_listed(names)}.")
    return found


def evaluation_split(names: Collection[str], wanted: str | None, location: str, trained: str = WHOLE) -> str | None:
    """Unless it is `wanted` by name, the split that is `trained` on is no candidate."""
    if wanted is not None:
        return _named(names, wanted, "--eval-split", location)
    return None if WHOLE in names else _first(names, _EVALUATION, trained)


def scored_split(names: Collection[str], wanted: str | None, location: str) -> str:
    """For a source that is given only to be scored."""
    found = evaluation_split(names, wanted, location)
    return training_split(names, None, location) if found is None else found


def _named(names: Collection[str], wanted: str, flag: str, location: str) -> str:
    matches = [wanted] if wanted in names else [name for name in names if name.lower() == wanted.lower()]
    if matches:
        return matches[0]
    if set(names) == {WHOLE}:
        if wanted.lower() == "train":
            return WHOLE
        raise UserError(f"{flag} is {wanted!r}, but {location} has no splits. Leave it out.")
    raise UserError(f"{flag} is {wanted!r}, which {location} does not have. It has: {_listed(names)}.")


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(name for name in names if name != WHOLE)[:20])


def hold_out(images: S, share: float) -> tuple[S, S | None]:
    """The choice ignores the seed, so runs on the same data are scored on the same images."""
    count = min(round(len(images) * share), _MOST_HELD_OUT)
    if count < FEWEST_HELD_OUT:
        return images, None
    order = permutation(len(images), Purpose.SUBSET)
    if isinstance(images.store, TileStore):
        order, count = _whole_scenes(images.store.scenes_of(images.rows), count)
        if not count:
            return images, None
    return images.take(np.sort(order[count:])), images.take(np.sort(order[:count]))


def _whole_scenes(scenes: Rows, least: int) -> tuple[Rows, int]:
    """An order of tiles by scene, and how many of the first make whole scenes: `least` or more, but at most half."""
    turns = hash_keys(Purpose.SUBSET, scenes)
    order = np.argsort(turns, kind="stable")
    ends = np.flatnonzero(np.diff(turns[order], append=-1)) + 1
    ends = ends[2 * ends <= len(scenes)]
    return order, int(ends[min(int(ends.searchsorted(least)), len(ends) - 1)]) if len(ends) else 0


def hold_out_identities(images: Images, share: float) -> tuple[Images, Images | None]:
    order = by_identity(images.labels)
    ends = np.flatnonzero(np.diff(images.labels[order], append=-1)) + 1
    count = min(round(len(ends) * share), max(2, int((ends <= _MOST_HELD_OUT).sum())))
    if min(count, len(ends) - count) < 2 or ends[count - 1] < FEWEST_HELD_OUT:
        return images, None
    held = np.sort(order[: ends[count - 1]])
    return images.only(np.setdiff1d(np.arange(len(images)), held)), images.only(held)
