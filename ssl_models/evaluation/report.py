"""Scores as tables and as JSON."""

import math
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table
from torch import Tensor

from ssl_models.core.console import console, printable
from ssl_models.core.outputs import write_report
from ssl_models.training.monitor import Record

FORMAT_VERSION = 1
_PERCENT = ("top1", "top5", "_map", "iou", "accuracy", "IoU", "maxF", "odsF", "delta_m", "mAP", "micro_AP")


def percent(name: str, shares: Tensor) -> dict[str, float]:
    """The mean of values in 0..1 as a score, with its standard error if there are two or more."""
    values = 100 * shares.double()
    error = {f"{name}_error": float(values.std() / len(values) ** 0.5)} if len(values) > 1 else {}
    return {name: float(values.mean()), **error} if len(values) else {}


def percent_record(indices: Tensor, shares: Tensor) -> Record:
    """Return what `percent` averages, for `shares` that came from the images at `indices`."""
    return {"samples": indices.tolist(), "values": (100 * shares.double()).flatten().tolist()}


def report(subject: Mapping[str, Any], scores: Mapping[str, Any], file: str | None) -> dict[str, Any]:
    """Returns what the file holds. A value of `scores` may be a table of its own: {row: {column: value}}."""
    nested = {name: value for name, value in scores.items() if isinstance(value, dict)}
    for name, rows in nested.items():
        columns = [column for column in next(iter(rows.values()), ()) if not column.endswith("_error")]
        print_table([name, *columns], [[row, *(shown(values, x) for x in columns)] for row, values in rows.items()])
    hidden = ("_error", "top5") if scores.get("classes_learned", math.inf) <= 5 else ("_error",)  # That is always 100%.
    names = [name for name in scores if name not in nested and not name.endswith(hidden)]
    print_table([subject["protocol"], ""], [[name, shown(scores, name)] for name in names])
    document = {"format_version": FORMAT_VERSION, **subject, **scores}
    write_report(file, document)
    return document


def shown(values: Mapping[str, Any], name: str) -> str:
    value = values[name]
    if name.endswith(_PERCENT):
        return f"{value:.2f}%" + (f" ± {values[f'{name}_error']:.2f}" if f"{name}_error" in values else "")
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)
