"""Each task's scores, from sums that stay on the device and add up over batches and processes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.dense.classes.legend import LegendEntry
from ssl_models.dense.pixel_losses import known_pixels, pixel_losses
from ssl_models.dense.scores.segmentation import class_ious, constant_mean_iou, mean_iou, overlap_of_confusion
from ssl_models.dense.tasks import MASK_KINDS, Task
from ssl_models.nn.precision import at_least_float32

MAIN_METRIC = {
    "classes": "mIoU",
    "parts": "mIoU",
    "saliency": "mIoU",
    "edges": "odsF",
    "normals": "mErr",
    "depth": "RMSE",
}
"""The score that stands for each kind of task. While training, edges have their loss in its place."""
LOWER_IS_BETTER = ("mErr", "RMSE", "loss")
CONSTANT_MIOU = "constant_mIoU"
"""The score of a guess that ignores the image, which stands beside each mIoU."""

_SALIENCY_THRESHOLDS = 19
"""They run from 0.05 to 0.95."""
_BETA_SQUARED = 0.3
"""The weight of recall against precision in saliency's F-measure."""
_SALIENCY_CLASSES = (LegendEntry(0, "background"), LegendEntry(1, "foreground"))


class ClassScore(NamedTuple):
    """One class's IoU in percent, and how many pixels of it the labels have."""

    entry: LegendEntry
    iou: float
    pixels: int


def task_sums(task: Task, output: Tensor, label: Tensor) -> Tensor:
    """Return the sums that a task's scores follow from, without reading anything from the device.

    Args:
        task: Decides the sums by its kind.
        output: The raw (B, K, H, W) output.
        label: (B, 1 or 3, H, W), with NaN where it is unknown.

    Returns:
        For classes, the (true, predicted) confusion matrix. For saliency, (6, thresholds) as `_saliency_sums` lists
        them. For the other kinds, the total error and the number of pixels.
    """
    known, target = known_pixels(label)
    output = at_least_float32(output)
    sum_dtype = torch.float32 if output.device.type == "mps" else torch.float64  # Apple's GPUs have no float64.
    if task.has_classes:
        cells = target.long() * task.classes + output.argmax(1, keepdim=True)
        confusion = _histogram(cells.flatten()[None], known.flatten()[None], task.classes**2)
        return confusion.view(task.classes, -1)
    if task.kind == "saliency":
        return _saliency_sums(output.softmax(1)[:, 1:], target, known, sum_dtype)
    if task.kind == "depth":
        known = known & (target > 0) & (target < (task.max_depth or math.inf))
        errors = (output.clamp(min=0) - target).square()
    elif task.kind == "normals":
        errors = _degrees_between(F.normalize(output), F.normalize(target))
    else:
        errors = pixel_losses(task, output, target)
    return torch.stack([errors.where(known, 0).sum(dtype=sum_dtype), known.sum().to(sum_dtype)])


def task_scores(task: Task, sums: Tensor) -> dict[str, float]:
    """Return a task's scores by metric, from its `task_sums`. There are none if no pixel was labelled."""
    sums = sums.cpu().double()
    labelled = sums.sum() if task.has_classes else sums[-1].sum()
    if not labelled:
        return {}
    if task.kind in MASK_KINDS:
        return _mask_scores(task, sums)
    mean_error = float(sums[0] / sums[1])
    if task.kind == "depth":
        return {"RMSE": math.sqrt(mean_error)}
    if task.kind == "normals":
        return {"mErr": mean_error}
    return {"loss": mean_error}


def class_scores(task: Task, sums: Tensor) -> list[ClassScore]:
    """Return the scores of the classes whose mean is the task's mIoU. Other scores have no classes."""
    is_mean_over_images = task.kind == "saliency" and task.has_paper_scores
    if task.kind not in MASK_KINDS or is_mean_over_images or not sums.any():
        return []
    overlap = mask_overlap(task, sums.cpu())
    true_pixels = overlap[2]
    entries = mask_classes(task)
    ious = class_ious(overlap)
    if task.has_paper_scores:
        ious = dict.fromkeys(range(task.classes), 0.0) | ious
    return [ClassScore(entries[index], iou, int(true_pixels[index])) for index, iou in ious.items()]


def mask_classes(task: Task) -> Sequence[LegendEntry]:
    """Return the classes of a task of masks, in the order of its outputs."""
    return task.full_legend.classes if task.has_classes else _SALIENCY_CLASSES


def image_error(task: Task, output: Tensor, label: Tensor) -> Tensor:
    """Return the share of wrong pixels in a mask, or else the task's own error. It is NaN without a labelled pixel."""
    if task.kind in MASK_KINDS:
        known, target = known_pixels(label)
        is_wrong = (output.argmax(1, keepdim=True) != target) & known
        return is_wrong.sum() / known.sum()
    total_error, pixels = task_sums(task, output, label)
    mean_error = total_error / pixels
    return mean_error.sqrt() if task.kind == "depth" else mean_error


