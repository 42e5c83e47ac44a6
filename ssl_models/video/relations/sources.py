"""What `--pairs` may name: copies, folders, VCDB's annotation, or a CSV file of pairs or of groups."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import Row, Table, plain_name, read_table
from ssl_models.video.features.videos import Names, Videos
from ssl_models.video.relations import annotations
from ssl_models.video.relations.related import Relations, by_copies, by_folders, grouped

log = logging.getLogger(__name__)

_REMEDY = (
    "Put related videos into a folder for each group, list them in a CSV file, or extract with --copies 2, which needs "
    "no labels."
)
_GROUP_NAMES = ("group", "group id", "cluster", "event", "scene", "label", "class", "category")
_VERDICT_NAMES = ("label", "related", "relevant", "relevance", "duplicate", "is duplicate", "match", "same")
_VERDICTS = {**dict.fromkeys(("true", "yes", "y"), True), **dict.fromkeys(("false", "no", "n"), False)}
_FORM = "Each row names two related videos, or a video and its group."


def choose_pairs(location: str | None, videos: Videos) -> str:
    """The word copies or folders, or a file's absolute path."""
    if location is None:
        return "copies" if len(videos.without_copies()) < len(videos) else "folders"
    is_word = location.lower() in ("copies", "folders")
    return location.lower() if is_word else str(Path(location).expanduser().absolute())


def open_relations(pairs: str, videos: Videos, flag: str = "--pairs") -> Relations:
    """`pairs` is as `choose_pairs` gives it."""
    if pairs in ("copies", "folders"):
        relations = by_copies(videos) if pairs == "copies" else by_folders(videos)
    elif (file := Path(pairs)).suffix.lower() in annotations.SUFFIXES:
        if "video_pairs" not in (annotation := annotations.read_annotation(file)):
            raise UserError(
                f"{flag} {file} lists no pairs to train on; of the benchmarks' annotations, only VCDB's does. "
                "Give the others as --eval-pairs, or to evaluate_retrieval.py."
            )
        with annotations.following_layout(file):
            relations = annotations.vcdb_relations(annotation, annotations.Listed(videos))
    else:
        relations = read_relations(file, videos, flag)
    report_absent(relations.absent, videos)
    if not relations.groups:
        raise UserError(f"By {flag} {pairs}, no two videos of {videos.location} are related. {_REMEDY}")
    return relations


def report_absent(names: frozenset[str] | set[str], videos: Videos) -> None:
    if names:
        log.warning(f"{len(names):,} listed video(s) have no features in {videos.location}, such as {min(names)}.")


def read_relations(file: Path, videos: Videos, flag: str) -> Relations:
    originals = videos.without_copies()
    names = Names([videos.ids[index] for index in originals])
    headings = (*_GROUP_NAMES, *_VERDICT_NAMES, "query", "video")
    if (table := read_table(file, flag, cache(lambda cell: bool(names.candidates(cell))), headings)) is None:
        raise UserError(f"{flag} {file} names none of the videos, such as {videos.ids[0]}. {_FORM}")
    table, counts = replace(table, rows=[row for row in table.rows if sum(map(bool, row)) > 1]), table.known
    # Groups may be numbered, and so may videos.
    columns = [
        at
        for at, count in counts.items()
        if 2 * count >= max(counts.values()) and table.heading(at) not in _GROUP_NAMES
    ]
    if not 0 < len(columns) <= 2:
        raise UserError(f"{flag} {file} has {len(columns)} columns of videos. {_FORM}")
    absent: set[str] = set()

    def find(name: str) -> int | None:
        if (found := names.find(name) if name else None) is None and name:
            absent.add(name)
        return None if found is None else int(originals[found])

    if len(columns) == 1:
        column = _group_column(file, table, columns[0])
        cells = [(find(row[columns[0]]), row[column]) for row in table.rows if row[column]]
        labels = [(video, _label(cell)) for video, cell in cells if video is not None]
        if alone := [label for label, count in Counter(label for _, label in labels).items() if count == 1]:
            log.warning(
                f"{len(alone):,} group(s) of {file} have only one video, such as {alone[0]!r}. Check the spelling."
            )
        return Relations(grouped(labels), absent=frozenset(absent))
    asking = [at for at in columns if re.fullmatch(r"[^./]*query[^./]*", table.heading(at))]
    columns.sort(key=lambda at: (at not in asking, at))
    pairs = ([find(row[at]) for at in columns] for row in _related_rows(file, table, columns))
    whole = sorted({(a, b) for a, b in pairs if a is not None and b is not None and a != b})
    return Relations(whole, are_pairs=True, first_asks=bool(asking), absent=frozenset(absent))


def _label(cell: str) -> str:
    return plain_name(unicodedata.normalize("NFKC", cell).rstrip("."))


def _verdict(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _VERDICTS.get(_label(cell))


def _group_column(file: Path, table: Table, videos: int) -> int:
    if (named := table.column(_GROUP_NAMES, videos)) is not None:
        return named
    if len(others := table.filled([videos])) != 1:
        raise UserError(f"{file} does not say which column holds the groups. Name it 'group' in a header.")
    return others[0]


def _related_rows(file: Path, table: Table, videos: Sequence[int]) -> Sequence[Row]:
    """A further column may say that a pair is not related."""
    body = table.rows
    for at in table.filled(videos):
        verdicts = [_verdict(row[at]) for row in body]
        if table.heading(at) in _VERDICT_NAMES and None not in verdicts:
            return [row for row, verdict in zip(body, verdicts, strict=True) if verdict]
        if table.heading(at) in _VERDICT_NAMES or (False in verdicts and None not in verdicts):
            odd = f" One row reads {','.join(body[verdicts.index(None)])!r}." if None in verdicts else ""
            raise UserError(
                f"Column {at + 1} of {file} may say which pairs are related. If it does, name it 'related' and fill it "
                f"with 1 or 0. If not, remove it.{odd}"
            )
    return body
