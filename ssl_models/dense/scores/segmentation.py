"""Scores of predicted class maps, pooled over all pixels. Multi-task training and the dense probe both use them.

Each score is computed from `counts`, a (3, classes) tensor with the number of pixels of each class that are rightly
predicted, that are predicted, and that are in the labels.
"""

from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CLASSES_AT_ONCE = 16


def predict_classes(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """Enlarge (classes, h, w) logits bilinearly to `size`, and return the (H, W) index of each pixel's largest.

    Only a few classes are enlarged at a time, to spare memory.
    """
    best_logits = logits.new_full(size, -torch.inf)
    best_classes = logits.new_zeros(size, dtype=torch.int64)
    for first in range(0, len(logits), _CLASSES_AT_ONCE):
        enlarged = F.interpolate(logits[None, first : first + _CLASSES_AT_ONCE], size, mode="bilinear")[0]
        values, indices = enlarged.max(0)
        best_classes = torch.where(values > best_logits, indices + first, best_classes)
        best_logits = torch.maximum(best_logits, values)
    return best_classes


def count_overlap(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """Return the (3, classes) counts of the (N,) predicted and true classes of some pixels."""
    correct = truth[predicted == truth]
    return torch.stack([pixels.bincount(minlength=classes) for pixels in (correct, predicted, truth)])


def overlap_of_confusion(confusion: Tensor) -> Tensor:
    """Return the (3, classes) counts of a (true, predicted) confusion matrix of pixels."""
    return torch.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)])


def class_ious(counts: Tensor) -> dict[int, float]:
    """Return each class's intersection over union in percent. One in neither labels nor predictions has none."""
    correct, predicted, true = counts.cpu().double()
    present = (predicted + true).nonzero()[:, 0]
    union = predicted + true - correct
    ious = 100 * (correct / union)[present]
    return dict(zip(present.tolist(), ious.tolist(), strict=True))


def mean_iou(counts: Tensor) -> float:
    """Return the mIoU in percent, over the classes that are in the labels or the predictions."""
    return fmean(class_ious(counts).values())


def constant_mean_iou(counts: Tensor) -> float:
    """Return the mIoU of the best guess that ignores the images, which is the commonest class everywhere."""
    true = counts[2].cpu().double()
    return 100 * float(true.max() / true.sum() / true.count_nonzero())


def overlap_scores(counts: Tensor) -> dict[str, Any]:
    """Return the mIoU, that of a constant guess, the pixel accuracy and each class's IoU, all in percent."""
    correct, _, true = counts.double()
    return {
        "miou": mean_iou(counts),
        "constant_miou": constant_mean_iou(counts),
        "pixel_accuracy": 100 * float(correct.sum() / true.sum()),
        "class_iou": {str(value): iou for value, iou in class_ious(counts).items()},
    }