def main_names(tasks: Iterable[Task], scores: Mapping[str, float]) -> list[str]:
    """Return the name of each task's main score among `scores`, which are named TASK_METRIC."""
    names = []
    for task in tasks:
        main_name = f"{task.name}_{MAIN_METRIC[task.kind]}"
        loss_name = f"{task.name}_loss"
        if main_name in scores:
            names.append(main_name)
        elif loss_name in scores:
            names.append(loss_name)
    return names


def direction(name: str) -> int:
    """Return 1 if a higher value of the named score is better, and -1 if a lower one is."""
    return -1 if name.endswith(LOWER_IS_BETTER) else 1


def overall(scores: Mapping[str, float]) -> float:
    """Return the geometric mean, with errors inverted. It ranks networks much as delta-m does, without a baseline."""
    logs = [direction(name) * math.log(max(value, 1e-30)) for name, value in scores.items()]
    return math.exp(sum(logs) / len(logs))


def delta_m(scores: Mapping[str, float], single_task: Mapping[str, float]) -> float:
    """Return the mean gain over the `single_task` scores, in percent (Maninis, Radosavovic and Kokkinos 2019)."""
    gains = [direction(name) * (scores[name] - baseline) / baseline for name, baseline in single_task.items()]
    return 100 * sum(gains) / len(gains)


def _degrees_between(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the (B, 1, H, W) angles between two maps of unit vectors."""
    difference = (predicted - true).norm(dim=1, keepdim=True)
    total = (predicted + true).norm(dim=1, keepdim=True)
    return torch.rad2deg(2 * torch.atan2(difference, total))


def _histogram(bins: Tensor, is_counted: Tensor, size: int) -> Tensor:
    """Count (B, N) bin numbers into (B, size) int64. `bincount` would read its input's largest value to the host."""
    return bins.new_zeros(len(bins), size).scatter_add_(1, bins, is_counted.long())


def _saliency_sums(probabilities: Tensor, target: Tensor, known: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (6, thresholds): hits, predicted, true and labelled pixels, the sum of images' IoUs, and their number."""
    bin_count = _SALIENCY_THRESHOLDS + 1
    thresholds = torch.arange(1, bin_count, device=probabilities.device, dtype=probabilities.dtype) / bin_count
    bins = torch.bucketize(probabilities.contiguous(), thresholds, right=True) + bin_count * target.long()
    counts = _histogram(bins.flatten(1), known.flatten(1), 2 * bin_count).view(len(bins), 2, -1)
    # (B, label, bin): the pixels in that bin or a higher one. So bin 0 counts all pixels of the label.
    at_least = counts.flip(2).cumsum(2).flip(2).to(dtype)

    hits = at_least[:, 1, 1:]
    predicted = at_least[:, :, 1:].sum(1)
    true = at_least[:, 1, :1].expand(-1, _SALIENCY_THRESHOLDS)
    union = predicted + true - hits
    has_label = known.flatten(1).any(1, keepdim=True).to(dtype).expand_as(hits)
    iou = torch.where(union > 0, hits / union, 1)
    pixels = at_least[:, :, :1].sum(1).expand_as(hits)
    return torch.stack([hits, predicted, true, pixels, iou * has_label, has_label]).sum(1)


def _mask_scores(task: Task, sums: Tensor) -> dict[str, float]:
    scores = {}
    if task.kind == "saliency":
        hits, predicted, true, _, iou_sum, images = sums
        f_measures = (1 + _BETA_SQUARED) * hits / (_BETA_SQUARED * true + predicted)
        scores["maxF"] = 100 * float(f_measures.nan_to_num(0).max())
        if task.has_paper_scores:
            return scores | {"mIoU": 100 * float((iou_sum / images).max())}
    overlap = mask_overlap(task, sums)
    if task.has_paper_scores:  # A class that is neither labelled nor predicted scores 0.
        return {"mIoU": sum(class_ious(overlap).values()) / task.classes}
    return scores | {"mIoU": mean_iou(overlap), CONSTANT_MIOU: constant_mean_iou(overlap)}


def mask_overlap(task: Task, sums: Tensor) -> Tensor:
    """Return a mask's `count_overlap`. Saliency has two classes, with a probability of one half between them."""
    if task.has_classes:
        return overlap_of_confusion(sums)
    hits, predicted, true, pixels = sums[:4, _SALIENCY_THRESHOLDS // 2]
    background = torch.stack([pixels - predicted - true + hits, pixels - predicted, pixels - true])
    foreground = torch.stack([hits, predicted, true])
    return torch.stack([background, foreground], 1)
