"""The images that evaluate_multitask scores. None of them is one that a network was trained on."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.console import quietly
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import build
from ssl_models.core.settings.yaml_files import read_settings
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import in_tiles
from ssl_models.data.sources.split_names import evaluation_split, is_training_name, scored_split, training_split
from ssl_models.data.splits.division import Division
from ssl_models.dense.config import DenseEvaluationConfig
from ssl_models.dense.data.benchmarks import BOUNDARIES, BenchmarkFolder
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.sources import divide_dense, open_dense_source, with_labels
from ssl_models.dense.evaluation.training_images import file_checksums, folder_of_run, places_among, recorded_checksums
from ssl_models.dense.tasks import ADJUSTABLE, BENCHMARKS, Task
from ssl_models.methods.multitask.config import DenseDataConfig, MultiTaskConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.training.earlier_run import stored_identity
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

TRUTH = "/truth"
"""Added to an edge task's name for a benchmark's boundaries. No task's own name can hold it."""


class OpenedNetwork(NamedTuple):
    network: MultiTaskNetwork
    description: ModelMetadata
    file: Path


@dataclass(frozen=True)
class ScoredImages:
    place: DenseDataConfig
    run: Mapping[str, Any] | None
    """The identity of the run whose own evaluation images these are."""
    trained_on: frozenset[str]
    """The checksums of the images that any of the networks has learned from, as far as they are known."""
    untraced: Sequence[OpenedNetwork]
    """The networks for which they are not. Empty where the user has given the images as unseen ones."""

    @classmethod
    def choose(cls, config: DenseEvaluationConfig, networks: Sequence[OpenedNetwork]) -> "ScoredImages":
        """The first of the `networks` is that of --weights. All processes call it."""
        place, run = _choose_place(config, networks[0])
        learned = [_checksums_of_training(opened) for opened in networks]
        untraced = [opened for opened, found in zip(networks, learned, strict=True) if found is None]
        trained_on = frozenset(checksum for found in learned for checksum in found or ())
        return cls(place, run, trained_on, untraced if config.eval_data is None else ())

    def open(self, tasks: Sequence[Task], boundaries: bool, tile_size: int | None) -> tuple[list[Task], DenseImages]:
        """Those of `tasks` that have labels here, and the images. With `boundaries`, a benchmark's are read too."""
        place = self.place
        location = str(place.data)
        source = open_dense_source(location, "--data", place.dataset, place)
        scored = with_labels(tasks, source)
        missing = ", ".join(task.source for task in tasks if task not in scored)
        if not scored:
            raise UserError(f"{location} has labels for none of: {missing}. It has: {', '.join(source.sources)}.")
        if missing:
            log.info(f"{location} has no labels named {missing}, so those are not scored.")
        read = scored
        if isinstance(source, BenchmarkFolder):
            scored = [_as_in_benchmark(task, source.name) for task in scored]
            edges = [task for task in scored if task.kind == "edges" and boundaries]
            read = scored + [replace(task, name=task.name + TRUTH, source=BOUNDARIES, scale=None) for task in edges]
        if self.run is not None:
            division = divide_dense(replace(place, tile_size=tile_size), source, read, self.run)
            return scored, self._unseen(_evaluation_of(division))
        splits = in_tiles(source.splits(read), tile_size, DenseImages.tiled)
        split = scored_split(splits, place.eval_split, location)
        if split != evaluation_split(splits, place.eval_split, location) or is_training_name(split):
            self._refuse_untraced(split)
        images = self._unseen(splits[split]())
        log.info(f"Scoring {len(images):,} images from {location}{f' ({split})' if split else ''}.")
        return scored, images

    def _refuse_untraced(self, split: str) -> None:
        """For images that no split's name sets apart. An imported network has seen at most a benchmark's train."""
        for opened in self.untraced:
            if opened.description.data or is_training_name(split):
                raise UserError(
                    f"{opened.file} may have been trained on the images of {self.place.data}, and nothing beside it "
                    "says which images it has seen. If it has seen none of these, give them as --eval-data."
                )

    def _unseen(self, images: DenseImages) -> DenseImages:
        seen = places_among(images, self.trained_on)
        if len(seen) == len(images):
            raise UserError(
                f"All {len(images):,} images to score on are training images, such as {images.name(0)}. "
                "Give other images as --eval-data."
            )
        if seen:
            log.info(f"{len(seen):,} training image(s), such as {images.name(seen[0])}, are not scored.")
        return images.take(np.delete(np.arange(len(images)), seen))


