"""The record of the videos that an encoder was trained on, so that none of its scores comes from those."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssl_models.core.seen_records import read_record, write_record
from ssl_models.video.retrieval.protocols import Protocol, Question
from ssl_models.weights.folders import find_weights

FILE_NAME = "training_videos.json"
_MAX_DEPTH = 3
"""A checkpoint's weights lie so many folders below their run's."""


def write_seen(run_folder: Path, keys: Collection[str]) -> None:
    """Record in a run's folder the videos that it trains on. `keys` are from `Videos.content_key`."""
    write_record(run_folder / FILE_NAME, "keys", keys)


def read_seen(weights: str | None) -> set[str]:
    """Return the keys of the videos that `--weights` were trained on. They are known only inside a run's folder."""
    if weights is None:
        return set()
    for folder in find_weights(weights).absolute().parents[:_MAX_DEPTH]:
        file = folder / FILE_NAME
        if file.is_file():
            return read_record(file, "keys")
    return set()


def without_seen(protocol: Protocol, keys: Collection[str]) -> tuple[Protocol | None, int]:
    """Return `protocol` without the videos of these keys, and their number. It is None if no query keeps an answer."""
    if not keys:
        return protocol, 0
    scored = np.union1d(protocol.queries, protocol.database)
    seen = np.array([index for index in scored.tolist() if protocol.videos.content_key(index) in keys], np.int64)
    if not len(seen):
        return protocol, 0
    is_unseen = np.ones(len(protocol.videos), bool)
    is_unseen[seen] = False

    def ask(query: int) -> Iterator[Question]:
        for question in protocol.ask(query):
            relevant = question.relevant[is_unseen[question.relevant]]
            dropped = len(question.relevant) - len(relevant)
            total = None if question.fixed_total is None else question.fixed_total - dropped
            yield question._replace(relevant=relevant, fixed_total=total)

    queries = protocol.queries[is_unseen[protocol.queries]]
    if not any(len(question.relevant) for query in queries.tolist() for question in ask(query)):
        return None, len(seen)
    database = protocol.database[is_unseen[protocol.database]]
    return replace(protocol, queries=queries, database=database, ask=ask), len(seen)
