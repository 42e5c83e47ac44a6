"""A linear probe on the cells of the feature map, learnt from masks and scored at their full size."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import gather_rows
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.dense.probe.masks import MASK_VALUES, MaskedImages, open_masked
from ssl_models.dense.scores.segmentation import count_overlap, overlap_scores, predict_classes
from ssl_models.evaluation.config import EvaluationConfig
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.probe import fit_probe

MOST_CELLS = 1 << 18
_POINTS_ACROSS_A_CELL = 4


def score_dense(config: EvaluationConfig, embedder: Embedder) -> dict[str, Any]:
    train, held = open_masked(config)
    embedder.fit_to(train.images)
    ignored, device = train.ignore, embedder.device
    cells_each = max(1, MOST_CELLS // len(train.images))

    def pairs(data: MaskedImages, batch: ImageBatch) -> Iterator[tuple[int, Tensor, Tensor]]:
        for index, size, cells in zip(batch.indices, batch.sizes.tolist(), embedder.maps(batch), strict=True):
            yield index, cells, torch.from_numpy(data.mask(index, size))

    def labelled_cells(batch: ImageBatch) -> Tensor:
        """(B, cells, 1 + D), with the class first."""
        rows = []
        for index, cells, mask in pairs(train, batch):
            row = torch.cat([_cell_classes(mask, *cells.shape[:2]).to(cells), cells.flatten(0, 1)], dim=1)
            rows.append(row[permutation(len(row), Purpose.SUBSET, config.run.seed, index)[:cells_each]])
        return F.pad(torch.stack(rows).flatten(1), (1, 0), value=len(rows[0]))  # A row starts with its number of cells.

    _, rows = embedder.collect(train.images, labelled_cells)
    rows = rows[:, 1:].unflatten(1, (int(rows[0, 0]), -1))
    rows = rows[rows[..., 0] != ignored]
    values, labels = rows[:, 0].long().unique(return_inverse=True)
    if len(values) < 2:
        raise UserError(
            f"Apart from --ignore-value {ignored}, the masks show fewer than 2 classes at the size of the feature map. "
            "For small objects, raise --image-size."
        )
    learning_rates = config.classes.probe_rates
    probe = fit_probe(
        rows[:, 1:],
        labels,
        len(values),
        learning_rates,
        device,
        config.classes.weight_decay,
        config.run.epochs,
        config.run.seed,
    )
    best, values, counts = probe.best, values.to(device), torch.zeros(3, MASK_VALUES, dtype=torch.int64, device=device)

    def count_pixels(batch: ImageBatch) -> Tensor:
        """Adds to `counts`. What it returns only shows whether each image's logits are finite."""
        sums = []
        for _, cells, mask in pairs(held, batch):
            logits, truth = probe.logits(cells, best).permute(2, 0, 1), mask.to(device)
            predicted = values[predict_classes(logits, (mask.shape[0], mask.shape[1]))]
            counts.add_(count_overlap(predicted[truth != ignored], truth[truth != ignored], MASK_VALUES))
            sums.append(logits.sum())
        return torch.stack(sums)

    indices, _ = embedder.collect(held.images, count_pixels)
    total = torch.stack(gather_rows(counts.cpu())).sum(0)
    if not total.any():
        raise UserError(f"Every pixel of the masks to score on has --ignore-value {ignored}.")
    scores = overlap_scores(total)
    names = {str(entry.value): entry.name for entry in train.legend.classes} if train.legend else {}
    return {
        "dense_miou": scores["miou"],
        "constant_miou": scores["constant_miou"],
        "dense_pixel_accuracy": scores["pixel_accuracy"],
        "probe_rate": learning_rates[best],
        "images": len(indices),
        "train_cells": len(labels),
        "classes": {
            value: ({"name": names[value]} if names else {}) | {"iou": iou}
            for value, iou in scores["class_iou"].items()
        },
    }


def _cell_classes(mask: Tensor, rows: int, columns: int) -> Tensor:
    """(rows * columns, 1): the commonest value at a few points of each cell."""
    across = _POINTS_ACROSS_A_CELL
    points = F.interpolate(mask[None, None].float(), (rows * across, columns * across), mode="nearest-exact")
    return F.pixel_unshuffle(points, across)[0].mode(0).values.view(-1, 1)
