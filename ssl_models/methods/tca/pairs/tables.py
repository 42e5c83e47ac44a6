"""A CSV file of related videos: two videos on each row, or a video and its group."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from ssl_models.data.csv_files import Row, plain_name, read_under_each_separator
from ssl_models.errors import UserError
from ssl_models.methods.tca.features.names import Names
from ssl_models.methods.tca.features.videos import Videos
from ssl_models.methods.tca.pairs.relations import Relations, grouped

log = logging.getLogger(__name__)

_GROUP_NAMES = ("group", "group id", "cluster", "event", "scene", "label", "class", "category")
_VERDICT_NAMES = ("label", "related", "relevant", "relevance", "duplicate", "is duplicate", "match", "same")
_VERDICTS = {**dict.fromkeys(("true", "yes", "y"), True), **dict.fromkeys(("false", "no", "n"), False)}
_FORM = "Each row names two related videos, or a video and its group."
_SAMPLED_ROWS = 2000


def read_relations(file: Path, videos: Videos, flag: str) -> Relations:
    originals = videos.without_copies()
    names = Names([videos.ids[index] for index in originals])
    is_video = cache(lambda cell: bool(cell and names.candidates(cell)))
    rows = max(
        read_under_each_separator(file, flag), key=lambda table: _video_columns(table, is_video).total(), default=[]
    )
    counts = _video_columns(rows, is_video)
    if not counts:
        raise UserError(f"{flag} {file} names none of the videos, such as {videos.ids[0]}. {_FORM}")
    first = next(at for at, row in enumerate(rows) if any(map(is_video, row)))
    above = [row for row in rows[:first] if sum(map(bool, row)) > 1]
    header = next((list(map(plain_name, row)) for row in reversed(above) if _is_header(row)), [])
    body = [row + [""] * (max(counts) + 1 + len(header) - len(row)) for row in rows[first:] if sum(map(bool, row)) > 1]
    # Groups may be numbered, and so may videos.
    columns = [
        at
        for at, count in counts.items()
        if 2 * count >= max(counts.values()) and _name(header, at) not in _GROUP_NAMES
    ]
    if not 0 < len(columns) <= 2:
        raise UserError(f"{flag} {file} has {len(columns)} columns of videos. {_FORM}")
    absent: set[str] = set()

    def find(name: str) -> int | None:
        if (found := names.find(name) if name else None) is None and name:
            absent.add(name)
        return None if found is None else int(originals[found])

    if len(columns) == 1:
        column = _group_column(file, header, body, columns[0])
        cells = [(find(row[columns[0]]), row[column]) for row in body if column < len(row) and row[column]]
        labels = [(video, _label(cell)) for video, cell in cells if video is not None]
        if alone := [label for label, count in Counter(label for _, label in labels).items() if count == 1]:
            log.warning(
                f"{len(alone):,} group(s) of {file} have only one video, such as {alone[0]!r}. Check the spelling."
            )
        return Relations(grouped(labels), absent=frozenset(absent))
    columns.sort(key=lambda at: ("query" not in _name(header, at), at))
    pairs = ([find(row[at]) for at in columns] for row in _related_rows(file, header, body, columns))
    whole = sorted({(a, b) for a, b in pairs if a is not None and b is not None and a != b})
    return Relations(whole, are_pairs=True, first_asks="query" in _name(header, columns[0]), absent=frozenset(absent))


def _video_columns(rows: Sequence[Row], is_video: Callable[[str], bool]) -> Counter[int]:
    sample = (row for row in rows[:: len(rows) // _SAMPLED_ROWS + 1] if len(row) > 1)
    return Counter(at for row in sample for at, cell in enumerate(row) if is_video(cell))


def _is_header(row: Row) -> bool:
    """And not a first row whose videos are absent."""
    return not any("." in cell or "/" in cell for cell in row)


def _label(cell: str) -> str:
    return plain_name(unicodedata.normalize("NFKC", cell).rstrip("."))


def _verdict(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _VERDICTS.get(_label(cell))


def _name(header: Row, column: int) -> str:
    return header[column] if column < len(header) else ""


def _group_column(file: Path, header: Row, body: Sequence[Row], videos: int) -> int:
    if named := [header.index(name) for name in _GROUP_NAMES if name in header]:
        return named[0]
    others = {at for row in body for at, cell in enumerate(row) if cell and at != videos}
    if len(others) != 1:
        raise UserError(f"{file} does not say which column holds the groups. Name it 'group' in a header.")
    return others.pop()


def _related_rows(file: Path, header: Row, body: Sequence[Row], videos: Sequence[int]) -> Sequence[Row]:
    """A further column may say that a pair is not related."""
    for at in sorted({at for row in body for at, cell in enumerate(row) if cell and at not in videos}):
        verdicts = [_verdict(row[at]) if at < len(row) else None for row in body]
        if _name(header, at) in _VERDICT_NAMES and None not in verdicts:
            return [row for row, verdict in zip(body, verdicts, strict=True) if verdict]
        if _name(header, at) in _VERDICT_NAMES or (False in verdicts and None not in verdicts):
            odd = f" One row reads {','.join(body[verdicts.index(None)])!r}." if None in verdicts else ""
            raise UserError(
                f"Column {at + 1} of {file} may say which pairs are related. If it does, name it 'related' and fill it "
                f"with 1 or 0. If not, remove it.{odd}"
            )
    return body
