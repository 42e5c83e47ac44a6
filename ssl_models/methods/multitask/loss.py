"""Each task's loss: a sum over the labelled pixels, divided by their number. Nothing is read from the device.

A label is a float map (B, 1, H, W), or (B, 3, H, W) for normals, with NaN where it is unknown.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ssl_models.core.distributed import all_sum, process_count
from ssl_models.dense.pixel_losses import known_pixels, pixel_losses
from ssl_models.dense.tasks import Task
from ssl_models.nn.precision import at_least_float32

_MIN_PIXELS = 1e-9
"""Keeps a loss without any labelled pixel at 0. A weighted or averaged count may well be below 1."""

DICE_SUMS_PER_CLASS = 3


def task_loss(task: Task, output: Tensor, label: Tensor, counts: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return a task's scalar loss without its weight. It is 0 if no pixel is labelled.

    Args:
        task: Decides the loss of each pixel by its kind.
        output: The raw (B, K, H, W) output.
        label: (B, 1 or 3, H, W), with NaN where it is unknown.
        counts: The task's (2,) row of `mean_counts`.
        class_weights: (K,) factors for the pixels of each class.
    """
    pixels = counts[0].clamp(min=_MIN_PIXELS)
    known, target = known_pixels(label)
    losses = pixel_losses(task, output, target)
    if task.kind == "saliency":  # Each of the two classes is weighted by the other's share, which balances them.
        salient_share = counts[1] / pixels
        losses = losses * torch.where(target == 1, 1 - salient_share, salient_share)
    elif class_weights is not None:
        losses = losses * class_weights[target.long()]
    return losses.where(known, 0).sum() / pixels


def count_pixels(label: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return (2,): the labelled pixels, each counting as its class does, and those that are 1, which saliency needs."""
    known, target = known_pixels(label)
    pixels = known.sum() if class_weights is None else class_weights[target.long()].where(known, 0).sum()
    positives = (target[:, :1] == 1).sum().to(pixels.dtype)
    return torch.stack([pixels, positives])


def mean_counts(
    tasks: Sequence[Task], batches: Sequence[Mapping[str, Tensor]], class_weights: Mapping[str, Tensor] = {}
) -> Tensor:
    """Return each task's `count_pixels` as (T, 2), averaged over the labels of a step's micro-batches on all processes.

    Divided by these, the micro-batches' losses average to the whole batch's.
    """
    counts = [
        torch.stack([count_pixels(labels[task.name], class_weights.get(task.name)) for task in tasks])
        for labels in batches
    ]
    total = all_sum(torch.stack(counts).sum(0))
    return total.to(torch.get_default_dtype()) / (len(batches) * process_count())


def dice_sums(output: Tensor, label: Tensor) -> Tensor:
    """Return (3 * K,): each class's rightly predicted, predicted and true pixels. They add up over micro-batches."""
    known, target = known_pixels(label)
    # All maps become (B, H, W, C), as the classes lie last in memory.
    known = known.permute(0, 2, 3, 1)
    target = target.permute(0, 2, 3, 1)
    probabilities = at_least_float32(output).permute(0, 2, 3, 1).softmax(3).where(known, 0)
    one_hot = (target == torch.arange(output.shape[1], device=output.device)) & known
    maps = (probabilities.where(one_hot, 0), probabilities, one_hot)
    return torch.cat([values.sum((0, 1, 2), dtype=probabilities.dtype) for values in maps])


def dice_loss(sums: Tensor) -> Tensor:
    """Return the mean of 1 - Dice over the classes that the labels have (Milletari, Navab and Ahmadi 2016)."""
    intersection, predicted, true = sums.view(DICE_SUMS_PER_CLASS, -1)
    is_present = true > 0
    dice = 2 * intersection / (predicted + true).where(is_present, 1)
    return (1 - dice).where(is_present, 0).sum() / is_present.sum().clamp(min=1)
