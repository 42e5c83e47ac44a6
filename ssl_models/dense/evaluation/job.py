"""The work of evaluate_multitask: every score, and delta-m beside single-task networks."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from accelerate import Accelerator
from torch import Tensor

from ssl_models.core.distributed import gather_json
from ssl_models.core.errors import UserError
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import Loading
from ssl_models.data.workers import in_parallel
from ssl_models.dense.config import DenseEvaluationConfig
from ssl_models.dense.evaluation.scored_images import (
    BOUNDARIES_SUFFIX,
    ReadRunConfig,
    ScoredImages,
    find_training_images,
)
from ssl_models.dense.evaluation.single_task import compare, read_scores
from ssl_models.dense.network import OpenedNetwork, with_known_reading
from ssl_models.dense.prediction.folder import WORST, PredictionFolder
from ssl_models.dense.scores.cases import Cases
from ssl_models.dense.scores.edges import THRESHOLDS, edge_counts, ods_f
from ssl_models.dense.scores.examples import WorstImages, worst_sheet
from ssl_models.dense.scores.guesses import Guesses, GuessSums, fit_guesses
from ssl_models.dense.scores.maps import as_levels, as_map
from ssl_models.dense.scores.metrics import class_scores
from ssl_models.dense.scores.passes import predictions
from ssl_models.dense.scores.predicted import Predicted
from ssl_models.dense.scores.sums import Sums
from ssl_models.dense.tasks import Task
from ssl_models.training.machine.cores import cores_per_process
from ssl_models.training.machine.hardware import count_workers

log = logging.getLogger(__name__)

_DEFAULT_WORST_IMAGES = 8


def evaluate(
    config: DenseEvaluationConfig,
    accelerator: Accelerator,
    opened: OpenedNetwork,
    single_task_networks: Mapping[str, OpenedNetwork],
    read_run_config: ReadRunConfig,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Score a network on images that it has not seen. All processes call it.

    Args:
        config: The flags.
        accelerator: Gives the device and its precision.
        opened: The network of --weights.
        single_task_networks: The network of each of `config.single_task_runs`.
        read_run_config: Reads the settings of the run that a network came from, which name its images.

    Returns:
        A description of what was scored, and the scores.
    """
    tasks = opened.network.spec.tasks
    if config.adjusts_edges and not any(task.kind == "edges" for task in tasks):
        raise UserError("This network predicts no edges. Leave out --edge-tolerance and --no-edge-suppression.")
    baselines = {location: read_scores(location) for location in config.single_task_files}
    data = ScoredImages.choose(config, [opened, *single_task_networks.values()], read_run_config)

    evaluation = _Evaluation(config, accelerator, data, opened)
    scores = evaluation.score(evaluation.fit_guesses(read_run_config), config.output_dir)
    if config.single_task:
        for location, network in single_task_networks.items():
            baselines[location] = _Evaluation(config, accelerator, data, network).score(guesses={})
        scores |= compare(tasks, scores, baselines)
    scored_data = data.data_config.eval_data or data.data_config.data
    return {"protocol": "multitask", "weights": config.weights, "data": scored_data}, scores


class _EdgeJob(NamedTuple):
    """One image's edges to match, in a worker process: a task's name, and the arguments of `edge_counts`."""

    task_name: str
    levels: np.ndarray
    label: np.ndarray
    tolerance: float
    suppressed: bool


