"""Finding the images to score on that are byte for byte among those to learn from, and leaving them out."""

import logging
from typing import TypeVar

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.data.images import Images
from ssl_models.data.splits.fingerprints import checksums
from ssl_models.data.stores import Rows

log = logging.getLogger(__name__)

ImagesT = TypeVar("ImagesT", bound=Images)

ALL_ARE_COPIES = "Every image to score on is also among those to learn from. Give other images as --eval-data."


def without_copies(learned: Images, scored: ImagesT) -> tuple[ImagesT, int]:
    """Return the images to score on that are not among those to learn from, and how many are. All processes call it."""
    copies = np.array(on_main(lambda: find_copies(learned, scored).tolist()), np.int64)
    unseen = leave_out_copies(scored, copies)
    if unseen is None:
        raise UserError(f"There is nothing to score on. {ALL_ARE_COPIES}")
    return unseen, len(copies)


def find_copies(learned: Images, scored: Images) -> Rows:
    """Return the indices of the images of `scored` that `learned` has too, byte for byte."""
    # Only files whose size occurs on both sides are read.
    learned_sizes = learned.store.byte_sizes(learned.rows)
    scored_sizes = scored.store.byte_sizes(scored.rows)
    learned_candidates = np.flatnonzero(np.isin(learned_sizes, scored_sizes))
    scored_candidates = np.flatnonzero(np.isin(scored_sizes, learned_sizes))

    scored_checksums = list(checksums(scored, scored_candidates))
    unmatched = set(scored_checksums) - {""}  # A file that cannot be read has no checksum, and is no copy.
    for checksum in checksums(learned, learned_candidates):
        unmatched.discard(checksum)
        if not unmatched:
            break
    is_copy = [checksum != "" and checksum not in unmatched for checksum in scored_checksums]
    return scored_candidates[np.array(is_copy, bool)]


def leave_out_copies(scored: ImagesT, copies: Rows) -> ImagesT | None:
    """Return the images other than those at the indices `copies`, or None if there are none, and tell the user."""
    if not len(copies):
        return scored
    log.info(
        f"{len(copies):,} of the {len(scored):,} images to score on are also among those to learn from, byte for byte, "
        f"such as {scored.name(int(copies[0]))}. They are not scored."
    )
    others = np.setdiff1d(np.arange(len(scored)), copies)
    return scored.take(others) if len(others) else None
