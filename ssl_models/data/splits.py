"""Which part of a source is for training and which for evaluation: named splits, or images that are held out."""

import re
from collections.abc import Collection
from typing import TypeVar

import numpy as np

from ssl_models.data.identities import by_identity
from ssl_models.data.images import Images
from ssl_models.data.randomness import Purpose, permutation
from ssl_models.errors import UserError

WHOLE = ""
"""The name for everything in a source that has no splits."""

_TRAINING = ("train", "training")
_EVALUATION = ("validation", "val", "valid", "test", "testing")
_IN_FILE_NAME = re.compile(rf"(?<![a-z])({'|'.join(_TRAINING + _EVALUATION)})(?![a-z])")
S = TypeVar("S", bound=Images)


FEWEST_HELD_OUT = 20


_MOST_HELD_OUT = 1000


def _first(names: Collection[str], kinds: tuple[str, ...]) -> str | None:
    """Letter case and a year, as in `train2017`, do not matter."""
    return next((name for kind in kinds for name in sorted(names) if re.sub(r"\d{4}$", "", name).lower() == kind), None)


def is_split_layout(folders: Collection[str]) -> bool:
    """A folder named `train` among others such as `car` and `ship` is a class."""
    return _first(folders, _TRAINING) is not None and _first(folders, _EVALUATION) is not None


def split_of_shard(path: str) -> str | None:
    """The split that a table file's path names, as in `data/train-00000-of-00002.parquet`."""
    found = _IN_FILE_NAME.findall(path.lower())
    return found[-1] if found else None


def training_split(names: Collection[str], wanted: str | None, location: str) -> str:
    if wanted is not None:
        return _named(names, wanted, "--split", location)
    if WHOLE in names or len(names) == 1:
        return min(names)
    if (found := _first(names, _TRAINING)) is None:
        raise UserError(f"{location} has no train split. Choose one with --split: {_listed(names)}.")
    return found


def evaluation_split(names: Collection[str], wanted: str | None, location: str) -> str | None:
    if wanted is not None:
        return _named(names, wanted, "--eval-split", location)
    return None if WHOLE in names else _first(names, _EVALUATION)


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
    return images.take(np.sort(order[count:])), images.take(np.sort(order[:count]))


def hold_out_identities(images: Images, share: float) -> tuple[Images, Images | None]:
    order = by_identity(images.labels)
    ends = np.flatnonzero(np.diff(images.labels[order], append=-1)) + 1
    count = min(round(len(ends) * share), max(2, int((ends <= _MOST_HELD_OUT).sum())))
    if min(count, len(ends) - count) < 2 or ends[count - 1] < FEWEST_HELD_OUT:
        return images, None
    held = np.sort(order[: ends[count - 1]])
    return images.only(np.setdiff1d(np.arange(len(images)), held)), images.only(held)
