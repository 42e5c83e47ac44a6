"""The images that evaluate_multitask scores. None of them is one that a network was trained on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ssl_models.core.console import quietly
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import in_tiles
from ssl_models.data.sources.split_names import evaluation_split, is_training_name, scored_split, training_split
from ssl_models.data.splits.copies import file_checksums, find_copies
from ssl_models.data.splits.division import Division
from ssl_models.dense.config import DenseDataConfig, DenseEvaluationConfig
from ssl_models.dense.data.benchmarks import BOUNDARIES, BenchmarkFolder
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.sources import DenseSource, divide_dense, open_dense_source, with_labels
from ssl_models.dense.network import OpenedNetwork
from ssl_models.dense.tasks import ADJUSTABLE, BENCHMARKS, Task
from ssl_models.training.resuming.earlier_run import stored_identity
from ssl_models.training.saving.training_images import folder_of_run, recorded_checksums

log = logging.getLogger(__name__)

BOUNDARIES_SUFFIX = "/truth"
"""Added to an edge task's name for a benchmark's boundaries. No task's own name can hold it."""

ReadRunConfig = Callable[[Path], TrainingConfig | None]
"""Returns the settings of the run in a folder, whose `data` is a `DenseDataConfig`, or None if it holds no run."""


@dataclass(frozen=True)
class ScoredImages:
    """Where the images to score are, and which of them the networks have already seen."""

    data_config: DenseDataConfig
    run_identity: Mapping[str, Any] | None
    """The identity of the run whose own evaluation images these are, if any."""
    training_checksums: frozenset[str]
    """The checksums of the images that any of the networks has learned from, as far as they are known."""
    untraced: Sequence[OpenedNetwork]
    """The networks whose training images are not known. Empty where the user has given the images as unseen ones."""

    @classmethod
    def choose(
        cls, config: DenseEvaluationConfig, networks: Sequence[OpenedNetwork], read_run_config: ReadRunConfig
    ) -> "ScoredImages":
        """Choose the images for `networks`, the first of which is that of --weights. All processes call it."""
        data_config, run_identity = _choose_data(config, networks[0], read_run_config)
        training_checksums: set[str] = set()
        untraced = []
        for opened in networks:
            checksums = _training_checksums(opened, read_run_config)
            if checksums is not None:
                training_checksums |= checksums
            elif config.eval_data is None:
                untraced.append(opened)
        return cls(data_config, run_identity, frozenset(training_checksums), untraced)

    def open(
        self, tasks: Sequence[Task], with_boundaries: bool, tile_size: int | None
    ) -> tuple[list[Task], DenseImages]:
        """Return those of `tasks` that have labels here, and the images.

        `with_boundaries` adds a benchmark's boundaries to the labels, which odsF compares the edges with.
        """
        config = self.data_config
        location = str(config.data)
        source = open_dense_source(location, "--data", config.dataset, config)
        scored_tasks = _tasks_with_labels(tasks, source, location)
        boundary_tasks = []
        if isinstance(source, BenchmarkFolder):
            scored_tasks = [_as_in_benchmark(task, source.name) for task in scored_tasks]
            if with_boundaries:
                boundary_tasks = [_boundary_task(task) for task in scored_tasks if task.kind == "edges"]
        tasks_to_read = scored_tasks + boundary_tasks

        if self.run_identity is not None:
            division = divide_dense(replace(config, tile_size=tile_size), source, tasks_to_read, self.run_identity)
            return scored_tasks, self._without_training_images(_evaluation_images(division))

        splits = in_tiles(source.splits(tasks_to_read), tile_size, DenseImages.tiled)
        split = scored_split(splits, config.eval_split, location)
        if split != evaluation_split(splits, config.eval_split, location) or is_training_name(split):
            self._refuse_untraced(split)
        images = self._without_training_images(splits[split]())
        origin = f"{location} ({split})" if split else location
        log.info(f"Scoring {len(images):,} images from {origin}.")
        return scored_tasks, images

    def _refuse_untraced(self, split: str) -> None:
        """Refuse images that no split's name sets apart. An imported network has seen at most a benchmark's train."""
        for opened in self.untraced:
            was_trained_here = bool(opened.metadata.data)
            if was_trained_here or is_training_name(split):
                raise UserError(
                    f"{opened.file} may have been trained on the images of {self.data_config.data}, and nothing "
                    "beside it says which images it has seen. If it has seen none of these, give them as --eval-data."
                )

    def _without_training_images(self, images: DenseImages) -> DenseImages:
        seen = on_main(lambda: find_copies(None, images, self.training_checksums).tolist())
        if len(seen) == len(images):
            raise UserError(
                f"All {len(images):,} images to score on are training images, such as {images.name(0)}. "
                "Give other images as --eval-data."
            )
        if seen:
            log.info(f"{len(seen):,} training image(s), such as {images.name(seen[0])}, are not scored.")
        return images.take(np.delete(np.arange(len(images)), seen))


def find_training_images(opened: OpenedNetwork, read_run_config: ReadRunConfig) -> DenseImages | None:
    """Return the images that a network learned from, or None if its run or its data is no longer there."""
    with quietly(), suppress(UserError):
        run = read_run_config(folder_of_run(opened.file))
        if run is not None:
            return _training_images(run, opened)
    return None


