"""Each task's loss: a sum over the labelled pixels, divided by their number. Nothing is read from the device.

A label is a float map (B, 1, H, W), or (B, 3, H, W) for normals, with NaN where it is unknown.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import all_sum, process_count
from ssl_models.dense.tasks import Task
from ssl_models.nn.precision import at_least_float32

_FEWEST = 1e-9


def known_pixels(label: Tensor) -> tuple[Tensor, Tensor]:
    """Where a label is known, (B, 1, H, W), and the label with zeros elsewhere."""
    known = ~label.isnan().any(1, keepdim=True)
    return known, label.where(known, 0)


def count_pixels(label: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """(2,): the labelled pixels, each counting as its class does, and those that are 1, which saliency needs."""
    known, values = known_pixels(label)
    pixels = known.sum() if class_weights is None else class_weights[values.long()].where(known, 0).sum()
    return torch.stack([pixels, (values[:, :1] == 1).sum().to(pixels.dtype)])


def mean_counts(
    tasks: Sequence[Task], batches: Sequence[Mapping[str, Tensor]], class_weights: Mapping[str, Tensor] = {}
) -> Tensor:
    """(T, 2) for one step's labels. Divided by these, the micro-batches' losses average to the whole batch's."""
    counts = torch.stack(
        [torch.stack([count_pixels(labels[x.name], class_weights.get(x.name)) for x in tasks]) for labels in batches]
    )
    return all_sum(counts.sum(0)).to(torch.get_default_dtype()) / (len(batches) * process_count())


def task_loss(task: Task, output: Tensor, label: Tensor, counts: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Without the task's weight, and 0 without a labelled pixel. `counts` is (2,), as from `count_pixels`."""
    pixels = counts[0].clamp(min=_FEWEST)
    known, values = known_pixels(label)
    losses = pixel_losses(task, output, values)
    if task.kind == "saliency":
        salient = counts[1] / pixels
        losses = losses * torch.where(values == 1, 1 - salient, salient)
    elif class_weights is not None:
        losses = losses * class_weights[values.long()]
    return losses.where(known, 0).sum() / pixels


def dice_sums(output: Tensor, label: Tensor) -> Tensor:
    """(3 * K,): each class's rightly predicted, predicted and true pixels. They add up over micro-batches."""
    known, values = (x.permute(0, 2, 3, 1) for x in known_pixels(label))
    chances = at_least_float32(output).permute(0, 2, 3, 1).softmax(3).where(known, 0)
    true = (values == torch.arange(output.shape[1], device=output.device)) & known
    return torch.cat([x.sum((0, 1, 2), dtype=chances.dtype) for x in (chances.where(true, 0), chances, true)])


def dice_loss(sums: Tensor) -> Tensor:
    """The mean of 1 - Dice over the classes that the labels have (Milletari, Navab and Ahmadi 2016)."""
    right, predicted, true = sums.view(3, -1)
    present = true > 0
    return (1 - 2 * right / (predicted + true).where(present, 1)).where(present, 0).sum() / present.sum().clamp(min=1)


def pixel_losses(task: Task, output: Tensor, values: Tensor) -> Tensor:
    """(B, 1, H, W), in at least float32."""
    output = at_least_float32(output)
    if task.kind == "depth":
        return (output - values).abs() / task.unit
    if task.kind == "normals":
        return (F.normalize(output) - values).abs().sum(1, keepdim=True)
    if task.kind == "edges":
        on, off = task.positive_weight * values, (1 - task.positive_weight) * (1 - values)
        return on * F.softplus(-output) + off * F.softplus(output)
    # Along the last axis, where the classes lie in memory.
    logits, classes = output.permute(0, 2, 3, 1), values.permute(0, 2, 3, 1).long()
    return -logits.log_softmax(3).gather(3, classes).permute(0, 3, 1, 2)
