"""Hits and duplicates as text, and as the parts of a page: matched frames side by side, and timelines of the spans."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from ssl_models.evaluation.duplicates import MOST_GROUPS_SHOWN, MOST_ITEMS_SHOWN, Group, group_heading
from ssl_models.evaluation.page import Html, element, figure, row, timeline
from ssl_models.methods.tca.copies.alignment import Span
from ssl_models.methods.tca.copies.collection import Collection
from ssl_models.methods.tca.copies.scores import compare
from ssl_models.methods.tca.copies.search import Answer, spans_of
from ssl_models.methods.tca.extraction.decoding import frames_at
from ssl_models.methods.tca.features.videos import BrokenVideo

_MOST_SPANS_SHOWN = 6


def clock(span: tuple[float, float]) -> str:
    return "-".join(str(timedelta(seconds=round(time))).removeprefix("0:") for time in span)


def in_words(name: str, answer: Answer, threshold: float) -> str:
    if matches := [hit.video for hit in answer.hits if hit.match]:
        return f"{name}: {len(matches)} match{'es' * (len(matches) > 1)}: {', '.join(matches)}."
    if not answer.hits:
        return f"{name}: no match, as the store has no other video."
    if answer.is_blank:
        return f"{name}: no match. It shows only blank frames, title cards, or what many videos have."
    return f"{name}: no match. No video shares a stretch that scores above {threshold:.2f}."


def _file(collection: Collection, name: str) -> Path | None:
    return collection.record.file_of(name) if collection.record else None


def _length(collection: Collection, index: int) -> float:
    return float(collection.videos.times(index)[-1]) + 0.5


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


def show_answer(collection: Collection, name: str, own: int | None, answer: Answer, threshold: float) -> Iterator[Html]:
    """`own` is the query's index, if it is a stored video."""
    yield element("h2", name)
    yield element("p", in_words(name, answer, threshold))
    asked = (
        name,
        Path(name).expanduser() if own is None else _file(collection, collection.videos.ids[own]),
        answer.seconds,
    )
    for hit in (hit for hit in answer.hits if hit.match):
        length = _length(collection, collection.videos.ids.index(hit.video))
        yield element("h3", f"{hit.video}, score {hit.score:.2f}")
        yield from _pair([asked, (hit.video, _file(collection, hit.video), length)], hit.spans)


def show_video_groups(collection: Collection, groups: Sequence[Group], threshold: float) -> Iterator[Html]:
    places = {name: index for index, name in enumerate(collection.videos.ids)}
    for number, group in enumerate(groups[:MOST_GROUPS_SHOWN], 1):
        yield group_heading(number, group)
        for name in group.items[1:MOST_ITEMS_SHOWN]:
            query, kept = collection.as_query(places[name]), places[group.keep]
            videos = np.setdiff1d(np.union1d(collection.shortlist(query, 32), [kept]), [places[name]])
            spans = spans_of(
                collection, compare(collection, query, videos), int(videos.searchsorted(kept)), threshold / 2
            )
            sides = [(x, _file(collection, x), _length(collection, places[x])) for x in (name, group.keep)]
            yield element("h3", name)
            yield from _pair(sides, sorted(spans))
