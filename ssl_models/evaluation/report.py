"""Scores as tables on the console, and as JSON."""

import math
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table
from torch import Tensor

from ssl_models.core.console import console, printable
from ssl_models.core.outputs import write_report
from ssl_models.training.scoring.verdicts import Record

FORMAT_VERSION = 1
_PERCENT_ENDINGS = (
    "top1",
    "top5",
    "_map",
    "iou",
    "accuracy",
    "IoU",
    "Dice",
    "maxF",
    "odsF",
    "delta_m",
    "mAP",
    "micro_AP",
)
"""A score whose name has one of these endings is in percent."""


def percent(name: str, shares: Tensor) -> dict[str, float]:
    """Return the mean of `shares`, which lie in 0..1, as a score in percent under `name`.

    With two or more values, its standard error is under NAME_error. With none, there is no score.
    """
    values = 100 * shares.double()
    scores = {}
    if len(values) >= 1:
        scores[name] = float(values.mean())
    if len(values) >= 2:
        scores[f"{name}_error"] = float(values.std() / len(values) ** 0.5)
    return scores


def percent_record(indices: Tensor, shares: Tensor) -> Record:
    """Return the values that `percent` averages, for `shares` that came from the images at `indices`."""
    return {"samples": indices.tolist(), "values": (100 * shares.double()).flatten().tolist()}


def report(subject: Mapping[str, Any], scores: Mapping[str, Any], file: str | None) -> dict[str, Any]:
    """Print the scores, write them to the JSON `file` if there is one, and return what that file holds.

    Args:
        subject: What was scored. Its "protocol" is the table's title.
        scores: The values by name. One of the form {row: {column: value}} is printed as a table of its own.
        file: The value of --json.
    """
    tables = {name: value for name, value in scores.items() if isinstance(value, dict)}
    for name, rows in tables.items():
        _print_nested_scores(name, rows)

    hidden_endings: tuple[str, ...] = ("_error",)
    if scores.get("classes_learned", math.inf) <= 5:
        hidden_endings += ("top5",)  # With so few classes it is always 100%.
    names = [name for name in scores if name not in tables and not name.endswith(hidden_endings)]
    print_table([subject["protocol"], ""], [[name, format_score(scores, name)] for name in names])

    document = {"format_version": FORMAT_VERSION, **subject, **scores}
    write_report(file, document)
    return document


def format_score(scores: Mapping[str, Any], name: str) -> str:
    """Return the value under `name` as text. A percentage has its standard error beside it, if `scores` has that."""
    value = scores[name]
    if value is None:
        return ""
    if name.endswith(_PERCENT_ENDINGS):
        error_name = f"{name}_error"
        return f"{value:.2f}% ± {scores[error_name]:.2f}" if error_name in scores else f"{value:.2f}%"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print a table on the console. A long cell is folded, and never cut off."""
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)


def _print_nested_scores(title: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Print {row: {column: value}} as a table, with the columns of the first row."""
    first_row: Mapping[str, Any] = next(iter(rows.values()), {})
    columns = [column for column in first_row if not column.endswith("_error")]
    cells = [[name, *(format_score(scores, column) for column in columns)] for name, scores in rows.items()]
    print_table([title, *columns], cells)
