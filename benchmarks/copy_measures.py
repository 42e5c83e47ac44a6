"""How well copies are found and placed: micro-AP (Pizzi et al. 2023) and segment F1 (He et al. 2022)."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod, sqrt

import numpy as np

from ssl_models.video.retrieval.measures import pooled_ap

Span = tuple[float, float]
Box = tuple[Span, Span]
"""A copied stretch: its seconds in the query, and in the stored video."""
BoxesByPair = Mapping[Hashable, Sequence[Box]]
"""The boxes of each pair of a query and a stored video."""

_AXES = (0, 1)


def micro_ap(scores: np.ndarray, is_true: np.ndarray, total: int) -> float:
    """Return the average precision of the scored pairs of all queries, in which ties enter together.

    `total` counts every true pair, scored or not.
    """
    order = np.argsort(-scores, kind="stable")
    ends_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    return pooled_ap(is_true[order].cumsum()[ends_of_ties], ends_of_ties + 1, total)


def segment_scores(predicted: BoxesByPair, true: BoxesByPair) -> tuple[float, float, float]:
    """Return VCSL's precision, recall and F1, from 0 to 1."""
    precision = _mean_coverage(predicted, true)
    recall = _mean_coverage(true, predicted)
    return precision, recall, 2 * precision * recall / (precision + recall or 1)


def localisation_ap(scored: Iterable[tuple[float, Hashable, Box]], true: BoxesByPair) -> float:
    """Return the Video Similarity Challenge's micro-AP of boxes, each given with its score and its pair of videos."""
    true_lengths = sum(map(_union_lengths, true.values()), start=np.zeros(len(_AXES)))
    boxes: dict[Hashable, list[Box]] = {}
    predicted_lengths = {}
    correct_lengths = {}
    average_precision = 0.0
    earlier_recall = 0.0
    ranked = sorted(scored, key=lambda prediction: -prediction[0])
    for rank, (score, pair, box) in enumerate(ranked):
        boxes.setdefault(pair, []).append(box)
        touched = [true_box for true_box in true.get(pair, ()) if _intersections(true_box, boxes[pair])]
        predicted_lengths[pair] = _union_lengths(boxes[pair])
        correct_lengths[pair] = (
            predicted_lengths[pair] + _union_lengths(touched) - _union_lengths(boxes[pair] + touched)
        )
        ends_a_tie = rank + 1 == len(ranked) or ranked[rank + 1][0] < score
        if ends_a_tie:
            correct_area = prod(np.sum(list(correct_lengths.values()), 0))
            predicted_area = prod(np.sum(list(predicted_lengths.values()), 0))
            recall = sqrt(correct_area / (prod(true_lengths) or 1))
            average_precision += sqrt(correct_area / (predicted_area or 1)) * (recall - earlier_recall)
            earlier_recall = recall
    return average_precision


def _mean_coverage(covered: BoxesByPair, covering: BoxesByPair) -> float:
    coverages = [_coverage(boxes, covering.get(pair, ())) for pair, boxes in covered.items() if boxes]
    return float(np.mean(coverages or [0]))


def _coverage(boxes: Sequence[Box], others: Sequence[Box]) -> float:
    """Return the product, over both axes, of the share of `boxes` that `others` cover."""
    covered = np.sum([_union_lengths(_intersections(box, others)) for box in boxes], 0)
    whole = [sum(box[axis][1] - box[axis][0] for box in boxes) for axis in _AXES]
    return prod(covered[axis] / (whole[axis] or 1) for axis in _AXES)


def _intersections(box: Box, others: Sequence[Box]) -> list[Box]:
    """Return the intersections of `box` with `others` that have an area."""
    overlaps = ((_overlap(box[0], other[0]), _overlap(box[1], other[1])) for other in others)
    return [overlap for overlap in overlaps if all(start < end for start, end in overlap)]


def _overlap(first: Span, second: Span) -> Span:
    return max(first[0], second[0]), min(first[1], second[1])


def _union_lengths(boxes: Sequence[Box]) -> np.ndarray:
    """Return the seconds that `boxes` cover on each of the two axes."""
    lengths = np.zeros(len(_AXES))
    for axis in _AXES:
        reached = -np.inf
        for start, end in sorted(box[axis] for box in boxes):
            lengths[axis] += max(end - max(start, reached), 0)
            reached = max(reached, end)
    return lengths
