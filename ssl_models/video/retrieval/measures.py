"""Mean average precision and micro-AP (Pizzi et al. 2023), collected query by query in bounded memory."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ssl_models.core.distributed import gather_json, gather_rows
from ssl_models.core.errors import UserError
from ssl_models.data.stores import Rows
from ssl_models.training.scoring.verdicts import Record, Records
from ssl_models.video.retrieval.protocols import Protocol, Question

_SIMILARITY_BINS = 200_000
"""From a similarity of 1 down to -1, in steps of 1e-5."""


def average_precision(question: Question, ranking: Rows, unusable: Rows) -> float | None:
    """Return the average precision of a `ranking` of videos, from 0 to 1, or None where nothing is relevant."""
    total = _relevant_count(question, unusable)
    if not total:
        return None
    ranking = ranking[_is_ranked(question, ranking)]
    ranks = np.flatnonzero(np.isin(ranking, question.relevant))
    earlier_hits = np.arange(len(ranks))
    precisions = (earlier_hits + 1) / (ranks + 1)
    if question.by_trapezoids:
        precisions_before = np.where(ranks > 0, earlier_hits / np.maximum(ranks, 1), 1)
        precisions = (precisions_before + precisions) / 2
    return float(precisions.sum() / total)


def pooled_ap(true_pairs: np.ndarray, all_pairs: np.ndarray, total: int) -> float:
    """Return the average precision, given the numbers of pairs at or above each of some falling scores.

    `total` counts every true pair, whether or not it has a score.
    """
    new_true_pairs = np.diff(true_pairs, prepend=0)
    return float((new_true_pairs * true_pairs / all_pairs.clip(min=1)).sum() / max(total, 1))


def _relevant_count(question: Question, unusable: Rows) -> int:
    if question.fixed_total is not None:
        return question.fixed_total
    return len(np.setdiff1d(question.relevant, unusable))


def _is_ranked(question: Question, videos: Rows) -> np.ndarray:
    """Return for each of `videos` whether it takes part in this question's ranking."""
    is_ranked = ~np.isin(videos, question.left_out)
    if question.only is not None:
        is_ranked &= np.isin(videos, question.only)
    return is_ranked


class MeanAveragePrecision:
    """Collects each query's average precisions. Each process adds its share of the queries."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._scored_queries = 0
        self._queries_without_a_match = 0
        self._precisions: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def add(self, query: int, scores: np.ndarray, database: Rows, unusable: Rows) -> None:
        """Add a query, given its `scores` with the rising `database`. `unusable` videos could not be scored."""
        ranking = database[np.argsort(-scores, kind="stable")]
        has_match = False
        for question in self._protocol.ask(query):
            precision = average_precision(question, ranking, unusable)
            if precision is None:
                continue
            has_match = True
            for name in question.names:
                self._precisions[name].append((query, precision))
        if has_match:
            self._scored_queries += 1
        else:
            self._queries_without_a_match += 1

    def records(self) -> Records:
        """Return each query's precisions in percent. All processes must call it."""
        records = {}
        for name, pairs in self._of_all_processes().items():
            queries, precisions = zip(*sorted(pairs), strict=True)
            records[name] = Record(samples=list(queries), values=[100 * precision for precision in precisions])
        return records

    def means(self) -> dict[str, float]:
        """Return each mean and its standard error in percent, and the queries' numbers. All processes must call it."""
        by_name = self._of_all_processes()
        counts: list[Any] = gather_json([self._scored_queries, self._queries_without_a_match])
        if not by_name:
            raise UserError(f"No query has a related video among those of {self._protocol.videos.location}.")
        means = {}
        errors = {}
        for name in sorted(by_name, key=lambda name: (len(name), name)):
            # Sorted, so that the rounding does not depend on the number of processes.
            precisions = np.sort([precision for _, precision in by_name[name]])
            means[name] = 100 * float(np.mean(precisions))
            if len(precisions) > 1:
                errors[f"{name}_error"] = 100 * float(np.std(precisions, ddof=1)) / len(precisions) ** 0.5
        scored, without_a_match = map(sum, zip(*counts, strict=True))
        return {**means, **errors, "queries": scored, "queries_without_a_match": without_a_match}

    def _of_all_processes(self) -> dict[str, list[tuple[int, float]]]:
        pooled: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for of_process in gather_json(self._precisions):
            for name, pairs in of_process.items():
                pooled[name] += pairs
        return pooled


class MicroAveragePrecision:
    """Ranks the pairs of all queries together, and so also shows whether one threshold serves them all.

    The pairs are counted in a histogram of their similarity, which bounds the memory.
    """

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        names = {question.names[0] for query in protocol.queries.tolist() for question in protocol.ask(query)}
        # Row 0 counts the true pairs and row 1 all pairs. A last column holds the true pairs, scored or not.
        self._histograms = {name: np.zeros((2, _SIMILARITY_BINS + 2), np.int64) for name in sorted(names)}

    def add(self, query: int, scores: np.ndarray, database: Rows, unusable: Rows) -> None:
        """Add a query, given its `scores` with `database`. `unusable` videos could not be scored."""
        distances = 1 - scores.astype(np.float64).clip(-1, 1)
        bins = (distances * _SIMILARITY_BINS / 2).round().astype(np.intp)
        for question in self._protocol.ask(query):
            true_pairs, all_pairs = self._histograms[question.names[0]]
            is_ranked = _is_ranked(question, database)
            np.add.at(true_pairs, bins[is_ranked & np.isin(database, question.relevant)], 1)
            np.add.at(all_pairs, bins[is_ranked], 1)
            true_pairs[-1] += _relevant_count(question, unusable)

    def means(self) -> dict[str, float]:
        """Return each micro-AP in percent. All processes must call it."""
        means = {}
        for name, histogram in self._histograms.items():
            true_pairs, all_pairs = torch.stack(gather_rows(torch.from_numpy(histogram))).sum(0).numpy()
            precision = pooled_ap(true_pairs[:-1].cumsum(), all_pairs[:-1].cumsum(), total=true_pairs[-1])
            means[name.replace("mAP", "micro_AP")] = 100 * precision
        return means
