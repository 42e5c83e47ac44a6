"""Delta-m: a network beside single-task ones."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssl_models.errors import UserError
from ssl_models.methods.multitask.scores.metrics import MAIN, delta_m
from ssl_models.methods.multitask.tasks import Task

log = logging.getLogger(__name__)


def read_scores(location: str) -> dict[str, Any]:
    try:
        stored = json.loads(Path(location).expanduser().read_bytes())
        return {str(name): value for name, value in stored.items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f'--single-task is {location}, which is no JSON such as {{"semseg_mIoU": 41.2}}: {error}'
        ) from None


def compare(tasks: Sequence[Task], scores: Mapping[str, Any], alone: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    baselines: dict[str, float] = {}
    for name in (f"{task.name}_{MAIN[task.kind]}" for task in tasks):
        found = [(where, x) for where, own in alone.items() for key, x in own.items() if key.lower() == name.lower()]
        if len(found) > 1:
            raise UserError(f"--single-task {found[0][0]} and {found[1][0]} both give {name}. Keep one.")
        if not found or name not in scores:
            log.warning(f"delta-m leaves out {name}, as {'this run' if found else '--single-task'} has no such score.")
        elif (
            isinstance(found[0][1], bool) or not isinstance(found[0][1], int | float) or not 0 < found[0][1] < math.inf
        ):
            raise UserError(f"--single-task {found[0][0]} gives {found[0][1]!r} for {name}, and no number above 0.")
        else:
            baselines[name] = found[0][1]
    if not baselines:
        raise UserError("--single-task has no score for any of this network's tasks. Their names must be the same.")
    table = {
        name: {"this": scores[name], "alone": x, "delta_m": delta_m(scores, {name: x})} for name, x in baselines.items()
    }
    return {"single_task": table, "delta_m": delta_m(scores, baselines)}
