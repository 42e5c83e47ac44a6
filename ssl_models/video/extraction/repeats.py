"""A video that a store has many times must count once in its whitening.

Otherwise the whitening would take away all that its copies share, and leave only their encoders' noise.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.stores import Rows
from ssl_models.video.features.videos import Videos

_SAMPLED_VIDEOS = 256
_MANY_COPIES = 5
_FRAMES_PER_VIDEO = 10
_SAME_LOOK = 0.93
"""The cosine of two videos' mean features before whitening. Unrelated videos reach about 0.83."""
_SAME_MOTION = 0.2
"""The cosine of their frames' departures from their mean. Unrelated videos reach about 0."""


def without_repeats(videos: Videos, indices: Rows) -> Rows:
    """Return `indices` with only one of each set of many copies. A set that a sample misses is too small to matter."""
    sample = indices[permutation(len(indices), Purpose.SUBSET)[:_SAMPLED_VIDEOS]]
    are_copies = _are_copies(videos, sample, sample)
    representatives = []
    while (counts := are_copies.sum(1)).max() >= _MANY_COPIES:
        representatives.append(sample[counts.argmax()])
        is_in_set = are_copies[counts.argmax()].copy()
        are_copies[is_in_set] = False
        are_copies[:, is_in_set] = False
    if not representatives:
        return indices
    blocks = np.split(indices, range(_SAMPLED_VIDEOS, len(indices), _SAMPLED_VIDEOS))
    is_repeat = np.concatenate([_are_copies(videos, block, np.array(representatives)).any(1) for block in blocks])
    return np.union1d(indices[~is_repeat], representatives)


def _are_copies(videos: Videos, first: Rows, second: Rows) -> np.ndarray:
    """Return (len(first), len(second)) booleans: whether two videos both look and move alike."""
    first_looks, first_motions = _looks_and_motions(videos, first)
    second_looks, second_motions = _looks_and_motions(videos, second)
    look_alike = first_looks @ second_looks.T > _SAME_LOOK
    return (look_alike & (first_motions @ second_motions.T > _SAME_MOTION)).numpy()


def _looks_and_motions(videos: Videos, indices: Rows) -> tuple[Tensor, Tensor]:
    """Return two unit vectors for each video: the mean of a few evenly spaced frames, and their departures from it."""
    samples = []
    for index in indices.tolist():
        numbers = np.linspace(0, videos.lengths[index] - 1, _FRAMES_PER_VIDEO).round().astype(int)
        samples.append(videos.frames(index)[numbers])
    frames = torch.stack(samples).float()
    means = frames.mean(1)
    return F.normalize(means), F.normalize((frames - means[:, None]).flatten(1))
