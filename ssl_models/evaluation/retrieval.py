"""How well features retrieve the others of the same label: top-1, mean average precision and the area under the ROC.

A few queries are compared with the gallery at a time, so memory grows only with the images and the matching pairs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.evaluation.report import percent

Metric = Literal["cosine", "euclidean"]

MOST_MATCHING_PAIRS = 500_000_000
_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Labelled:
    """(N, D) features and their (N,) labels, which count from 0."""

    features: Tensor
    labels: Tensor


class _Block(NamedTuple):
    """Q queries, each compared with all G rows of the gallery."""

    query_rows: Tensor
    """(Q,) the positions of these queries among all."""
    scores: Tensor
    """(Q, G), higher for more similar rows, and -inf for the query itself."""
    is_match: Tensor
    """(Q, G), true for the other rows with the query's label."""


def check_pair_count(query_labels: Tensor, gallery_labels: Tensor) -> None:
    """Refuse labels that make more matching pairs than `score_retrieval` can hold in memory."""
    pair_count = int(_rows_with_each_label(query_labels, gallery_labels).sum())
    if pair_count > MOST_MATCHING_PAIRS:
        raise UserError(
            f"These identities make {pair_count:,} matching pairs, and the limit is {MOST_MATCHING_PAIRS:,}. "
            "For a few large classes, use --protocol knn."
        )


def score_retrieval(
    queries: Labelled, gallery: Labelled, metric: Metric, self_rows: Tensor | None = None
) -> dict[str, float]:
    """Return top-1 and mean average precision in percent, and the area under the ROC curve of all pairs.

    Args:
        queries: Each must have a match in the gallery.
        gallery: The rows that are searched.
        metric: How two rows are compared.
        self_rows: For each query, the gallery row that is the query itself, and so is left out.
    """
    match_counts = _rows_with_each_label(queries.labels, gallery.labels)
    candidates_per_query = len(gallery.labels)
    if self_rows is not None:
        match_counts = match_counts - 1
        candidates_per_query -= 1

    # These are allocated up front, since small results between the large temporaries would fragment the heap.
    is_top1 = torch.zeros_like(match_counts, dtype=torch.bool)
    average_precisions = queries.features.new_zeros(len(match_counts))
    match_scores = queries.features.new_zeros(int(match_counts.sum()))
    stored_count = 0
    for block in _compare(queries, gallery, metric, self_rows, "Queries ranked"):
        rows, columns = block.is_match.nonzero(as_tuple=True)
        block_match_scores = block.scores[rows, columns]
        match_scores[stored_count : stored_count + len(rows)] = block_match_scores
        stored_count += len(rows)
        nearest = block.scores.argmax(1, keepdim=True)
        is_top1[block.query_rows] = block.is_match.gather(1, nearest)[:, 0]
        average_precisions[block.query_rows] = _average_precision(block.scores, rows, block_match_scores)

    # The scores of the other pairs are too many to keep, so a second pass computes them again.
    second_pass = _compare(queries, gallery, metric, self_rows, "Pairs counted, by query")
    mismatch_count = len(queries.labels) * candidates_per_query - len(match_scores)
    return {
        **percent("identity_top1", is_top1.cpu()),
        "identity_map": 100 * float(average_precisions.cpu().double().mean()),
        "identity_auc": _area_under_roc(match_scores, second_pass, mismatch_count),
        "queries": len(queries.labels),
    }


def _rows_with_each_label(query_labels: Tensor, gallery_labels: Tensor) -> Tensor:
    """Return for each query how many gallery rows have its label."""
    return gallery_labels.bincount(minlength=int(query_labels.max()) + 1)[query_labels]


def _compare(
    queries: Labelled, gallery: Labelled, metric: Metric, self_rows: Tensor | None, activity: str
) -> Iterator[_Block]:
    """Yield the comparison of a few queries at a time with the gallery. `activity` is the progress bar's title."""
    if metric == "cosine":
        query_features = F.normalize(queries.features)
        gallery_features = F.normalize(gallery.features)
    else:
        # Distances that are computed from squares lose fewer digits near the origin.
        centre = gallery.features.mean(0)
        query_features = queries.features - centre
        gallery_features = gallery.features - centre
    gallery_squares = gallery_features.square().sum(1)

    queries_at_once = max(1, _SCORES_AT_ONCE // len(gallery_features))
    blocks = torch.arange(len(query_features), device=gallery_features.device).split(queries_at_once)
    for rows in with_progress(blocks, len(query_features), activity, len):
        scores = query_features[rows] @ gallery_features.T
        if metric == "euclidean":
            query_squares = query_features[rows].square().sum(1, keepdim=True)
            scores = 2 * scores - gallery_squares - query_squares  # The negative squared distance.
        is_match = queries.labels[rows, None] == gallery.labels
        if self_rows is not None:
            scores.scatter_(1, self_rows[rows, None], -torch.inf)
            is_match.scatter_(1, self_rows[rows, None], False)
        yield _Block(rows, scores, is_match)


def _average_precision(scores: Tensor, match_rows: Tensor, match_scores: Tensor) -> Tensor:
    """Return the (Q,) average precision of each query. Tied scores are retrieved together, so no order is favoured.

    Args:
        scores: (Q, G) all scores.
        match_rows: (M,) the query of each matching pair, in rising order.
        match_scores: (M,) the score of each matching pair.
    """
    match_counts = match_rows.bincount(minlength=len(scores))
    first_match_of_row = match_counts.cumsum(0) - match_counts
    columns = torch.arange(len(match_rows), device=match_rows.device) - first_match_of_row[match_rows]
    # Each query's row holds the scores of its matches, padded with -inf. Precision is taken at each of those scores.
    thresholds = scores.new_full((len(scores), int(match_counts.max())), -torch.inf)
    thresholds[match_rows, columns] = match_scores
    thresholds = _sorted(thresholds)

    matches_retrieved = thresholds.shape[1] - torch.searchsorted(thresholds, thresholds)
    all_retrieved = scores.shape[1] - torch.searchsorted(_sorted(scores), thresholds)
    precisions = matches_retrieved.to(scores.dtype) / all_retrieved
    return precisions.where(thresholds > -torch.inf, 0).sum(1) / match_counts


def _area_under_roc(match_scores: Tensor, blocks: Iterator[_Block], mismatch_count: int) -> float:
    """Return the chance that a matching pair scores higher than a pair that does not match. A tie counts half."""
    sorted_matches = _sorted(match_scores)
    twice_the_wins = 0
    for block in blocks:
        sorted_scores = _sorted(block.scores.masked_fill_(block.is_match, -torch.inf).flatten())
        first_mismatch = int(torch.searchsorted(sorted_scores, -torch.inf, right=True))
        twice_the_wins += _twice_the_wins(sorted_matches, sorted_scores[first_mismatch:])
    return twice_the_wins / (2 * len(sorted_matches) * mismatch_count)


def _twice_the_wins(first: Tensor, second: Tensor) -> int:
    """Count the pairs from two sorted lists: 2 for each in which the value of `first` is larger, and 1 for a tie."""
    if len(first) > len(second):
        # It is quicker to look up the shorter list in the longer one.
        return 2 * len(first) * len(second) - _twice_the_wins(second, first)
    wins = int(torch.searchsorted(second, first).sum())
    wins_and_ties = int(torch.searchsorted(second, first, right=True).sum())
    return wins + wins_and_ties


def _sorted(values: Tensor) -> Tensor:
    """Sort along the last axis. On a CPU, NumPy's sort is over ten times as fast as torch's."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values
