"""Mean average precision and micro-AP, in bounded memory. The processes share the database."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import gather_json, gather_rows, process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.data.images import Rows
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.methods.tca.spec import Similarity
from ssl_models.training.monitor import Record, Records
from ssl_models.video.retrieval.embedding import EmbeddedVideos, VideoEmbedder, joined, similarities
from ssl_models.video.retrieval.protocols import Protocol, Question
from ssl_models.video.search.measures import pooled_ap

SCORES_AT_ONCE = 1 << 25
_QUERY_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 1 << 17, 4096
_STEPS = 200_000
_NOTHING = np.zeros(0, np.int64)


def _total(question: Question, unusable: Rows) -> int:
    return len(np.setdiff1d(question.relevant, unusable)) if question.fixed_total is None else question.fixed_total


def _is_ranked(question: Question, videos: Rows) -> np.ndarray:
    return ~np.isin(videos, question.left_out) & (question.only is None or np.isin(videos, question.only))


def average_precision(question: Question, ranking: Rows, unusable: Rows) -> float | None:
    """None where nothing is relevant."""
    if not (total := _total(question, unusable)):
        return None
    ranking = ranking[_is_ranked(question, ranking)]
    ranks = np.flatnonzero(np.isin(ranking, question.relevant))
    found = np.arange(len(ranks))
    after = (found + 1) / (ranks + 1)
    before = np.where(ranks > 0, found / np.maximum(ranks, 1), 1)
    return float(((before + after) / 2 if question.by_trapezoids else after).sum() / total)


class Precisions:
    """Collects each query's average precisions."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol, self._queries, self._skipped = protocol, 0, 0
        self._by_name: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def add(self, query: int, scores: np.ndarray, database: Rows, unusable: Rows) -> None:
        """`scores` are those of `database`, which rises."""
        ranking, counted = database[np.argsort(-scores, kind="stable")], False
        for question in self._protocol.ask(query):
            if (precision := average_precision(question, ranking, unusable)) is not None:
                counted = True
                for name in question.names:
                    self._by_name[name].append((query, precision))
        self._queries, self._skipped = self._queries + counted, self._skipped + (not counted)

    def records(self) -> Records:
        """Each query's precisions in percent, over all processes."""
        pooled: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for part in gather_json(self._by_name):
            for name, pairs in part.items():
                pooled[name] += pairs
        records = {}
        for name, pairs in pooled.items():
            queries, precisions = zip(*sorted(pairs), strict=True)
            records[name] = Record(samples=list(queries), values=[100 * precision for precision in precisions])
        return records

    def means(self) -> dict[str, float]:
        """In percent, over all processes."""
        parts: list[Any] = gather_json([self._by_name, self._queries, self._skipped])
        pooled: dict[str, list[float]] = defaultdict(list)
        for name, values in (item for part in parts for item in part[0].items()):
            pooled[name] += [precision for _, precision in values]
        if not pooled:
            raise UserError(f"No query has a related video among those of {self._protocol.videos.location}.")
        means = {
            name: 100 * float(np.mean(np.sort(pooled[name]))) for name in sorted(pooled, key=lambda x: (len(x), x))
        }
        queries, skipped = (sum(part[at] for part in parts) for at in (1, 2))
        errors = {
            f"{name}_error": 100 * float(np.std(np.sort(own), ddof=1)) / len(own) ** 0.5
            for name in means
            if len(own := pooled[name]) > 1
        }
        return {**means, **errors, "queries": queries, "queries_without_a_match": skipped}


