"""Hits and duplicates as text, and as the parts of a page: matched frames side by side, and timelines of the spans."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from PIL import Image
from torchvision.transforms.functional import to_pil_image

from ssl_models.evaluation.duplicates.groups import MOST_GROUPS_SHOWN, MOST_ITEMS_SHOWN, Group, group_heading
from ssl_models.evaluation.page import Html, element, figure, row, timeline
from ssl_models.video.extraction.decoding import frames_at
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.search.alignment import Span
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.hits import Answer

_MOST_SPANS_SHOWN = 6


def clock(span: tuple[float, float]) -> str:
    return "-".join(str(timedelta(seconds=round(time))).removeprefix("0:") for time in span)


def in_words(name: str, answer: Answer, threshold: float) -> str:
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


def _side(collection: Collection, name: str) -> tuple[str, Path | None, float]:
    """Return a stored video's name, file and length."""
    index = collection.videos.names.exactly(name)
    assert index is not None
    return name, collection.unchanged_file(index), float(collection.videos.times(index)[-1]) + 0.5


def _pictures(file: Path | None, spans: Sequence[tuple[float, float]]) -> Sequence[Image.Image | None]:
    if file is not None:
        with suppress(BrokenVideo):
            return list(map(to_pil_image, frames_at(str(file.absolute()), [sum(span) / 2 for span in spans])))
    return [None] * len(spans)


def _pair(sides: Sequence[tuple[str, Path | None, float]], spans: Sequence[Span]) -> Iterator[Html]:
    """`sides` are the name, file and length of the query and of the stored video."""
    pictures = []
    for (name, file, length), own in zip(
        sides, ([x.query_span for x in spans], [x.video_span for x in spans]), strict=True
    ):
        yield timeline(f"{name}, {clock((0, length))}", length, own)
        pictures.append(_pictures(file, own[:_MOST_SPANS_SHOWN]))
    captions = (
        f"{at}. {clock(x.query_span)} and {clock(x.video_span)}, score {x.score:.2f}" for at, x in enumerate(spans, 1)
    )
    yield row(figure(both, caption) for *both, caption in zip(*pictures, captions, strict=False))


def show_answer(
    collection: Collection, title: str, file: Path | None, answer: Answer, threshold: float
) -> Iterator[Html]:
    """`title` and `file` are the query's."""
    yield element("h2", title)
    yield element("p", in_words(title, answer, threshold))
    for hit in answer.hits:
        if hit.match:
            yield element("h3", f"{hit.video}, score {hit.score:.2f}")
            yield from _pair([(title, file, answer.seconds), _side(collection, hit.video)], hit.spans)


def show_video_groups(collection: Collection, groups: Sequence[Group], spans: Mapping[str, Span]) -> Iterator[Html]:
    """`spans` gives each copy's stretch, and where that lies in the video to keep."""
    for number, group in enumerate(groups[:MOST_GROUPS_SHOWN], 1):
        yield group_heading(number, group)
        for name in group.items[1:MOST_ITEMS_SHOWN]:
            yield element("h3", name)
            yield from _pair([_side(collection, name), _side(collection, group.keep)], [spans[name]])
