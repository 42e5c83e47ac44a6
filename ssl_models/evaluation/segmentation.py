"""Scores of predicted class maps, pooled over all pixels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CLASSES_AT_ONCE = 16


def predict_classes(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """(classes, h, w) -> (H, W) indices of the largest after bilinear enlargement, a few classes at a time."""
    best, found = logits.new_full(size, -torch.inf), logits.new_zeros(size, dtype=torch.int64)
    for first in range(0, len(logits), _CLASSES_AT_ONCE):
        values, at = F.interpolate(logits[None, first : first + _CLASSES_AT_ONCE], size, mode="bilinear")[0].max(0)
        best, found = torch.maximum(best, values), torch.where(values > best, at + first, found)
    return found


def count_overlap(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """(3, classes): each class's pixels that are rightly predicted, predicted, and true."""
    return torch.stack([x.bincount(minlength=classes) for x in (truth[predicted == truth], predicted, truth)])


def overlap_scores(counts: Tensor) -> dict[str, Any]:
    """In percent. A class that is in neither the labels nor the predictions has no part in the mean."""
    right, predicted, true = counts.double()
    present = (predicted + true).nonzero()[:, 0]
    iou = 100 * (right / (predicted + true - right))[present]
    return {
        "miou": float(iou.mean()),
        "pixel_accuracy": 100 * float(right.sum() / true.sum()),
        "class_iou": dict(zip(map(str, present.tolist()), iou.tolist(), strict=True)),
    }
