"""Images that are kept out of training, to evaluate on."""

from typing import TypeVar

import numpy as np

from ssl_models.data.identities import by_identity
from ssl_models.data.images import Images
from ssl_models.data.randomness import Purpose, permutation

S = TypeVar("S", bound=Images)


FEWEST_HELD_OUT = 20


_MOST_HELD_OUT = 1000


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
