"""Scores of predicted class maps, pooled over all pixels."""

from statistics import fmean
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


def overlap_of_confusion(confusion: Tensor) -> Tensor:
    """Return `count_overlap` from a (true, predicted) matrix of pixels."""
    return torch.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)])


def class_ious(counts: Tensor) -> dict[int, float]:
    """From `count_overlap`, in percent. A class that is in neither the labels nor the predictions has none."""
    right, predicted, true = counts.cpu().double()
    present = (predicted + true).nonzero()[:, 0]
    ious = 100 * (right / (predicted + true - right))[present]
    return dict(zip(present.tolist(), ious.tolist(), strict=True))


def mean_iou(counts: Tensor) -> float:
    """The mean of the `class_ious`."""
    return fmean(class_ious(counts).values())


def constant_mean_iou(counts: Tensor) -> float:
    """The `mean_iou` of the best guess that ignores the images: the commonest class everywhere."""
    true = counts[2].cpu().double()
    return 100 * float(true.max() / true.sum() / true.count_nonzero())


def overlap_scores(counts: Tensor) -> dict[str, Any]:
    """From `count_overlap`, in percent."""
    right, _, true = counts.double()
    return {
        "miou": mean_iou(counts),
        "constant_miou": constant_mean_iou(counts),
        "pixel_accuracy": 100 * float(right.sum() / true.sum()),
        "class_iou": {str(value): iou for value, iou in class_ious(counts).items()},
    }
