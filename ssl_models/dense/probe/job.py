"""A linear probe on the cells of the feature map, learnt from masks and scored at their full size."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import gather_rows
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.probe.masks import MASK_VALUES, ignored_value, open_masked, stored_mask
from ssl_models.dense.scores.segmentation import count_overlap, overlap_scores, predict_classes
from ssl_models.dense.tasks import Task
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.probe import fit_probe

MOST_CELLS = 1 << 18
"""The probe learns from at most this many cells, with an equal share from each image."""
_POINTS_ACROSS_A_CELL = 4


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
    counts, image_count = _count_pixels(scored, embedder, lambda cells: probe.logits(cells, best), class_values)
    if not counts.any():
        raise UserError(f"Every pixel of the masks to score on has --ignore-value {ignored}.")
    scores = overlap_scores(counts)
    return {
        "dense_miou": scores["miou"],
        "constant_miou": scores["constant_miou"],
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


def _count_pixels(
    scored: DenseImages, embedder: Embedder, logits_of: Callable[[Tensor], Tensor], class_values: Tensor
) -> tuple[Tensor, int]:
    """Return `count_overlap` over all processes, by mask value, and the number of images that could be read.

    `logits_of` turns (h, w, D) features into (h, w, classes) logits, and `class_values` has each class's mask value.
    """
    device = embedder.device
    ignored = ignored_value(scored.tasks[0])
    class_values = class_values.to(device)
    counts = torch.zeros(3, MASK_VALUES, dtype=torch.int64, device=device)

    def count_batch(batch: ImageBatch) -> Tensor:
        """Add a batch to `counts`. The result only lets the embedder check that each image's logits are finite."""
        logit_sums = []
        for _, feature_map, mask in _maps_and_masks(scored, batch, embedder):
            logits = logits_of(feature_map).permute(2, 0, 1)
            truth = mask.to(device)
            predicted = class_values[predict_classes(logits, (mask.shape[0], mask.shape[1]))]
            has_class = truth != ignored
            counts.add_(count_overlap(predicted[has_class], truth[has_class], MASK_VALUES))
            logit_sums.append(logits.sum())
        return torch.stack(logit_sums)

    indices, _ = embedder.collect(scored, count_batch)
    return torch.stack(gather_rows(counts.cpu())).sum(0), len(indices)


def _class_reports(task: Task, class_ious: dict[str, float]) -> dict[str, dict[str, Any]]:
    """Return each class's IoU by its mask value, with its name if a legend gives one."""
    if task.legend is None:
        return {value: {"iou": iou} for value, iou in class_ious.items()}
    names = {str(entry.value): entry.name for entry in task.legend.classes}
    return {value: {"name": names[value], "iou": iou} for value, iou in class_ious.items()}
