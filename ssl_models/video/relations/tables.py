"""Related videos from a user's CSV file, whose rows each name two videos, or a video and its group."""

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
from ssl_models.video.features.names import Names
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations.related import Relations, group_by_label

log = logging.getLogger(__name__)

_GROUP_HEADINGS = ("group", "group id", "cluster", "event", "scene", "label", "class", "category")
_VERDICT_HEADINGS = ("label", "related", "relevant", "relevance", "duplicate", "is duplicate", "match", "same")
"""The headings of a column that says whether a pair is related."""
_VERDICT_WORDS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
_QUERY_HEADING = re.compile(r"[^./]*query[^./]*")
_EXPECTED_FORM = "Each row names two related videos, or a video and its group."


class _CellLookup:
    """Finds the video that a cell names, and collects in `absent` the names that fit none."""

    def __init__(self, videos: Videos) -> None:
        self._originals = videos.without_copies()
        self._names = Names([videos.ids[index] for index in self._originals])
        self.absent: set[str] = set()

    def is_video(self, cell: str) -> bool:
        return bool(self._names.candidates(cell))

    def find(self, cell: str) -> int | None:
        if not cell:
            return None
        position = self._names.find(cell)
        if position is None:
            self.absent.add(cell)
            return None
        return int(self._originals[position])


def read_relations(file: Path, videos: Videos, flag: str) -> Relations:
    """Read a table of pairs or of groups. Its columns of videos are known by their cells, so it needs no header."""
    lookup = _CellLookup(videos)
    headings = (*_GROUP_HEADINGS, *_VERDICT_HEADINGS, "query", "video")
    table = read_table(file, flag, cache(lookup.is_video), headings)
    if table is None:
        raise UserError(f"{flag} {file} names none of the videos, such as {videos.ids[0]}. {_EXPECTED_FORM}")
    videos_in_column = table.known
    table = replace(table, rows=[row for row in table.rows if sum(map(bool, row)) > 1])
    # Groups may be numbered, and so may videos. So a column of groups can seem to name videos.
    video_columns = [
        column
        for column, count in videos_in_column.items()
        if 2 * count >= max(videos_in_column.values()) and table.heading(column) not in _GROUP_HEADINGS
    ]
    if len(video_columns) == 1:
        return _read_groups(file, table, video_columns[0], lookup)
    if len(video_columns) == 2:
        return _read_pairs(file, table, video_columns, lookup)
    raise UserError(f"{flag} {file} has {len(video_columns)} columns of videos. {_EXPECTED_FORM}")


def _read_groups(file: Path, table: Table, video_column: int, lookup: _CellLookup) -> Relations:
    group_column = _group_column(file, table, video_column)
    labels = []
    for row in table.rows:
        video = lookup.find(row[video_column]) if row[group_column] else None
        if video is not None:
            labels.append((video, _normalize(row[group_column])))
    group_sizes = Counter(label for _, label in labels)
    singles = [label for label, size in group_sizes.items() if size == 1]
    if singles:
        log.warning(
            f"{len(singles):,} group(s) of {file} have only one video, such as {singles[0]!r}. Check the spelling."
        )
    return Relations(group_by_label(labels), absent=frozenset(lookup.absent))


def _group_column(file: Path, table: Table, video_column: int) -> int:
    """Return the column whose heading says that it holds the groups, or else the only other one."""
    named = table.column(_GROUP_HEADINGS, video_column)
    if named is not None:
        return named
    others = table.filled([video_column])
    if len(others) != 1:
        raise UserError(f"{file} does not say which column holds the groups. Name it 'group' in a header.")
    return others[0]


def _read_pairs(file: Path, table: Table, video_columns: Sequence[int], lookup: _CellLookup) -> Relations:
    query_columns = [column for column in video_columns if _QUERY_HEADING.fullmatch(table.heading(column))]
    queries_first = sorted(video_columns, key=lambda column: (column not in query_columns, column))
    pairs = set()
    for row in _related_rows(file, table, queries_first):
        first, second = [lookup.find(row[column]) for column in queries_first]
        if first is not None and second is not None and first != second:
            pairs.add((first, second))
    return Relations(
        sorted(pairs), are_pairs=True, only_first_is_query=bool(query_columns), absent=frozenset(lookup.absent)
    )


def _related_rows(file: Path, table: Table, video_columns: Sequence[int]) -> Sequence[Row]:
    """Return the rows, without those of which a further column says that the pair is not related."""
    for column in table.filled(video_columns):
        verdicts = [_verdict(row[column]) for row in table.rows]
        has_verdict_heading = table.heading(column) in _VERDICT_HEADINGS
        has_only_verdicts = None not in verdicts
        if has_verdict_heading and has_only_verdicts:
            return [row for row, is_related in zip(table.rows, verdicts, strict=True) if is_related]
        if has_verdict_heading or (has_only_verdicts and False in verdicts):
            example = "" if has_only_verdicts else f" One row reads {','.join(table.rows[verdicts.index(None)])!r}."
            raise UserError(
                f"Column {column + 1} of {file} may say which pairs are related. If it does, name it 'related' and "
                f"fill it with 1 or 0. If not, remove it.{example}"
            )
    return table.rows


def _verdict(cell: str) -> bool | None:
    """Return whether a cell says yes or no, or None if it says neither."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _VERDICT_WORDS.get(_normalize(cell))


def _normalize(cell: str) -> str:
    return plain_name(unicodedata.normalize("NFKC", cell).rstrip("."))
