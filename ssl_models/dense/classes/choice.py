"""Which classes a set of masks has: those of a table that fits them, or else the values that they hold."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.sources.folders import read_file
from ssl_models.dense.classes.legend import MOST_CLASSES, WHITE, Legend, LegendEntry, packed
from ssl_models.dense.classes.rows import UNNUMBERED, NoTable
from ssl_models.dense.classes.tables import (
    BUILT_IN,
    CAMVID_VOID,
    IMPLIED_BY_PATH,
    ClassTable,
    FoundTables,
    is_camvid_frame,
    read_class_table,
)
from ssl_models.dense.classes.values import black_and_white, count_values, pixels_by_value, spread, stored_classes
from ssl_models.dense.labels.files import WrongLabel, read_classes, read_label

log = logging.getLogger(__name__)

NO_TABLE, FROM_LABELS = "none", "labels"
_VOID = re.compile(r"void|un-?labell?ed|unannotated|ignored?( ?(region|label|index))?")
_OF_ADE20K = re.compile(r"objectinfo\d+\.\w+$", re.IGNORECASE)
_LOOKED_AT = 32
_MOST_BYTES_LOOKED_AT = 1 << 27
_NAMES_SHOWN = 12
_NOT_LISTED = LegendEntry(0, "unlabelled")

_Sample = Sequence[tuple[bytes, str]]
"""The content and name of a few masks."""


@dataclass(frozen=True, kw_only=True)
class Declared:
    """What the user has said about the classes. None stands for nothing."""

    how: str
    """How a table is named, such as "--class-table "."""
    how_for_zero: str
    """How to say that an unlisted 0 is a background, and how to say that it is unlabelled."""
    table: str | None = None
    count: int | None = None
    first: int | None = None
    ignore: float | None = None
    ignore_is_given: bool = False


def choose_table(masks: Images, tables: FoundTables, declared: Declared) -> tuple[str, Legend] | None:
    """Return the name and the legend of the table that is declared, or that lies among the data and fits the masks.

    Where there are tables and not just one of them fits, it refuses. All processes call it.
    """
    if declared.table in (NO_TABLE, FROM_LABELS):
        return None
    if declared.table is not None:
        tables = dict([_named(declared.table, tables)])
    is_implied = not tables
    if is_implied:
        tables = _implied_tables(masks, declared)
    sample = _sample(masks) if tables else []
    two_tones = cache(partial(two_tone_legend, masks, declared))
    fitting: dict[Legend, str] = {}
    problems = []
    for name, table in sorted(tables.items()):
        if isinstance(table, NoTable):
            problems.append(f"The table of classes {name} cannot be read: {table}.")
            continue
        try:
            fitting.setdefault(_with_two_tones(table, two_tones, declared) or _fitted(table, sample, declared), name)
        except NoTable as error:
            problems.append(f"The table of classes {name} does not fit: {error}.")
    if len(fitting) > 1:
        raise UserError(
            f"Several tables of classes fit the masks. Choose with {declared.how}{' or '.join(fitting.values())}."
        )
    if fitting:
        ((legend, name),) = fitting.items()
        _refuse_unlisted_zero(name, legend, sample, declared)
        for problem in problems:
            log.info(f"{problem} {name} is used.")
        return name, legend
    # A table that is only implied gives way to a number of classes, as for all 34 of Cityscapes.
    if problems and (not is_implied or declared.count is None):
        raise UserError(f"{problems[0]} {declared.how}FILE names another table, and {declared.how}none takes none.")
    return None


def _implied_tables(masks: Images, declared: Declared) -> FoundTables:
    if not declared.ignore_is_given and declared.count in (None, CAMVID_VOID) and is_camvid(masks):
        return {"camvid": BUILT_IN["camvid"]()}
    return {name: BUILT_IN[name]() for name, path in IMPLIED_BY_PATH.items() if path.search(masks.name(0))}


def is_camvid(masks: Images) -> bool:
    """Whether they have CamVid's names, and its 11 as their highest value."""
    if not is_camvid_frame(masks.name(0)):
        return False
    return max(_values_in(_sample(masks)), default=None) == CAMVID_VOID


