"""The stretches of a query and a stored video that show the same, in seconds on both sides.

A stretch is a straight line through the matrix of frame scores. Lines are tried through the best matches of a few
frames, at several speeds, and the part of a line that gains most over each frame's floor becomes a span.
"""

from typing import NamedTuple

import numpy as np

from ssl_models.video.search.queries import Query, edges_of

MAX_SPANS = 32
_SPEEDS = np.array([1, 0.8, 1.25, 0.67, 1.5, 0.5, 2])
_SHIFT_SECONDS = np.array([0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75])
_SEED_FRAMES = 8
_SPEED_PENALTY = 0.03
"""What each frame of a line at another speed than 1 must gain over it."""
_SLACK = 0.2
"""How far a frame on a line may score below that frame's best, anywhere in the stored video."""
_REPEAT_SLACK = 0.05
"""The same, for a frame that is in a span already."""
_WORST_GAIN = -0.3
"""One frame costs its line no more than this."""
_SHORTEST_SECONDS = 0.9
"""The least length of any span but the best."""
_OVERHANG_SECONDS = 0.375
"""How far a line may pass each of the stored video's known ends."""
_LARGEST_GAP_SECONDS = 2.5
"""How far apart the two parts of a span may lie that a border has cut."""


class Span(NamedTuple):
    """A shared stretch: its start and end in seconds on both sides, and its frames' mean score."""

    query_span: tuple[float, float]
    video_span: tuple[float, float]
    score: float


class _Line(NamedTuple):
    """The query's frames `first` to `last` are shown at `speed` * their time + `offset`."""

    first: int
    last: int
    speed: float
    offset: float
    score: float


def find_spans(scores: np.ndarray, query: Query, times: np.ndarray, level: float, limit: int = MAX_SPANS) -> list[Span]:
    """Return up to `limit` straight stretches, at half to twice the speed, the best first.

    A stretch of the query is used twice only where the stored video shows something else in between, since a still
    scene matches itself everywhere.

    Args:
        scores: (query frames, stored frames).
        query: Gives the times of the rows.
        times: The seconds of the columns.
        level: A frame counts where its score exceeds this.
        limit: The most spans to look for.
    """
    best_scores = scores.max(1)
    scores = scores.astype(np.float32)  # A copy, in which each span is struck out.
    video_edges = edges_of(times)
    floor = np.maximum(level, best_scores - _SLACK)
    spans: list[Span] = []
    for _ in range(limit):
        line = _best_line(scores, floor, query, times)
        if line is None:
            break
        in_query = query.edges[[line.first, line.last + 1]]
        in_video = (line.speed * in_query + line.offset).clip(video_edges[0], video_edges[-1])
        if not spans or min(np.diff(in_query), np.diff(in_video)) >= _SHORTEST_SECONDS:
            spans.append(Span(_rounded(in_query), _rounded(in_video), round(line.score, 6)))
        rows = slice(line.first, line.last + 1)
        is_alike = scores[rows].max(0) > level
        scores[rows, _same_scene(is_alike, *video_edges.searchsorted(in_video))] = -1
        floor[rows] = np.maximum(level, best_scores[rows] - _REPEAT_SLACK)
    return spans


def join_spans(spans: list[Span], borders: np.ndarray, level: float) -> list[Span]:
    """Join the spans that a cut of the query at one of the `borders` has parted, and return all, the best first."""
    joined: list[Span] = []
    for span in sorted(spans):
        begins_at_border = np.abs(borders - span.query_span[0]).min() <= _LARGEST_GAP_SECONDS
        position = _last_continued_by(span, joined) if begins_at_border else None
        if position is None:
            joined.append(span)
        else:
            joined[position] = _merge(joined[position], span)
    return sorted(joined, key=lambda span: -(span.score - level) * _seconds(span))


def _last_continued_by(span: Span, earlier: list[Span]) -> int | None:
    """Return the position of the last of the `earlier` spans that ends, on both sides, about where `span` begins."""
    for position in reversed(range(len(earlier))):
        query_gap = span.query_span[0] - earlier[position].query_span[1]
        video_gap = span.video_span[0] - earlier[position].video_span[1]
        if max(abs(query_gap), abs(video_gap)) <= _LARGEST_GAP_SECONDS:
            return position
    return None


