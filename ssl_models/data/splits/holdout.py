"""Choosing the images to hold out of training. They are whole groups, and the choice ignores the seed."""

from dataclasses import dataclass

import numpy as np

from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import ALONE, UNLABELLED, Images, Rows
from ssl_models.data.sources.split_names import FEWEST_HELD_OUT
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.splits.identities import by_identity, places_in_runs
from ssl_models.data.splits.patients import groups_of

_USUAL_SHARE = 0.05
_MOST = 1000
_ENOUGH_TO_SCORE = 100
_SHARE_OF_A_SMALL_SET = 0.2


@dataclass(frozen=True)
class Needs:
    """What a kind of job asks of its hold-out."""

    fewest: int
    """With fewer images than this, none are held out."""
    largest_share: float
    """How much of the data may go where the groups are large."""
    has_labels: bool = False
    """True where the samples have labels that are no classes."""


FOR_PRETRAINING = Needs(FEWEST_HELD_OUT, largest_share=0.1)
FOR_CLASSES = Needs(FEWEST_HELD_OUT, largest_share=0.5)
FOR_DENSE_TASKS = Needs(1, largest_share=0.5, has_labels=True)


@dataclass(frozen=True)
class HoldOut:
    indices: Rows
    """Sorted. Empty if none can be held out."""
    description: str
    """Which groups they are, or why there are none."""


def _nothing(reason: str) -> HoldOut:
    return HoldOut(np.zeros(0, np.int64), reason)


def _wanted(count: int, share: float | None, has_labels: bool) -> int:
    """Unset, the share is 5%. Labelled data gives enough for a score, up to a fifth of it."""
    wanted = round(count * (_USUAL_SHARE if share is None else share))
    if share is None and has_labels:
        wanted = max(wanted, min(_ENOUGH_TO_SCORE, int(count * _SHARE_OF_A_SMALL_SET)))
    return min(wanted, _MOST)


def group_codes(images: Images) -> tuple[Rows, list[str], str]:
    """Return a number for each image's group, the names of the first numbers, and what kind of thing a group is.

    A tile belongs to its scene's group. A file without a group is one of its own.
    """
    tiles = images.store if isinstance(images.store, TileStore) else None
    files = images if tiles is None else tiles.scenes
    groups = groups_of(files)
    names = [] if groups is None else list(groups.names)
    codes = len(names) + np.arange(len(files))
    kind = "images" if tiles is None else "scenes"
    if groups is not None and (groups.codes != ALONE).any():
        codes, kind = np.where(groups.codes == ALONE, codes, groups.codes), groups.kind
    return codes if tiles is None else codes[tiles.scenes_of(images.rows)], names, kind


def group_names(images: Images) -> list[str]:
    """Return the name of each image's group, or ""."""
    groups = groups_of(images)
    if groups is None:
        return [""] * len(images)
    return ["" if code == ALONE else groups.names[code] for code in groups.codes.tolist()]


def choose_groups(images: Images, share: float | None, needs: Needs) -> HoldOut:
    """Take whole groups from all classes alike, and leave every class a group to train on."""
    wanted = _wanted(len(images), share, needs.has_labels or len(images.classes) > 1)
    if share == 0:
        return _nothing("--holdout-share is 0")
    if wanted < needs.fewest:
        return _nothing(f"the share to hold out would be fewer than {needs.fewest} image(s)")
    codes, names, kind = group_codes(images)
    # Numbered by their first image, so that the choice does not depend on what the groups are called.
    _, firsts, inverse = np.unique(codes, return_index=True, return_inverse=True)
    members = np.argsort(inverse, kind="stable")
    ends = np.bincount(inverse).cumsum()
    starts = ends - np.bincount(inverse)

    room = min(max(2 * wanted, needs.largest_share * len(images)), max(wanted, len(images) // 2))
    left_of_class = np.bincount(images.labels + 1)  # Its first place counts the images without a label.
    chosen: list[Rows] = []
    taken = 0
    for group in _order(firsts, images.labels[firsts]).tolist():
        indices = members[starts[group] : ends[group]]
        labels, counts = np.unique(images.labels[indices], return_counts=True)
        empties_a_class = ((left_of_class[labels + 1] == counts) & (labels != UNLABELLED)).any()
        if taken + len(indices) > room or empties_a_class:
            continue
        left_of_class[labels + 1] -= counts
        chosen.append(indices)
        taken += len(indices)
        if taken >= wanted:
            break
    if taken < needs.fewest:
        return _nothing(f"its {len(firsts):,} whole {kind} are too few or too large to spare any")
    held = np.sort(np.concatenate(chosen))
    return HoldOut(held, _describe(np.unique(codes[held]), names, kind))


def _order(firsts: Rows, labels: Rows) -> Rows:
    """Return a fixed random order of the groups, any start of which has the classes in about their true shares."""
    keys = hash_keys(Purpose.SUBSET, firsts)
    by_class = np.lexsort((keys, labels))
    sorted_labels = labels[by_class]
    offsets = hash_keys(Purpose.SUBSET, sorted_labels + 1) / 2**63
    turns = (places_in_runs(sorted_labels) + offsets) / np.bincount(labels + 1)[sorted_labels + 1]
    return by_class[np.argsort(turns, kind="stable")]


def _describe(codes: Rows, names: list[str], kind: str) -> str:
    if kind == "images":
        return "single images, as nothing puts them into groups"
    named = [names[code] for code in codes[:5].tolist() if code < len(names)]
    listed = ", ".join(named + ["..."] if len(codes) > len(named) else named)  # noqa: RUF005
    return f"{len(codes):,} whole {kind} ({listed})" if named else f"{len(codes):,} whole {kind}"


def choose_identities(images: Images, share: float | None) -> HoldOut:
    """Take whole identities, so that those which are scored are unseen."""
    order = by_identity(images.labels)
    ends = np.flatnonzero(np.diff(images.labels[order], append=-1)) + 1
    count = _wanted(len(ends), share, has_labels=False)
    if share is None:
        enough = int(ends.searchsorted(_ENOUGH_TO_SCORE)) + 1
        count = max(count, min(max(enough, 2), int(len(ends) * _SHARE_OF_A_SMALL_SET)))
    count = min(count, max(2, int((ends <= _MOST).sum())))
    if min(count, len(ends) - count) < 2 or ends[count - 1] < FEWEST_HELD_OUT:
        return _nothing(f"the share to hold out would be fewer than 2 identities or {FEWEST_HELD_OUT} images")
    return HoldOut(np.sort(order[: ends[count - 1]]), f"{count:,} whole identities")
