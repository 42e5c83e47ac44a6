"""Images grouped by the person, animal or object that they show. An image's label is its identity."""

from typing import Literal

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import UNLABELLED, Images, Rows

PairRule = Literal["one_per_identity", "disjoint"]


class IdentityPairs:
    """Pairs of distinct images of one identity, drawn anew for each epoch. No image occurs twice in an epoch.

    An identity with n images gives one pair or, by the rule "disjoint", n // 2.
    """

    def __init__(self, labels: Rows, rule: PairRule) -> None:
        self.rule, self._labels = rule, labels
        in_order = np.sort(labels)
        place = places_in_runs(in_order)
        has_next = np.append(in_order[:-1] == in_order[1:], False) & (in_order != UNLABELLED)
        self._firsts = np.flatnonzero(has_next & (place % 2 == 0 if rule == "disjoint" else place == 0))

    def __len__(self) -> int:
        return len(self._firsts)

    def draw(self, seed: int, epoch: int) -> Rows:
        """(pairs, 2) indices, grouped by identity."""
        order = np.lexsort((hash_keys(Purpose.PAIRS, seed, epoch, np.arange(len(self._labels))), self._labels))
        return np.stack([order[self._firsts], order[self._firsts + 1]], axis=1)


def has_company(labels: Rows) -> np.ndarray:
    """Whether each image's identity has at least one more."""
    return (np.bincount(labels + 1)[labels + 1] > 1) & (labels != UNLABELLED)


def require_identities(images: Images, what: str) -> None:
    if (found := len(np.unique(images.labels[has_company(images.labels)]))) < 2:
        raise UserError(
            f"{what} needs at least 2 identities with 2 or more images each, and has {found}. "
            "Give each identity a folder of its own, or name a table's column with --label-column."
        )


def by_identity(labels: Rows) -> Rows:
    """The indices of the images that have company, one identity after another, in a fixed random order."""
    indices = np.flatnonzero(has_company(labels))
    return indices[np.lexsort((hash_keys(Purpose.SUBSET, indices), hash_keys(Purpose.SUBSET, labels[indices])))]


def sample_identities(images: Images, most: int) -> Images:
    """At most `most` images, chosen so that they keep their company and that no identity crowds out the rest."""
    order = by_identity(images.labels)
    place = places_in_runs(images.labels[order])
    each = max(2, min(20, most // 4), most // max(1, int((place == 0).sum())))
    return images.take(order if len(order) <= most else order[place < each][:most])


def places_in_runs(grouped: Rows) -> Rows:
    """Each label's position within its run of equal ones."""
    positions = np.arange(len(grouped))
    return positions - np.maximum.accumulate(np.where(grouped != np.roll(grouped, 1), positions, 0))
