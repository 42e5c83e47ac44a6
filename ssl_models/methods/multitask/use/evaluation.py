"""The work of evaluate_multitask: the images to score, every score, and delta-m beside single-task networks."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from ssl_models.config.fields import build
from ssl_models.config.yaml_files import read_settings
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.division import Division
from ssl_models.data.loader import Loading
from ssl_models.data.locating import absolute
from ssl_models.data.sources import in_tiles
from ssl_models.data.splits import scored_split
from ssl_models.data.workers import in_parallel
from ssl_models.distributed import gather_json
from ssl_models.errors import UserError
from ssl_models.methods.multitask.config import DenseDataConfig, MultiTaskConfig
from ssl_models.methods.multitask.data.benchmarks import BOUNDARIES, BenchmarkFolder
from ssl_models.methods.multitask.data.dense_images import DenseImages
from ssl_models.methods.multitask.data.sources import divide_dense, open_dense_source, with_labels
from ssl_models.methods.multitask.loading import open_network
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.scores.edges import THRESHOLDS, edge_counts, ods_f
from ssl_models.methods.multitask.scores.examples import WorstImages, worst_sheet
from ssl_models.methods.multitask.scores.maps import as_levels, as_map
from ssl_models.methods.multitask.scores.metrics import MAIN, class_ious, delta_m
from ssl_models.methods.multitask.scores.passes import Predicted, Sums, predictions
from ssl_models.methods.multitask.tasks import ADJUSTABLE, BENCHMARKS, Task
from ssl_models.methods.multitask.use.config import DenseEvaluationConfig
from ssl_models.methods.multitask.use.prediction_folder import WORST, PredictionFolder
from ssl_models.training.best_weights import BEST_FOLDER
from ssl_models.training.earlier_run import stored_identity
from ssl_models.training.hardware import cores_per_process, count_workers
from ssl_models.weights.files import Description

log = logging.getLogger(__name__)

TRUTH = "/truth"
"""Added to an edge task's name for a benchmark's boundaries. No task's own name can hold it."""
_WORST = 8
EdgeJob = tuple[str, np.ndarray, np.ndarray, float, bool]
"""A task's name, and the arguments of `edge_counts`."""


@dataclass(frozen=True)
class ScoredImages:
    place: DenseDataConfig
    run: Mapping[str, Any] | None = None
    """The identity of the run whose own evaluation images these are."""

    @classmethod
    def choose(cls, config: DenseEvaluationConfig, weights: Path, tasks: Sequence[Task]) -> "ScoredImages":
        given = {name: getattr(config, name) for name in ("eval_split", "dataset", "image_column", "name_pattern")}
        given = {name: value for name, value in given.items() if value is not None}
        given |= {"exclude": config.exclude} if config.exclude else {}
        given |= {"max_broken_share": config.max_broken_share, "num_workers": config.num_workers}
        saved = _config_of_run(weights)
        if config.eval_data is None and saved is not None:
            run = build(MultiTaskConfig, read_settings(saved, MultiTaskConfig) | {"output_dir": str(saved.parent)})
            if config.data is None or absolute(config.data) == run.data.data:
                return cls(replace(run.data, cache_in_memory=False, **given), _identity_of(run))
        if (location := config.eval_data or config.data) is None:
            raise UserError(f"{config.weights} is no run's folder, so it names no images. Give them as --data.")
        for name, benchmark in BENCHMARKS.items():
            if Path(absolute(location), benchmark.folder).is_dir() and {*tasks} <= {*benchmark.tasks.values()}:
                given.setdefault("dataset", name)
        return cls(DenseDataConfig(data=location, **given))

    def open(self, tasks: Sequence[Task], boundaries: bool, tile_size: int | None) -> tuple[list[Task], DenseImages]:
        """Those of `tasks` that have labels here, and the images. With `boundaries`, a benchmark's are read too."""
        place, location = self.place, str(self.place.data)
        source = open_dense_source(location, "--data", place.dataset, place)
        scored = with_labels(tasks, source)
        if missing := ", ".join(task.source for task in tasks if task not in scored):
            if not scored:
                raise UserError(f"{location} has labels for none of: {missing}. It has: {', '.join(source.sources)}.")
            log.warning(f"{location} has no labels named {missing}, so those are not scored.")
        read = scored
        if isinstance(source, BenchmarkFolder):
            scored = [_as_in_benchmark(task, source.name) for task in scored]
            edges = [task for task in scored if task.kind == "edges" and boundaries]
            read = scored + [replace(task, name=task.name + TRUTH, source=BOUNDARIES, scale=None) for task in edges]
        if self.run is not None:
            division = divide_dense(replace(place, tile_size=tile_size), source, read, self.run)
            _refuse_another_division(division)
            if division.evaluation is None:
                raise UserError(
                    "The run was trained on all its images, so there is nothing to score on. Give --eval-data."
                )
            return scored, division.evaluation
        splits = in_tiles(source.splits(read), tile_size, DenseImages.tiled)
        images = splits[split := scored_split(splits, place.eval_split, location)]()
        log.info(f"Scoring {len(images):,} images from {location}{f' ({split})' if split else ''}.")
        return scored, images


