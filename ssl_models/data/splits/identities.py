"""Images grouped by the person, animal or object that they show. An image's label is its identity."""

from typing import Literal

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.stores import Rows

PairRule = Literal["one_per_identity", "disjoint"]

_USUAL_IMAGES_PER_IDENTITY = 20
"""How many images of one identity a sample takes, where there are enough identities to fill it."""


class IdentityPairs:
    """Pairs of distinct images of one identity, drawn anew for each epoch. No image occurs twice in an epoch.

    An identity with n images gives one pair or, by the rule "disjoint", n // 2.
    """

    def __init__(self, labels: Rows, rule: PairRule) -> None:
        self.rule = rule
        self._labels = labels
        # Once the images are sorted by identity, a pair is two neighbours. Where pairs start is the same in any epoch.
        sorted_labels = np.sort(labels)
        rank_in_identity = places_in_runs(sorted_labels)
        may_start_pair = rank_in_identity % 2 == 0 if rule == "disjoint" else rank_in_identity == 0
        next_is_partner = np.append(sorted_labels[:-1] == sorted_labels[1:], False) & (sorted_labels != UNLABELLED)
        self._pair_starts = np.flatnonzero(may_start_pair & next_is_partner)

    def __len__(self) -> int:
        return len(self._pair_starts)

    def draw(self, seed: int, epoch: int) -> Rows:
        """Return an epoch's (pairs, 2) indices of images, grouped by identity."""
        keys = hash_keys(Purpose.PAIRS, seed, epoch, np.arange(len(self._labels)))
        shuffled_by_identity = np.lexsort((keys, self._labels))
        firsts = shuffled_by_identity[self._pair_starts]
        seconds = shuffled_by_identity[self._pair_starts + 1]
        return np.stack([firsts, seconds], axis=1)


def has_partner(labels: Rows) -> np.ndarray:
    """Return, for each image, whether another image shows the same identity."""
    images_of_identity = np.bincount(labels + 1)[labels + 1]  # Shifted by one, since UNLABELLED is -1.
    return (images_of_identity > 1) & (labels != UNLABELLED)


def require_identities(images: Images, what: str) -> None:
    """Refuse images from which pairs of two identities cannot be made. `what` names them in the message."""
    identities = len(np.unique(images.labels[has_partner(images.labels)]))
    if identities < 2:
        raise UserError(
            f"{what} needs at least 2 identities with 2 or more images each, and has {identities}. "
            "Give each identity a folder of its own, or name a table's column with --label-column."
        )


def by_identity(labels: Rows) -> Rows:
    """Return the indices of the images that have a partner, one identity after another, in a fixed random order."""
    indices = np.flatnonzero(has_partner(labels))
    image_keys = hash_keys(Purpose.SUBSET, indices)
    identity_keys = hash_keys(Purpose.SUBSET, labels[indices])
    return indices[np.lexsort((image_keys, identity_keys))]


def sample_identities(images: Images, most: int) -> Images:
    """Return at most `most` images, chosen so that they keep their partners and no identity crowds out the rest."""
    order = by_identity(images.labels)
    if len(order) <= most:
        return images.take(order)
    rank_in_identity = places_in_runs(images.labels[order])
    identities = int((rank_in_identity == 0).sum())
    even_share = most // max(1, identities)
    # Each identity needs a pair. Even a small sample has room for four identities.
    images_per_identity = max(2, min(_USUAL_IMAGES_PER_IDENTITY, most // 4), even_share)
    return images.take(order[rank_in_identity < images_per_identity][:most])


def places_in_runs(grouped: Rows) -> Rows:
    """Return each label's position within its run of equal ones: [7, 7, 7, 2, 2] gives [0, 1, 2, 0, 1]."""
    positions = np.arange(len(grouped))
    starts_a_run = grouped != np.roll(grouped, 1)
    run_starts = np.maximum.accumulate(np.where(starts_a_run, positions, 0))
    return positions - run_starts