def _values_in(sample: _Sample) -> list[float]:
    """Empty for masks in colour."""
    with suppress(WrongLabel):
        return list(pixels_by_value(stored_classes(*file) for file in sample))
    return []


def two_tone_legend(masks: Images, declared: Declared) -> Legend | None:
    """Return the two classes of black and white masks, unless white is declared unlabelled. All processes call it."""
    if declared.count not in (None, 2) or declared.first or (declared.ignore_is_given and declared.ignore == WHITE):
        return None
    seen = _values_in(_sample(masks))
    if seen != [0] and WHITE not in seen:
        return None
    return black_and_white(count_values(masks))


def _with_two_tones(table: ClassTable, two_tones: Callable[[], Legend | None], declared: Declared) -> Legend | None:
    """The second of two classes is white where the masks are black and white, though its table counts it as 1."""
    values = [entry.value for entry in table]
    if values not in ([UNNUMBERED, UNNUMBERED], [0, 1], [0, WHITE]) or declared.ignore == 0:
        return None
    is_black_and_white = [entry.colour for entry in table] == [(0, 0, 0), (WHITE, WHITE, WHITE)]
    if table[0].colour is not None and not is_black_and_white:
        return None
    with suppress(UserError):  # The masks are in colour.
        legend = two_tones()
        if legend is not None and (legend.has_soft_edges or not is_black_and_white):
            return replace(legend, classes=(table[0]._replace(value=0), table[1]._replace(value=WHITE)))
    return None


def _refuse_unlisted_zero(name: str, legend: Legend, sample: _Sample, declared: Declared) -> None:
    """Some data sets leave their background out of the table, and others their unlabelled pixels, as ADE20K does."""
    is_settled = declared.first is not None or declared.ignore == 0 or _OF_ADE20K.search(name)
    if _NOT_LISTED in legend.ignored and not is_settled and not legend.by_colour and 0 in _values_in(sample):
        raise UserError(f"The masks hold 0, which the table of classes {name} does not list. {declared.how_for_zero}")


def _named(name: str, tables: FoundTables) -> tuple[str, ClassTable | NoTable]:
    if found := [path for path in sorted(tables) if f"/{path}".casefold().endswith(f"/{name}".casefold())]:
        return (name if name in tables else found[0]), tables[name if name in tables else found[0]]
    if name.lower() in BUILT_IN:
        return name.lower(), BUILT_IN[name.lower()]()
    file = Path(name).expanduser().absolute()
    try:
        return str(file), read_class_table(read_file(str(file)), name)
    except BrokenImage as error:
        raise UserError(
            f"The table of classes {file} cannot be read: {error}. Built in: {', '.join(BUILT_IN)}."
        ) from None
    except NoTable as error:
        raise UserError(f"{file} is no table of classes: {error}.") from None


def _sample(masks: Images) -> _Sample:
    """Return a few that can be read."""
    files = []
    for index in spread(len(masks), _LOOKED_AT):
        with suppress(BrokenImage, WrongLabel):
            content = masks.read(index)
            read_label(content, masks.name(index))
            files.append((content, masks.name(index)))
        if sum(len(content) for content, _ in files) > _MOST_BYTES_LOOKED_AT:
            break
    return files


def _is_coloured(content: bytes, name: str) -> bool:
    return read_label(content, name).is_coloured


def _numbered(table: ClassTable, first: int) -> list[LegendEntry]:
    return [entry._replace(value=at) if entry.value == UNNUMBERED else entry for at, entry in enumerate(table, first)]


def _fitted(table: ClassTable, sample: _Sample, declared: Declared) -> Legend:
    try:
        return _fitted_from(_numbered(table, declared.first or 0), sample, declared)
    except NoTable:
        if not declared.first or table[0].value != UNNUMBERED:
            raise
        return _fitted_from(_numbered(table, 0), sample, declared)  # The rows before the first class are ignored ones.