def _identity_of(run: MultiTaskConfig) -> Mapping[str, Any]:
    identity = stored_identity(run)
    if identity is None:
        raise UserError(f"{run.output.output_dir} no longer says which images it held out. Give --eval-data.")
    return identity


def _refuse_another_division(division: Division[DenseImages]) -> None:
    """A hold-out that is chosen anew may take images that the run was trained on."""
    if division.record["held_out"] and not division.is_recalled:
        raise UserError(
            "The run's data has changed since it was trained, so the images that it held out are no longer known. "
            "Give other images as --eval-data."
        )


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


def evaluate(config: DenseEvaluationConfig, accelerator: Accelerator) -> tuple[dict[str, Any], dict[str, Any]]:
    """What was scored, and the scores. All processes call it."""
    network, description, file = open_network(config.weights)
    if config.adjusts_edges and not any(task.kind == "edges" for task in network.spec.tasks):
        raise UserError("This network predicts no edges. Leave out --edge-tolerance and --no-edge-suppression.")
    data = ScoredImages.choose(config, file, network.spec.tasks)
    files = {name: read_scores(name) for name in config.single_task if name.lower().endswith(".json")}
    runs = {name: open_network(name, "--single-task")[:2] for name in config.single_task if name not in files}
    with ExitStack() as resources:
        scores = _score(config, accelerator, data, network, description, resources)
    if config.single_task:
        alone = {name: _score(config, accelerator, data, *opened) for name, opened in runs.items()}
        scores |= compare(network.spec.tasks, scores, files | alone)
    return {"protocol": "multitask", "weights": config.weights, "data": data.place.eval_data or data.place.data}, scores


def _score(
    config: DenseEvaluationConfig,
    accelerator: Accelerator,
    data: ScoredImages,
    network: MultiTaskNetwork,
    description: Description,
    saving: ExitStack | None = None,
) -> dict[str, Any]:
    """With `saving`, which holds the folder's lock, the predictions go to any --output-dir."""
    tasks, images = data.open(network.spec.tasks, config.odsf, description.settings.get("tile_size"))
    images = images.read_as(description.preprocessing.values)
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
    with_classes = (task for task in tasks if task.has_classes and f"{task.name}_mIoU" in scores)
    return scores | {f"{task.name}_classes": _by_class(task, sums.by_task[task]) for task in with_classes}


def _map(task: Task, found: Predicted, member: int) -> torch.Tensor:
    return as_map(task, found.unpadded(found.outputs[task.name], member))


def _count_edges(job: EdgeJob) -> tuple[str, np.ndarray]:
    return job[0], edge_counts(*job[1:])


def _by_class(task: Task, confusion: torch.Tensor) -> dict[str, dict[str, Any]]:
    rows = zip(task.full_legend.classes, class_ious(confusion).tolist(), confusion.sum(1).tolist(), strict=True)
    return {
        str(entry.value): ({"name": entry.name} if task.legend else {}) | {"IoU": iou, "pixels": pixels}
        for entry, iou, pixels in rows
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
            log.warning(f"delta-m leaves out {name}, as {'this run' if found else '--single-task'} has no such score.")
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
    return {"single_task": table, "delta_m": delta_m(scores, baselines)}
