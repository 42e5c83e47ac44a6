"""The sets of images whose embeddings are similar enough for their pixels to be worth comparing."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.progress import with_progress
from ssl_models.data.stores import Rows
from ssl_models.evaluation.duplicates.groups import component_members, merge_components

_DEFAULT_THRESHOLD = 0.6
_MOST_COMPARED_IN_FULL = 1000
"""Up to so many images are all looked at. That also finds thumbnails, whose embeddings are unlike their originals'."""
_SAMPLES_FOR_THE_MEAN = 256
_COSINE_OF_COPIES = 0.9
_PRIOR_WEIGHT = 10
"""The mean is drawn towards zero as if by so many more images."""
_MOST_DIMENSIONS = 512
_ROWS_AT_ONCE = 2048
_ROUNDING = 1e-6


def similar_sets(embeddings: Tensor, threshold: float | None, device: torch.device) -> list[Rows]:
    """Return the indices of each set of (N, D) `embeddings` that a chain of cosines of `threshold` or more links.

    Without a `threshold`, a small collection is one set.
    """
    if threshold is None and len(embeddings) <= _MOST_COMPARED_IN_FULL:
        return [np.arange(len(embeddings))]
    rows = centre_and_reduce(embeddings).to(device)
    return component_members(link_similar(rows, threshold or _DEFAULT_THRESHOLD))


def centre_and_reduce(embeddings: Tensor) -> Tensor:
    """Return unit rows of at most 512 values, without the mean direction that all embeddings share.

    The mean of a few images is trusted less, and the many copies of one image count as one.
    """
    rows = F.normalize(embeddings.float())
    sample = rows[:: len(rows) // _SAMPLES_FOR_THE_MEAN + 1]
    copy_counts = (sample @ sample.T > _COSINE_OF_COPIES).sum(1).clamp(min=1)
    weights = 1 / copy_counts
    rows -= weights @ sample / (weights.sum() + _PRIOR_WEIGHT)
    if rows.shape[1] > _MOST_DIMENSIONS:
        directions = torch.randn(rows.shape[1], _MOST_DIMENSIONS, generator=torch.Generator().manual_seed(0))
        rows = rows @ torch.linalg.qr(directions).Q
    return F.normalize(rows)


def link_similar(rows: Tensor, threshold: float) -> Rows:
    """Return the component of each of the (N, D) unit `rows`.

    A chain of cosines of `threshold` or more leads from any row to any other of the same component.
    """
    labels = np.arange(len(rows))
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    block_pairs = [(first, second) for first in starts for second in starts if second >= first]
    least_cosine = threshold - _ROUNDING
    for first_start, second_start in with_progress(block_pairs, len(block_pairs), "Blocks of images compared"):
        first_block = rows[first_start : first_start + _ROWS_AT_ONCE]
        second_block = rows[second_start : second_start + _ROWS_AT_ONCE]
        cosines = first_block @ second_block.T
        linked_rows = (cosines.amax(1) >= least_cosine).nonzero()[:, 0]
        if not len(linked_rows):
            continue
        positions, columns = (cosines[linked_rows] >= least_cosine).nonzero().T
        first = linked_rows[positions].cpu().numpy() + first_start
        second = columns.cpu().numpy() + second_start
        is_new_link = labels[first] != labels[second]
        if is_new_link.any():
            labels = merge_components(labels, first[is_new_link], second[is_new_link])
    return labels
