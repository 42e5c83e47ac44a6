"""How well embeddings find the other images of an identity. Memory grows with the images and the matching pairs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.evaluation.report import percent

Metric = Literal["cosine", "euclidean"]

MOST_MATCHING_PAIRS = 500_000_000
_SCORES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Labelled:
    features: Tensor
    labels: Tensor


def check_pair_count(query_labels: Tensor, gallery_labels: Tensor) -> None:
    sizes = gallery_labels.bincount(minlength=int(query_labels.max()) + 1)
    if (pairs := int(sizes[query_labels].sum())) > MOST_MATCHING_PAIRS:
        raise UserError(
            f"These identities make {pairs:,} matching pairs, and the limit is {MOST_MATCHING_PAIRS:,}. "
            "For a few large classes, use --protocol knn."
        )


def score_retrieval(
    queries: Labelled, gallery: Labelled, metric: Metric, own: Tensor | None = None
) -> dict[str, float]:
    """Top-1 and mean average precision in percent, and the area under the ROC curve of all query-gallery pairs.

    Each query must have a match. `own` is the gallery row that each query is itself, and so is left out.
    """
    hits, precisions, matching = [], [], []
    for scores, same, _ in _compare(queries, gallery, metric, own):
        hits.append(same.gather(1, scores.argmax(1, keepdim=True))[:, 0])
        precisions.append(_average_precision(scores, same))
        matching.append(scores[same])
    in_order, twice_above, others = torch.cat(matching).sort().values, 0, 0
    for scores, _, other in _compare(queries, gallery, metric, own):
        values = scores[other]
        below = sum(int(torch.searchsorted(in_order, values, right=right).sum()) for right in (False, True))
        twice_above, others = twice_above + 2 * len(in_order) * len(values) - below, others + len(values)
    return {
        **percent("identity_top1", torch.cat(hits).cpu()),
        "identity_map": 100 * float(torch.cat(precisions).cpu().double().mean()),
        "identity_auc": twice_above / (2 * len(in_order) * others),
        "queries": len(queries.labels),
    }


def _compare(queries: Labelled, gallery: Labelled, metric: Metric, own: Tensor | None) -> Iterator[tuple[Tensor, ...]]:
    """For a few queries at a time: scores that rise with likeness, and which pairs match and which do not."""
    centre = gallery.features.mean(0)  # Distances from squares lose fewer digits near the origin.
    asked, held = (F.normalize(x.features) if metric == "cosine" else x.features - centre for x in (queries, gallery))
    squares, columns = held.square().sum(1), torch.arange(len(held), device=held.device)
    for rows in torch.arange(len(asked), device=held.device).split(max(1, _SCORES_AT_ONCE // len(held))):
        scores = asked[rows] @ held.T
        if metric == "euclidean":
            scores = 2 * scores - squares - asked[rows].square().sum(1, keepdim=True)
        same = queries.labels[rows, None] == gallery.labels
        itself = torch.zeros_like(same) if own is None else own[rows, None] == columns
        yield scores.masked_fill_(itself, -torch.inf), same & ~itself, ~same


def _average_precision(scores: Tensor, same: Tensor) -> Tensor:
    """Tied scores are retrieved together, so their order does not matter."""
    ranked, order = (-scores).sort()
    found = same.gather(1, order)
    retrieved = torch.searchsorted(ranked, ranked, right=True)
    return (found * found.cumsum(1).gather(1, retrieved - 1).to(scores.dtype) / retrieved).sum(1) / found.sum(1)
