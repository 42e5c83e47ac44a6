"""Whether a table of classes fits a set of masks, and the legend that it then gives them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.dense.classes.cells import UNNUMBERED, NoTable
from ssl_models.dense.classes.declared import Declared
from ssl_models.dense.classes.legend import MOST_CLASSES, WHITE, Legend, LegendEntry, packed
from ssl_models.dense.classes.tables import ClassTable, FoundTables
from ssl_models.dense.classes.values import evenly_spaced, pixels_by_value, stored_classes
from ssl_models.dense.labels.files import WrongLabel, read_classes, read_label

UNLISTED_ZERO = LegendEntry(0, "unlabelled")
"""The entry that a table gets if its numbers begin at 1."""

_VOID_NAME = re.compile(r"void|un-?labell?ed|unannotated|ignored?( ?(region|label|index))?")
_MASKS_SAMPLED = 32
_MOST_BYTES_SAMPLED = 1 << 27


class MaskFile(NamedTuple):
    """A mask that has been read and not decoded."""

    content: bytes
    name: str


def sample_masks(masks: Images) -> list[MaskFile]:
    """Return a few of the masks, evenly apart, without those that cannot be read."""
    sample = []
    for index in evenly_spaced(len(masks), _MASKS_SAMPLED):
        with suppress(BrokenImage, WrongLabel):
            file = MaskFile(masks.read(index), masks.name(index))
            read_label(file.content, file.name)
            sample.append(file)
        if sum(len(file.content) for file in sample) > _MOST_BYTES_SAMPLED:
            break
    return sample


def values_in(sample: Sequence[MaskFile]) -> list[float]:
    """Return the sorted numbers that the masks hold, or none for masks in colour."""
    with suppress(WrongLabel):
        return list(pixels_by_value(stored_classes(file.content, file.name) for file in sample))
    return []


def fit_table(table: ClassTable, sample: Sequence[MaskFile], declared: Declared) -> Legend:
    """Return the legend by which `table` reads the masks, or raise a `NoTable` that says why it does not fit."""
    try:
        return _fit_entries(_numbered(table, declared.first or 0), sample, declared)
    except NoTable:
        if not declared.first or table[0].value != UNNUMBERED:
            raise
        # The table may count from 0 all the same, with ignored rows before the first class.
        return _fit_entries(_numbered(table, 0), sample, declared)


def refuse_other_numbers(legend: Legend, tables: FoundTables, location: object) -> None:
    """Refuse further data that is read by `legend`, if each of its own `tables` stores some class differently."""
    first = min(entry.value for entry in (*legend.classes, *legend.ignored) if entry != UNLISTED_ZERO)
    has_two_tones = legend.values.tolist() == [0, WHITE]

    def stored_as(entry: LegendEntry) -> object:
        if legend.by_colour:
            return entry.colour
        return min(entry.value, 1) if has_two_tones else entry.value

    def first_conflict(table: ClassTable) -> str | None:
        in_table = {entry.name: stored_as(entry) for entry in _numbered(table, first)}
        for entry in legend.classes:
            if in_table.get(entry.name) not in (stored_as(entry), None):
                return f"{entry.name} as {in_table[entry.name]}, and not as {stored_as(entry)}"
        return None

    conflicts = [first_conflict(table) for table in tables.values() if not isinstance(table, NoTable)]
    if conflicts and all(conflicts):
        raise UserError(f"{location} stores {conflicts[0]} as the training data does. Give both the same classes.")


def _numbered(table: ClassTable, first: int) -> list[LegendEntry]:
    """Number the entries from `first` on, if the table gives only their order."""
    return [
        entry._replace(value=number) if entry.value == UNNUMBERED else entry
        for number, entry in enumerate(table, first)
    ]


def _fit_entries(entries: list[LegendEntry], sample: Sequence[MaskFile], declared: Declared) -> Legend:
    if min(entry.value for entry in entries) == 1:  # ADE20K's table, among others, leaves out 0.
        zero = LegendEntry(0, "background") if declared.first == 0 else UNLISTED_ZERO
        entries = [zero, *entries]
    classes = _classes_among(entries, declared)
    ignored = tuple(entry for entry in entries if entry not in classes)
    legend = Legend(_with_distinct_names(sorted(classes)), ignored)
    if _shows_colours(legend, sample):
        legend = replace(legend, by_colour=True)
        _refuse_shared_colours(classes)
    for file in sample:
        try:
            read_classes(legend, file.content, file.name, declared.ignored_with(legend))
        except WrongLabel as error:
            raise NoTable(f"{file.name} {error}") from None
    return legend


def _classes_among(entries: Sequence[LegendEntry], declared: Declared) -> list[LegendEntry]:
    """Return the entries that are not ignored. One named like "void" is, unless the declared count includes it."""
    classes = [entry for entry in entries if not declared.explicitly_ignores(entry.value)]
    if declared.count != len(classes):
        classes = [entry for entry in classes if not _VOID_NAME.fullmatch(entry.name.casefold().strip("_<>"))]
    if declared.count not in (None, len(classes)) or not 2 <= len(classes) <= MOST_CLASSES:
        expected = declared.count or f"2 to {MOST_CLASSES:,}"
        raise NoTable(f"it has {len(classes):,} classes, and not {expected}")
    lowest = min(entry.value for entry in classes)
    if declared.first not in (None, lowest):
        raise NoTable(f"its first class is {lowest}, and not {declared.first}")
    return classes


def _with_distinct_names(classes: Sequence[LegendEntry]) -> tuple[LegendEntry, ...]:
    """Add its number to each name that several classes have."""
    uses = Counter(entry.name for entry in classes)
    return tuple(
        entry._replace(name=f"{entry.name} ({entry.value})") if uses[entry.name] > 1 else entry for entry in classes
    )


def _refuse_shared_colours(classes: Sequence[LegendEntry]) -> None:
    uses = Counter(entry.colour for entry in classes)
    for entry in classes:
        if entry.colour and uses[entry.colour] > 1:
            raise NoTable(f"{entry.name} has the colour of another class, {entry.colour}")


def _shows_colours(legend: Legend, sample: Sequence[MaskFile]) -> bool:
    """Return whether the masks show the legend's colours. Grey and palette masks do if it lists all of theirs."""
    listed = [entry.colour for entry in (*legend.classes, *legend.ignored) if entry.colour]
    if not listed:
        return False
    if any(read_label(file.content, file.name).is_coloured for file in sample):
        return True
    shown: set[int] = set()
    for file in sample:
        try:
            colours, is_transparent = read_label(file.content, file.name, "colours").colours()
        except WrongLabel:
            return False
        shown.update(np.unique(colours[~is_transparent]).tolist())
    return len(shown) > 1 and shown <= set(packed(np.array(listed)).tolist())
