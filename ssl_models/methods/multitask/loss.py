"""Each task's loss: a sum over the labelled pixels, divided by their number. Nothing is read from the device.

A label is a float map (B, 1, H, W), or (B, 3, H, W) for normals, with NaN where it is unknown.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.distributed import all_sum, process_count
from ssl_models.methods.multitask.tasks import Task
from ssl_models.nn.precision import at_least_float32

_FEWEST = 1e-9


def known_pixels(label: Tensor) -> tuple[Tensor, Tensor]:
    """Where a label is known, (B, 1, H, W), and the label with zeros elsewhere."""
    known = ~label.isnan().any(1, keepdim=True)
    return known, label.where(known, 0)


def count_pixels(label: Tensor) -> Tensor:
    """(2,): the labelled pixels, and those of them that are 1, which saliency needs."""
    known, values = known_pixels(label)
    return torch.stack([known.sum(), (values[:, :1] == 1).sum()])


def mean_counts(tasks: Sequence[Task], batches: Sequence[Mapping[str, Tensor]]) -> Tensor:
    """(T, 2) for one step's labels. The mean over its parts of the losses that these divide is the whole batch's."""
    counts = torch.stack([torch.stack([count_pixels(labels[task.name]) for task in tasks]) for labels in batches])
    return all_sum(counts.sum(0)).to(torch.get_default_dtype()) / (len(batches) * process_count())


def task_loss(task: Task, output: Tensor, label: Tensor, counts: Tensor) -> Tensor:
    """Unweighted, and 0 without a labelled pixel. `counts` is (2,), as from `count_pixels`."""
    pixels = counts[0].clamp(min=_FEWEST)
    known, values = known_pixels(label)
    losses = pixel_losses(task, output, values)
    if task.kind == "saliency":
        salient = counts[1] / pixels
        losses = losses * torch.where(values == 1, 1 - salient, salient)
    return losses.where(known, 0).sum() / pixels


def pixel_losses(task: Task, output: Tensor, values: Tensor) -> Tensor:
    """(B, 1, H, W), in at least float32."""
    output = at_least_float32(output)
    if task.kind == "depth":
        return (output - values).abs()
    if task.kind == "normals":
        return (F.normalize(output) - values).abs().sum(1, keepdim=True)
    if task.kind == "edges":
        on, off = task.positive_weight * values, (1 - task.positive_weight) * (1 - values)
        return on * F.softplus(-output) + off * F.softplus(output)
    # Along the last axis, where the classes lie in memory.
    logits, classes = output.permute(0, 2, 3, 1), values.permute(0, 2, 3, 1).long()
    return -logits.log_softmax(3).gather(3, classes).permute(0, 3, 1, 2)
