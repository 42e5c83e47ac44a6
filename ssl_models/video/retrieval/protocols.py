"""What each benchmark asks of a ranking: its queries, its database, and which videos are relevant."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.stores import Rows
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations import annotations
from ssl_models.video.relations.annotations import IdLookup
from ssl_models.video.relations.related import Relations
from ssl_models.video.relations.sources import open_relations, report_absent

_DATASET_BY_KEY = {"vid2index": "cc_web_video", "video_pairs": "vcdb", "5k": "fivr_5k", "200k": "fivr_200k"}
"""A key that only this benchmark's annotation has. One without any of them is taken for EVVE's."""
_FIVR_RELEVANT_LABELS = {"DSVR": ("ND", "DS"), "CSVR": ("ND", "DS", "CS"), "ISVR": ("ND", "DS", "CS", "IS")}
_CC_WEB_RELEVANT_LABELS = {"E", "S", "L", "M", "V"}
_NO_VIDEOS = np.zeros(0, np.int64)


class Question(NamedTuple):
    """How one average precision of one query is computed. A benchmark may ask several of each query."""

    names: tuple[str, ...]
    """The means that it counts towards."""
    relevant: Rows
    left_out: Rows = _NO_VIDEOS
    """The videos that are taken out of the ranking."""
    only: Rows | None = None
    """If set, just these videos are ranked."""
    fixed_total: int | None = None
    """What the sum of precisions is divided by. Unset: the number of relevant videos that can be used."""
    by_trapezoids: bool = False
    """Integrate the precision-recall curve by trapezoids, as EVVE does, and not by steps."""


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """A retrieval task over some videos."""

    name: str
    videos: Videos
    queries: Rows
    database: Rows
    """The videos to rank. They rise, so that a stable sort breaks ties by id."""
    ask: Callable[[int], Iterator[Question]]
    """Yields the questions of a query."""
    absent: int = 0
    """How many listed videos have no features."""
    is_benchmark: bool = False


_Questions = dict[int, list[Question]]
"""The questions of each query."""


def open_protocol(pairs: str, videos: Videos, flag: str, dataset: str | None = None) -> Protocol:
    """Return the task that `pairs` describes, which is as `choose_pairs` gives it.

    Without `dataset`, a benchmark is known by its annotation's layout. `flag` is the one that an error names.
    """
    if Path(pairs).suffix.lower() in annotations.SUFFIXES:
        with annotations.explaining_layout_errors(pairs):
            return _of_annotation(annotations.read_annotation(Path(pairs)), videos, dataset)
    if dataset is not None:
        raise UserError(f"--dataset {dataset} needs that benchmark's .pickle file as {flag}.")
    database = np.arange(len(videos)) if pairs == "copies" else videos.without_copies()
    return of_relations(videos, open_relations(pairs, videos, flag), database)


def of_relations(videos: Videos, relations: Relations, database: Rows, name: str = "retrieval") -> Protocol:
    """Return the task in which each query must find its related videos among the others of `database`."""

    def ask(query: int) -> Iterator[Question]:
        yield Question(("mAP",), relations.related(query), left_out=np.array([query]))

    queries = relations.queries()
    return Protocol(name=name, videos=videos, queries=queries, database=database, ask=ask, absent=len(relations.absent))


def _of_annotation(annotation: Mapping[str, Any], videos: Videos, dataset: str | None) -> Protocol:
    lookup = IdLookup(videos)
    dataset = _choose_dataset(annotation, videos, dataset)
    if dataset == "vcdb":
        relations = annotations.vcdb_relations(annotation, lookup)
        protocol = of_relations(videos, relations, lookup.find_all(annotation["index"]), dataset)
    else:
        if dataset == "cc_web_video":
            questions, database = _read_cc_web_video(annotation, lookup)
        elif dataset == "evve":
            questions, database = _read_evve(annotation, lookup)
        else:
            questions, database = _read_fivr(annotation, lookup, dataset.removeprefix("fivr_"))
        queries = np.array(sorted(questions), np.int64)
        protocol = Protocol(
            name=dataset, videos=videos, queries=queries, database=database, ask=lambda query: iter(questions[query])
        )
    report_absent(lookup.absent, videos)
    if not len(protocol.queries) or not len(protocol.database):
        raise UserError(f"{videos.location} has none of {dataset}'s queries, or none of its database.")
    return replace(protocol, absent=len(lookup.absent), is_benchmark=True)


def _choose_dataset(annotation: Mapping[str, Any], videos: Videos, dataset: str | None) -> str:
    """Return `dataset` if the annotation has it or, if it is unset, the one that the annotation is for."""
    available = [name for key, name in _DATASET_BY_KEY.items() if key in annotation] or ["evve"]
    if dataset is None and len(available) > 1:
        # Features of more videos than FIVR's small version has can only be meant for the large one.
        small_version = {*annotation["5k"]["queries"], *annotation["5k"]["database"]}
        dataset = "fivr_200k" if len(videos.without_copies()) > len(small_version) else "fivr_5k"
    dataset = dataset or available[0]
    if dataset not in available:
        raise UserError(f"--dataset is {dataset}, and that annotation is for {' or '.join(available)}.")
    return dataset


def _read_fivr(annotation: Mapping[str, Any], lookup: IdLookup, version: str) -> tuple[_Questions, Rows]:
    """Return the questions and the database of FIVR's "5k" or "200k". Each query has one for each of three tasks."""
    split = annotation[version]
    in_version = {*split["queries"], *split["database"]}
    questions: _Questions = {}
    for name in split["queries"]:
        query = lookup.find(name)
        if query is None:
            continue
        videos_by_label = annotation["annotation"].get(name, {})
        questions[query] = []
        for task, labels in _FIVR_RELEVANT_LABELS.items():
            labelled = {video for label in labels for video in videos_by_label.get(label, ())}
            relevant = lookup.find_all((labelled & in_version) - {name})
            questions[query].append(Question((f"{task}_mAP",), relevant, left_out=np.array([query])))
    return questions, lookup.find_all(split["database"])


