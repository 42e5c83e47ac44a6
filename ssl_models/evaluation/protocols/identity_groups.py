"""A CSV file that puts identities into groups."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import Table, plain_name, read_table

log = logging.getLogger(__name__)

_IDENTITY_NAMES = ("name", "identity", "id", "label", "class")
_GROUP_NAMES = ("group", "ethnicity")


def read_groups(file: Path, identities: Sequence[str], column: str | None = None) -> list[str | None]:
    """Each identity's group; None for one that the file lacks. Other identities in the file do not matter."""
    uses = Counter(map(plain_name, identities))
    known = {plain_name(name): at for at, name in enumerate(identities) if uses[plain_name(name)] == 1}
    known |= {name: at for at, name in enumerate(identities)}

    def identity(cell: str) -> int | None:
        return known.get(cell, known.get(plain_name(cell)))

    names = _GROUP_NAMES if column is None else (column,)
    table = read_table(file, "--groups", lambda cell: identity(cell) is not None, (*_IDENTITY_NAMES, *names))
    if table is None:
        raise UserError(
            f"--groups {file} names none of the identities, such as {identities[0]}. "
            "It needs a column of identities and a column of groups, separated by commas, semicolons or tabs."
        )

    def merit(at: int) -> tuple[bool, int]:
        """A column of row numbers can look like numbered identities, so a usual heading wins."""
        return table.heading(at) in _IDENTITY_NAMES, len({identity(row[at]) for row in table.rows} - {None})

    key = max(sorted(table.known), key=merit)
    matched = [(found, row) for row in table.rows if (found := identity(row[key])) is not None]
    value = _group_column(file, replace(table, rows=[row for _, row in matched]), key, column)

    groups: list[str | None] = [None] * len(identities)
    spellings: dict[str, str] = {}
    for found, row in matched:
        if row[value]:
            group = spellings.setdefault(row[value].casefold(), row[value])
            if groups[found] not in (None, group):
                raise UserError(f"{file} puts {identities[found]} into both {groups[found]} and {group}. Keep one.")
            groups[found] = group
    if missing := [name for name, group in zip(identities, groups, strict=True) if group is None]:
        log.warning(
            f"{file} has no group for {len(missing):,} identities, such as {missing[0]}. They count only overall."
        )
    return groups


def _group_column(file: Path, table: Table, key: int, wanted: str | None) -> int:
    if (named := table.column(_GROUP_NAMES if wanted is None else [wanted], key)) is not None:
        return named
    if wanted is None and len(others := table.filled([key])) == 1:
        return others[0]
    problem = "does not say which column holds the groups" if wanted is None else f"has no column {wanted!r}"
    choices = ", ".join(filter(None, table.header))
    raise UserError(
        f"--groups {file} {problem}. {f'Choose one with --group-column: {choices}' if choices else 'Add a header'}."
    )
