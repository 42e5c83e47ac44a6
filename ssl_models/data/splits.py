"""Which part of a source is for training and which for evaluation."""

import re
from collections.abc import Collection

from ssl_models.errors import UserError

WHOLE = ""
"""The name for everything in a source that has no splits."""

_TRAINING = ("train", "training")
_EVALUATION = ("validation", "val", "valid", "test", "testing")
_IN_FILE_NAME = re.compile(rf"(?<![a-z])({'|'.join(_TRAINING + _EVALUATION)})(?![a-z])")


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