def _merge(earlier: Span, later: Span) -> Span:
    score = np.average([earlier.score, later.score], weights=[_seconds(earlier), _seconds(later)])
    return Span(
        query_span=(earlier.query_span[0], later.query_span[1]),
        video_span=(earlier.video_span[0], later.video_span[1]),
        score=round(float(score), 6),
    )


def _seconds(span: Span) -> float:
    return max(span.query_span[1] - span.query_span[0], 0.01)


def _rounded(span: np.ndarray) -> tuple[float, float]:
    return round(float(span[0]), 2), round(float(span[1]), 2)


def _same_scene(is_alike: np.ndarray, start_edge: int, stop_edge: int) -> slice:
    """Return the stored frames between two edges, widened on both sides as far as the frames are alike."""
    unlike = np.flatnonzero(~is_alike)
    first = max(start_edge - 1, 0)
    last_unlike_before = unlike[unlike < first].max(initial=-1)
    first_unlike_after = unlike[unlike >= stop_edge].min(initial=len(is_alike))
    return slice(last_unlike_before + 1, first_unlike_after)


def _best_line(scores: np.ndarray, floor: np.ndarray, query: Query, times: np.ndarray) -> _Line | None:
    """Return the part of a line that gains most over each frame's `floor`, or None if none gains anything."""
    best_columns = scores.argmax(1)
    best_scores = scores[np.arange(len(scores)), best_columns]
    seeds = np.flatnonzero(best_scores > floor)
    if not len(seeds):
        return None
    seeds = seeds[np.argsort(-best_scores[seeds], kind="stable")[:_SEED_FRAMES]]

    speeds, shifts, seeds = (grid.ravel() for grid in np.meshgrid(_SPEEDS, _SHIFT_SECONDS, seeds, indexing="ij"))
    offsets = times[best_columns[seeds]] + shifts - speeds * query.times[seeds]
    moments = speeds[:, None] * query.times + offsets[:, None]  # (lines, query frames), in the stored video's seconds
    line_scores = _scores_at(moments, scores, times)

    is_inside = (moments > times[0] - _OVERHANG_SECONDS) & (moments < times[-1] + 1 + _OVERHANG_SECONDS)
    penalties = np.where(speeds == 1, 0, _SPEED_PENALTY)[:, None]
    gains = np.where(is_inside, line_scores - floor - penalties, -1).clip(min=_WORST_GAIN)
    frame_seconds = np.diff(query.edges).clip(0.25, 1)
    run = _best_run(gains * frame_seconds)
    if run is None:
        return None
    line, first, last = run
    mean_score = float(line_scores[line, first : last + 1].mean())
    return _Line(first, last, float(speeds[line]), float(offsets[line]), mean_score)


def _scores_at(moments: np.ndarray, scores: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return each query frame's score at (lines, query frames) `moments`, which may lie between stored frames."""
    columns = np.interp(moments, times, np.arange(len(times)))
    column_before = columns.astype(np.intp)
    fraction = columns - column_before
    rows = np.arange(len(scores))
    before = scores[rows, column_before]
    after = scores[rows, np.minimum(column_before + 1, len(times) - 1)]
    interpolated = before + fraction * (after - before)
    # A frame between two stored ones may lie on either side of a cut, so it loses little to the worse of them.
    between = np.maximum(interpolated, np.maximum(before, after) - _SLACK / 2)
    return np.where(fraction == 0, before, between)


def _best_run(gains: np.ndarray) -> tuple[int, int, int] | None:
    """Return the row, first and last column of the consecutive `gains` with the largest sum, if that is positive."""
    sums = gains.cumsum(1)
    sums_before = sums - gains
    best_ending_here = sums - np.minimum.accumulate(sums_before, 1)
    row, last = divmod(int(best_ending_here.argmax()), gains.shape[1])
    first = last - int(sums_before[row, last::-1].argmin())
    return (row, first, last) if best_ending_here[row, last] > 0 else None
