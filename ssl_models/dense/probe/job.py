"""A linear probe on the cells of the feature map, learnt from masks and scored at their full size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import gather_rows, on_main
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.probe.masks import MASK_VALUES, ignored_value, open_masked, stored_mask
from ssl_models.dense.scores.regression import Linear, fit_logistic, labelled_pixels
from ssl_models.dense.scores.segmentation import count_overlap, mean_iou, overlap_scores, predict_classes
from ssl_models.dense.tasks import Task
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.probe import fit_probe

MOST_CELLS = 1 << 18
"""The probe learns from at most this many cells, with an equal share from each image."""
_POINTS_ACROSS_A_CELL = 4
_LONGEST_SIDE = 512
"""Larger images are shrunk before the per-pixel regression learns from them."""


class _Classifier(NamedTuple):
    """Anything that gives each image of a batch a map of logits."""

    logits: Callable[[ImageBatch], Tensor]
    """Gives (B, h, w, classes)."""
    class_values: Tensor
    """Each class's mask value."""


def score_dense(config: EvaluationConfig, embedder: Embedder) -> dict[str, Any]:
    """Fit the probe on the training masks, and return its scores on the others. All processes call it."""
    train, scored = open_masked(config)
    (task,) = train.tasks
    ignored = ignored_value(task)
    embedder.fit_to(train)

    cell_values, cell_features = _labelled_cells(train, embedder, config.run.seed)
    class_values, labels = cell_values.unique(return_inverse=True)
    if len(class_values) < 2:
        raise UserError(
            f"Apart from --ignore-value {ignored}, the masks show fewer than 2 classes at the size of the feature map. "
            "For small objects, raise --image-size."
        )
    learning_rates = config.classes.probe_rates
    probe = fit_probe(
        cell_features,
        labels,
        len(class_values),
        learning_rates,
        embedder.device,
        config.classes.weight_decay,
        config.run.epochs,
        config.run.seed,
    )

    best = probe.best
    of_cells = _Classifier(lambda batch: probe.logits(embedder.maps(batch), best), class_values)
    of_pixels = _pixel_regression(train, embedder)
    (counts, regression_counts), image_count = _count_pixels(scored, embedder, [of_cells, of_pixels])
    if not counts.any():
        raise UserError(f"Every pixel of the masks to score on has --ignore-value {ignored}.")
    scores = overlap_scores(counts)
    return {
        "dense_miou": scores["miou"],
        "constant_miou": scores["constant_miou"],
        "regression_miou": mean_iou(regression_counts),
        "dense_pixel_accuracy": scores["pixel_accuracy"],
        "probe_rate": learning_rates[best],
        "images": image_count,
        "train_cells": len(labels),
        "classes": _class_reports(task, scores["class_iou"]),
    }


def _maps_and_masks(images: DenseImages, batch: ImageBatch, embedder: Embedder) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each image's index, its (h, w, D) feature map, and its (H, W) mask."""
    for index, size, feature_map in zip(batch.indices, batch.sizes.tolist(), embedder.maps(batch), strict=True):
        yield index, feature_map, torch.from_numpy(stored_mask(images, index, size))


def _labelled_cells(train: DenseImages, embedder: Embedder, seed: int) -> tuple[Tensor, Tensor]:
    """Return the (N,) mask values and the (N, D) features of a random sample of the cells that have a class."""
    cells_per_image = max(1, MOST_CELLS // len(train))

    def sample_cells(batch: ImageBatch) -> Tensor:
        """Return one row for each image: its number of cells, and then each cell's value and features."""
        samples = []
        for index, feature_map, mask in _maps_and_masks(train, batch, embedder):
            values = _commonest_values(mask, *feature_map.shape[:2]).to(feature_map)
            cells = torch.cat([values, feature_map.flatten(0, 1)], dim=1)  # (h * w, 1 + D)
            order = permutation(len(cells), Purpose.SUBSET, seed, index)
            samples.append(cells[order[:cells_per_image]])
        return F.pad(torch.stack(samples).flatten(1), (1, 0), value=len(samples[0]))

    _, rows = embedder.collect(train, sample_cells)
    cell_count = int(rows[0, 0])
    cells = rows[:, 1:].unflatten(1, (cell_count, -1))  # (images, cells, 1 + D)
    cells = cells[cells[..., 0] != ignored_value(train.tasks[0])]
    return cells[:, 0].long(), cells[:, 1:]


def _commonest_values(mask: Tensor, rows: int, columns: int) -> Tensor:
    """Return the (rows * columns, 1) commonest value of a mask at a few points of each cell."""
    across = _POINTS_ACROSS_A_CELL
    points = F.interpolate(mask[None, None].float(), (rows * across, columns * across), mode="nearest-exact")
    points_by_cell = F.pixel_unshuffle(points, across)[0]  # (points, rows, columns)
    return points_by_cell.mode(0).values.view(-1, 1)


def _pixel_regression(train: DenseImages, embedder: Embedder) -> _Classifier:
    """Return the logistic regression on each pixel's own channels, which the backbone's features should beat."""
    (task,) = train.tasks

    def fit() -> tuple[list[int], Linear]:
        inputs, labels = labelled_pixels(train, task, embedder.network.preprocessing, _LONGEST_SIDE)
        if not len(labels):
            raise UserError("The masks have too few labelled pixels to learn from.")
        return fit_logistic(inputs, labels[:, 0])

    classes, numbers = on_main(fit)
    regression = Linear(*numbers)
    values = classes if task.legend is None else task.legend.values[classes].tolist()
    return _Classifier(lambda batch: regression(embedder.uncropped(batch)).permute(0, 2, 3, 1), torch.tensor(values))


def _count_pixels(scored: DenseImages, embedder: Embedder, classifiers: Sequence[_Classifier]) -> tuple[Tensor, int]:
    """Return each classifier's `count_overlap` by mask value, and the number of images that could be read."""
    device = embedder.device
    ignored = ignored_value(scored.tasks[0])
    class_values = [classifier.class_values.to(device) for classifier in classifiers]
    counts = torch.zeros(len(classifiers), 3, MASK_VALUES, dtype=torch.int64, device=device)

    def count_batch(batch: ImageBatch) -> Tensor:
        """Add a batch to `counts`. The result only lets the embedder check that each image's logits are finite."""
        all_logits = [classifier.logits(batch) for classifier in classifiers]
        for member, (index, size) in enumerate(zip(batch.indices, batch.sizes.tolist(), strict=True)):
            truth = torch.from_numpy(stored_mask(scored, index, size)).to(device)
            has_class = truth != ignored
            for overlap, values, logits in zip(counts, class_values, all_logits, strict=True):
                predicted = values[predict_classes(logits[member].permute(2, 0, 1), (truth.shape[0], truth.shape[1]))]
                overlap.add_(count_overlap(predicted[has_class], truth[has_class], MASK_VALUES))
        return all_logits[0].sum((1, 2, 3))

    indices, _ = embedder.collect(scored, count_batch)
    return torch.stack(gather_rows(counts.cpu())).sum(0), len(indices)


def _class_reports(task: Task, class_ious: dict[str, float]) -> dict[str, dict[str, Any]]:
    """Return each class's IoU by its mask value, with its name if a legend gives one."""
    if task.legend is None:
        return {value: {"iou": iou} for value, iou in class_ious.items()}
    names = {str(entry.value): entry.name for entry in task.legend.classes}
    return {value: {"name": names[value], "iou": iou} for value, iou in class_ious.items()}
