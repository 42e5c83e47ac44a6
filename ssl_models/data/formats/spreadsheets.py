"""Writing CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable

LITERAL = "'"
"""Begins a cell that means just what follows, as in a spreadsheet."""

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def text_cell(value: str, is_literal: bool = False) -> str:
    """Return the cell for a text. One that looks like a formula is marked literal, or a spreadsheet would run it."""
    is_formula = value.startswith(FORMULA_STARTS) and not _NUMBER.fullmatch(value)
    if is_literal or is_formula or value.startswith(LITERAL):
        return LITERAL + value
    return value


def as_csv(rows: Iterable[Iterable[str | float]]) -> bytes:
    """Return the rows as a CSV file in UTF-8, with each text as a `text_cell`."""
    content = io.BytesIO()
    with io.TextIOWrapper(content, "utf-8", "surrogateescape", newline="") as text:
        writer = csv.writer(text)
        for row in rows:
            writer.writerow([text_cell(cell) if isinstance(cell, str) else cell for cell in row])
        text.flush()
        return content.getvalue()
