"""A query's hits, each with its decision and its spans."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ssl_models.data.images import Rows
from ssl_models.methods.tca.copies.alignment import MOST_SPANS, Span, find_spans
from ssl_models.methods.tca.copies.collection import Collection
from ssl_models.methods.tca.copies.queries import Query, read_file
from ssl_models.methods.tca.copies.scores import Comparison, compare
from ssl_models.methods.tca.features.sources import open_videos
from ssl_models.methods.tca.loading import open_encoder
from ssl_models.methods.tca.retrieval.embedding import Embedder
from ssl_models.methods.tca.retrieval.index import Hit, stored_query
from ssl_models.training.installation import has_usable_gpu

SHORTLIST = 500
_MOST_CELLS = 1 << 25


@dataclass(frozen=True)
class Decided(Hit):
    match: bool
    spans: tuple[Span, ...]
    """Of a match, in the query's order."""


@dataclass(frozen=True)
class Answer:
    hits: list[Decided]
    seconds: float
    """The query's length."""
    is_blank: bool
    """Whether none of its frames counts."""


def search_device() -> torch.device:
    torch.backends.cudnn.allow_tf32 = False  # As in extraction.
    return torch.device("cuda" if has_usable_gpu() else "cpu")


def open_collection(location: str, weights: str | None = None) -> Collection:
    videos, device = open_videos(location), search_device()
    encoder = None if weights is None else open_encoder(weights, videos.width, videos.identity).to(device)
    return Collection(videos, Embedder(encoder, device))


def open_query(name: str, collection: Collection) -> tuple[Query, int | None]:
    """Prepared, and with its index if it is a stored video."""
    if (index := stored_query(name, collection.videos)) is not None:
        return collection.as_query(index), index
    extractor = collection.extractor
    query = read_file(Path(name).expanduser(), extractor.features, collection.device)
    return collection.prepared(query.whitened(extractor.whitening)), None


def search(
    collection: Collection,
    query: Query,
    threshold: float,
    top: int,
    shortlist: int = SHORTLIST,
    skipped: int | None = None,
) -> Answer:
    """Ranked by the best stretch that they share. `skipped` is the query itself, if it is one of the videos."""
    if (found := _compared(collection, query, max(top, shortlist), skipped)) is None:
        return Answer([], float(query.edges[-1]), False)
    scores = found.scores()
    hits = [
        _decided(collection, found, at, float(scores[at]), threshold) for at in np.argsort(-scores, kind="stable")[:top]
    ]
    return Answer(hits, float(query.edges[-1]), not found.counts.any())


def decide(collection: Collection, query: Query, threshold: float, ranked: list[Hit], skipped: int | None) -> Answer:
    """Adds the decisions and spans to the hits of another ranking."""
    places = {name: index for index, name in enumerate(collection.videos.ids)}
    indices = np.array([places[hit.video] for hit in ranked], np.int64)
    if (found := _compared(collection, query, SHORTLIST, skipped, indices)) is None:
        return Answer([], float(query.edges[-1]), False)
    scores = found.scores()
    own = (_decided(collection, found, at, float(scores[at]), threshold) for at in found.videos.searchsorted(indices))
    hits = [replace(ours, **vars(hit)) for ours, hit in zip(own, ranked, strict=True)]
    return Answer(hits, float(query.edges[-1]), not found.counts.any())


def _compared(
    collection: Collection, query: Query, count: int, skipped: int | None, besides: Rows | None = None
) -> Comparison | None:
    videos = collection.shortlist(query, count + (skipped is not None))
    videos = videos if besides is None else np.union1d(videos, besides)
    return compare(collection, query, videos) if len(videos := videos[videos != skipped]) else None


def spans_of(collection: Collection, found: Comparison, at: int, level: float, most: int = MOST_SPANS) -> list[Span]:
    """Those shared with `found.videos[at]`, the best first."""
    rows, times = collection.frames(int(found.videos[at]))
    step = math.ceil(len(rows) * found.query.views[..., 0].numel() / _MOST_CELLS)
    return find_spans(found.matrix(at, rows[::step]), found.query, times[::step], level, most)


def _decided(collection: Collection, found: Comparison, at: int, score: float, threshold: float) -> Decided:
    match = score > threshold
    level, most = (max(0.8 * threshold, score / 2), MOST_SPANS) if match else (score - 0.1, 1)
    spans = spans_of(collection, found, at, level, most)
    best = spans[0] if spans else Span((0, 0), (0, 0), score)
    name = collection.videos.ids[found.videos[at]]
    return Decided(name, round(score, 6), best.video_span, best.query_span, match, tuple(sorted(spans)) * match)