def _choose_place(
    config: DenseEvaluationConfig, opened: OpenedNetwork
) -> tuple[DenseDataConfig, Mapping[str, Any] | None]:
    """Return where the images are and, if they are a run's own, its identity."""
    given = {name: getattr(config, name) for name in ("eval_split", "dataset", "image_column", "name_pattern")}
    given = {name: value for name, value in given.items() if value is not None}
    given |= {"exclude": config.exclude} if config.exclude else {}
    given |= {"max_broken_share": config.max_broken_share, "num_workers": config.num_workers}
    run = _run_of(opened.file) if config.eval_data is None else None
    if run is not None and (config.data is None or absolute(config.data) == run.data.data):
        return replace(run.data, cache_in_memory=False, **given), _identity_of(run)
    location = config.eval_data or config.data
    if location is None:
        raise UserError(f"{config.weights} is no run's folder, so it names no images. Give them as --data.")
    for name, benchmark in BENCHMARKS.items():
        has_its_tasks = {*opened.network.spec.tasks} <= {*benchmark.tasks.values()}
        if has_its_tasks and Path(absolute(location), benchmark.folder).is_dir():
            given.setdefault("dataset", name)
    return DenseDataConfig(data=location, **given), None


def _run_of(weights: Path) -> MultiTaskConfig | None:
    folder = folder_of_run(weights)
    if not (folder / "config.yaml").is_file():
        return None
    return build(MultiTaskConfig, read_settings(folder / "config.yaml", MultiTaskConfig) | {"output_dir": str(folder)})


def _identity_of(run: MultiTaskConfig) -> Mapping[str, Any]:
    identity = stored_identity(run)
    if identity is None:
        raise UserError(f"{run.output.output_dir} no longer says which images it held out. Give --eval-data.")
    return identity


def _evaluation_of(division: Division[DenseImages]) -> DenseImages:
    """A hold-out that is chosen anew may part the groups that the run was trained on."""
    if division.record["held_out"] and not division.is_recalled:
        raise UserError(
            "The run's data has changed since it was trained, so the images that it held out are no longer known. "
            "Give other images as --eval-data."
        )
    if division.evaluation is None:
        raise UserError("The run was trained on all its images, so there is nothing to score on. Give --eval-data.")
    return division.evaluation


def _checksums_of_training(opened: OpenedNetwork) -> set[str] | None:
    """Take them from the run's record, or else from its data if that is still there. None if they are not known."""
    recorded = recorded_checksums(folder_of_run(opened.file))
    if recorded is not None:
        return recorded
    with quietly(), suppress(UserError):
        run = _run_of(opened.file)
        if run is not None:
            images = _training_images(run, opened)
            return set(on_main(lambda: file_checksums(images)))
    return None


def _training_images(run: MultiTaskConfig, opened: OpenedNetwork) -> DenseImages:
    """Where the data has changed since, any image of its training split may be one."""
    place = run.data
    tasks = opened.network.spec.tasks
    source = open_dense_source(str(place.data), "--data", place.dataset, place)
    with suppress(UserError):
        identity = _identity_of(run)
        train = divide_dense(place, source, tasks, identity).train.read_as(opened.description.preprocessing.reading)
        stored = identity["data"]["data"]
        if on_main(lambda: train.fingerprint(stored)) == stored:
            return train
    splits = source.splits(tasks)
    return splits[training_split(splits, place.split, str(place.data))]()


def _as_in_benchmark(task: Task, benchmark: str) -> Task:
    """A benchmark's files are read and scored in its own way, whatever the network was trained on."""
    known = BENCHMARKS[benchmark].tasks.get(task.source.casefold())
    if known is None or (known.kind, known.outputs) != (task.kind, task.outputs):
        raise UserError(
            f"This network's {task.name}, with {task.outputs} output(s), is not the task that {benchmark} has."
        )
    is_its_own = replace(task, **{name: getattr(known, name) for name in ADJUSTABLE}) == known
    return replace(task, has_paper_scores=True) if is_its_own else replace(known, name=task.name)
