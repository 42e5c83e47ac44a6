"""What each benchmark asks of a ranking."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import Rows
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations import annotations
from ssl_models.video.relations.annotations import Listed
from ssl_models.video.relations.related import Relations
from ssl_models.video.relations.sources import open_relations, report_absent

_FIVR = {"DSVR": ("ND", "DS"), "CSVR": ("ND", "DS", "CS"), "ISVR": ("ND", "DS", "CS", "IS")}
_CC_WEB_RELEVANT = {"E", "S", "L", "M", "V"}
_NONE = np.zeros(0, np.int64)


class Question(NamedTuple):
    """One average precision of one query."""

    names: tuple[str, ...]
    """The means that it counts towards."""
    relevant: Rows
    left_out: Rows = _NONE
    """Of the ranking."""
    only: Rows | None = None
    """Rank just these."""
    fixed_total: int | None = None
    """Unset: the relevant videos that can be used."""
    by_trapezoids: bool = False


@dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str
    videos: Videos
    queries: Rows
    database: Rows
    """Rising, so that a stable sort breaks ties by id."""
    ask: Callable[[int], Iterator[Question]]
    absent: int = 0
    is_benchmark: bool = False


def of_relations(videos: Videos, relations: Relations, database: Rows, name: str = "retrieval") -> Protocol:
    def ask(query: int) -> Iterator[Question]:
        yield Question(("mAP",), relations.related(query), np.array([query]))

    queries = relations.queries()
    return Protocol(name=name, videos=videos, queries=queries, database=database, ask=ask, absent=len(relations.absent))


def open_protocol(pairs: str, videos: Videos, flag: str, dataset: str | None = None) -> Protocol:
    """`pairs` is as `choose_pairs` gives it. A benchmark is known by its annotation's layout."""
    if Path(pairs).suffix.lower() not in annotations.SUFFIXES:
        if dataset is not None:
            raise UserError(f"--dataset {dataset} needs that benchmark's .pickle file as {flag}.")
        database = np.arange(len(videos)) if pairs == "copies" else videos.without_copies()
        return of_relations(videos, open_relations(pairs, videos, flag), database)
    with annotations.following_layout(pairs):
        return of_annotation(annotations.read_annotation(Path(pairs)), videos, dataset)


def of_annotation(annotation: Mapping[str, Any], videos: Videos, dataset: str | None) -> Protocol:
    listed = Listed(videos)
    telling = {"vid2index": "cc_web_video", "video_pairs": "vcdb", "5k": "fivr_5k", "200k": "fivr_200k"}
    found = [name for key, name in telling.items() if key in annotation] or ["evve"]
    if dataset is None and len(found) > 1:
        # Features of more videos than the small version has can only be meant for the large one.
        small = {*annotation["5k"]["queries"], *annotation["5k"]["database"]}
        dataset = "fivr_200k" if len(videos.without_copies()) > len(small) else "fivr_5k"
    if (dataset := dataset or found[0]) not in found:
        raise UserError(f"--dataset is {dataset}, and that annotation is for {' or '.join(found)}.")
    if dataset == "vcdb":
        relations = annotations.vcdb_relations(annotation, listed)
        protocol = of_relations(videos, relations, listed.many(annotation["index"]), dataset)
    else:
        read = _cc_web_video if dataset == "cc_web_video" else _evve if dataset == "evve" else _fivr
        questions, database = read(annotation, listed, dataset)
        queries = np.array(sorted(questions), np.int64)
        protocol = Protocol(
            name=dataset, videos=videos, queries=queries, database=database, ask=lambda x: iter(questions[x])
        )
    report_absent(listed.absent, videos)
    if not len(protocol.queries) or not len(protocol.database):
        raise UserError(f"{videos.location} has none of {dataset}'s queries, or none of its database.")
    return replace(protocol, absent=len(listed.absent), is_benchmark=True)


def _fivr(annotation: Mapping[str, Any], listed: Listed, dataset: str) -> tuple[dict[int, list[Question]], Rows]:
    version, questions = annotation[dataset.removeprefix("fivr_")], {}
    known = {*version["queries"], *version["database"]}
    for name in version["queries"]:
        if (query := listed.one(name)) is not None:
            labels = annotation["annotation"].get(name, {})
            relevant = (
                {x for label in counted for x in labels.get(label, ())} & known - {name} for counted in _FIVR.values()
            )
            questions[query] = [
                Question((f"{task}_mAP",), listed.many(own), np.array([query]))
                for task, own in zip(_FIVR, relevant, strict=True)
            ]
    return questions, listed.many(version["database"])


def _cc_web_video(annotation: Mapping[str, Any], listed: Listed, _: str) -> tuple[dict[int, list[Question]], Rows]:
    name_of, questions = {int(number): name for name, number in annotation["vid2index"].items()}, {}

    def find(numbers: Any) -> Rows:
        return listed.many(name_of[number] for number in numbers if number in name_of)

    for name, truth, excluded in zip(*(annotation[x] for x in ("queries", "ground_truth", "excluded")), strict=True):
        if (query := listed.one(name)) is not None:
            relevant = {int(number) for number, letter in truth.items() if letter in _CC_WEB_RELEVANT}
            questions[query] = [
                Question((f"cc_web{clean}{star}_mAP",), find(relevant - gone), find(gone), only, len(relevant - gone))
                for clean, gone in (("", set()), ("_clean", set(map(int, excluded))))
                for star, only in (("", find(map(int, truth))), ("*", None))
            ]
    return questions, listed.many(annotation["vid2index"])


def _evve(annotation: Mapping[str, Any], listed: Listed, _: str) -> tuple[dict[int, list[Question]], Rows]:
    database, questions = listed.many(annotation["database"]), dict[int, list[Question]]()
    for event, (queries, positives, ignored) in sorted(annotation["annotation"].items()):
        relevant = np.intersect1d(listed.many(positives), database)
        question = Question(("mAP", f"{event}_mAP"), relevant, listed.many(ignored), by_trapezoids=True)
        for query in listed.many(queries).tolist():
            questions.setdefault(query, []).append(question)
    return questions, database