class PooledPairs:
    """Micro-AP ranks the pairs of all queries together, so it also shows whether one threshold serves them all.

    The pairs are counted by their similarity, in steps of 1e-5, which bounds the memory.
    """

    def __init__(self, protocol: Protocol) -> None:
        names = sorted({x.names[0] for query in protocol.queries.tolist() for x in protocol.ask(query)})
        self._protocol, self._counts = protocol, {name: np.zeros((2, _STEPS + 2), np.int64) for name in names}

    def add(self, query: int, scores: np.ndarray, database: Rows, unusable: Rows) -> None:
        """As in `Precisions`. The counts' last column holds the number of true pairs."""
        steps = ((1 - scores.astype(np.float64).clip(-1, 1)) * _STEPS / 2).round().astype(np.intp)
        for question in self._protocol.ask(query):
            counts, is_ranked = self._counts[question.names[0]], _is_ranked(question, database)
            np.add.at(counts[0], steps[is_ranked & np.isin(database, question.relevant)], 1)
            np.add.at(counts[1], steps[is_ranked], 1)
            counts[0, -1] += _total(question, unusable)

    def means(self) -> dict[str, float]:
        pooled = {
            name: torch.stack(gather_rows(torch.from_numpy(x))).sum(0).numpy() for name, x in self._counts.items()
        }
        return {
            name.replace("mAP", "micro_AP"): 100 * pooled_ap(x[0, :-1].cumsum(), x[1, :-1].cumsum(), x[0, -1])
            for name, x in pooled.items()
        }


def score(
    protocol: Protocol, embedder: VideoEmbedder, kind: Similarity, broken: BrokenFiles, micro: bool = False
) -> dict[str, float]:
    """All processes call it. Where the similarities are not finite, there is no mAP among the results."""
    return score_each_query(protocol, embedder, kind, broken, micro)[0]


def score_each_query(
    protocol: Protocol, embedder: VideoEmbedder, kind: Similarity, broken: BrokenFiles, micro: bool = False
) -> tuple[dict[str, float], Records]:
    """As `score`, and with what each mAP is the mean of."""
    videos, precisions, pairs = protocol.videos, Precisions(protocol), PooledPairs(protocol) if micro else None
    own = protocol.database[process_index() :: process_count()]

    def database() -> Iterator[EmbeddedVideos]:
        parts = embedder.batches(videos, own, broken)
        return with_progress(parts, len(own), "Videos embedded", lambda part: len(part.indices))

    kept = [part.without_rows() for part in database()] if kind == "cosine" else None
    usable = _NOTHING
    for queries in _blocks(protocol, embedder, kind, broken):
        usable, scores = _against_all(queries, database() if kept is None else kept, kind)
        if not scores.isfinite().all():
            return {"videos": len(usable)}, {}
        unusable = np.setdiff1d(protocol.database, usable)
        for at in range(process_index(), len(scores), process_count()):
            for measure in (precisions, pairs) if pairs else (precisions,):
                measure.add(int(queries.indices[at]), scores[at].numpy(), usable, unusable)
    broken.report(len(videos))
    means = precisions.means() | (pairs.means() if pairs else {})
    return means | {"videos": len(usable), "absent": protocol.absent}, precisions.records()


def _against_all(queries: EmbeddedVideos, own_share: Iterable[EmbeddedVideos], kind: Similarity) -> tuple[Rows, Tensor]:
    """The usable videos of all processes' shares, rising, and the similarities (queries, videos)."""
    indices, columns = [_NOTHING], [torch.zeros(0, len(queries.indices), dtype=torch.float32)]
    for part in own_share:
        indices.append(part.indices)
        columns.append(similarities(queries, part, kind).T.float().cpu())
    found, scores = (torch.cat(gather_rows(x)) for x in (torch.from_numpy(np.concatenate(indices)), torch.cat(columns)))
    order = found.argsort()
    return found[order].numpy(), scores[order].T.contiguous()


def _blocks(
    protocol: Protocol, embedder: VideoEmbedder, kind: Similarity, broken: BrokenFiles
) -> Iterator[EmbeddedVideos]:
    """As many queries as keep their rows and their scores small."""
    most = max(1, min(SCORES_AT_ONCE // len(protocol.database), _QUERIES_AT_ONCE))
    for start in range(0, len(protocol.queries), most):
        waiting: list[EmbeddedVideos] = []
        for part in embedder.batches(protocol.videos, protocol.queries[start : start + most], broken):
            waiting.append(part.without_rows() if kind == "cosine" else part)
            if sum(len(x.rows) for x in waiting) >= _QUERY_ROWS_AT_ONCE:
                yield joined(waiting)
                waiting = []
        if waiting:
            yield joined(waiting)
