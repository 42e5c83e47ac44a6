"""The random choices of a training sample: its positive, its negatives and each video's frames.

Every draw is a hash of the sample's key, so a batch is the same in any worker, and after a resume.
"""

from dataclasses import dataclass

import numpy as np

from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.stores import Rows
from ssl_models.video.relations.related import Relations


class PairDraws:
    """An epoch's samples: each is an anchor, and a group to draw its positive from."""

    def __init__(self, relations: Relations) -> None:
        sizes = np.array([len(group) for group in relations.groups])
        self._members = np.concatenate(relations.groups)
        group_start_of_member = np.repeat(sizes.cumsum() - sizes, sizes)
        group_size_of_member = np.repeat(sizes, sizes)
        # Anchors and starts are positions in `_members`.
        self._anchors = np.unique(group_start_of_member) if relations.are_pairs else np.arange(len(self._members))
        self._group_starts = group_start_of_member[self._anchors]
        self._group_sizes = group_size_of_member[self._anchors]

    def __len__(self) -> int:
        return len(self._anchors)

    def __call__(self, samples: Rows, keys: Rows) -> Rows:
        """Return (B, 2) videos: each sample's anchor, and another member of its group."""
        anchors = self._anchors[samples]
        starts = self._group_starts[samples]
        sizes = self._group_sizes[samples]
        offsets = 1 + hash_keys(Purpose.PAIRS, keys) % (sizes - 1)
        positives = starts + (anchors - starts + offsets) % sizes
        return self._members[np.stack([anchors, positives], 1)]


def distinct_draws(keys: Rows, count: int, among: int) -> Rows:
    """Return (B, count): for each key, different numbers below `among`, drawn uniformly by Floyd's method."""
    chosen = np.zeros((len(keys), count), np.int64)
    for column, highest in enumerate(range(among - count, among)):
        draws = hash_keys(Purpose.NEGATIVES, keys, column) % (highest + 1)
        is_repeat = (chosen[:, :column] == draws[:, None]).any(1)
        chosen[:, column] = np.where(is_repeat, highest, draws)
    return chosen


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Chooses the frames that a video gives to a batch."""

    longest: int
    """A video of more frames gives a random stretch of this many."""
    scattered: bool
    """In place of that stretch, it gives frames drawn with replacement."""

    def __call__(self, lengths: Rows, keys: Rows) -> tuple[Rows, Rows]:
        """Return how many frames each video gives, and all their numbers, one video after another."""
        times = np.arange(self.longest)
        lengths = lengths[:, None]
        if self.scattered:
            drawn = hash_keys(Purpose.VIEWS, keys[:, None], times) % lengths
            frames = np.where(lengths > self.longest, drawn, times)
        else:
            possible_starts = np.maximum(lengths - self.longest, 0) + 1
            frames = times + hash_keys(Purpose.VIEWS, keys)[:, None] % possible_starts
        return np.minimum(lengths[:, 0], self.longest), frames[times < lengths]
