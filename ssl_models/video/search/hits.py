"""The search itself: a prepared query's hits, each with its decision and its spans."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ssl_models.data.stores import Rows
from ssl_models.video.search.alignment import MAX_SPANS, Span, find_spans, join_spans
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.pieces import cut_into_pieces
from ssl_models.video.search.queries import Query
from ssl_models.video.search.scores import Comparison, compare

SHORTLIST = 500
_TURNED_SHORTLIST = 64
_TURNED_MARGIN = 1.15
"""The turns are three more chances of a false alarm, so they must pass the threshold, and any upright score, by
this factor."""
_SPAN_SHARE_OF_THRESHOLD = 0.8
"""The frames of a match's spans exceed this share of the threshold, and half of the match's score."""
_NEAR_MISS_SLACK = 0.1
"""The frames of the one span of any other hit lie less than this below its score."""


@dataclass(frozen=True)
class Hit:
    """A stored video that resembles the query. Its fields are those of the JSON report."""

    video: str
    score: float
    video_span: tuple[float, float]
    """The seconds of the best shared stretch in the stored video."""
    query_span: tuple[float, float]
    """Its seconds in the query."""
    match: bool
    """Whether the video is judged to share a stretch with the query."""
    spans: tuple[Span, ...]
    """All shared stretches of a match, in the query's order."""


@dataclass(frozen=True)
class Answer:
    """The result of one query."""

    hits: list[Hit]
    matches: list[str]
    """All the compared videos that match, the best first, whether or not they are among the hits."""
    seconds: float
    """The query's length."""
    is_blank: bool
    """Whether none of its frames counts."""


class _Candidate(NamedTuple):
    """A compared video."""

    score: float
    comparison: Comparison
    column: int
    """The video's position in that comparison."""

    @property
    def video(self) -> int:
        return int(self.comparison.videos[self.column])


def search(
    collection: Collection,
    query: Query,
    threshold: float,
    top: int,
    shortlist: int = SHORTLIST,
    skipped: int | None = None,
    ranking: Mapping[int, float] | None = None,
) -> Answer:
    """Return the videos that share the best stretches with a query.

    Args:
        collection: The videos to search.
        query: As `Collection.prepared` gives it.
        threshold: The score that a match must exceed.
        top: How many hits to return.
        shortlist: How many of the likeliest videos are compared frame by frame.
        skipped: The query itself, if it is one of the videos.
        ranking: Names the hits and the scores to show. Only their decisions and spans are then found here.
    """
    seconds = float(query.edges[-1])
    count = max(top, shortlist)
    if skipped is not None:
        count += 1
    turned_count = min(count, max(top + 1, _TURNED_SHORTLIST))
    upright_shortlist, *turned_shortlists = collection.shortlists(query, count, turned_count, copies=top)
    videos = np.union1d(upright_shortlist, np.array(list(ranking or ()), np.int64))
    videos = videos[videos != skipped]
    if not len(videos):
        return Answer([], [], seconds, is_blank=False)

    upright = compare(collection, query, videos)
    candidates = _candidates_of(upright)
    for turn, others in zip(query.turned, turned_shortlists, strict=True):
        candidates |= _better_matches(collection, turn, others[others != skipped], candidates, threshold)

    best_first = sorted(candidates, key=lambda index: (-candidates[index].score, index))
    matches = [collection.videos.ids[index] for index in best_first if candidates[index].score > threshold]
    if ranking is None:
        ranking = {index: candidates[index].score for index in best_first[:top]}
    hits = [_make_hit(collection, candidates[index], score, threshold) for index, score in ranking.items()]
    return Answer(hits, matches, seconds, is_blank=not matches and not upright.counts.any())


def _candidates_of(comparison: Comparison) -> dict[int, _Candidate]:
    scored_videos = zip(comparison.videos.tolist(), comparison.scores().tolist(), strict=True)
    return {index: _Candidate(score, comparison, column) for column, (index, score) in enumerate(scored_videos)}


def _better_matches(
    collection: Collection, query: Query, videos: Rows, earlier: Mapping[int, _Candidate], threshold: float
) -> dict[int, _Candidate]:
    """Return those of `videos` that match a turned `query`, with a clearly higher score than they had."""
    if not len(videos):
        return {}
    better = {}
    for index, candidate in _candidates_of(compare(collection, query, videos)).items():
        earlier_score = earlier[index].score if index in earlier else 0
        if candidate.score > _TURNED_MARGIN * max(threshold, earlier_score):
            better[index] = candidate
    return better


def _make_hit(collection: Collection, candidate: _Candidate, shown_score: float, threshold: float) -> Hit:
    is_match = candidate.score > threshold
    if is_match:
        level = max(_SPAN_SHARE_OF_THRESHOLD * threshold, candidate.score / 2)
        spans = _shared_spans(collection, candidate, level, MAX_SPANS)
    else:
        spans = _shared_spans(collection, candidate, candidate.score - _NEAR_MISS_SLACK, limit=1)
    best = spans[0] if spans else Span((0, 0), (0, 0), candidate.score)
    return Hit(
        video=collection.videos.ids[candidate.video],
        score=round(shown_score, 6),
        video_span=best.video_span,
        query_span=best.query_span,
        match=is_match,
        spans=tuple(sorted(spans)) if is_match else (),
    )


def _shared_spans(collection: Collection, candidate: _Candidate, level: float, limit: int) -> list[Span]:
    """Return up to `limit` stretches in which the candidate's frames score above `level`, the best first."""
    _, comparison, column = candidate
    query = comparison.query
    rows, times = collection.frames(candidate.video)
    frame_scores = comparison.best[:, column]
    pieces = comparison.pieces.get(column) or list(cut_into_pieces(query, rows, collection.projection))
    promising = [piece for piece in pieces if frame_scores[piece.frames].max() > level]
    if limit == 1:
        promising = sorted(promising, key=lambda piece: -frame_scores[piece.frames].max())[:1]
    spans = []
    for piece in promising:
        scores = comparison.matrix(column, rows, piece)
        spans += find_spans(scores, query.part(piece.frames), times[piece.columns], level, limit)
    if len(pieces) == 1:
        return spans
    borders = query.edges[[piece.frames.start for piece in pieces[1:]]]
    return join_spans(spans, borders, level)[:limit]
