"""The work of evaluate_multitask: every score, and delta-m beside single-task networks."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from ssl_models.core.distributed import gather_json
from ssl_models.core.errors import UserError
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import Loading
from ssl_models.data.workers import in_parallel
from ssl_models.dense.config import DenseEvaluationConfig
from ssl_models.dense.evaluation.scored_images import TRUTH, OpenedNetwork, ScoredImages
from ssl_models.dense.prediction.folder import WORST, PredictionFolder
from ssl_models.dense.scores.edges import THRESHOLDS, edge_counts, ods_f
from ssl_models.dense.scores.examples import WorstImages, worst_sheet
from ssl_models.dense.scores.maps import as_levels, as_map
from ssl_models.dense.scores.metrics import MAIN, class_scores, delta_m
from ssl_models.dense.scores.passes import Predicted, Sums, predictions
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.loading import open_multitask_network
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.training.hardware import cores_per_process, count_workers
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

_WORST = 8
EdgeJob = tuple[str, np.ndarray, np.ndarray, float, bool]
"""A task's name, and the arguments of `edge_counts`."""


def evaluate(config: DenseEvaluationConfig, accelerator: Accelerator) -> tuple[dict[str, Any], dict[str, Any]]:
    """What was scored, and the scores. All processes call it."""
    opened = OpenedNetwork(*open_multitask_network(config.weights))
    network, description, _ = opened
    if config.adjusts_edges and not any(task.kind == "edges" for task in network.spec.tasks):
        raise UserError("This network predicts no edges. Leave out --edge-tolerance and --no-edge-suppression.")
    files = {name: read_scores(name) for name in config.single_task if name.lower().endswith(".json")}
    runs = {
        name: OpenedNetwork(*open_multitask_network(name, "--single-task"))
        for name in config.single_task
        if name not in files
    }
    data = ScoredImages.choose(config, [opened, *runs.values()])
    with ExitStack() as resources:
        scores = _score(config, accelerator, data, network, description, resources)
    if config.single_task:
        alone = {name: _score(config, accelerator, data, run.network, run.description) for name, run in runs.items()}
        scores |= compare(network.spec.tasks, scores, files | alone)
    return {"protocol": "multitask", "weights": config.weights, "data": data.place.eval_data or data.place.data}, scores


def _score(
    config: DenseEvaluationConfig,
    accelerator: Accelerator,
    data: ScoredImages,
    network: MultiTaskNetwork,
    description: ModelMetadata,
    saving: ExitStack | None = None,
) -> dict[str, Any]:
    """With `saving`, which holds the folder's lock, the predictions go to any --output-dir."""
    tasks, images = data.open(network.spec.tasks, config.odsf, description.settings.get("tile_size"))
    images = images.read_as(description.preprocessing.reading)
    loading = Loading(
        workers=count_workers(data.place.num_workers, accelerator),
        device=accelerator.device,
        autocast=accelerator.autocast,
        broken=BrokenFiles(config.max_broken_share, "It is left out."),
    )
    folder = None
    if saving is not None and config.output_dir is not None:
        folder = saving.enter_context(closing(PredictionFolder(config.output_dir, network, description, images)))
    sums, share = Sums(tasks, accelerator.device), math.ceil(config.batch_size / accelerator.num_processes)
    edges = [task for task in tasks if task.kind == "edges" and config.odsf]

    worst = WorstImages(tasks if folder else ())
    predict = partial(
        predictions,
        network.to(accelerator.device),
        preprocessing=description.preprocessing,
        loading=loading,
        batch_size=share,
        canvas_size=config.canvas_size or network.spec.canvas_size,
    )

    def edge_jobs() -> Iterator[EdgeJob]:
        for found in predict(images=images):
            sums.add(found)
            worst.add(found)
            for member, index in enumerate(found.indices):
                if folder is not None:
                    folder.write(index, {task: _map(task, found, member) for task in tasks})
                for task in edges:
                    label = found.view.labels.get(task.name + TRUTH, found.view.labels[task.name])
                    if not (truth := found.unpadded(label, member)[0].cpu()).isnan().all():
                        levels, tolerance = as_levels(task, _map(task, found, member)), config.edge_tolerance
                        yield task.name, levels, truth.numpy(), tolerance or task.tolerance, config.edge_suppression

    counts = {task.name: np.zeros((3, len(THRESHOLDS)), np.int64) for task in edges}
    for name, one in in_parallel(
        _count_edges, edge_jobs(), cores_per_process() if edges and cores_per_process() > 1 else 0
    ):
        counts[name] += one
    scores: dict[str, Any] = sums.finish(loading, len(images))
    for name, own in counts.items():
        if (pooled := np.sum(gather_json(own.tolist()), 0))[2].any():
            scores[f"{name}_odsF"] = ods_f(pooled)
    if not all(map(math.isfinite, scores.values())):
        raise UserError("The network's predictions are not finite, so there are no scores.")
    for task, chosen in worst.gather(_WORST if config.worst is None else config.worst).items():
        if folder is not None and accelerator.is_main_process:
            folder.keep_worst(task, worst_sheet(task, chosen, images, predict, description.preprocessing))
            log.info(f"{folder.folder / WORST / task.name}.jpg shows the {len(chosen)} worst image(s) of {task.name}.")
    by_class = {f"{task.name}_classes": _by_class(task, sums.by_task[task]) for task in tasks}
    return scores | {name: rows for name, rows in by_class.items() if rows}


def _map(task: Task, found: Predicted, member: int) -> torch.Tensor:
    return as_map(task, found.unpadded(found.outputs[task.name], member))


def _count_edges(job: EdgeJob) -> tuple[str, np.ndarray]:
    return job[0], edge_counts(*job[1:])


def _by_class(task: Task, sums: torch.Tensor) -> dict[str, dict[str, Any]]:
    has_names = task.legend is not None or task.kind == "saliency"
    return {
        str(entry.value): ({"name": entry.name} if has_names else {}) | {"IoU": iou, "pixels": pixels}
        for entry, iou, pixels in class_scores(task, sums)
    }


def read_scores(location: str) -> dict[str, Any]:
    try:
        stored = json.loads(Path(location).expanduser().read_bytes())
        return {str(name): value for name, value in stored.items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f'--single-task is {location}, which is no JSON such as {{"semseg_mIoU": 41.2}}: {error}'
        ) from None


def compare(tasks: Sequence[Task], scores: Mapping[str, Any], alone: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    baselines: dict[str, float] = {}
    for name in (f"{task.name}_{MAIN[task.kind]}" for task in tasks):
        found = [(where, x) for where, own in alone.items() for key, x in own.items() if key.lower() == name.lower()]
        if len(found) > 1:
            raise UserError(f"--single-task {found[0][0]} and {found[1][0]} both give {name}. Keep one.")
        if not found or name not in scores:
            log.info(f"delta-m leaves out {name}, as {'this run' if found else '--single-task'} has no such score.")
        elif (
            isinstance(found[0][1], bool) or not isinstance(found[0][1], int | float) or not 0 < found[0][1] < math.inf
        ):
            raise UserError(f"--single-task {found[0][0]} gives {found[0][1]!r} for {name}, and no number above 0.")
        else:
            baselines[name] = found[0][1]
    if not baselines:
        raise UserError("--single-task has no score for any of this network's tasks. Their names must be the same.")
    table = {
        name: {"this": scores[name], "alone": x, "delta_m": delta_m(scores, {name: x})} for name, x in baselines.items()
    }
    title = "delta_m" if len(baselines) == len(tasks) else "partial_delta_m"
    return {"single_task": table, title: delta_m(scores, baselines)}
