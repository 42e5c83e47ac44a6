"""A video that a store has many times must count once in its whitening.

Otherwise the whitening would take away all that its copies share, and leave only their encoders' noise.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.images import Rows
from ssl_models.video.features.videos import Videos

_SAMPLED = 256
_MANY = 5
_FRAMES = 10
_SAME_LOOK = 0.93
"""The cosine of two videos' mean features before whitening. Unrelated videos reach about 0.83."""
_SAME_MOTION = 0.2
"""That of the frames' departures from their mean. Unrelated videos reach about 0."""


def without_repeats(videos: Videos, indices: Rows) -> Rows:
    """Return `indices` with only one of each set of many copies. A set that a sample misses is too small to matter."""
    sample = indices[permutation(len(indices), Purpose.SUBSET)[:_SAMPLED]]
    are_copies = _are_copies(videos, sample, sample)
    leaders = []
    while (counts := are_copies.sum(1)).max() >= _MANY:
        leaders.append(sample[counts.argmax()])
        taken = are_copies[counts.argmax()].copy()
        are_copies[taken] = False
        are_copies[:, taken] = False
    if not leaders:
        return indices
    blocks = np.split(indices, range(_SAMPLED, len(indices), _SAMPLED))
    is_repeat = np.concatenate([_are_copies(videos, block, np.array(leaders)).any(1) for block in blocks])
    return np.union1d(indices[~is_repeat], leaders)


def _are_copies(videos: Videos, first: Rows, second: Rows) -> np.ndarray:
    """Return (len(first), len(second)) booleans."""
    first_looks, first_motions = _looks_and_motions(videos, first)
    second_looks, second_motions = _looks_and_motions(videos, second)
    look_alike = first_looks @ second_looks.T > _SAME_LOOK
    return (look_alike & (first_motions @ second_motions.T > _SAME_MOTION)).numpy()


def _looks_and_motions(videos: Videos, indices: Rows) -> tuple[Tensor, Tensor]:
    """Return two unit vectors for each video, from a few evenly spaced frames."""
    places = [np.linspace(0, length - 1, _FRAMES).round().astype(int) for length in videos.lengths[indices]]
    frames = torch.stack([videos.frames(index)[at] for index, at in zip(indices.tolist(), places, strict=True)]).float()
    means = frames.mean(1)
    return F.normalize(means), F.normalize((frames - means[:, None]).flatten(1))
