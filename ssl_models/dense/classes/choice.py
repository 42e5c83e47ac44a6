"""Which classes a set of masks has: those of a table that fits them, or else the values that they hold."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.sources.folders import read_file
from ssl_models.dense.classes.built_in import BUILT_IN, CAMVID_VOID, IMPLIED_BY_PATH, is_camvid_frame
from ssl_models.dense.classes.cells import UNNUMBERED, NoTable
from ssl_models.dense.classes.declared import Declared
from ssl_models.dense.classes.fitting import UNLISTED_ZERO, MaskFile, fit_table, sample_masks, values_in
from ssl_models.dense.classes.legend import WHITE, Legend
from ssl_models.dense.classes.tables import ClassTable, FoundTables, read_class_table
from ssl_models.dense.classes.values import (
    Counts,
    black_and_white,
    count_values,
    is_white_a_class,
    refuse_mixed_values,
)

log = logging.getLogger(__name__)

NO_TABLE = "none"
"""In place of a table's name: take no table."""
FROM_LABELS = "labels"
"""In place of a table's name: take the classes from the values that the masks hold."""

_ADE20K_TABLE = re.compile(r"objectinfo\d+\.\w+$", re.IGNORECASE)
_NAMES_SHOWN = 12
_IGNORED_VALUES_SHOWN = 24


class ChosenClasses(NamedTuple):
    """How a set of masks is to be read."""

    origin: str
    """The name of the table, or FROM_LABELS."""
    legend: Legend | None
    """None where the stored numbers are the classes as they are."""
    ignore: float | None
    """The stored value of unlabelled pixels."""
    counts: Counts | None = None
    """The values in the masks, where they were counted and gave no legend."""


def choose_classes(masks: Images, tables: FoundTables, declared: Declared) -> ChosenClasses:
    """Decide how the masks are read: by a table, as black and white, or by their numbers. All processes call it."""

    def by_legend(origin: str, legend: Legend) -> ChosenClasses:
        return ChosenClasses(origin, legend, declared.ignored_with(legend))

    from_table = _choose_table(masks, tables, declared)
    if from_table is not None:
        return by_legend(*from_table)

    if declared.count and declared.table != FROM_LABELS:
        legend = _two_tone_legend(masks, declared)
        return ChosenClasses(FROM_LABELS, None, declared.ignore) if legend is None else by_legend(FROM_LABELS, legend)

    counts = count_values(masks)
    ignores_a_tone = declared.explicitly_ignores(0) or declared.explicitly_ignores(WHITE)
    legend = None if declared.first or ignores_a_tone else black_and_white(counts)
    if legend is not None:
        return by_legend(FROM_LABELS, legend)
    refuse_mixed_values(counts, masks.name(0), declared.remedies.for_mixed_values)
    ignore = None if not declared.ignore_is_given and is_white_a_class(counts) else declared.ignore
    return ChosenClasses(FROM_LABELS, None, ignore, counts)


def is_camvid(masks: Images) -> bool:
    """Return whether the masks have CamVid's file names, and its 11 as their highest value."""
    if not is_camvid_frame(masks.name(0)):
        return False
    return max(values_in(sample_masks(masks)), default=None) == CAMVID_VOID


def log_classes(subject: str, origin: str, legend: Legend) -> None:
    """Tell the user which classes were chosen. `subject` begins the sentence, as "The masks have" does."""
    names = legend.names[:_NAMES_SHOWN]
    if len(legend.names) > _NAMES_SHOWN:
        names.append("...")
    how = ", read by their colours" if legend.by_colour else ""
    sentences = [f"{subject} {len(legend.names):,} classes, from {origin}{how}: {', '.join(names)}."]
    if legend.has_soft_edges:
        sentences.append("A grey pixel at an edge counts as the nearer of black and white.")
    if legend.ignored:
        ignored_names = ", ".join(dict.fromkeys(entry.name for entry in legend.ignored))
        ignored_values = ", ".join(str(entry.value) for entry in legend.ignored[:_IGNORED_VALUES_SHOWN])
        sentences.append(f"Ignored: {ignored_names} ({ignored_values}).")
    log.info(" ".join(sentences))


def _choose_table(masks: Images, tables: FoundTables, declared: Declared) -> tuple[str, Legend] | None:
    """Return the name and the legend of the table that is declared, or that lies among the data and fits the masks.

    Where there are tables and not exactly one of them fits, it refuses.
    """
    if declared.table in (NO_TABLE, FROM_LABELS):
        return None
    if declared.table is not None:
        tables = _named_table(declared.table, tables)
    is_implied = not tables
    if is_implied:
        tables = _implied_tables(masks, declared)
    if not tables:
        return None

    sample = sample_masks(masks)
    fitting, problems = _try_tables(tables, masks, sample, declared)
    flag = declared.remedies.table_flag
    if len(fitting) > 1:
        raise UserError(f"Several tables of classes fit the masks. Choose with {flag}{' or '.join(fitting.values())}.")
    if fitting:
        ((legend, name),) = fitting.items()
        _refuse_unlisted_zero(name, legend, sample, declared)
        for problem in problems:
            log.info(f"{problem} {name} is used.")
        return name, legend
    # A table that is only implied gives way to a number of classes, as for all 34 of Cityscapes.
    if is_implied and declared.count is not None:
        return None
    raise UserError(f"{problems[0]} {flag}FILE names another table, and {flag}none takes none.")


