"""How well copies are found and placed: micro-AP (Pizzi et al. 2023) and segment F1 (He et al. 2022)."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import prod, sqrt

import numpy as np

Span = tuple[float, float]
Box = tuple[Span, Span]
"""Seconds in the query, and in the stored video."""


def union_length(spans: Iterable[Span]) -> float:
    total, reached = 0.0, -np.inf
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _shared(boxes: Iterable[Box], others: Sequence[Box]) -> list[Box]:
    """The intersections that have an area."""
    found = (
        ((max(a[0][0], b[0][0]), min(a[0][1], b[0][1])), (max(a[1][0], b[1][0]), min(a[1][1], b[1][1])))
        for a in boxes
        for b in others
    )
    return [box for box in found if all(start < end for start, end in box)]


def _covered(boxes: Sequence[Box], others: Sequence[Box]) -> float:
    """The product, over both axes, of the share of `boxes` that `others` cover."""
    parts = [_shared([box], others) for box in boxes]
    return prod(
        sum(union_length(x[axis] for x in own) for own in parts) / (sum(x[axis][1] - x[axis][0] for x in boxes) or 1)
        for axis in (0, 1)
    )


def segment_scores(
    predicted: Mapping[Hashable, Sequence[Box]], true: Mapping[Hashable, Sequence[Box]]
) -> tuple[float, float, float]:
    """VCSL's precision, recall and F1, from 0 to 1. The keys are pairs of videos."""
    precision, recall = (
        float(np.mean([_covered(boxes, other.get(pair, ())) for pair, boxes in own.items() if boxes] or [0]))
        for own, other in ((predicted, true), (true, predicted))
    )
    return precision, recall, 2 * precision * recall / (precision + recall or 1)


def micro_ap(scores: np.ndarray, is_true: np.ndarray, total: int) -> float:
    """Over the scored pairs of all queries. `total` counts every true pair, scored or not. Ties enter together."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    return pooled_ap(is_true[order].cumsum()[ends], ends + 1, total)


def pooled_ap(found: np.ndarray, returned: np.ndarray, total: int) -> float:
    """From the true pairs, and all pairs, at or above each of some falling scores."""
    return float((np.diff(found, prepend=0) * found / returned.clip(min=1)).sum() / max(total, 1))


def localisation_ap(scored: Iterable[tuple[float, Hashable, Box]], true: Mapping[Hashable, Sequence[Box]]) -> float:
    """The Video Similarity Challenge's micro-AP of boxes, each with its score and its pair of videos."""
    whole = [sum(union_length(box[axis] for box in boxes) for boxes in true.values()) for axis in (0, 1)]
    boxes: dict[Hashable, list[Box]] = {}
    lengths: dict[Hashable, list[list[float]]] = {}
    ranked, total, reached = sorted(scored, key=lambda x: -x[0]), 0.0, 0.0
    for at, (score, pair, box) in enumerate(ranked):
        own = boxes[pair] = [*boxes.get(pair, ()), box]
        met = [x for x in true.get(pair, ()) if _shared([x], own)]
        predicted, touched, both = (
            [union_length(x[axis] for x in y) for axis in (0, 1)] for y in (own, met, own + met)
        )
        lengths[pair] = [predicted, np.subtract(np.add(predicted, touched), both).tolist()]
        if at + 1 == len(ranked) or ranked[at + 1][0] < score:
            predicted, right = np.sum(list(lengths.values()), 0)
            recall = sqrt(prod(right) / (prod(whole) or 1))
            total, reached = total + sqrt(prod(right) / (prod(predicted) or 1)) * (recall - reached), recall
    return total