def _fitted_from(entries: list[LegendEntry], sample: _Sample, declared: Declared) -> Legend:
    if min(entry.value for entry in entries) == 1:  # As in ADE20K.
        entries.insert(0, LegendEntry(0, "background") if declared.first == 0 else _NOT_LISTED)
    given = [entry for entry in entries if not declared.ignore_is_given or entry.value != declared.ignore]
    classes = [entry for entry in given if not _VOID.fullmatch(entry.name.casefold().strip("_<>"))]
    classes = given if declared.count == len(given) else classes
    if declared.count not in (None, len(classes)) or not 2 <= len(classes) <= MOST_CLASSES:
        raise NoTable(f"it has {len(classes):,} classes, and not {declared.count or f'2 to {MOST_CLASSES:,}'}")
    if declared.first not in (None, least := min(entry.value for entry in classes)):
        raise NoTable(f"its first class is {least}, and not {declared.first}")
    counts = Counter(entry.name for entry in classes)
    legend = Legend(
        tuple(x._replace(name=f"{x.name} ({x.value})") if counts[x.name] > 1 else x for x in sorted(classes)),
        tuple(entry for entry in entries if entry not in classes),
    )
    legend = replace(legend, by_colour=_shows_colours(legend, sample))
    colours = Counter(entry.colour for entry in classes)
    if legend.by_colour and (shared := [x for x in classes if colours[x.colour] > 1 and x.colour]):
        raise NoTable(f"{shared[0].name} has the colour of another class, {shared[0].colour}")
    for content, name in sample:
        try:
            read_classes(legend, content, name, ignored_by(legend, declared))
        except WrongLabel as error:
            raise NoTable(f"{name} {error}") from None
    return legend


def ignored_by(legend: Legend, declared: Declared) -> float | None:
    """The usual 255 is not ignored where it is a class."""
    return None if declared.ignore in legend.values.tolist() else declared.ignore


def _shows_colours(legend: Legend, sample: _Sample) -> bool:
    """Grey and palette masks do if the table lists all their colours."""
    if not (listed := [x.colour for x in (*legend.classes, *legend.ignored) if x.colour]):
        return False
    if any(_is_coloured(*file) for file in sample):
        return True
    try:
        shown = [read_label(*file, "colours").colours() for file in sample]
    except WrongLabel:
        return False
    seen = {int(x) for colours, unknown in shown for x in np.unique(colours[~unknown])}
    return len(seen) > 1 and seen <= set(packed(np.array(listed)).tolist())


def refuse_other_numbers(legend: Legend, tables: FoundTables, location: object) -> None:
    """For further data that is read by `legend`, and has `tables` of its own."""
    first = min(entry.value for entry in (*legend.classes, *legend.ignored) if entry != _NOT_LISTED)
    has_two_tones = legend.values.tolist() == [0, WHITE]

    def code(entry: LegendEntry) -> object:
        if legend.by_colour:
            return entry.colour
        return min(entry.value, 1) if has_two_tones else entry.value

    def conflict(table: ClassTable) -> str | None:
        stored = {entry.name: code(entry) for entry in _numbered(table, first)}
        for entry in legend.classes:
            if stored.get(entry.name) not in (code(entry), None):
                return f"{entry.name} as {stored[entry.name]}, and not as {code(entry)}"
        return None

    conflicts = [conflict(table) for table in tables.values() if not isinstance(table, NoTable)]
    if conflicts and all(conflicts):
        raise UserError(f"{location} stores {conflicts[0]} as the training data does. Give both the same classes.")


def tell_classes(subject: str, origin: str, legend: Legend) -> None:
    names = ", ".join(legend.names[:_NAMES_SHOWN]) + (", ..." if len(legend.names) > _NAMES_SHOWN else "")
    how = ", read by their colours" if legend.by_colour else ""
    sentences = [f"{subject} {len(legend.names):,} classes, from {origin}{how}: {names}."]
    if legend.has_soft_edges:
        sentences.append("A grey pixel at an edge counts as the nearer of black and white.")
    if legend.ignored:
        ignored = ", ".join(dict.fromkeys(entry.name for entry in legend.ignored))
        values = ", ".join(str(entry.value) for entry in legend.ignored[: 2 * _NAMES_SHOWN])
        sentences.append(f"Ignored: {ignored} ({values}).")
    log.info(" ".join(sentences))