def _try_tables(
    tables: FoundTables, masks: Images, sample: Sequence[MaskFile], declared: Declared
) -> tuple[dict[Legend, str], list[str]]:
    """Return each legend that fits with the name of its first table, and a sentence for each table that does not."""
    two_tones = cache(partial(_two_tone_legend, masks, declared))
    fitting: dict[Legend, str] = {}
    problems = []
    for name, table in sorted(tables.items()):
        if isinstance(table, NoTable):
            problems.append(f"The table of classes {name} cannot be read: {table}.")
            continue
        try:
            legend = _fit_two_tones(table, two_tones, declared) or fit_table(table, sample, declared)
        except NoTable as error:
            problems.append(f"The table of classes {name} does not fit: {error}.")
        else:
            fitting.setdefault(legend, name)
    return fitting, problems


def _named_table(name: str, tables: FoundTables) -> FoundTables:
    """Return the one table that the user means: one among the data, a built-in one, or any other file."""
    if name in tables:
        return {name: tables[name]}
    for path in sorted(tables):
        if f"/{path}".casefold().endswith(f"/{name}".casefold()):
            return {path: tables[path]}
    if name.lower() in BUILT_IN:
        return {name.lower(): BUILT_IN[name.lower()]()}
    file = Path(name).expanduser().absolute()
    try:
        return {str(file): read_class_table(read_file(str(file)), name)}
    except BrokenImage as error:
        raise UserError(
            f"The table of classes {file} cannot be read: {error}. Built in: {', '.join(BUILT_IN)}."
        ) from None
    except NoTable as error:
        raise UserError(f"{file} is no table of classes: {error}.") from None


def _implied_tables(masks: Images, declared: Declared) -> FoundTables:
    """Return the built-in table of a public data set, if the masks are named as that set's are."""
    if not declared.ignore_is_given and declared.count in (None, CAMVID_VOID) and is_camvid(masks):
        return {"camvid": BUILT_IN["camvid"]()}
    return {name: BUILT_IN[name]() for name, pattern in IMPLIED_BY_PATH.items() if pattern.search(masks.name(0))}


def _two_tone_legend(masks: Images, declared: Declared) -> Legend | None:
    """Return the two classes of black and white masks, unless white is declared unlabelled."""
    if declared.count not in (None, 2) or declared.first or declared.explicitly_ignores(WHITE):
        return None
    # A sample rules most masks out, before all are counted.
    sampled_values = values_in(sample_masks(masks))
    if sampled_values != [0] and WHITE not in sampled_values:
        return None
    return black_and_white(count_values(masks))


def _fit_two_tones(table: ClassTable, two_tones: Callable[[], Legend | None], declared: Declared) -> Legend | None:
    """Return the legend for a table of two classes and black and white masks, and None in any other case.

    The second class is then white, even if the table counts it as 1.
    """
    values = [entry.value for entry in table]
    if values not in ([UNNUMBERED, UNNUMBERED], [0, 1], [0, WHITE]) or declared.ignore == 0:
        return None
    background, foreground = table
    lists_black_and_white = background.colour == (0, 0, 0) and foreground.colour == (WHITE, WHITE, WHITE)
    if background.colour is not None and not lists_black_and_white:
        return None
    with suppress(UserError):  # Masks in colour cannot be counted.
        legend = two_tones()
        if legend is not None and (legend.has_soft_edges or not lists_black_and_white):
            return replace(legend, classes=(background._replace(value=0), foreground._replace(value=WHITE)))
    return None


def _refuse_unlisted_zero(name: str, legend: Legend, sample: Sequence[MaskFile], declared: Declared) -> None:
    """Refuse masks with a 0 that the table lacks, unless it is known what that means.

    Some data sets leave their background out of the table, and others their unlabelled pixels, as ADE20K does.
    """
    is_settled = declared.first is not None or declared.ignore == 0 or _ADE20K_TABLE.search(name)
    if UNLISTED_ZERO in legend.ignored and not is_settled and not legend.by_colour and 0 in values_in(sample):
        remedy = declared.remedies.for_unlisted_zero
        raise UserError(f"The masks hold 0, which the table of classes {name} does not list. {remedy}")