class _Evaluation:
    """One network's pass over the scored images."""

    def __init__(
        self, config: DenseEvaluationConfig, accelerator: Accelerator, data: ScoredImages, opened: OpenedNetwork
    ) -> None:
        network, metadata, _ = opened
        self._config = config
        self._is_main_process = accelerator.is_main_process
        self._tasks, images = data.open(network.spec.tasks, config.odsf, metadata.settings.get("tile_size"))
        metadata = with_known_reading(metadata, images, config.as_photos)
        self._opened = opened._replace(metadata=metadata)
        self._edge_tasks = [task for task in self._tasks if task.kind == "edges" and config.odsf]
        self._images = images
        self._loading = Loading(
            workers=count_workers(data.data_config.num_workers, accelerator),
            device=accelerator.device,
            autocast=accelerator.autocast,
            broken=BrokenFiles(config.max_broken_share, "It is left out."),
        )
        self._predict = partial(
            predictions,
            network.to(accelerator.device),
            preprocessing=metadata.preprocessing,
            loading=self._loading,
            batch_size=math.ceil(config.batch_size / accelerator.num_processes),
            canvas_size=config.canvas_size or network.spec.canvas_size,
        )

    def fit_guesses(self, read_run_config: ReadRunConfig) -> Guesses:
        """Return the trivial guesses, which learn from the network's own training images if those are still there."""
        network, metadata, _ = self._opened
        train = find_training_images(self._opened, read_run_config)
        if train is None:
            log.info("The network's training images are not at hand, so no per-pixel regression is scored beside it.")
            return {}
        return fit_guesses(train, metadata.preprocessing, network.spec.canvas_size)

    def score(self, guesses: Guesses, output_dir: str | None = None) -> dict[str, Any]:
        """Return all scores. The predictions, and a picture of each task's worst images, go into any `output_dir`."""
        if output_dir is None:
            return self._score(guesses, folder=None)
        network, metadata, _ = self._opened
        with closing(PredictionFolder(output_dir, network, metadata, self._images)) as folder:
            return self._score(guesses, folder)

    def _score(self, guesses: Guesses, folder: PredictionFolder | None) -> dict[str, Any]:
        cases = Cases.of(self._images)
        sums = Sums(self._tasks, self._loading.device, cases=cases)
        guess_sums = GuessSums(guesses, self._tasks, self._loading.device, cases)
        worst = WorstImages(self._tasks if folder else ())
        # The pass is a generator, so that other processes match the edges while the network goes on predicting.
        counts = _count_all_edges(self._edge_tasks, self._predict_all([sums, guess_sums, worst], folder))

        scores: dict[str, Any] = sums.finish(self._loading, len(self._images))
        scores |= _odsf_scores(counts)
        scores |= {name: score for name, score in guess_sums.finish().items() if name not in scores}
        if not all(map(math.isfinite, scores.values())):
            raise UserError("The network's predictions are not finite, so there are no scores.")
        if folder is not None:
            self._draw_worst(worst, folder)
        for task in self._tasks:
            table = _class_table(task, sums.by_task[task])
            if table:
                scores[f"{task.name}_classes"] = table
            if cases and task in sums.dice:
                scores[f"{task.name}_cases"] = sums.dice[task].table(cases.names)
        return scores

    def _predict_all(
        self, tallies: Sequence[Sums | GuessSums | WorstImages], folder: PredictionFolder | None
    ) -> Iterator[_EdgeJob]:
        """Add this process's images to the `tallies` and to `folder`, and yield the edges that are to be matched."""
        for batch in self._predict(images=self._images):
            for tally in tallies:
                tally.add(batch)
            for member, index in enumerate(batch.indices):
                if folder is not None:
                    folder.write(index, {task: _predicted_map(task, batch, member) for task in self._tasks})
                yield from self._edge_jobs(batch, member)

    def _edge_jobs(self, batch: Predicted, member: int) -> Iterator[_EdgeJob]:
        """Yield a job for each task of edges that this member of the batch has a label for."""
        labels = batch.view.labels
        for task in self._edge_tasks:
            padded_labels = labels.get(task.name + BOUNDARIES_SUFFIX, labels[task.name])
            label = batch.unpadded(padded_labels, member)[0].cpu()
            if label.isnan().all():
                continue
            yield _EdgeJob(
                task_name=task.name,
                levels=as_levels(task, _predicted_map(task, batch, member)),
                label=label.numpy(),
                tolerance=self._config.edge_tolerance or task.tolerance,
                suppressed=self._config.edge_suppression,
            )

    def _draw_worst(self, worst: WorstImages, folder: PredictionFolder) -> None:
        count = _DEFAULT_WORST_IMAGES if self._config.worst is None else self._config.worst
        worst_by_task = worst.gather(count)
        if not self._is_main_process:
            return
        for task, errors in worst_by_task.items():
            sheet = worst_sheet(task, errors, self._images, self._predict, self._opened.metadata.preprocessing)
            folder.write_worst(task, sheet)
            log.info(f"{folder.folder / WORST / task.name}.jpg shows the {len(errors)} worst image(s) of {task.name}.")


def _predicted_map(task: Task, batch: Predicted, member: int) -> Tensor:
    return as_map(task, batch.unpadded(batch.outputs[task.name], member))


def _count_all_edges(edge_tasks: Sequence[Task], jobs: Iterator[_EdgeJob]) -> dict[str, np.ndarray]:
    """Run through all `jobs`, and return the sum of each task's `edge_counts`."""
    cores = cores_per_process()
    workers = cores if edge_tasks and cores > 1 else 0
    totals = {task.name: np.zeros((3, len(THRESHOLDS)), np.int64) for task in edge_tasks}
    for task_name, counts in in_parallel(_count_edges, jobs, workers):
        totals[task_name] += counts
    return totals


def _count_edges(job: _EdgeJob) -> tuple[str, np.ndarray]:
    return job.task_name, edge_counts(job.levels, job.label, job.tolerance, job.suppressed)


def _odsf_scores(counts_by_task: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Pool the processes' counts, and return odsF for each task whose labels have an edge. All processes call it."""
    scores = {}
    for task_name, counts in counts_by_task.items():
        pooled = np.sum(gather_json(counts.tolist()), 0)
        true_pixels = pooled[2]
        if true_pixels.any():
            scores[f"{task_name}_odsF"] = ods_f(pooled)
    return scores


def _class_table(task: Task, sums: Tensor) -> dict[str, dict[str, Any]]:
    """Return each class's name, IoU and labelled pixels, by the value that the labels store for it."""
    has_names = task.legend is not None or task.kind == "saliency"
    table = {}
    for entry, iou, pixels in class_scores(task, sums):
        row: dict[str, Any] = {"name": entry.name} if has_names else {}
        table[str(entry.value)] = row | {"IoU": iou, "pixels": pixels}
    return table