def _choose_data(
    config: DenseEvaluationConfig, opened: OpenedNetwork, read_run_config: ReadRunConfig
) -> tuple[DenseDataConfig, Mapping[str, Any] | None]:
    """Return where the images are and, if they are a run's own, its identity."""
    settings = _given_data_settings(config)
    run = read_run_config(folder_of_run(opened.file)) if config.eval_data is None else None
    if run is not None and (config.data is None or absolute(config.data) == run.data.data):
        return replace(_data_config_of(run), cache_in_memory=False, **settings), _identity_of(run)

    location = config.eval_data or config.data
    if location is None:
        raise UserError(f"{config.weights} is no run's folder, so it names no images. Give them as --data.")
    for name, benchmark in BENCHMARKS.items():
        has_all_tasks = set(opened.network.spec.tasks) <= set(benchmark.tasks.values())
        if has_all_tasks and Path(absolute(location), benchmark.folder).is_dir():
            settings.setdefault("dataset", name)
    return DenseDataConfig(data=location, **settings), None


def _given_data_settings(config: DenseEvaluationConfig) -> dict[str, Any]:
    """Return the fields of a `DenseDataConfig` that the evaluation's flags decide."""
    settings: dict[str, Any] = {"max_broken_share": config.max_broken_share, "num_workers": config.num_workers}
    for name in ("eval_split", "dataset", "image_column", "name_pattern"):
        if getattr(config, name) is not None:
            settings[name] = getattr(config, name)
    if config.exclude:
        settings["exclude"] = config.exclude
    return settings


def _data_config_of(run: TrainingConfig) -> DenseDataConfig:
    assert isinstance(run.data, DenseDataConfig)
    return run.data


def _identity_of(run: TrainingConfig) -> Mapping[str, Any]:
    identity = stored_identity(run)
    if identity is None:
        raise UserError(f"{run.output.output_dir} no longer says which images it held out. Give --eval-data.")
    return identity


def _evaluation_images(division: Division[DenseImages]) -> DenseImages:
    """Return a run's own evaluation images. A hold-out that is chosen anew may part groups that it was trained on."""
    if division.holds_out_anew:
        raise UserError(
            "The run's data has changed since it was trained, so the images that it held out are no longer known. "
            "Give other images as --eval-data."
        )
    if division.evaluation is None:
        raise UserError("The run was trained on all its images, so there is nothing to score on. Give --eval-data.")
    return division.evaluation


def _training_checksums(opened: OpenedNetwork, read_run_config: ReadRunConfig) -> set[str] | None:
    """Return those in the run's record, or else those of its data if that is still there, or else None."""
    recorded = recorded_checksums(folder_of_run(opened.file))
    if recorded is not None:
        return recorded
    images = find_training_images(opened, read_run_config)
    return None if images is None else set(on_main(lambda: file_checksums(images)))


def _training_images(run: TrainingConfig, opened: OpenedNetwork) -> DenseImages:
    """Return the images that a run learned from. Where its data has changed since, that is its whole training split."""
    config = _data_config_of(run)
    location = str(config.data)
    tasks = opened.network.spec.tasks
    source = open_dense_source(location, "--data", config.dataset, config)
    with suppress(UserError):
        identity = _identity_of(run)
        train = divide_dense(config, source, tasks, identity).train
        value_map = opened.metadata.preprocessing.reading
        stored_fingerprint = identity["data"]["data"]
        if on_main(lambda: train.fingerprint(value_map, stored_fingerprint)) == stored_fingerprint:
            return train
    splits = source.splits(tasks)
    return splits[training_split(splits, config.split, location)]()


def _tasks_with_labels(tasks: Sequence[Task], source: DenseSource, location: str) -> list[Task]:
    """Return the tasks that the source has labels for, and name the others."""
    labelled = with_labels(tasks, source)
    missing = ", ".join(task.source for task in tasks if task not in labelled)
    if not labelled:
        raise UserError(f"{location} has labels for none of: {missing}. It has: {', '.join(source.sources)}.")
    if missing:
        log.info(f"{location} has no labels named {missing}, so those are not scored.")
    return labelled


def _as_in_benchmark(task: Task, benchmark: str) -> Task:
    """Return the task as the benchmark reads and scores it, whatever the network was trained on."""
    official = BENCHMARKS[benchmark].tasks.get(task.source.casefold())
    if official is None or (official.kind, official.outputs) != (task.kind, task.outputs):
        raise UserError(
            f"This network's {task.name}, with {task.outputs} output(s), is not the task that {benchmark} has."
        )
    unadjusted = replace(task, **{option: getattr(official, option) for option in ADJUSTABLE})
    if unadjusted == official:
        return replace(task, has_paper_scores=True)
    return replace(official, name=task.name)


def _boundary_task(edges: Task) -> Task:
    """Return the task that reads a benchmark's boundaries for a task of edges."""
    return replace(edges, name=edges.name + BOUNDARIES_SUFFIX, source=BOUNDARIES, scale=None)
