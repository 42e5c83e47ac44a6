"""What a run that is continued has already settled about its tasks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.runs import why_data_may_differ
from ssl_models.core.settings.training import OutputConfig
from ssl_models.dense.classes.choice import NO_TABLE
from ssl_models.dense.classes.legend import Legend
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.training.checkpoints import Checkpoints
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_metadata


def as_the_run_began(
    tasks: Sequence[Task], folder: Path, output: OutputConfig, identity: Mapping[str, Any]
) -> tuple[Task, ...]:
    """Return the tasks with the units that the run has found. Refuse it if its classes now mean something else."""
    for place in _places_of_weights(folder, output):
        began_with = _stored_tasks(place / FILE_NAME)
        if began_with is not None:
            break
    else:
        return tuple(tasks)
    continued = []
    for task in tasks:
        earlier = began_with.get((task.name, task.kind), task)
        change = _change_of_classes(earlier.full_legend, task.full_legend) if task.has_classes else None
        if change is not None:
            raise UserError(
                f"The run in {folder} began with other classes for {task.name}: {change}. Its --tasks, its labels or "
                f"its table of classes have changed{why_data_may_differ(identity)}. Restore them, or give another "
                f"--output-dir to start a new run. With --weights {place}, that one starts from what this one has "
                "learned."
            )
        unit = task.unit if "unit" in task.given else earlier.unit
        table = None if task.table == NO_TABLE and earlier.table is None else task.table
        continued.append(replace(task, unit=unit, table=table, given=task.given | {"unit"}))
    return tuple(continued)


def _places_of_weights(folder: Path, output: OutputConfig) -> Iterator[Path]:
    if output.resume is not None:
        yield Path(output.resume).expanduser()
    yield from Checkpoints(folder).newest_first()
    yield folder


def _stored_tasks(file: Path) -> dict[tuple[str, str], Task] | None:
    """Return them by their names and kinds, or None if the file cannot be read."""
    with suppress(UserError, KeyError, TypeError):
        description = ModelMetadata.from_metadata(read_metadata(file), file)
        if description is not None:
            return {(task.name, task.kind): task for task in NetworkSpec.from_json(description.network).tasks}
    return None


def _change_of_classes(before: Legend, now: Legend) -> str | None:
    """Say how the meaning of the network's outputs differs. A class may have been renamed."""
    if len(before.classes) != len(now.classes):
        return f"it had {len(before.classes):,}, and now has {len(now.classes):,}"
    for at, name in enumerate(before.names):
        if name != now.names[at] and name in now.names and not name.isdecimal():
            return f"{name} has changed places with another"
        if not np.array_equal(*(keys[classes == at] for keys, classes in (before.lookup, now.lookup))):
            return f"{name} is now stored as another {'colour' if now.by_colour else 'number'}"
    return None
