"""Task weights that follow the losses: uncertainty (Kendall, Gal and Cipolla 2018) and FAMO (Liu et al. 2023).

Their state is a few buffers, so a checkpoint holds it, and every process computes the same from the step's whole
losses. Nothing is read from the device. A task without a labelled pixel in a step keeps its state, and so do all in a
skipped step. Losses, weights and masks are (T,), with one entry for each task.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssl_models.dense.tasks import Task

WEIGHTING_PREFIX = "weighting."
"""The prefix of their tensors in a checkpoint."""

_LEARNING_RATE = 0.025
_BETA_1 = 0.9
_BETA_2 = 0.999
_EPS = 1e-8
_FAMO_WEIGHT_DECAY = 1e-3


class AutomaticWeights(nn.Module):
    """A value for each task, learned by an Adam of its own that counts each task's steps apart."""

    values: Tensor
    moments: Tensor
    """(2, T): Adam's first and second moments."""
    steps: Tensor
    scales: Tensor
    """The tasks' fixed weights."""
    priorities: Tensor

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(len(tasks)))
        self.register_buffer("moments", torch.zeros(2, len(tasks)))
        self.register_buffer("steps", torch.zeros(len(tasks)))
        self.register_buffer("scales", torch.tensor([task.weight for task in tasks]), persistent=False)
        self.register_buffer("priorities", torch.tensor([task.priority for task in tasks]), persistent=False)

    def _scaled(self, losses: Tensor) -> Tensor:
        """Return the losses times their fixed weights, detached and above 0, so that they have a logarithm."""
        return self.scales * losses.detach() + _EPS

    def _adam_step(self, gradient: Tensor, is_updated: Tensor) -> None:
        """Move `values` against the gradient, for the tasks where `is_updated` holds."""
        steps = self.steps + 1
        first_moment = self.moments[0].lerp(gradient, 1 - _BETA_1)
        second_moment = self.moments[1].lerp(gradient**2, 1 - _BETA_2)
        moments = torch.stack([first_moment, second_moment])
        numerator = _LEARNING_RATE * first_moment / (1 - _BETA_1**steps)
        denominator = (second_moment / (1 - _BETA_2**steps)).sqrt() + _EPS
        values = self.values - numerator / denominator
        self.values.copy_(values.where(is_updated, self.values))
        self.moments.copy_(moments.where(is_updated, self.moments))
        self.steps.copy_(steps.where(is_updated, self.steps))


class Uncertainty(AutomaticWeights):
    """Minimises the sum of (L exp(-s) + s) / 2 over the tasks' losses L. `values` holds the log-variances s.

    Each s starts at its optimum for the task's first loss, so that the loss's unit does not matter. The task is
    trained from its second step on.
    """

    def forward(self, losses: Tensor, has_labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar loss, and the weight that it gives to each of `losses`."""
        is_trained = has_labels & (self.steps > 0)
        factors = self.priorities * is_trained / 2
        weights = factors * self.scales * (-self.values).exp()
        return (weights * losses + factors * self.values).sum(), weights

    def update(self, losses: Tensor, is_updated: Tensor) -> None:
        """Move each s towards its optimum for the step's `losses`, for the tasks where `is_updated` holds."""
        scaled = self._scaled(losses)
        is_first_step = is_updated & (self.steps == 0)
        self.values.copy_(scaled.log().where(is_first_step, self.values))
        gradient = (1 - (scaled.log() - self.values).exp()) / 2
        self._adam_step(gradient, is_updated)


class Famo(AutomaticWeights):
    """Gives more weight to a task whose loss falls slowly. `values` holds the logits of the tasks' shares."""

    def forward(self, losses: Tensor, has_labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar loss, and the weight that it gives to each of `losses`, those of the step's whole batch."""
        weights = self.priorities * self._shares(has_labels) / self._scaled(losses)
        weights = self.scales * weights / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
        return (weights * losses).sum(), weights

    def update(self, losses: Tensor, losses_after: Tensor, has_labels: Tensor, was_applied: Tensor) -> None:
        """Update the logits from one batch's losses before and after the optimizer step, if that was applied."""
        log_gains = (self._scaled(losses).log() - self._scaled(losses_after).log()).where(has_labels, 0)
        shares = self._shares(has_labels)
        gradient = shares * (log_gains - (shares * log_gains).sum()) + _FAMO_WEIGHT_DECAY * self.values
        self._adam_step(gradient, has_labels & was_applied & log_gains.isfinite().all())

    def _shares(self, has_labels: Tensor) -> Tensor:
        """Return the softmax of the logits over the tasks that have labels, and 0 for the others."""
        shares = (self.values - self.values.max()).exp() * has_labels
        return shares / shares.sum().clamp(min=torch.finfo(shares.dtype).tiny)


WEIGHTINGS: dict[str, type[AutomaticWeights]] = {"uncertainty": Uncertainty, "famo": Famo}
