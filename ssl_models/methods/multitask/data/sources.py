"""What `--data` may name for dense tasks, and the images that a run takes from it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from ssl_models.config.shared import DataConfig
from ssl_models.data.label_sources import LabelSource, open_labelled
from ssl_models.data.loader import load_batches
from ssl_models.data.sampler import StepSampler
from ssl_models.data.sources import Source, absolute, choose_splits, in_tiles
from ssl_models.data.splits import hold_out, warn_of_shared
from ssl_models.data.training_data import TrainingData, cached_if_wanted, tell_data
from ssl_models.errors import UserError, did_you_mean
from ssl_models.methods.multitask.config import DEMO_SHAPES
from ssl_models.methods.multitask.data.benchmarks import BenchmarkFolder, find_benchmark
from ssl_models.methods.multitask.data.demo import DemoShapes
from ssl_models.methods.multitask.data.dense_images import DenseImages, LabelFiles
from ssl_models.methods.multitask.data.reader import Cropping, DenseReader
from ssl_models.methods.multitask.tasks import BENCHMARKS, Task, kind_of, parse_tasks

_TO_DECLARE = {
    "classes": ":classes=COUNT",
    "parts": ":classes=COUNT",
    "depth": ":scale=METRES_FOR_1",
    None: ":kind=KIND",
}


class DenseSource(Protocol):
    @property
    def sources(self) -> Sequence[str]:
        """Its folders or columns of labels, in lower case."""

    def splits(self, tasks: Sequence[Task]) -> Mapping[str, Callable[[], DenseImages]]: ...


@dataclass(frozen=True)
class _UsersOwn:
    found: LabelSource

    @property
    def sources(self) -> Sequence[str]:
        return self.found.sources

    def splits(self, tasks: Sequence[Task]) -> dict[str, Callable[[], DenseImages]]:
        for task in tasks:
            if (source := task.source.casefold()) not in self.sources:
                raise UserError(
                    self.found.why_absent(source)
                    or f"{self.found.location} has no {self.found.kind} {task.source} for the task {task.name}."
                    f"{did_you_mean(source, self.sources)} It has: {', '.join(self.sources[:20]) or 'only images'}."
                )
        return {split: partial(self._select, split, tasks) for split in self.found.splits}

    def _select(self, split: str, tasks: Sequence[Task]) -> DenseImages:
        images, location = self.found.images(split), self.found.location
        maps = {task: LabelFiles.at(*self.found.labels(split, task.source.casefold(), task.name)) for task in tasks}
        return DenseImages.of(images, maps, f"{location} ({split})" if split else str(location))


@dataclass(frozen=True, kw_only=True)
class DenseData(TrainingData):
    train: DenseImages
    evaluation: DenseImages | None
    cropping: Cropping

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        return load_batches(DenseReader(self.train, self.canvas_size, self.cropping), order, workers, device)


def open_dense_source(location: str, flag: str, dataset: str | None, image_column: str | None) -> DenseSource:
    if location == DEMO_SHAPES or (benchmark := find_benchmark(Path(absolute(location)), dataset)):
        if image_column is not None:
            raise UserError(f"--image-column is {image_column}, but the layout of {location} is known. Leave it out.")
        return DemoShapes() if location == DEMO_SHAPES or benchmark is None else benchmark
    return _UsersOwn(open_labelled(location, flag, image_column))


def choose_tasks(texts: Sequence[str], source: DenseSource, location: str) -> tuple[Task, ...]:
    if isinstance(source, BenchmarkFolder):
        known = BENCHMARKS[source.name].tasks
        return parse_tasks(texts or known, known)
    if not texts:
        found = " ".join(name + _TO_DECLARE.get(kind_of(name), "") for name in source.sources[:12])
        raise UserError(
            f"Say what the labels of {location} are, in the recipe or as in: --tasks {found or 'depth'}\n"
            "docs/multitask_data.md lists the kinds and their options."
        )
    return parse_tasks(texts)


def open_splits(
    config: DataConfig, source: DenseSource, tasks: Sequence[Task]
) -> tuple[DenseImages, DenseImages | None, int]:
    """The images to train and to evaluate on, and how many there were before any were held out."""
    other = None
    if config.eval_data is not None:
        dataset = source.name if isinstance(source, BenchmarkFolder) else None
        splits = open_dense_source(config.eval_data, "--eval-data", dataset, config.image_column).splits(tasks)
        other = Source(in_tiles(splits, config.tile_size, DenseImages.tiled))
    own = Source(in_tiles(source.splits(tasks), config.tile_size, DenseImages.tiled))
    split, train, evaluation = choose_splits(config, own, other)
    samples, holds_out = len(train), evaluation is None
    if holds_out:
        train, evaluation = hold_out(train, config.holdout_share)
    tell_data(f"{len(train):,} images", config.data, split, evaluation, holds_out)
    if evaluation is not None and not holds_out:
        warn_of_shared(train, evaluation)
    return *cached_if_wanted(config, train, evaluation), samples
