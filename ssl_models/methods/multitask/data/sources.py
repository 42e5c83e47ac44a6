"""What `--data` may name for dense tasks, and the images that a run takes from it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from ssl_models.config.shared import DataConfig
from ssl_models.data.holdout import hold_out
from ssl_models.data.listing import Listing
from ssl_models.data.loader import load_batches
from ssl_models.data.sampler import StepSampler
from ssl_models.data.sources import Source, absolute, locate
from ssl_models.data.training_data import TrainingData, cached_if_wanted, choose_splits, tell_data
from ssl_models.errors import UserError
from ssl_models.methods.multitask.config import DEMO_SHAPES
from ssl_models.methods.multitask.data.benchmarks import BenchmarkFolder, find_benchmark
from ssl_models.methods.multitask.data.crops import Cropping
from ssl_models.methods.multitask.data.demo import DemoShapes
from ssl_models.methods.multitask.data.dense_images import DenseImages
from ssl_models.methods.multitask.data.reader import DenseReader
from ssl_models.methods.multitask.data.task_folders import TaskFolders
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
    found = locate(location, streaming=False, flag=flag)
    if isinstance(found, Listing):
        return TaskFolders(found, image_column)
    if isinstance(found, Path):
        raise UserError(f"{flag} is {location}, a list of paths. Give the folder of images and labels, or a table.")
    from ssl_models.methods.multitask.data.task_columns import TaskColumns

    return TaskColumns(found, image_column)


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
        other = Source(
            dict(open_dense_source(config.eval_data, "--eval-data", dataset, config.image_column).splits(tasks))
        )
    split, train, evaluation = choose_splits(config, Source(dict(source.splits(tasks))), other)
    samples, holds_out = len(train), evaluation is None
    if holds_out:
        train, evaluation = hold_out(train, config.holdout_share)
    tell_data(f"{len(train):,} images", config.data, split, evaluation, holds_out)
    return *cached_if_wanted(config, train, evaluation), samples
