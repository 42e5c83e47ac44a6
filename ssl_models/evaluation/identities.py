"""The protocol for identities that training never saw: how well embeddings find their other images.

Memory grows with the images and the matching pairs.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.data.groups import read_groups
from ssl_models.data.identities import has_company, require_identities
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.sources import open_source, open_splits, refuse_table_settings
from ssl_models.data.splits import scored_split, training_split
from ssl_models.distributed import on_main, process_index
from ssl_models.errors import UserError
from ssl_models.evaluation.config import SAME_AS_DATA, EvaluationConfig
from ssl_models.evaluation.embedder import Embedder, fill
from ssl_models.evaluation.report import percent

log = logging.getLogger(__name__)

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


def score_identities(config: EvaluationConfig, embedder: Embedder) -> dict[str, Any]:
    settings = config.identities
    trained, probes, gallery = _open(config)
    known = probes if gallery is None else gallery
    check_pair_count(torch.from_numpy(probes.labels), torch.from_numpy(known.labels))
    groups = None
    if settings.groups is not None:
        groups = read_groups(Path(settings.groups).expanduser(), probes.classes, settings.group_column)
    seen = {} if trained is None else {"identities_in_data": len(set(trained.classes) & set(probes.classes))}
    if count := seen.get("identities_in_data"):
        log.warning(
            f"{count:,} of the identities have the same name in --data. If they are the same, they are not unseen."
        )

    def embed(images: Images) -> Labelled:
        indices, features = fill(embedder.stream(images), len(images), keep=process_index() == 0)
        return Labelled(features.to(embedder.device), torch.from_numpy(images.labels)[indices].to(embedder.device))

    queries = embed(probes)
    held = queries if gallery is None else embed(gallery)
    metric = settings.metric or ("cosine" if gallery is None else "euclidean")

    def score(rows: torch.Tensor) -> dict[str, float]:
        asked = Labelled(queries.features[rows], queries.labels[rows])
        return score_retrieval(asked, held, metric, own=rows if gallery is None else None)

    def score_all() -> dict[str, Any]:
        # Known only now, since an unreadable file can leave another without a match.
        sizes = held.labels.bincount(minlength=len(probes.classes))
        rows = (sizes[queries.labels] > (gallery is None)).nonzero()[:, 0]
        if not len(rows) or sizes.count_nonzero() < 2:
            raise UserError("Too few images can be read to match any identity. check_data says why.")
        scores: dict[str, Any] = {
            **score(rows),
            "identities": len(queries.labels[rows].unique()),
            "metric": metric,
            **seen,
        }
        if groups is not None:
            of_row = np.array(groups, object)[queries.labels[rows].cpu().numpy()]
            scores["groups"] = {name: score(rows[of_row == name]) for name in sorted(set(of_row) - {None})}
        return scores

    return on_main(score_all)


def _open(config: EvaluationConfig) -> tuple[Images | None, Images, Images | None]:
    """The training images if they are given, the probes, and the gallery. The last two share their classes."""
    data, place = config.data, config.identities.gallery
    trained = None
    if data.data is not None:
        _, trained, probes = open_splits(data)
        if probes is None:
            raise UserError(
                f"Give the identities to score as --eval-data; {data.data} has no validation or test split."
            )
    else:
        source = open_source(str(data.eval_data), data, "--eval-data")
        refuse_table_settings(data, source)
        probes = source.splits[scored_split(source.splits, data.eval_split, str(data.eval_data))]()
        if data.split is not None or place == SAME_AS_DATA:
            raise UserError(f"{'--split' if data.split else '--gallery without a value'} refers to --data. Add that.")
    if place is None:
        probes = probes.only(np.flatnonzero(probes.labels != UNLABELLED))
        require_identities(probes, "The set to score on")
        log.info(f"Data: {len(probes):,} images of {len(probes.classes):,} identities.")
        return trained, probes, None

    if trained is not None and place == SAME_AS_DATA:
        gallery: Images = trained
        trained = None
    else:
        source = open_source(place, data, "--gallery")
        gallery = source.splits[training_split(source.splits, None, place)]()
    require_identities(gallery, "The gallery")
    gallery = gallery.only(np.flatnonzero(has_company(gallery.labels)))
    labels = probes.labels_in(gallery.classes)
    kept = Images(probes.store, probes.rows, labels, gallery.classes).take(np.flatnonzero(labels != UNLABELLED))
    if not len(kept):
        raise UserError(f"No image to score on has an identity of the gallery, such as {gallery.classes[0]}.")
    log.info(
        f"Data: a gallery of {len(gallery):,} images, of {len(gallery.classes):,} identities with two or more; "
        f"{len(kept):,} of the {len(probes):,} images to score on show one of them."
    )
    return trained, kept, gallery
