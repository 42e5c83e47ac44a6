"""Which part of a source is for training and which for evaluation, by the names of its splits."""

import re
from collections.abc import Collection, Sequence

from ssl_models.core.errors import UserError
from ssl_models.data.index import WHOLE

_TRAINING = ("train", "training")
_EVALUATION = ("validation", "val", "valid", "dev", "test", "testing", "eval", "evaluation")
"""`datasets`' words for these splits, the preferred first."""
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_TRAINING + _EVALUATION)})(?![a-z])")
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")

FEWEST_HELD_OUT = 20


def _word(name: str) -> str:
    """Letter case and a year, as in `train2017`, do not matter."""
    return re.sub(r"\d{4}$", "", name).lower()


def is_split_name(name: str) -> bool:
    return _word(name) in _TRAINING + _EVALUATION


def is_training_name(name: str) -> bool:
    return _word(name) in _TRAINING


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
