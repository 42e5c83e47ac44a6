"""One optimizer step of a multi-task network."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ssl_models.dense.data.views import View
from ssl_models.methods.multitask.loss import mean_counts
from ssl_models.methods.multitask.model import MultiTask
from ssl_models.methods.multitask.weighting import Famo, Uncertainty
from ssl_models.training.run import Run


def train_step(
    run: Run, model: MultiTask, views: Sequence[View], turns: Tensor, learning_rates: Mapping[str, float]
) -> None:
    """Run the backward passes and the optimizer step, and then update any automatic task weights.

    Args:
        run: The open run.
        model: The model that the run was given.
        views: This process's micro-batches of the step, as `DenseViews` renders them.
        turns: The epoch's `task_turns`.
        learning_rates: The schedule's values for the step.
    """
    counts = mean_counts(model.spec.tasks, [view.labels for view in views], model.class_weights())
    micro_batches = [(images, labels, counts, turns) for images, labels in views]
    if model.needs_whole_batch:
        run.backward_whole(micro_batches)
    else:
        for inputs in micro_batches:
            run.backward(*inputs)
    was_applied = run.optimizer_step(**learning_rates)
    has_labels = counts[:, 0] > 0

    def task_losses(outputs: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([outputs[f"train/{name}"] for name in model.tasks])

    if isinstance(model.weighting, Uncertainty):
        model.weighting.update(task_losses(run.outputs), has_labels & was_applied)
    elif isinstance(model.weighting, Famo):
        losses_before = task_losses(run.outputs)
        losses_after = task_losses(run.forward_again(micro_batches))
        model.weighting.update(losses_before, losses_after, has_labels, was_applied)
