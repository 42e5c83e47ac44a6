"""Task weights that follow the losses: uncertainty (Kendall, Gal and Cipolla 2018) and FAMO (Liu et al. 2023).

Their state is a few buffers, so a checkpoint holds it, and every process computes the same from the step's whole
losses. Nothing is read from the device. A task without a labelled pixel in a step keeps its state, and so do all in a
skipped step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssl_models.dense.tasks import Task

PREFIX = "weighting."
"""Of its tensors in a checkpoint."""
_LEARNING_RATE, _BETAS, _EPS = 0.025, (0.9, 0.999), 1e-8
_FAMO_DECAY = 1e-3


class AutomaticWeights(nn.Module):
    """A value for each task, learned by an Adam of its own that counts each task's steps apart."""

    values: Tensor
    moments: Tensor
    steps: Tensor
    scales: Tensor
    priorities: Tensor

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(len(tasks)))
        self.register_buffer("moments", torch.zeros(2, len(tasks)))
        self.register_buffer("steps", torch.zeros(len(tasks)))
        self.register_buffer("scales", torch.tensor([task.weight for task in tasks]), persistent=False)
        self.register_buffer("priorities", torch.tensor([task.priority for task in tasks]), persistent=False)

    def _positive(self, losses: Tensor) -> Tensor:
        return self.scales * losses.detach() + _EPS

    def _descend(self, gradient: Tensor, moves: Tensor) -> None:
        (fast, slow), steps = _BETAS, self.steps + 1
        moments = torch.stack([self.moments[0].lerp(gradient, 1 - fast), self.moments[1].lerp(gradient**2, 1 - slow)])
        change = _LEARNING_RATE * moments[0] / (1 - fast**steps) / ((moments[1] / (1 - slow**steps)).sqrt() + _EPS)
        for state, after in ((self.values, self.values - change), (self.moments, moments), (self.steps, steps)):
            state.copy_(after.where(moves, state))


class Uncertainty(AutomaticWeights):
    """Minimises the sum of (L exp(-s) + s) / 2. `values` holds s.

    Each s starts at its optimum for the task's first loss, so that the loss's unit does not matter. The task is
    trained from its second step on.
    """

    def forward(self, losses: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and what it multiplies each of `losses` by."""
        counted = self.priorities * (present & (self.steps > 0)) / 2
        weights = counted * self.scales * (-self.values).exp()
        return (weights * losses + counted * self.values).sum(), weights

    def update(self, losses: Tensor, moves: Tensor) -> None:
        positive = self._positive(losses)
        self.values.copy_(positive.log().where(moves & (self.steps == 0), self.values))
        self._descend((1 - (positive.log() - self.values).exp()) / 2, moves)


class Famo(AutomaticWeights):
    """A task whose loss falls slowly gains weight. `values` holds the logits."""

    def _shares(self, present: Tensor) -> Tensor:
        shares = (self.values - self.values.max()).exp() * present
        return shares / shares.sum().clamp(min=torch.finfo(shares.dtype).tiny)

    def forward(self, losses: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """As `Uncertainty`'s. `losses` must be those of the step's whole batch."""
        weights = self.priorities * self._shares(present) / self._positive(losses)
        weights = self.scales * weights / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
        return (weights * losses).sum(), weights

    def update(self, losses: Tensor, after: Tensor, present: Tensor, applied: Tensor) -> None:
        """`after` are the losses of the same batch, once the network has made its step."""
        gains = (self._positive(losses).log() - self._positive(after).log()).where(present, 0)
        shares = self._shares(present)
        gradient = shares * (gains - (shares * gains).sum()) + _FAMO_DECAY * self.values
        self._descend(gradient, present & applied & gains.isfinite().all())


WEIGHTINGS: dict[str, type[AutomaticWeights]] = {"uncertainty": Uncertainty, "famo": Famo}
