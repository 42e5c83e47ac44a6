"""Search hits and duplicate videos, as sentences and as the parts of an HTML page.

On a page, two videos that share footage get a timeline each, and their matched frames side by side.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torchvision.transforms.functional import to_pil_image

from ssl_models.core.page import Figure, Html, element, figure_row, timeline
from ssl_models.evaluation.duplicates.groups import Group
from ssl_models.evaluation.duplicates.report import MOST_GROUPS_SHOWN, MOST_ITEMS_SHOWN, group_heading
from ssl_models.video.extraction.decoding import frames_at
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.search.alignment import Span
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.hits import Answer

_MOST_SPANS_SHOWN = 6
_SECONDS_AFTER_LAST_FRAME = 0.5
"""A stored video is taken to end this long after its last stored frame."""


class _ShownVideo(NamedTuple):
    """One of the two videos of a match."""

    name: str
    file: Path | None
    """None if the file is gone or has changed, so that its frames cannot be shown."""
    seconds: float


def clock(span: tuple[float, float]) -> str:
    """Return a (start, end) in seconds as text, such as 00:05-01:30. Hours appear only where there are any."""
    times = [str(timedelta(seconds=round(seconds))).removeprefix("0:") for seconds in span]
    return "-".join(times)


def in_words(name: str, answer: Answer, threshold: float) -> str:
    """Return a sentence that lists the matches of the query `name`, or says why it has none."""
    if answer.matches:
        count = "1 match" if len(answer.matches) == 1 else f"{len(answer.matches):,} matches"
        listed = [hit.video for hit in answer.hits if hit.match] or answer.matches[:1]
        more = "" if len(listed) == len(answer.matches) else ", and more that a higher --top lists"
        return f"{name}: {count}: {', '.join(listed)}{more}."
    if not answer.hits:
        return f"{name}: no match, as the store has no other video."
    if answer.is_blank:
        return f"{name}: no match. It shows only blank frames, title cards, or what many videos have."
    return f"{name}: no match. No video shares a stretch that scores above {threshold:.2f}."


def show_answer(
    collection: Collection, title: str, file: Path | None, answer: Answer, threshold: float
) -> Iterator[Html]:
    """Yield the parts of a page that show the matches of one query, whose `title` and `file` are given."""
    yield element("h2", title)
    yield element("p", in_words(title, answer, threshold))
    query = _ShownVideo(title, file, answer.seconds)
    for hit in answer.hits:
        if hit.match:
            yield element("h3", f"{hit.video}, score {hit.score:.2f}")
            yield from _show_match(query, _stored_video(collection, hit.video), hit.spans)


def show_video_groups(collection: Collection, groups: Sequence[Group], spans: Mapping[str, Span]) -> Iterator[Html]:
    """Yield the parts of a page that show each copy beside the video to keep.

    `spans` gives, by the name of each copy, its stretch and where that lies in the video to keep.
    """
    for number, group in enumerate(groups[:MOST_GROUPS_SHOWN], 1):
        yield group_heading(number, group)
        for name in group.items[1:MOST_ITEMS_SHOWN]:
            copy = _stored_video(collection, name)
            keeper = _stored_video(collection, group.keep)
            yield element("h3", name)
            yield from _show_match(copy, keeper, [spans[name]])


def _show_match(query: _ShownVideo, stored: _ShownVideo, spans: Sequence[Span]) -> Iterator[Html]:
    """Yield a timeline of each video, and then a pair of frames for each of the first spans."""
    query_spans = [span.query_span for span in spans]
    stored_spans = [span.video_span for span in spans]
    yield _timeline_of(query, query_spans)
    yield _timeline_of(stored, stored_spans)

    query_frames = _middle_frames(query.file, query_spans[:_MOST_SPANS_SHOWN])
    stored_frames = _middle_frames(stored.file, stored_spans[:_MOST_SPANS_SHOWN])
    figures = []
    for number, (span, *frames) in enumerate(zip(spans, query_frames, stored_frames, strict=False), 1):
        caption = f"{number}. {clock(span.query_span)} and {clock(span.video_span)}, score {span.score:.2f}"
        figures.append(Figure(frames, caption))
    yield figure_row(figures)


def _timeline_of(video: _ShownVideo, spans: Sequence[tuple[float, float]]) -> Html:
    return timeline(f"{video.name}, {clock((0, video.seconds))}", video.seconds, spans)


def _stored_video(collection: Collection, name: str) -> _ShownVideo:
    index = collection.videos.names.exactly(name)
    assert index is not None
    seconds = float(collection.videos.times(index)[-1]) + _SECONDS_AFTER_LAST_FRAME
    return _ShownVideo(name, collection.unchanged_file(index), seconds)


def _middle_frames(file: Path | None, spans: Sequence[tuple[float, float]]) -> Sequence[Image.Image | None]:
    """Return the frame at the middle of each span, or a None for each if the file cannot be read."""
    if file is not None:
        middles = [(start + end) / 2 for start, end in spans]
        with suppress(BrokenVideo):
            return [to_pil_image(frame) for frame in frames_at(str(file.absolute()), middles)]
    return [None] * len(spans)
