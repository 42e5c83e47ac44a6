"""Each task's scores, from sums that stay on the device and add up over batches and processes."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.dense.classes.legend import LegendEntry
from ssl_models.dense.scores.segmentation import class_ious, constant_mean_iou, mean_iou, overlap_of_confusion
from ssl_models.dense.tasks import MASK_KINDS, Task
from ssl_models.methods.multitask.loss import known_pixels, pixel_losses
from ssl_models.nn.precision import at_least_float32

MAIN = {"classes": "mIoU", "parts": "mIoU", "saliency": "mIoU", "edges": "odsF", "normals": "mErr", "depth": "RMSE"}
"""The score that stands for a task. While training, edges have their loss in its place."""
LOWER_IS_BETTER = ("mErr", "RMSE", "loss")
_THRESHOLDS = 19
_BETA_SQUARED = 0.3
_OF_SALIENCY = (LegendEntry(0, "background"), LegendEntry(1, "foreground"))
CONSTANT = "constant_mIoU"
"""The score of a guess that ignores the image, which stands beside each mIoU."""


def task_sums(task: Task, output: Tensor, label: Tensor) -> Tensor:
    """For raw outputs (B, K, H, W), and labels with NaN where they are unknown. Its shape follows from the task."""
    known, values = known_pixels(label)
    output = at_least_float32(output)
    exact = torch.float32 if output.device.type == "mps" else torch.float64
    if task.has_classes:
        pairs = values.long() * task.classes + output.argmax(1, keepdim=True)
        return _histogram(pairs.flatten()[None], known.flatten()[None], task.classes**2).view(task.classes, -1)
    if task.kind == "saliency":
        return _saliency_sums(output.softmax(1)[:, 1:], values, known, exact)
    if task.kind == "depth":
        known = known & (values > 0) & (values < (task.max_depth or math.inf))
        errors = (output.clamp(min=0) - values).square()
    elif task.kind == "normals":
        predicted, true = F.normalize(output), F.normalize(values)
        apart, together = (x.norm(dim=1, keepdim=True) for x in (predicted - true, predicted + true))
        errors = torch.rad2deg(2 * torch.atan2(apart, together))
    else:
        errors = pixel_losses(task, output, values)
    return torch.stack([errors.where(known, 0).sum(dtype=exact), known.sum().to(exact)])


def image_error(task: Task, output: Tensor, label: Tensor) -> Tensor:
    """The share of wrong pixels in a mask, or else the task's own error. NaN without a labelled pixel."""
    if task.has_classes or task.kind == "saliency":
        known, values = known_pixels(label)
        return ((output.argmax(1, keepdim=True) != values) & known).sum() / known.sum()
    total, pixels = task_sums(task, output, label)
    return (total / pixels).sqrt() if task.kind == "depth" else total / pixels


def _histogram(bins: Tensor, counted: Tensor, size: int) -> Tensor:
    """(B, N) -> (B, size) int64. `bincount` would read its input's largest value to the host."""
    return bins.new_zeros(len(bins), size).scatter_add_(1, bins, counted.long())


def _saliency_sums(chances: Tensor, values: Tensor, known: Tensor, exact: torch.dtype) -> Tensor:
    """(6, thresholds): hits, predicted, true and labelled pixels, the sum of the images' IoUs, and their number."""
    thresholds = torch.arange(1, _THRESHOLDS + 1, device=chances.device, dtype=chances.dtype) / (_THRESHOLDS + 1)
    bins = torch.bucketize(chances.contiguous(), thresholds, right=True) + (_THRESHOLDS + 1) * values.long()
    counts = _histogram(bins.flatten(1), known.flatten(1), 2 * (_THRESHOLDS + 1)).view(len(bins), 2, -1)
    reaching = counts.flip(2).cumsum(2).flip(2).to(exact)
    hits, predicted, true = reaching[:, 1, 1:], reaching[:, :, 1:].sum(1), reaching[:, 1, :1].expand(-1, _THRESHOLDS)
    union, labelled = predicted + true - hits, known.flatten(1).any(1, keepdim=True).to(exact).expand_as(hits)
    iou = torch.where(union > 0, hits / union, 1)
    pixels = reaching[:, :, :1].sum(1).expand_as(hits)
    return torch.stack([hits, predicted, true, pixels, iou * labelled, labelled]).sum(1)


