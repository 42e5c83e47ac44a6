"""Which classes a set of masks has: those of a table that fits them, or else the values that they hold."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ssl_models.console import with_progress
from ssl_models.data.class_tables import BUILT_IN, IMPLIED_BY_PATH, UNNUMBERED, ClassTable, NoTable, read_class_table
from ssl_models.data.decode import BrokenImage
from ssl_models.data.folders import read_file
from ssl_models.data.images import Images
from ssl_models.data.labels import WrongLabel, read_classes, read_label
from ssl_models.data.workers import in_threads
from ssl_models.distributed import on_main
from ssl_models.errors import UserError
from ssl_models.legend import MOST_CLASSES, Entry, Legend, packed

log = logging.getLogger(__name__)

NO_TABLE, FROM_LABELS = "none", "labels"
_VOID = re.compile(r"void|un-?labell?ed|unannotated|ignored?( ?(region|label|index))?")
_LOOKED_AT, _MOST_COUNTED, _MOST_PIXELS_COUNTED = 32, 2000, 1 << 29
_NAMES_SHOWN = 12
_NOT_LISTED = Entry(0, "unlabelled")


@dataclass(frozen=True, kw_only=True)
class Declared:
    """What the user has said about the classes. None stands for nothing."""

    how: str
    """How a table is named, such as "--class-table "."""
    table: str | None = None
    count: int | None = None
    first: int | None = None
    ignore: float | None = None
    ignore_is_given: bool = False
    needs_table: bool = False
    """Whether a table that does not fit the masks is an error, and not merely left aside."""


def choose_table(masks: Images, tables: Mapping[str, ClassTable], declared: Declared) -> tuple[str, Legend] | None:
    """The name and the legend of the table that is declared, or that lies among the data and fits the masks."""
    if declared.table in (NO_TABLE, FROM_LABELS):
        return None
    if declared.table is not None:
        tables = dict([_named(declared.table, tables)])
    elif not tables:
        tables = implied_tables(masks)
    sample = _sample(masks) if tables else []
    fitting: dict[Legend, str] = {}
    problems = []
    for name, table in sorted(tables.items()):
        try:
            fitting.setdefault(_fitted(table, sample, declared), name)
        except NoTable as error:
            problems.append(f"The table of classes {name} does not fit: {error}.")
    if len(fitting) > 1 and (declared.needs_table or any(x.by_colour for x in fitting)):
        raise UserError(
            f"Several tables of classes fit the masks. Choose with {declared.how}{' or '.join(fitting.values())}."
        )
    if len(fitting) == 1:
        return next((name, legend) for legend, name in fitting.items())
    if problems and not fitting:
        if declared.needs_table or declared.table or any(_is_coloured(*file) for file in sample):
            raise UserError(f"{problems[0]} {declared.how}FILE names another table, and {declared.how}none takes none.")
        log.info(f"{problems[0]} It is not used.")
    return None


def implied_tables(masks: Images) -> dict[str, ClassTable]:
    return {name: BUILT_IN[name]() for name, path in IMPLIED_BY_PATH.items() if path.search(masks.name(0))}


def _named(name: str, tables: Mapping[str, ClassTable]) -> tuple[str, ClassTable]:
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


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def _sample(masks: Images) -> list[tuple[bytes, str]]:
    """The content and name of a few that can be read."""
    files = []
    for index in _spread(len(masks), _LOOKED_AT):
        with suppress(BrokenImage, WrongLabel):
            read_label(content := masks.read(index), masks.name(index))
            files.append((content, masks.name(index)))
    return files


def _is_coloured(content: bytes, name: str) -> bool:
    return read_label(content, name).is_coloured


def _numbered(table: ClassTable, first: int) -> list[Entry]:
    return [entry._replace(value=at) if entry.value == UNNUMBERED else entry for at, entry in enumerate(table, first)]


def _fitted(table: ClassTable, sample: Sequence[tuple[bytes, str]], declared: Declared) -> Legend:
    try:
        return _fitted_from(_numbered(table, declared.first or 0), sample, declared)
    except NoTable:
        if not declared.first or table[0].value != UNNUMBERED:
            raise
        return _fitted_from(_numbered(table, 0), sample, declared)  # The rows before the first class are ignored ones.


def _fitted_from(entries: list[Entry], sample: Sequence[tuple[bytes, str]], declared: Declared) -> Legend:
    if min(entry.value for entry in entries) == 1:  # As in ADE20K.
        entries.insert(0, Entry(0, "background") if declared.first == 0 else _NOT_LISTED)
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


def _shows_colours(legend: Legend, sample: Sequence[tuple[bytes, str]]) -> bool:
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


def refuse_other_numbers(legend: Legend, tables: Mapping[str, ClassTable], location: object) -> None:
    """For further data that is read by `legend`, and has `tables` of its own."""

    first = min(entry.value for entry in (*legend.classes, *legend.ignored) if entry != _NOT_LISTED)

    def conflict(table: ClassTable) -> str | None:
        stored = {x.name: x.colour if legend.by_colour else x.value for x in _numbered(table, first)}
        own = ((x.name, x.colour if legend.by_colour else x.value) for x in legend.classes)
        found = (f"{name} as {stored[name]}, and not as {x}" for name, x in own if stored.get(name) not in (x, None))
        return next(found, None)

    if (conflicts := list(map(conflict, tables.values()))) and all(conflicts):
        raise UserError(f"{location} stores {conflicts[0]} as the training data does. Give both the same classes.")


def count_values(masks: Images, read: Callable[[bytes, str], np.ndarray]) -> dict[float, int]:
    """The pixels of each finite value, in all masks or in an even sample of many. All processes call it."""

    def of_one(index: int) -> dict[float, int]:
        try:
            values = read(masks.read(index), masks.name(index))
        except BrokenImage:
            return {}  # A run reports it, when it meets it.
        except WrongLabel as error:
            raise UserError(f"The label {masks.name(index)} {error}.") from None
        found, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        return dict(zip(found.tolist(), counts.tolist(), strict=True))

    def of_all() -> list[tuple[float, int]]:
        largest = max(sum(of_one(index).values()) for index in _spread(len(masks), 3))
        chosen = _spread(len(masks), min(_MOST_COUNTED, max(_LOOKED_AT, _MOST_PIXELS_COUNTED // max(largest, 1))))
        total: Counter[float] = Counter()
        for counts in with_progress(in_threads(of_one, chosen, 4), len(chosen), "Labels counted"):
            total.update(counts)
            if len(total) > 2 * MOST_CLASSES:
                break
        return sorted(total.items())

    return dict(on_main(of_all))


def legend_of_values(masks: Images, declared: Declared) -> Legend:
    """Every number from the first to the largest; or only those in use, where they are spread out to be visible."""
    found = list(count_values(masks, lambda content, name: read_label(content, name).classes()))
    values = [value for value in found if value != declared.ignore]
    if not declared.ignore_is_given and (len(values) < 2 or (values[-1] > 20 * len(values) and 255 in found)):
        values = found
    if not 2 <= len(values) <= MOST_CLASSES or values[0] < 0 or values[-1] > 60_000 or any(x % 1 for x in values):
        span = f", from {values[0]:g} to {values[-1]:g}" if values else ""
        raise UserError(
            f"The labels such as {masks.name(0)} hold {len(values):,} different value(s){span}. Classes are 2 to "
            f"{MOST_CLASSES:,} whole numbers from 0 up. Check the task's kind, source and ignore value."
        )
    first = int(values[0]) if declared.first is None else declared.first
    if values[-1] - first >= min(4 * len(values), MOST_CLASSES):
        return Legend(tuple(Entry(int(value), str(int(value))) for value in values))
    numbers = (value for value in range(first, int(values[-1]) + 1) if value != declared.ignore or value in values)
    return Legend(tuple(Entry(value, str(value)) for value in numbers))


def tell_classes(subject: str, origin: str, legend: Legend) -> None:
    names, ignored = legend.names, list(dict.fromkeys(entry.name for entry in legend.ignored))
    values = ", ".join(str(entry.value) for entry in legend.ignored[: 2 * _NAMES_SHOWN])
    log.info(
        f"{subject} {len(names):,} classes, from {origin}{', read by their colours' * legend.by_colour}: "
        f"{', '.join(names[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)}."
        + (f" Ignored: {', '.join(ignored)} ({values})." if ignored else "")
        + " If 0 is a background to learn, add it to the table." * (_NOT_LISTED in legend.ignored)
    )
