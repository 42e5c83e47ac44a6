"""A CSV file that puts identities into groups."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ssl_models.data.csv_files import Row, plain_name, read_under_each_separator
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

_IDENTITY_NAMES = ("name", "identity", "id", "label", "class")
_GROUP_NAMES = ("group", "ethnicity")


def read_groups(file: Path, identities: Sequence[str], column: str | None = None) -> list[str | None]:
    """Each identity's group; None for one that the file lacks. Other identities in the file do not matter."""
    rows, key, known = _read_rows(file, identities)
    first = next(at for at, row in enumerate(rows) if _identity(row, key, known) is not None)
    matched = [(found, row) for row in rows[first:] if (found := _identity(row, key, known)) is not None]
    value = _group_column(file, rows[:first], [row for _, row in matched], key, column)

    groups: list[str | None] = [None] * len(identities)
    spellings: dict[str, str] = {}
    for found, row in matched:
        if value < len(row) and row[value]:
            group = spellings.setdefault(row[value].casefold(), row[value])
            if groups[found] not in (None, group):
                raise UserError(f"{file} puts {identities[found]} into both {groups[found]} and {group}. Keep one.")
            groups[found] = group
    if missing := [name for name, group in zip(identities, groups, strict=True) if group is None]:
        log.warning(
            f"{file} has no group for {len(missing):,} identities, such as {missing[0]}. They count only overall."
        )
    return groups


def _identity(row: Row, key: int, known: Mapping[str, int]) -> int | None:
    return known.get(row[key], known.get(plain_name(row[key]))) if key < len(row) else None


def _read_rows(file: Path, identities: Sequence[str]) -> tuple[list[Row], int, dict[str, int]]:
    """The rows under the separator that finds most identities, the column that holds those, and their indices."""
    tables = read_under_each_separator(file, "--groups")
    uses = Counter(map(plain_name, identities))
    known = {plain_name(name): at for at, name in enumerate(identities) if uses[plain_name(name)] == 1}
    known |= {name: at for at, name in enumerate(identities)}

    def merit(choice: tuple[list[Row], int]) -> tuple[bool, int]:
        rows, key = choice
        found = len({_identity(row, key, known) for row in rows if len(row) > 1} - {None})
        # A column of row numbers can look like numbered identities, so a usual heading wins.
        headed = any(plain_name(row[key]) in _IDENTITY_NAMES for row in rows[:20] if len(row) > max(key, 1))
        return bool(found) and headed, found

    choices = [(rows, key) for rows in tables for key in range(min(max(map(len, rows), default=0), 100))]
    if not choices or not merit(best := max(choices, key=merit))[1]:
        raise UserError(
            f"--groups {file} names none of the identities, such as {identities[0]}. "
            "It needs a column of identities and a column of groups, separated by commas, semicolons or tabs."
        )
    return *best, known


def _group_column(file: Path, above: Sequence[Row], rows: Sequence[Row], key: int, wanted: str | None) -> int:
    for name in _GROUP_NAMES if wanted is None else [plain_name(wanted)]:
        for row in above:
            if found := [at for at, cell in enumerate(row) if plain_name(cell) == name and at != key]:
                return found[0]
    others = {at for row in rows for at, cell in enumerate(row) if cell and at != key}
    if wanted is None and len(others) == 1:
        return others.pop()
    header = next((row for row in above if sum(map(bool, row)) > 1), None)
    problem = "does not say which column holds the groups" if wanted is None else f"has no column {wanted!r}"
    remedy = f"Choose one with --group-column: {', '.join(filter(None, header))}" if header else "Add a header"
    raise UserError(f"--groups {file} {problem}. {remedy}.")
