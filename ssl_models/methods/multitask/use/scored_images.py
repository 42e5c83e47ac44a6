"""The labelled images that evaluate_multitask scores."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ssl_models.config.fields import build
from ssl_models.config.yaml_files import read_settings
from ssl_models.data.sources import absolute
from ssl_models.data.splits import scored_split
from ssl_models.errors import UserError
from ssl_models.methods.multitask.config import DenseDataConfig, MultiTaskConfig
from ssl_models.methods.multitask.data.benchmarks import BOUNDARIES, BenchmarkFolder
from ssl_models.methods.multitask.data.dense_images import DenseImages
from ssl_models.methods.multitask.data.sources import open_dense_source, open_splits
from ssl_models.methods.multitask.tasks import ADJUSTABLE, BENCHMARKS, Task
from ssl_models.methods.multitask.use.config import DenseEvaluationConfig
from ssl_models.training.best import BEST_FOLDER

log = logging.getLogger(__name__)


TRUTH = "/truth"
"""Added to an edge task's name for a benchmark's boundaries. No task's own name can hold it."""


@dataclass(frozen=True)
class ScoredImages:
    place: DenseDataConfig
    is_the_runs_own: bool
    """Then they are chosen as the run chose those for its evaluations."""

    @classmethod
    def choose(cls, config: DenseEvaluationConfig, weights: Path, tasks: Sequence[Task]) -> "ScoredImages":
        given = {name: getattr(config, name) for name in ("eval_split", "dataset", "image_column")}
        given = {name: value for name, value in given.items() if value is not None}
        given |= {"max_broken_share": config.max_broken_share, "num_workers": config.num_workers}
        saved = _config_of_run(weights)
        if config.eval_data is None and saved is not None:
            own = build(DenseDataConfig, read_settings(saved, MultiTaskConfig))
            if config.data is None or absolute(config.data) == own.data:
                return cls(replace(own, cache_in_memory=False, **given), True)
        if (location := config.eval_data or config.data) is None:
            raise UserError(f"{config.weights} is no run's folder, so it names no images. Give them as --data.")
        for name, benchmark in BENCHMARKS.items():
            if Path(absolute(location), benchmark.folder).is_dir() and {*tasks} <= {*benchmark.tasks.values()}:
                given.setdefault("dataset", name)
        return cls(DenseDataConfig(data=location, **given), False)

    def open(self, tasks: Sequence[Task], boundaries: bool) -> tuple[list[Task], DenseImages]:
        """Those of `tasks` that have labels here, and the images. With `boundaries`, a benchmark's are read too."""
        place, location = self.place, str(self.place.data)
        source = open_dense_source(location, "--data", place.dataset, place.image_column)
        scored = [task for task in tasks if task.source.casefold() in source.sources]
        if missing := ", ".join(task.source for task in tasks if task not in scored):
            if not scored:
                raise UserError(f"{location} has labels for none of: {missing}. It has: {', '.join(source.sources)}.")
            log.warning(f"{location} has no labels named {missing}, so those are not scored.")
        read = scored
        if isinstance(source, BenchmarkFolder):
            scored = [_as_in_benchmark(task, source.name) for task in scored]
            edges = [task for task in scored if task.kind == "edges" and boundaries]
            read = scored + [replace(task, name=task.name + TRUTH, source=BOUNDARIES, scale=None) for task in edges]
        if self.is_the_runs_own:
            train, evaluation, _ = open_splits(place, source, read)
            return scored, evaluation or train
        splits = source.splits(read)
        images = splits[split := scored_split(splits, place.eval_split, location)]()
        log.info(f"Scoring {len(images):,} images from {location}{f' ({split})' if split else ''}.")
        return scored, images


def _config_of_run(weights: Path) -> Path | None:
    """Weights lie in a run's folder, in its best/, or in its checkpoints/step-N/."""
    folder = weights.absolute().parent
    run = (
        folder.parent
        if folder.name == BEST_FOLDER
        else folder.parent.parent
        if folder.parent.name == "checkpoints"
        else folder
    )
    return run / "config.yaml" if (run / "config.yaml").is_file() else None


def _as_in_benchmark(task: Task, benchmark: str) -> Task:
    """A benchmark's files are read in its own way, whatever the network was trained on."""
    known = BENCHMARKS[benchmark].tasks.get(task.source.casefold())
    if known is None or (known.kind, known.outputs) != (task.kind, task.outputs):
        raise UserError(
            f"This network's {task.name}, with {task.outputs} output(s), is not the task that {benchmark} has."
        )
    is_its_own = replace(task, **{name: getattr(known, name) for name in ADJUSTABLE}) == known
    return task if is_its_own else replace(known, name=task.name)
