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
from ssl_models.training.saving.checkpoints import Checkpoints
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_metadata


def tasks_of_continued_run(
    tasks: Sequence[Task], folder: Path, output: OutputConfig, identity: Mapping[str, Any]
) -> tuple[Task, ...]:
    """Return the tasks with the units that the run in `folder` has found. Refuse classes whose meaning changed."""
    for weights_folder in _folders_with_weights(folder, output):
        stored_tasks = _stored_tasks(weights_folder / FILE_NAME)
        if stored_tasks is not None:
            break
    else:
        return tuple(tasks)

    continued = []
    for task in tasks:
        stored = stored_tasks.get((task.name, task.kind), task)
        change = _change_of_classes(stored.full_legend, task.full_legend) if task.has_classes else None
        if change is not None:
            raise UserError(
                f"The run in {folder} began with other classes for {task.name}: {change}. Its --tasks, its labels or "
                f"its table of classes have changed{why_data_may_differ(identity)}. Restore them, or give another "
                f"--output-dir to start a new run. With --weights {weights_folder}, that one starts from what this one "
                "has learned."
            )
        unit = task.unit if "unit" in task.given else stored.unit
        table = None if task.table == NO_TABLE and stored.table is None else task.table
        # Once the unit counts as given, the survey of the labels leaves it alone.
        continued.append(replace(task, unit=unit, table=table, given=task.given | {"unit"}))
    return tuple(continued)


def _folders_with_weights(folder: Path, output: OutputConfig) -> Iterator[Path]:
    """Yield the folders that may hold the run's weights, in the order in which a resume prefers them."""
    if output.resume is not None:
        yield Path(output.resume).expanduser()
    yield from Checkpoints(folder).newest_first()
    yield folder


def _stored_tasks(file: Path) -> dict[tuple[str, str], Task] | None:
    """Return the tasks of a file of weights by their names and kinds, or None if it cannot be read."""
    with suppress(UserError, KeyError, TypeError):
        metadata = ModelMetadata.from_metadata(read_metadata(file), file)
        if metadata is not None:
            return {(task.name, task.kind): task for task in NetworkSpec.from_json(metadata.network).tasks}
    return None


def _change_of_classes(before: Legend, now: Legend) -> str | None:
    """Say how the meaning of the network's outputs differs, or return None. A class may have been renamed."""
    if len(before.classes) != len(now.classes):
        return f"it had {len(before.classes):,}, and now has {len(now.classes):,}"
    for index, name in enumerate(before.names):
        if name != now.names[index] and name in now.names and not name.isdecimal():
            return f"{name} has changed places with another"
        if not np.array_equal(_stored_keys(before, index), _stored_keys(now, index)):
            return f"{name} is now stored as another {'colour' if now.by_colour else 'number'}"
    return None


def _stored_keys(legend: Legend, class_index: int) -> np.ndarray:
    """Return the numbers or colours that stand for a class in the label files."""
    keys, classes = legend.lookup
    return keys[classes == class_index]
