"""The CSV file of --groups, which puts identities into groups that are scored apart."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import Table, plain_name, read_table

log = logging.getLogger(__name__)

_IDENTITY_HEADINGS = ("name", "identity", "id", "label", "class")
_GROUP_HEADINGS = ("group", "ethnicity")


def read_groups(file: Path, identities: Sequence[str], column: str | None = None) -> list[str | None]:
    """Return the group of each of the `identities`, or None for one that the file lacks.

    Other identities in the file are ignored. `column` names the column of groups, which is otherwise guessed.
    """
    lookup = _IdentityLookup(identities)
    group_headings = _GROUP_HEADINGS if column is None else (column,)
    table = read_table(file, "--groups", lookup.is_identity, (*_IDENTITY_HEADINGS, *group_headings))
    if table is None:
        raise UserError(
            f"--groups {file} names none of the identities, such as {identities[0]}. "
            "It needs a column of identities and a column of groups, separated by commas, semicolons or tabs."
        )
    identity_column = _choose_identity_column(table, lookup)
    table = replace(table, rows=[row for row in table.rows if lookup.is_identity(row[identity_column])])
    group_column = _choose_group_column(file, table, identity_column, column)

    groups: list[str | None] = [None] * len(identities)
    first_spellings: dict[str, str] = {}
    for row in table.rows:
        index = lookup.index_of(row[identity_column])
        cell = row[group_column]
        if index is None or not cell:
            continue
        group = first_spellings.setdefault(cell.casefold(), cell)
        if groups[index] not in (None, group):
            raise UserError(f"{file} puts {identities[index]} into both {groups[index]} and {group}. Keep one.")
        groups[index] = group

    missing = [name for name, group in zip(identities, groups, strict=True) if group is None]
    if missing:
        log.warning(
            f"{file} has no group for {len(missing):,} identities, such as {missing[0]}. They count only overall."
        )
    return groups


class _IdentityLookup:
    """Finds the identity that a cell names: by its exact name, or by its `plain_name` if no other has the same."""

    def __init__(self, identities: Sequence[str]) -> None:
        plain_names = [plain_name(name) for name in identities]
        uses = Counter(plain_names)
        self._indices = {name: index for index, name in enumerate(plain_names) if uses[name] == 1}
        self._indices |= {name: index for index, name in enumerate(identities)}

    def index_of(self, cell: str) -> int | None:
        if cell in self._indices:
            return self._indices[cell]
        return self._indices.get(plain_name(cell))

    def is_identity(self, cell: str) -> bool:
        return self.index_of(cell) is not None


def _choose_identity_column(table: Table, lookup: _IdentityLookup) -> int:
    """Return the column that names the most identities.

    A column of row numbers can look like numbered identities, so a column with a usual heading wins.
    """

    def merit(column: int) -> tuple[bool, int]:
        has_usual_heading = table.heading(column) in _IDENTITY_HEADINGS
        named_identities = {lookup.index_of(row[column]) for row in table.rows} - {None}
        return has_usual_heading, len(named_identities)

    return max(sorted(table.known), key=merit)


def _choose_group_column(file: Path, table: Table, identity_column: int, heading: str | None) -> int:
    """Return the column with this `heading`. Without one, return that with a usual heading, or the only other one."""
    column = table.column(_GROUP_HEADINGS if heading is None else [heading], identity_column)
    if column is not None:
        return column
    if heading is None:
        other_columns = table.filled([identity_column])
        if len(other_columns) == 1:
            return other_columns[0]

    problem = "does not say which column holds the groups" if heading is None else f"has no column {heading!r}"
    choices = ", ".join(name for name in table.header if name)
    remedy = f"Choose one with --group-column: {choices}" if choices else "Add a header"
    raise UserError(f"--groups {file} {problem}. {remedy}.")
