"""Which part of a source is for training and which for evaluation, by the names of its splits."""

import re
from collections.abc import Collection, Sequence

from ssl_models.core.errors import UserError
from ssl_models.data.index import WHOLE

FEWEST_HELD_OUT = 20
"""A hold-out needs at least this many samples."""

_TRAINING_WORDS = ("train", "training")
_EVALUATION_WORDS = ("validation", "val", "valid", "dev", "test", "testing", "eval", "evaluation")
"""`datasets`' words for these splits, the preferred first."""
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_TRAINING_WORDS + _EVALUATION_WORDS)})(?![a-z])")
_HUB_SHARD = re.compile(r"(?:^|/)(?P<split>\w+)-\d{5}-of-\d{5}[^/]*$")
_OTHER_SPLIT = "other"
_MAX_LISTED_SPLITS = 20


def training_split(names: Collection[str], wanted: str | None, location: str) -> str:
    """Return the split to train on: the one `wanted` by --split, the whole, the only one, or the one named for it."""
    if wanted is not None:
        return _wanted_split(names, wanted, "--split", location)
    if WHOLE in names:
        return WHOLE
    if len(names) == 1:
        return next(iter(names))
    name = _preferred_split(names, _TRAINING_WORDS)
    if name is None:
        raise UserError(f"{location} has no train split. Choose one with --split: {_list_splits(names)}.")
    return name


def evaluation_split(names: Collection[str], wanted: str | None, location: str, trained: str = WHOLE) -> str | None:
    """Return the split to evaluate on, or None. Unless `wanted` by --eval-split, it is not the one `trained` on."""
    if wanted is not None:
        return _wanted_split(names, wanted, "--eval-split", location)
    if WHOLE in names:
        return None
    return _preferred_split(names, _EVALUATION_WORDS, besides=trained)


def scored_split(names: Collection[str], wanted: str | None, location: str) -> str:
    """Return the split to score of a source that is given only for that. It may be its training split."""
    name = evaluation_split(names, wanted, location)
    return training_split(names, None, location) if name is None else name


def is_split_name(name: str) -> bool:
    """Return whether a name is a usual one for a training or an evaluation split."""
    return _plain_word(name) in _TRAINING_WORDS + _EVALUATION_WORDS


def is_training_name(name: str) -> bool:
    """Return whether a name is a usual one for a training split."""
    return _plain_word(name) in _TRAINING_WORDS


def is_split_layout(folders: Collection[str]) -> bool:
    """Return whether there is a folder both for training and for evaluation.

    A folder named `train` among others such as `car` and `ship` is a class.
    """
    return all(_preferred_split(folders, words) is not None for words in (_TRAINING_WORDS, _EVALUATION_WORDS))


def splits_of_shards(paths: Sequence[str]) -> list[str]:
    """Return the split that each table file's path names, as `data/train-00000-of-00002.parquet` does.

    Unless the paths name several splits, all are `WHOLE`.
    """
    hub_names = [match["split"] if match else None for match in map(_HUB_SHARD.search, paths)]
    # Where the Hub has named one split train, another such as train_extra is a split of its own.
    trusts_hub_names = "train" in hub_names
    splits = []
    for path, hub_name in zip(paths, hub_names, strict=True):
        words = _SPLIT_WORD.findall(path.lower())
        if hub_name and (trusts_hub_names or not words):
            splits.append(hub_name)
        elif words:
            splits.append(words[-1])
        else:
            splits.append(_OTHER_SPLIT)

    names = set(splits)
    has_training_split = not names.isdisjoint(_TRAINING_WORDS)
    all_are_named = _OTHER_SPLIT not in names and any(map(is_split_name, names))
    if len(names) > 1 and (has_training_split or all_are_named):
        return splits
    return [WHOLE] * len(paths)


def _plain_word(name: str) -> str:
    """Return a name in lower case and without a year, so that `Train2017` is `train`."""
    return re.sub(r"\d{4}$", "", name).lower()


def _split_words(names: Collection[str]) -> dict[str, str]:
    """Return, for each name that is a split's, the word that says which split it is."""
    words = {name: _plain_word(name) for name in names if is_split_name(name)}
    if set(words.values()).isdisjoint(_TRAINING_WORDS):
        return _words_within_names(names) or words
    return words


def _words_within_names(names: Collection[str]) -> dict[str, str]:
    """Return the words of names such as `seg_train` and `seg_test`, which are splits as they differ in nothing else."""
    words = {}
    surroundings = {}
    for name in names:
        match = _SPLIT_WORD.search(name.lower())
        if match:
            words[name] = match[0]
            surroundings[name] = (match.string[: match.start()], match.string[match.end() :])
    around_training = {surroundings[name] for name, word in words.items() if word in _TRAINING_WORDS}
    around_evaluation = {surroundings[name] for name, word in words.items() if word in _EVALUATION_WORDS}
    around_both = around_training & around_evaluation
    return {name: word for name, word in words.items() if surroundings[name] in around_both}


def _preferred_split(names: Collection[str], preferred_words: Sequence[str], besides: str | None = None) -> str | None:
    """Return the split, other than `besides`, that is named by the earliest of the words, or None."""
    word_of_name = _split_words(names)
    for word in preferred_words:
        for name in sorted(word_of_name):
            if word_of_name[name] == word and name != besides:
                return name
    return None


def _wanted_split(names: Collection[str], wanted: str, flag: str, location: str) -> str:
    """Return the split that `flag` names, in any letter case. "train" also names a source without splits."""
    if wanted in names:
        return wanted
    for name in names:
        if name.lower() == wanted.lower():
            return name
    if set(names) != {WHOLE}:
        raise UserError(f"{flag} is {wanted!r}, which {location} does not have. It has: {_list_splits(names)}.")
    if wanted.lower() != "train":
        raise UserError(f"{flag} is {wanted!r}, but {location} has no splits. Leave it out.")
    return WHOLE


def _list_splits(names: Collection[str]) -> str:
    return ", ".join(sorted(name for name in names if name != WHOLE)[:_MAX_LISTED_SPLITS])
