"""The stretches of a query and a stored video that show the same, in seconds on both sides."""

from typing import NamedTuple

import numpy as np

from ssl_models.video.search.queries import Query, edges_of

_SPEEDS = np.array([1, 0.8, 1.25, 0.67, 1.5, 0.5, 2])
_SHIFTS = np.array([0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75])
_SEEDS, MOST_SPANS = 8, 32
_OTHER_SPEED = 0.03
"""What each frame of a line at another speed than 1 must gain over it."""
_SLACK = 0.2
"""How far a frame on a line may score below that frame's best, anywhere in the stored video."""
_REPEAT_SLACK = 0.05
_SHORTEST = 0.9
"""Seconds, for any span but the best."""
_GRACE = 0.75
"""Seconds by which a line may pass the stored video's known ends."""
_LARGEST_GAP = 2.5
"""Seconds between the two parts of a span that a border has cut."""


class Span(NamedTuple):
    query_span: tuple[float, float]
    video_span: tuple[float, float]
    score: float


class _Line(NamedTuple):
    """The query's frames `first` to `last` are shown at `speed` * their time + `offset`."""

    worth: float
    first: int
    last: int
    speed: float
    offset: float
    score: float


def find_spans(scores: np.ndarray, query: Query, times: np.ndarray, level: float, most: int = MOST_SPANS) -> list[Span]:
    """The best first. `scores` is (query frames, stored frames), and a frame counts where it exceeds `level`.

    A span is a straight stretch, at half to twice the speed. A stretch of the query is used twice only where the stored
    video shows something else in between, since a still scene matches itself everywhere.
    """
    scores, best, edges = scores.astype(np.float32), scores.max(1), edges_of(times)
    floor, spans = np.maximum(level, best - _SLACK), list[Span]()
    for _ in range(most):
        if (line := _best_line(scores, floor, query, times)) is None:
            break
        asked = query.edges[[line.first, line.last + 1]]
        shown = (line.speed * asked + line.offset).clip(edges[0], edges[-1])
        if not spans or min(np.diff(asked), np.diff(shown)) >= _SHORTEST:
            spans.append(Span(_rounded(asked), _rounded(shown), round(line.score, 6)))
        rows = slice(line.first, line.last + 1)
        scores[rows, _same_scene(scores[rows].max(0) > level, *edges.searchsorted(shown))] = -1
        floor[rows] = np.maximum(level, best[rows] - _REPEAT_SLACK)
    return spans


def joined_spans(spans: list[Span], borders: np.ndarray, level: float) -> list[Span]:
    """Join the spans that a cut of the query at one of the `borders` has parted. The best comes first."""
    joined: list[Span] = []
    for span in sorted(spans):
        is_at_border = np.abs(borders - span.query_span[0]).min() <= _LARGEST_GAP
        continued = (at for at in reversed(range(len(joined))) if _continues(joined[at], span))
        at = next(continued, None) if is_at_border else None
        if at is None:
            joined.append(span)
            continue
        earlier = joined[at]
        score = np.average([earlier.score, span.score], weights=[_seconds(earlier), _seconds(span)])
        joined[at] = Span(
            (earlier.query_span[0], span.query_span[1]),
            (earlier.video_span[0], span.video_span[1]),
            round(float(score), 6),
        )
    return sorted(joined, key=lambda span: -(span.score - level) * _seconds(span))


def _continues(earlier: Span, later: Span) -> bool:
    query_gap = later.query_span[0] - earlier.query_span[1]
    video_gap = later.video_span[0] - earlier.video_span[1]
    return max(abs(query_gap), abs(video_gap)) <= _LARGEST_GAP


def _seconds(span: Span) -> float:
    return max(span.query_span[1] - span.query_span[0], 0.01)


def _rounded(span: np.ndarray) -> tuple[float, float]:
    return round(float(span[0]), 2), round(float(span[1]), 2)


def _same_scene(is_alike: np.ndarray, start: int, stop: int) -> slice:
    """The stored frames around those between two edges, as far as they are alike."""
    others, start = np.flatnonzero(~is_alike), max(start - 1, 0)
    return slice(others[others < start].max(initial=-1) + 1, others[others >= stop].min(initial=len(is_alike)))


def _best_line(scores: np.ndarray, floor: np.ndarray, query: Query, times: np.ndarray) -> _Line | None:
    """Of the lines that pass near the best matches of a few frames."""
    columns = scores.argmax(1)
    best = scores[np.arange(len(scores)), columns]
    seeds = np.flatnonzero(best > floor)
    if not len(seeds := seeds[np.argsort(-best[seeds], kind="stable")[:_SEEDS]]):
        return None
    speeds, shifts, seeds = (x.ravel() for x in np.meshgrid(_SPEEDS, _SHIFTS, seeds, indexing="ij"))
    offsets = times[columns[seeds]] + shifts - speeds * query.times[seeds]
    moments = speeds[:, None] * query.times + offsets[:, None]
    places, rows = np.interp(moments, times, np.arange(len(times))), np.arange(len(scores))
    before = places.astype(np.intp)
    pairs = scores[rows, before], scores[rows, np.minimum(before + 1, len(times) - 1)]
    # A frame between two stored ones may lie on either side of a cut, so it loses little to the worse of them.
    nearest = np.where(places - before < 0.5, *pairs)
    blended = pairs[0] + (places - before) * (pairs[1] - pairs[0])
    values = np.where(places == before, nearest, np.maximum(blended, np.maximum(*pairs) - _SLACK / 2))
    is_inside = (moments > times[0] - _GRACE / 2) & (moments < times[-1] + 1 + _GRACE / 2)
    gains = np.where(is_inside, values - floor - _OTHER_SPEED * (speeds[:, None] != 1), -1).clip(min=-0.3)
    gains = gains * np.diff(query.edges).clip(0.25, 1)
    sums = gains.cumsum(1)
    lowest = np.minimum.accumulate(sums - gains, 1)
    line, last = divmod(int((sums - lowest).argmax()), len(scores))
    first = last - int((sums - gains)[line, last::-1].argmin())
    worth, score = float(sums[line, last] - lowest[line, last]), float(values[line, first : last + 1].mean())
    return _Line(worth, first, last, float(speeds[line]), float(offsets[line]), score) if worth > 0 else None
