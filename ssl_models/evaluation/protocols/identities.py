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

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import on_main, process_index
from ssl_models.core.errors import UserError
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.sources.opening import open_source, open_splits, refuse_table_settings
from ssl_models.data.sources.split_names import scored_split, training_split
from ssl_models.data.splits.division import without_copies
from ssl_models.data.splits.identities import has_company, require_identities
from ssl_models.evaluation.config import SAME_AS_DATA, EvaluationConfig
from ssl_models.evaluation.embedder import Embedder, fill
from ssl_models.evaluation.protocols.identity_groups import read_groups
from ssl_models.evaluation.report import percent

log = logging.getLogger(__name__)

Metric = Literal["cosine", "euclidean"]

MOST_MATCHING_PAIRS = 500_000_000
_SCORES_AT_ONCE = 1 << 22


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
    # Allocated at once: small results between the large temporaries would fragment the heap.
    counts = gallery.labels.bincount(minlength=int(queries.labels.max()) + 1)[queries.labels] - int(own is not None)
    hits, precisions = torch.zeros_like(counts, dtype=torch.bool), queries.features.new_zeros(len(counts))
    matching, filled = queries.features.new_zeros(int(counts.sum())), 0
    for part, scores, same in _compare(queries, gallery, metric, own, "Queries ranked"):
        rows, columns = same.nonzero(as_tuple=True)
        matching[filled : filled + len(rows)] = found = scores[rows, columns]
        hits[part] = same.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        precisions[part], filled = _average_precision(scores, rows, found), filled + len(rows)
    in_order, twice_above = _sorted(matching), 0
    for _, scores, same in _compare(queries, gallery, metric, own, "Pairs counted, by query"):
        ranked = _sorted(scores.masked_fill_(same, -torch.inf).flatten())
        twice_above += _twice_above(in_order, ranked[int(torch.searchsorted(ranked, -torch.inf, right=True)) :])
    others = len(queries.labels) * (len(gallery.labels) - (own is not None)) - len(in_order)
    return {
        **percent("identity_top1", hits.cpu()),
        "identity_map": 100 * float(precisions.cpu().double().mean()),
        "identity_auc": twice_above / (2 * len(in_order) * others),
        "queries": len(queries.labels),
    }


def _compare(
    queries: Labelled, gallery: Labelled, metric: Metric, own: Tensor | None, activity: str
) -> Iterator[tuple[Tensor, ...]]:
    """A few queries at a time: their rows, scores that rise with likeness (-inf for itself), and the matches."""
    centre = gallery.features.mean(0)  # Distances from squares lose fewer digits near the origin.
    asked, held = (F.normalize(x.features) if metric == "cosine" else x.features - centre for x in (queries, gallery))
    squares = held.square().sum(1)
    parts = torch.arange(len(asked), device=held.device).split(max(1, _SCORES_AT_ONCE // len(held)))
    for rows in with_progress(parts, len(asked), activity, len):
        scores = asked[rows] @ held.T
        if metric == "euclidean":
            scores = 2 * scores - squares - asked[rows].square().sum(1, keepdim=True)
        same = queries.labels[rows, None] == gallery.labels
        if own is not None:
            scores.scatter_(1, own[rows, None], -torch.inf)
            same.scatter_(1, own[rows, None], False)
        yield rows, scores, same


def _sorted(values: Tensor) -> Tensor:
    """Along the last axis. On a CPU, NumPy's sort is over ten times as fast as torch's."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def _twice_above(upper: Tensor, lower: Tensor) -> int:
    """Twice the pairs of two sorted lists in which `upper` is larger, and once the ties. The shorter is looked up."""
    if len(upper) > len(lower):
        return 2 * len(upper) * len(lower) - _twice_above(lower, upper)
    return sum(int(torch.searchsorted(lower, upper, right=right).sum()) for right in (False, True))


def _average_precision(scores: Tensor, rows: Tensor, matching: Tensor) -> Tensor:
    """From the `matching` scores and their rising `rows`. Ties are retrieved together, in any order."""
    counts = rows.bincount(minlength=len(scores))
    wanted = scores.new_full((len(scores), int(counts.max())), -torch.inf)
    wanted[rows, torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]] = matching
    wanted = _sorted(wanted)
    found, retrieved = (x.shape[1] - torch.searchsorted(x, wanted) for x in (wanted, _sorted(scores)))
    return (found.to(scores.dtype) / retrieved).where(wanted > -torch.inf, 0).sum(1) / counts


def score_identities(config: EvaluationConfig, embedder: Embedder) -> dict[str, Any]:
    settings = config.identities
    trained, probes, gallery = _open(config)
    learned = trained if gallery is None else gallery
    copies = 0
    if learned is not None:
        probes, copies = without_copies(learned, probes)
    if copies and gallery is None:
        require_identities(probes, "Without those copies, the set to score on")
    known = probes if gallery is None else gallery
    embedder.fit_to(trained or known)
    check_pair_count(torch.from_numpy(probes.labels), torch.from_numpy(known.labels))
    groups = None
    if settings.groups is not None:
        groups = read_groups(Path(settings.groups).expanduser(), probes.classes, settings.group_column)
    seen = {} if trained is None else {"identities_in_data": len(set(trained.classes) & set(probes.classes))}
    if copies:
        seen["shared_images"] = copies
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
