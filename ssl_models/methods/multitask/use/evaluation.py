"""Every score of a trained network."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from ssl_models.data.broken import BrokenFiles
from ssl_models.data.loader import Loading
from ssl_models.data.workers import in_parallel
from ssl_models.distributed import gather_json
from ssl_models.errors import UserError
from ssl_models.methods.multitask.loading import open_network
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.scores.edges import THRESHOLDS, edge_counts, ods_f
from ssl_models.methods.multitask.scores.maps import as_levels, as_map
from ssl_models.methods.multitask.scores.metrics import class_ious
from ssl_models.methods.multitask.scores.passes import Predicted, Sums, predictions
from ssl_models.methods.multitask.tasks import Task
from ssl_models.methods.multitask.use.comparison import compare, read_scores
from ssl_models.methods.multitask.use.config import DenseEvaluationConfig
from ssl_models.methods.multitask.use.prediction_folder import PredictionFolder
from ssl_models.methods.multitask.use.scored_images import TRUTH, ScoredImages
from ssl_models.training.hardware import cores_per_process, count_workers
from ssl_models.weights.files import Description

EdgeJob = tuple[str, np.ndarray, np.ndarray, float, bool]
"""A task's name, and the arguments of `edge_counts`."""


def evaluate(config: DenseEvaluationConfig, accelerator: Accelerator) -> tuple[dict[str, Any], dict[str, Any]]:
    """What was scored, and the scores. All processes call it."""
    network, description, file = open_network(config.weights)
    if config.adjusts_edges and not any(task.kind == "edges" for task in network.spec.tasks):
        raise UserError("This network predicts no edges. Leave out --edge-tolerance and --no-edge-suppression.")
    data = ScoredImages.choose(config, file, network.spec.tasks)
    files = {name: read_scores(name) for name in config.single_task if name.lower().endswith(".json")}
    runs = {name: open_network(name, "--single-task")[:2] for name in config.single_task if name not in files}
    scores = _score(config, accelerator, data, network, description)
    if config.single_task:
        unsaved = replace(config, output_dir=None)
        alone = {name: _score(unsaved, accelerator, data, *opened) for name, opened in runs.items()}
        scores |= compare(network.spec.tasks, scores, files | alone)
    return {"protocol": "multitask", "weights": config.weights, "data": data.place.eval_data or data.place.data}, scores


def _score(
    config: DenseEvaluationConfig,
    accelerator: Accelerator,
    data: ScoredImages,
    network: MultiTaskNetwork,
    description: Description,
) -> dict[str, Any]:
    tasks, images = data.open(network.spec.tasks, boundaries=config.odsf)
    loading = Loading(
        workers=count_workers(data.place.num_workers, accelerator),
        device=accelerator.device,
        autocast=accelerator.autocast,
        broken=BrokenFiles(config.max_broken_share, "It is left out."),
    )
    folder = None if config.output_dir is None else PredictionFolder(config.output_dir, network, description, images)
    sums, share = Sums(tasks, accelerator.device), math.ceil(config.batch_size / accelerator.num_processes)
    edges = [task for task in tasks if task.kind == "edges" and config.odsf]

    def edge_jobs() -> Iterator[EdgeJob]:
        for found in predictions(
            network.to(accelerator.device),
            images,
            description.preprocessing,
            loading,
            share,
            config.canvas_size or network.spec.canvas_size,
        ):
            sums.add(found)
            for member, index in enumerate(found.indices):
                if folder is not None:
                    folder.write(index, {task: _map(task, found, member) for task in tasks})
                for task in edges:
                    label = found.view.labels.get(task.name + TRUTH, found.view.labels[task.name])
                    if not (truth := found.unpadded(label, member)[0].cpu()).isnan().all():
                        levels, tolerance = as_levels(task, _map(task, found, member)), config.edge_tolerance
                        yield task.name, levels, truth.numpy(), tolerance or task.tolerance, config.edge_suppression

    counts = {task.name: np.zeros((3, len(THRESHOLDS)), np.int64) for task in edges}
    for name, one in in_parallel(_count_edges, edge_jobs(), cores_per_process() if edges else 0):
        counts[name] += one
    scores: dict[str, Any] = sums.finish(loading, len(images))
    for name, own in counts.items():
        if (pooled := np.sum(gather_json(own.tolist()), 0))[2].any():
            scores[f"{name}_odsF"] = ods_f(pooled)
    if not all(map(math.isfinite, scores.values())):
        raise UserError("The network's predictions are not finite, so there are no scores.")
    with_classes = (task for task in tasks if task.has_classes and f"{task.name}_mIoU" in scores)
    return scores | {f"{task.name}_classes": _by_class(task, sums.by_task[task]) for task in with_classes}


def _map(task: Task, found: Predicted, member: int) -> torch.Tensor:
    return as_map(task, found.unpadded(found.outputs[task.name], member))


def _count_edges(job: EdgeJob) -> tuple[str, np.ndarray]:
    return job[0], edge_counts(*job[1:])


def _by_class(task: Task, confusion: torch.Tensor) -> dict[str, dict[str, float]]:
    rows = zip(class_ious(confusion).tolist(), confusion.sum(1).tolist(), strict=True)
    return {str(number): {"IoU": iou, "pixels": pixels} for number, (iou, pixels) in enumerate(rows, task.first)}
