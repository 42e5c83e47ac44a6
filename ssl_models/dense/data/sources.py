"""What `--data` may name for dense tasks, and the images that a run takes from it."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.settings.data import DEMO_SHAPES, DataConfig
from ssl_models.data.images import Images, JoinedStore, plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.label_names import likely_masks, suggests_masks, words
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import Source, choose_splits, in_tiles, refuse_shaping
from ssl_models.data.splits.division import Division, divide
from ssl_models.data.splits.holdout import FOR_DENSE_TASKS, choose_groups
from ssl_models.dense.classes.choice import FROM_LABELS, NO_TABLE, refuse_other_numbers
from ssl_models.dense.classes.of_tasks import with_classes
from ssl_models.dense.classes.tables import BUILT_IN, FoundTables
from ssl_models.dense.data.benchmarks import BenchmarkFolder, find_benchmark
from ssl_models.dense.data.demo import DemoShapes
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.data.reader import Cropping, DenseReader
from ssl_models.dense.labels.index import LabelSource, masks_of, open_labelled
from ssl_models.dense.tasks import BENCHMARKS, MASK_KINDS, Task, kind_of, parse_tasks

log = logging.getLogger(__name__)

_NO_FILES = (FROM_LABELS, NO_TABLE)


class DenseSource(Protocol):
    @property
    def sources(self) -> Sequence[str]:
        """Its folders or columns of labels, in lower case."""

    def splits(self, tasks: Sequence[Task]) -> Mapping[str, Callable[[], DenseImages]]: ...


@dataclass(frozen=True)
class UsersOwn:
    found: LabelSource

    @property
    def sources(self) -> Sequence[str]:
        return self.found.sources

    def sources_of(self, tasks: Sequence[Task]) -> dict[Task, list[str]]:
        """The sources that may hold each task's labels. Where it names none, their names need not be the task's."""
        named = {task.source.casefold() for task in tasks}
        free, found = [source for source in self.sources if source not in named], {}
        for task in tasks:
            if (source := task.source.casefold()) in self.sources or source != task.name.casefold():
                found[task] = [source] * (source in self.sources)
            else:
                own = [x for x in free if source in words(x) or kind_of(x) == task.kind]
                found[task] = likely_masks(own) or own
        lacking = [task for task in tasks if not found[task] and task.source.casefold() == task.name.casefold()]
        if len(of_masks := [task for task in lacking if task.kind in MASK_KINDS]) == 1:
            others = [x for x in free if not any(x in own for own in found.values()) and not _implies_other_labels(x)]
            found[of_masks[0]] = likely_masks(others) or others * (self.found.kind != "column")
        # Two tasks never share a source by chance.
        guessed = [x for task, own in found.items() for x in own if x != task.source.casefold()]
        return {task: own if len(own) != 1 or guessed.count(own[0]) < 2 else [] for task, own in found.items()}

    def chosen_sources(self, tasks: Sequence[Task]) -> dict[Task, str]:
        found, candidates = self.found, self.sources_of(tasks)
        for task, own in candidates.items():
            if len(own) > 1:
                choices = " or ".join(f"{task.name}:source={source}" for source in own[:8])
                raise UserError(f"{found.location} has several kinds of labels that may be meant. Choose {choices}.")
            if not own:
                raise UserError(
                    found.why_absent(task.source.casefold())
                    or f"{found.location} has no {found.kind} {task.source} for the task {task.name}."
                    f"{did_you_mean(task.source.casefold(), self.sources)} "
                    f"It has: {', '.join(self.sources[:20]) or 'only images'}."
                )
        return {task: own[0] for task, own in candidates.items()}

    def masks(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Images, FoundTables]]:
        """For each task of classes: its label files, and the tables that may be its own."""
        sources = {task: source for task, source in self.chosen_sources(tasks).items() if task.has_classes}
        names = [WHOLE] if WHOLE in self.found.splits else sorted(self.found.splits)
        for task, source in sources.items():
            splits = [masks_of(self.found, split, source, task.name) for split in names]
            count = sum(map(len, splits))
            if count:
                yield task, plain_images(JoinedStore(splits), np.arange(count)), self._tables_of(task, sources)

    def _tables_of(self, task: Task, sources: Mapping[Task, str]) -> FoundTables:
        """Among several tasks of classes, a table belongs to the one whose source is in its path, or that names it."""
        tables = self.found.class_tables(sources[task])
        others = {other: source for other, source in sources.items() if other != task}
        are_files = any(map(suffix, tables))  # The classes of COCO's or YOLO's labels are part of them.
        if task.table is not None or not are_files:
            return tables
        named_for_it = {name: table for name, table in tables.items() if sources[task] in name.casefold()}
        if named_for_it or not others:
            return named_for_it or tables
        claims = [*others.values(), *(other.table for other in others if other.table not in (None, *_NO_FILES))]
        for name in tables:
            if not any(str(claim).casefold() in name.casefold() for claim in claims):
                raise UserError(
                    f"Several tasks have classes, and nothing says whose table {name} is. "
                    f"Give {task.name}:table={name} or {task.name}:table=none."
                )
        return {}

    def splits(self, tasks: Sequence[Task]) -> dict[str, Callable[[], DenseImages]]:
        sources, found = self.chosen_sources(tasks), self.found
        for task, source in sources.items():
            if source != task.source.casefold():
                log.info(f'The labels of {task.name} are read from the "{source}" masks in {found.location}.')
            if task.legend is not None and task.table not in (FROM_LABELS, *BUILT_IN):
                refuse_other_numbers(task.legend, found.class_tables(source), found.location)
        return {split: partial(self._select, split, sources) for split in found.splits}

    def _select(self, split: str, sources: Mapping[Task, str]) -> DenseImages:
        images, location = self.found.images(split), self.found.location
        maps = {task: LabelFiles.at(*self.found.labels(split, x, task.name)) for task, x in sources.items()}
        return DenseImages.of(images, maps, f"{location} ({split})" if split else str(location))


def _implies_other_labels(source: str) -> bool:
    return any(kind_of(word) not in (None, "classes") for word in (source, *words(source)))


def with_labels(tasks: Sequence[Task], source: DenseSource) -> list[Task]:
    """Those of `tasks` that `source` has labels for."""
    if isinstance(source, UsersOwn):
        return [task for task, own in source.sources_of(tasks).items() if own]
    return [task for task in tasks if task.source.casefold() in source.sources]


@dataclass(frozen=True, kw_only=True)
class DenseData(TrainingData):
    train: DenseImages
    evaluation: DenseImages | None
    cropping: Cropping
    class_weights: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        return load_batches(DenseReader(self.train, self.canvas_size, self.cropping), order, workers, device)

    def _fingerprint(self, images: DenseImages, stored: str | None) -> str:
        return images.fingerprint(stored)


def open_dense_source(location: str, flag: str, dataset: str | None, config: DataConfig) -> DenseSource:
    benchmark = None if location == DEMO_SHAPES else find_benchmark(Path(absolute(location)), dataset)
    if location != DEMO_SHAPES and benchmark is None:
        return UsersOwn(open_labelled(location, flag, config))
    if config.image_column is not None:
        raise UserError(
            f"--image-column is {config.image_column}, but the layout of {location} is known. Leave it out."
        )
    refuse_shaping(config, f"{location}, whose layout is known")
    return benchmark or DemoShapes()


def choose_tasks(texts: Sequence[str], source: DenseSource, location: str) -> tuple[Task, ...]:
    """With their classes. All processes call it."""
    if isinstance(source, BenchmarkFolder):
        known = BENCHMARKS[source.name].tasks
        return parse_tasks(texts or known, known)
    if not texts:
        names = ["segmentation" if kind_of(x) is None and suggests_masks(x) else x for x in source.sources[:12]]
        found = " ".join(name if kind_of(name) else f"{name}:kind=KIND" for name in dict.fromkeys(names))
        raise UserError(
            f"Say what the labels of {location} are, in the recipe or as in: --tasks {found or 'depth'}\n"
            "docs/multitask_data.md lists the kinds and their options."
        )
    tasks = parse_tasks(texts)
    if isinstance(source, UsersOwn):
        settled = {task: with_classes(task, masks, tables) for task, masks, tables in source.masks(tasks)}
    else:
        open_ = [task for task in tasks if task.has_classes and (task.table or not task.classes)]
        settled = {task: with_classes(task, source.splits([task])["train"]().maps[task].files, {}) for task in open_}
    if bare := [task for task in tasks if task.has_classes and not settled.get(task, task).classes]:
        raise UserError(f"No image of {location} has a label for {bare[0].name}. Add some, or leave out that task.")
    return tuple(settled.get(task, task) for task in tasks)


def divide_dense(
    config: DataConfig, source: DenseSource, tasks: Sequence[Task], earlier: Mapping[str, Any] | None
) -> Division[DenseImages]:
    """Return the images to train and to evaluate on. `earlier` is the identity of the run whose division is kept."""
    other = None
    if config.eval_data is not None:
        dataset = source.name if isinstance(source, BenchmarkFolder) else None
        splits = open_dense_source(config.eval_data, "--eval-data", dataset, config).splits(tasks)
        other = Source(in_tiles(splits, config.tile_size, DenseImages.tiled))
    given = Source(in_tiles(source.splits(tasks), config.tile_size, DenseImages.tiled))
    split, train, evaluation = choose_splits(config, given, other)
    hold_out = partial(choose_groups, share=config.holdout_share, needs=FOR_DENSE_TASKS)
    division = divide(train, evaluation, hold_out, earlier)
    division.tell(f"{len(division.train):,} images", config.data, split)
    return division