def _read_cc_web_video(annotation: Mapping[str, Any], lookup: IdLookup) -> tuple[_Questions, Rows]:
    """Return the questions and the database of CC_WEB_VIDEO.

    Each query has four: with the original and the cleaned labels, among its labelled videos and (*) among all.
    """
    name_of = {int(number): name for name, number in annotation["vid2index"].items()}

    def find_numbered(numbers: Iterable[int]) -> Rows:
        return lookup.find_all(name_of[number] for number in numbers if number in name_of)

    questions: _Questions = {}
    columns = annotation["queries"], annotation["ground_truth"], annotation["excluded"]
    for name, labels, excluded in zip(*columns, strict=True):
        query = lookup.find(name)
        if query is None:
            continue
        relevant = {int(number) for number, label in labels.items() if label in _CC_WEB_RELEVANT_LABELS}
        labelled = find_numbered(map(int, labels))
        questions[query] = [
            Question(
                names=(f"cc_web{clean}{star}_mAP",),
                relevant=find_numbered(relevant - removed),
                left_out=find_numbered(removed),
                only=only,
                fixed_total=len(relevant - removed),
            )
            for clean, removed in (("", set()), ("_clean", set(map(int, excluded))))
            for star, only in (("", labelled), ("*", None))
        ]
    return questions, lookup.find_all(annotation["vid2index"])


def _read_evve(annotation: Mapping[str, Any], lookup: IdLookup) -> tuple[_Questions, Rows]:
    """Return the questions and the database of EVVE. A query counts towards the overall mean and its event's."""
    database = lookup.find_all(annotation["database"])
    questions: _Questions = {}
    for event, (queries, positives, ignored) in sorted(annotation["annotation"].items()):
        relevant = np.intersect1d(lookup.find_all(positives), database)
        question = Question(("mAP", f"{event}_mAP"), relevant, left_out=lookup.find_all(ignored), by_trapezoids=True)
        for query in lookup.find_all(queries).tolist():
            questions.setdefault(query, []).append(question)
    return questions, database
