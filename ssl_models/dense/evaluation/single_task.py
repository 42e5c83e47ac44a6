"""Delta-m: a network's scores beside those of networks that each learned one task."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.dense.scores.metrics import MAIN_METRIC, delta_m
from ssl_models.dense.tasks import Task

log = logging.getLogger(__name__)


def read_scores(location: str) -> dict[str, Any]:
    """Read a JSON file of scores by name, which --single-task gave."""
    try:
        stored = json.loads(Path(location).expanduser().read_bytes())
        return {str(name): value for name, value in stored.items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f'--single-task is {location}, which is no JSON such as {{"semseg_mIoU": 41.2}}: {error}'
        ) from None


def compare(
    tasks: Sequence[Task], scores: Mapping[str, Any], single_task: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Return a "single_task" table, and "delta_m" or, if some task has no baseline, "partial_delta_m".

    Args:
        tasks: The network's tasks.
        scores: The network's scores.
        single_task: The scores that each --single-task gave, by its location.
    """
    baselines: dict[str, float] = {}
    for task in tasks:
        name = f"{task.name}_{MAIN_METRIC[task.kind]}"
        baseline = _find_baseline(name, scores, single_task)
        if baseline is not None:
            baselines[name] = baseline
    if not baselines:
        raise UserError("--single-task has no score for any of this network's tasks. Their names must be the same.")
    table = {
        name: {"this": scores[name], "alone": baseline, "delta_m": delta_m(scores, {name: baseline})}
        for name, baseline in baselines.items()
    }
    title = "delta_m" if len(baselines) == len(tasks) else "partial_delta_m"
    return {"single_task": table, title: delta_m(scores, baselines)}


def _find_baseline(name: str, scores: Mapping[str, Any], single_task: Mapping[str, Mapping[str, Any]]) -> float | None:
    """Return the one single-task value of the named score, or None if either side lacks that score."""
    candidates = [
        (location, value)
        for location, their_scores in single_task.items()
        for their_name, value in their_scores.items()
        if their_name.lower() == name.lower()
    ]
    if len(candidates) > 1:
        raise UserError(f"--single-task {candidates[0][0]} and {candidates[1][0]} both give {name}. Keep one.")
    if not candidates or name not in scores:
        lacking = "this run" if candidates else "--single-task"
        log.info(f"delta-m leaves out {name}, as {lacking} has no such score.")
        return None
    location, value = candidates[0]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf:
        raise UserError(f"--single-task {location} gives {value!r} for {name}, and no number above 0.")
    return value
