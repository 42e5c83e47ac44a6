"""The loss of each pixel, which both training and the scores use.

A label is a float map (B, 1, H, W), or (B, 3, H, W) for normals, with NaN where it is unknown.
"""

import torch.nn.functional as F
from torch import Tensor

from ssl_models.dense.tasks import Task
from ssl_models.nn.precision import at_least_float32


def known_pixels(label: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, 1, H, W) mask of where a label is known, and the label with zeros elsewhere."""
    known = ~label.isnan().any(1, keepdim=True)
    return known, label.where(known, 0)


def pixel_losses(task: Task, output: Tensor, target: Tensor) -> Tensor:
    """Return the (B, 1, H, W) losses, in at least float32.

    Depth and normals have the L1 loss, edges a weighted binary cross-entropy, and masks the cross-entropy.

    Args:
        task: Decides the loss by its kind.
        output: The network's raw (B, K, H, W) output.
        target: The label without NaN, as from `known_pixels`.
    """
    output = at_least_float32(output)
    if task.kind == "depth":
        return (output - target).abs() / task.unit
    if task.kind == "normals":
        return (F.normalize(output) - target).abs().sum(1, keepdim=True)
    if task.kind == "edges":
        edge_weight = task.positive_weight * target
        background_weight = (1 - task.positive_weight) * (1 - target)
        return edge_weight * F.softplus(-output) + background_weight * F.softplus(output)
    # The softmax runs along the last axis, where the classes lie in memory.
    logits = output.permute(0, 2, 3, 1)
    classes = target.permute(0, 2, 3, 1).long()
    return -logits.log_softmax(3).gather(3, classes).permute(0, 3, 1, 2)
