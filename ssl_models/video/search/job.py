"""The work of search_videos: each query's answer, as a table, as JSON and as a page."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_reports, write_report
from ssl_models.core.page import Html, element, page_names, write_page
from ssl_models.evaluation.report import print_table
from ssl_models.video.extraction.files import find_videos
from ssl_models.video.retrieval.encoder import EncoderLoader
from ssl_models.video.retrieval.index import EmbeddingIndex
from ssl_models.video.search.calibration import Threshold, calibrate
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.config import SearchConfig
from ssl_models.video.search.hits import SHORTLIST, Answer, Hit, search
from ssl_models.video.search.opening import open_collection, open_query, read_query_frames, stored_query
from ssl_models.video.search.report import clock, in_words, show_answer

log = logging.getLogger(__name__)

_DEFAULT_FALSE_ALARMS = 0.05


def search_all(config: SearchConfig, load_encoder: EncoderLoader | None = None) -> None:
    """Answer each query, and write the reports. `load_encoder` gives the encoder of `config.weights`.

    Of several queries, one that cannot be read does not stop the others, and raises `UserError` at the end.
    """
    check_reports(config.json, config.html)
    collection = open_collection(config.data, load_encoder)
    names = _expand_folders(config.query)
    is_batch = list(config.query) != names or len(names) > 1
    files = [name for name in names if stored_query(name, collection.videos) is None]
    titles = dict(zip(files, page_names(files), strict=True))
    threshold = _choose_threshold(config, collection)
    summary = f"The threshold for a match is {threshold.score:.2f}, {threshold.origin}."
    log.info(summary)
    embeddings = None if config.similarity == "shared" else EmbeddingIndex(collection.videos, collection.embedder)
    shortlist = config.shortlist or SHORTLIST

    json_hits: list[dict[str, Any]] = []
    page: list[Html] = [element("p", summary)]
    failures = []
    for name in names:
        title = titles.get(name, name)
        try:
            query, stored_index = open_query(name, collection)
        except UserError as error:
            if not is_batch:
                raise
            failures.append(str(error))
            page += [element("h2", title), element("p", "It cannot be read, and was not searched for.")]
            continue
        ranking = None
        if embeddings is not None and config.similarity != "shared":
            frames = read_query_frames(name, collection.videos, collection.device)
            ranking = embeddings.rank(frames, config.top, shortlist, config.similarity, stored_index)
        answer = search(collection, query, threshold.score, config.top, shortlist, stored_index, ranking)

        _print_hits(answer, len(collection), config.similarity, only_matches=is_batch)
        log.info(in_words(name, answer, threshold.score))
        json_hits += [_as_json(hit, name if is_batch else None) for hit in answer.hits]
        if config.html is not None:
            file = Path(name).expanduser() if stored_index is None else collection.unchanged_file(stored_index)
            page += show_answer(collection, title, file, answer, threshold.score)

    if len(failures) < len(names):
        write_report(config.json, json_hits)
        if config.html is not None:
            write_page(config.html, f"Search in {page_names([config.data])[0]}", page)
    if failures:
        # A query without hits in the report would pass for one without a match.
        raise UserError("\n".join([f"{len(failures):,} of the {len(names):,} queries got no answer.", *failures]))


def _choose_threshold(config: SearchConfig, collection: Collection) -> Threshold:
    if config.threshold is not None:
        return Threshold(config.threshold, "as given")
    return calibrate(collection, config.false_alarms or _DEFAULT_FALSE_ALARMS)


def _expand_folders(queries: Sequence[str]) -> list[str]:
    """Return the queries with each folder replaced by its videos, and without repeats."""
    names = []
    for query in queries:
        if Path(query).expanduser().is_dir():
            _, paths = find_videos(query)
            names += [str(Path(query, path)) for path in paths]
        else:
            names.append(query)
    return list(dict.fromkeys(names))


def _as_json(hit: Hit, query: str | None) -> dict[str, Any]:
    entry = asdict(hit) | {"spans": [span._asdict() for span in hit.spans]}
    if query is not None:
        entry["query"] = query
    return entry


def _print_hits(answer: Answer, video_count: int, similarity: str, only_matches: bool) -> None:
    rows = []
    for rank, hit in enumerate(answer.hits, 1):
        if only_matches and not hit.match:
            continue
        in_video = [span.video_span for span in hit.spans] or [hit.video_span]
        in_query = [span.query_span for span in hit.spans] or [hit.query_span]
        times = ["\n".join(map(clock, spans)) for spans in (in_video, in_query)]
        rows.append([str(rank), hit.video, "yes" if hit.match else "no", f"{hit.score:.3f}", *times])
    if rows and not answer.is_blank:
        score_heading = "score" if similarity == "shared" else similarity
        print_table(["", f"of {video_count:,} videos", "match", score_heading, "in it", "in the query"], rows)
