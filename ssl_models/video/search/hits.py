"""A query's hits, each with its decision and its spans."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ssl_models.data.images import Rows
from ssl_models.methods.tca.matching import open_encoder
from ssl_models.training.installation import has_usable_gpu
from ssl_models.video.features.sources import open_videos
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.index import stored_query
from ssl_models.video.search.alignment import MOST_SPANS, Span, find_spans, joined_spans
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.pieces import cut_into_pieces
from ssl_models.video.search.queries import Query, read_file, read_turned
from ssl_models.video.search.scores import Comparison, compare

SHORTLIST = 500
_TURNED_SHORTLIST = 64
_TURNED_MARGIN = 1.15
"""The turns are three more chances of a false alarm, so they must pass the threshold, and any upright score, by
this factor."""
_TURNED_SECONDS = 30
"""So much of a stored video is read again from its file, to be turned."""


@dataclass(frozen=True)
class Hit:
    video: str
    score: float
    video_span: tuple[float, float]
    """Seconds."""
    query_span: tuple[float, float]
    match: bool
    spans: tuple[Span, ...]
    """Of a match, in the query's order."""


@dataclass(frozen=True)
class Answer:
    hits: list[Hit]
    matches: list[str]
    """All the compared videos that match, the best first, whether or not they are among the hits."""
    seconds: float
    """The query's length."""
    is_blank: bool
    """Whether none of its frames counts."""


class _Scored(NamedTuple):
    score: float
    comparison: Comparison
    at: int
    """The video's place in that comparison."""


def search_device() -> torch.device:
    torch.backends.cudnn.allow_tf32 = False  # As in extraction.
    return torch.device("cuda" if has_usable_gpu() else "cpu")


def open_collection(location: str, weights: str | None = None) -> Collection:
    videos, device = open_videos(location), search_device()
    encoder = None if weights is None else open_encoder(weights, videos).to(device)
    return Collection(videos, VideoEmbedder(encoder, device))


def open_query(name: str, collection: Collection) -> tuple[Query, int | None]:
    """Prepared, and with its index if it is a stored video."""
    index = stored_query(name, collection.videos)
    if index is None:
        query = read_file(Path(name).expanduser(), collection.extractor.features, collection.device)
        return collection.prepared(query.whitened(collection.extractor.whitening)), None
    query = collection.as_query(index)
    file = collection.unchanged_file(index)
    if file is None:
        return query, index
    extractor = collection.extractor
    turned = read_turned(file, query.middle(_TURNED_SECONDS), extractor.features, collection.device)
    return replace(query, turned=tuple(collection.prepared(x.whitened(extractor.whitening)) for x in turned)), index


def search(
    collection: Collection,
    query: Query,
    threshold: float,
    top: int,
    shortlist: int = SHORTLIST,
    skipped: int | None = None,
    ranking: Mapping[int, float] | None = None,
) -> Answer:
    """Return the videos that share the best stretches with a prepared query.

    `skipped` is the query itself, if it is one of the videos. A `ranking` names the hits and their scores in place of
    that, and only their decisions and spans are found here.
    """
    seconds = float(query.edges[-1])
    wanted = max(top, shortlist) + (skipped is not None)
    turned_wanted = min(wanted, max(top + 1, _TURNED_SHORTLIST))
    likely, *likely_if_turned = collection.shortlists(query, wanted, turned_wanted, top)
    videos = np.union1d(likely, np.array(list(ranking or ()), np.int64))
    videos = videos[videos != skipped]
    if not len(videos):
        return Answer([], [], seconds, False)
    upright = compare(collection, query, videos)
    scored = _scored(upright)
    for turned, others in zip(query.turned, likely_if_turned, strict=True):
        scored |= _better_matches(collection, turned, others[others != skipped], scored, threshold)

    order = sorted(scored, key=lambda index: (-scored[index].score, index))
    matches = [collection.videos.ids[index] for index in order if scored[index].score > threshold]
    if ranking is None:
        ranking = {index: scored[index].score for index in order[:top]}
    hits = [_hit(collection, scored[index], score, threshold) for index, score in ranking.items()]
    return Answer(hits, matches, seconds, not matches and not upright.counts.any())


def _scored(comparison: Comparison) -> dict[int, _Scored]:
    pairs = zip(comparison.videos.tolist(), comparison.scores().tolist(), strict=True)
    return {index: _Scored(score, comparison, at) for at, (index, score) in enumerate(pairs)}


def _better_matches(
    collection: Collection, query: Query, videos: Rows, earlier: Mapping[int, _Scored], threshold: float
) -> dict[int, _Scored]:
    """Return those of `videos` that match `query`, with a clearly higher score than they had."""
    if not len(videos):
        return {}
    return {
        index: scored
        for index, scored in _scored(compare(collection, query, videos)).items()
        if scored.score > _TURNED_MARGIN * max(threshold, earlier[index].score if index in earlier else 0)
    }


def _hit(collection: Collection, scored: _Scored, shown_score: float, threshold: float) -> Hit:
    score, comparison, at = scored
    is_match = score > threshold
    if is_match:
        spans = _spans(collection, comparison, at, max(0.8 * threshold, score / 2), MOST_SPANS)
    else:
        spans = _spans(collection, comparison, at, score - 0.1, 1)
    best = spans[0] if spans else Span((0, 0), (0, 0), score)
    name = collection.videos.ids[comparison.videos[at]]
    listed = tuple(sorted(spans)) if is_match else ()
    return Hit(name, round(shown_score, 6), best.video_span, best.query_span, is_match, listed)


def _spans(collection: Collection, comparison: Comparison, at: int, level: float, most: int) -> list[Span]:
    """Return the stretches that the query shares with `comparison.videos[at]`, the best first."""
    rows, times = collection.frames(int(comparison.videos[at]))
    best = comparison.best[:, at]
    parts = comparison.pieces.get(at) or list(cut_into_pieces(comparison.query, rows, collection.signs))
    promising = [piece for piece in parts if best[piece.frames].max() > level]
    if most == 1:
        promising = sorted(promising, key=lambda piece: -best[piece.frames].max())[:1]
    spans = []
    for piece in promising:
        scores = comparison.matrix(at, rows, piece)
        spans += find_spans(scores, comparison.query.part(piece.frames), times[piece.columns], level, most)
    if len(parts) == 1:
        return spans
    borders = comparison.query.edges[[piece.frames.start for piece in parts[1:]]]
    return joined_spans(spans, borders, level)[:most]
