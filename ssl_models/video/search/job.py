"""The work of search_videos: each query's answer, as a table, as JSON and as a page."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_reports, write_report
from ssl_models.evaluation.page import Html, element, page_names, write_page
from ssl_models.evaluation.report import print_table
from ssl_models.video.extraction.collection import find_videos
from ssl_models.video.retrieval.index import EmbeddingIndex, read_query, stored_query
from ssl_models.video.search.calibration import Threshold, calibrate
from ssl_models.video.search.config import SearchConfig
from ssl_models.video.search.hits import SHORTLIST, Answer, Hit, open_collection, open_query, search
from ssl_models.video.search.report import clock, in_words, show_answer

log = logging.getLogger(__name__)


def search_all(config: SearchConfig) -> None:
    check_reports(config.json, config.html)
    collection = open_collection(config.data, config.weights)
    names = _expanded(config.query)
    files = [name for name in names if stored_query(name, collection.videos) is None]
    titles = dict(zip(files, page_names(files), strict=True))
    if config.threshold is None:
        threshold = calibrate(collection, config.false_alarms or 0.05)
    else:
        threshold = Threshold(config.threshold, "as given")
    summary = f"The threshold for a match is {threshold.score:.2f}, {threshold.origin}."
    log.info(summary)
    index = None if config.similarity == "shared" else EmbeddingIndex(collection.videos, collection.embedder)
    is_many = list(config.query) != names or len(names) > 1
    shortlist = config.shortlist or SHORTLIST
    hits: list[dict[str, Any]] = []
    parts: list[Html] = [element("p", summary)]
    failures = []
    for name in names:
        title = titles.get(name, name)
        try:
            query, stored = open_query(name, collection)
        except UserError as error:
            if not is_many:
                raise
            failures.append(str(error))
            parts += [element("h2", title), element("p", "It cannot be read, and was not searched for.")]
            continue
        ranking = None
        if index is not None and config.similarity != "shared":
            frames = read_query(name, collection.videos, collection.device)
            ranking = index.rank(frames, config.top, shortlist, config.similarity, stored)
        answer = search(collection, query, threshold.score, config.top, shortlist, stored, ranking)
        _print(answer, f"of {len(collection):,} videos", config.similarity, only_matches=is_many)
        log.info(in_words(name, answer, threshold.score))
        hits += [_as_json(hit) | ({"query": name} if is_many else {}) for hit in answer.hits]
        if config.html is not None:
            file = Path(name).expanduser() if stored is None else collection.unchanged_file(stored)
            parts += show_answer(collection, title, file, answer, threshold.score)
    if len(failures) < len(names):
        write_report(config.json, hits)
        if config.html is not None:
            write_page(config.html, f"Search in {page_names([config.data])[0]}", parts)
    if failures:
        # A query without hits in the report would pass for one without a match.
        raise UserError("\n".join([f"{len(failures):,} of the {len(names):,} queries got no answer.", *failures]))


def _expanded(queries: Sequence[str]) -> list[str]:
    """A folder stands for its videos."""
    names = []
    for query in queries:
        names += [str(Path(query, x)) for x in find_videos(query)[1]] if Path(query).expanduser().is_dir() else [query]
    return list(dict.fromkeys(names))


def _as_json(hit: Hit) -> dict[str, Any]:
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
