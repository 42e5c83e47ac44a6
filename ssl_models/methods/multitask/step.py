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
    """`views` are this process's micro-batches."""
    counts = mean_counts(model.spec.tasks, [view.labels for view in views], model.class_weights())
    micro_batches = [(images, labels, counts, turns) for images, labels in views]
    if model.needs_whole_batch:
        run.backward_whole(micro_batches)
    else:
        for inputs in micro_batches:
            run.backward(*inputs)
    applied, present = run.optimizer_step(**learning_rates), counts[:, 0] > 0

    def losses(outputs: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([outputs[f"train/{name}"] for name in model.tasks])

    if isinstance(model.weighting, Uncertainty):
        model.weighting.update(losses(run.outputs), present & applied)
    elif isinstance(model.weighting, Famo):
        model.weighting.update(losses(run.outputs), losses(run.forward_again(micro_batches)), present, applied)