def task_scores(task: Task, sums: Tensor) -> dict[str, float]:
    """Empty if no pixel was labelled."""
    sums = sums.cpu().double()
    if not (sums.sum() if task.has_classes else sums[-1].sum()):
        return {}
    if task.kind in MASK_KINDS:
        return _mask_scores(task, sums)
    mean = float(sums[0] / sums[1])
    return {"RMSE": math.sqrt(mean)} if task.kind == "depth" else {"mErr" if task.kind == "normals" else "loss": mean}


def _mask_scores(task: Task, sums: Tensor) -> dict[str, float]:
    scores = {}
    if task.kind == "saliency":
        hits, predicted, true, _, iou, images = sums
        best = ((1 + _BETA_SQUARED) * hits / (_BETA_SQUARED * true + predicted)).nan_to_num(0).max()
        scores["maxF"] = 100 * float(best)
        if task.has_paper_scores:
            return scores | {"mIoU": 100 * float((iou / images).max())}
    counts = _overlap(task, sums)
    if task.has_paper_scores:  # A class that is neither labelled nor predicted scores 0.
        return {"mIoU": sum(class_ious(counts).values()) / task.classes}
    return scores | {"mIoU": mean_iou(counts), CONSTANT: constant_mean_iou(counts)}


def _overlap(task: Task, sums: Tensor) -> Tensor:
    """Return a mask's `count_overlap`. Saliency has two classes, with a chance of one half between them."""
    if task.has_classes:
        return overlap_of_confusion(sums)
    hits, predicted, true, pixels = sums[:4, _THRESHOLDS // 2]
    of_background = torch.stack([pixels - predicted - true + hits, pixels - predicted, pixels - true])
    return torch.stack([of_background, torch.stack([hits, predicted, true])], 1)


class ClassScore(NamedTuple):
    entry: LegendEntry
    iou: float
    pixels: int
    """How many the labels have."""


def class_scores(task: Task, sums: Tensor) -> list[ClassScore]:
    """Return those of the classes whose mean is the task's mIoU. Other scores have none."""
    if task.kind not in MASK_KINDS or (task.kind == "saliency" and task.has_paper_scores) or not sums.any():
        return []
    counts = _overlap(task, sums.cpu())
    entries = task.full_legend.classes if task.has_classes else _OF_SALIENCY
    ious = class_ious(counts)
    if task.has_paper_scores:
        ious = dict.fromkeys(range(task.classes), 0.0) | ious
    return [ClassScore(entries[at], iou, int(counts[2, at])) for at, iou in ious.items()]


def main_names(tasks: Iterable[Task], scores: Mapping[str, float]) -> list[str]:
    """Each task's own among scores that are named TASK_METRIC."""
    candidates = ((f"{task.name}_{MAIN[task.kind]}", f"{task.name}_loss") for task in tasks)
    return [names[0] if names[0] in scores else names[1] for names in candidates if scores.keys() & names]


def direction(name: str) -> int:
    return -1 if name.endswith(LOWER_IS_BETTER) else 1


def overall(scores: Mapping[str, float]) -> float:
    """The geometric mean, with errors inverted. It ranks networks much as delta-m does, and needs no baseline."""
    logs = [direction(name) * math.log(max(value, 1e-30)) for name, value in scores.items()]
    return math.exp(sum(logs) / len(logs))


def delta_m(scores: Mapping[str, float], single_task: Mapping[str, float]) -> float:
    """The mean gain over `single_task`, in percent (Maninis, Radosavovic and Kokkinos 2019)."""
    gains = [direction(name) * (scores[name] - alone) / alone for name, alone in single_task.items()]
    return 100 * sum(gains) / len(gains)
