"""The work of search_videos: each query's answer, as a table, as JSON and as a page."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ssl_models.errors import UserError
from ssl_models.evaluation.page import Html, element, write_page
from ssl_models.evaluation.report import print_table
from ssl_models.methods.tca.copies.calibration import Threshold, calibrate
from ssl_models.methods.tca.copies.config import SearchConfig
from ssl_models.methods.tca.copies.report import clock, in_words, show_answer
from ssl_models.methods.tca.copies.search import SHORTLIST, Answer, Decided, decide, open_collection, open_query, search
from ssl_models.methods.tca.extraction.collection import find_videos
from ssl_models.methods.tca.retrieval.index import Index, read_query, stored_query
from ssl_models.outputs import check_reports, write_report

log = logging.getLogger(__name__)


def search_all(config: SearchConfig) -> None:
    check_reports(config.json, config.html)
    collection, names = open_collection(config.data, config.weights), _expanded(config.query)
    for name in names:
        stored_query(name, collection.videos)
    threshold = (
        Threshold(config.threshold, "as given")
        if config.threshold
        else calibrate(collection, config.false_alarms or 0.05)
    )
    log.info(summary := f"The threshold for a match is {threshold.score:.2f}, {threshold.origin}.")
    index = None if config.similarity == "shared" else Index(collection.videos, collection.embedder)
    is_many, shortlist = list(config.query) != names or len(names) > 1, config.shortlist or SHORTLIST
    hits: list[dict[str, Any]] = []
    parts: list[Html] = [element("p", summary)]
    unread = 0
    for name in names:
        try:
            query, own = open_query(name, collection)
        except UserError as error:
            if not is_many:
                raise
            log.warning(f"{error} It is skipped.")
            parts.append(element("p", str(error)))
            unread += 1
            continue
        if index is None or config.similarity == "shared":
            answer = search(collection, query, threshold.score, config.top, shortlist, own)
        else:
            frames, times = read_query(name, collection.videos, collection.device)
            ranked = index.search(frames, times, config.top, shortlist, config.similarity, own)
            answer = decide(collection, query, threshold.score, ranked, own)
        _print(answer, f"of {len(collection):,} videos", config.similarity, only_matches=is_many)
        log.info(in_words(name, answer, threshold.score))
        hits += [_as_json(hit) | ({"query": name} if is_many else {}) for hit in answer.hits]
        parts += show_answer(collection, name, own, answer, threshold.score) if config.html else ()
    if unread == len(names):
        raise UserError("None of the queries can be read.")
    write_report(config.json, hits)
    if config.html is not None:
        write_page(config.html, f"Search in {config.data}", parts)


def _expanded(queries: Sequence[str]) -> list[str]:
    """A folder stands for its videos."""
    names = []
    for query in queries:
        names += [str(Path(query, x)) for x in find_videos(query)[1]] if Path(query).expanduser().is_dir() else [query]
    return list(dict.fromkeys(names))


def _as_json(hit: Decided) -> dict[str, Any]:
    return asdict(hit) | {"spans": [span._asdict() for span in hit.spans]}


def _print(answer: Answer, title: str, similarity: str, only_matches: bool) -> None:
    rows = []
    for rank, hit in enumerate(answer.hits, 1):
        spans = [(x.video_span, x.query_span) for x in hit.spans] or [(hit.video_span, hit.query_span)]
        if hit.match or not only_matches:
            times = ["\n".join(map(clock, side)) for side in zip(*spans, strict=True)]
            rows.append([str(rank), hit.video, "yes" if hit.match else "no", f"{hit.score:.3f}", *times])
    if rows and not answer.is_blank:
        print_table(
            ["", title, "match", "score" if similarity == "shared" else similarity, "in it", "in the query"], rows
        )
