"""Logistic regression on cached features, by SGD at several learning rates at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError

_BATCH = 1024
_MOMENTUM = 0.9
_FEWEST_STEPS, _FEWEST_EPOCHS = 1000, 10


@dataclass(frozen=True)
class Probe:
    """One classifier for each of R learning rates."""

    mean: Tensor
    weights: Tensor
    """(R, D, classes), for features less their mean."""
    biases: Tensor
    objectives: Tensor
    """(R,) the penalised loss on the training features; infinite where a learning rate diverged."""

    @property
    def best(self) -> int:
        """Chosen without a look at the evaluation images. Of learning rates that differ only by rounding, the first."""
        return int((self.objectives <= self.objectives.min() * (1 + 1e-4)).nonzero()[0])

    def logits(self, features: Tensor, index: int) -> Tensor:
        return (features.to(self.mean) - self.mean) @ self.weights[index] + self.biases[index]


def fit_probe(
    features: Tensor,
    labels: Tensor,
    classes: int,
    learning_rates: Sequence[float],
    device: torch.device,
    weight_decay: float | None = None,
    epochs: int | None = None,
    seed: int = 0,
) -> Probe:
    """Minimise the mean cross-entropy plus weight_decay / 2 * |W|^2, with W acting on standardised features.

    Args:
        features: (N, D) on the host. They are overwritten, since a copy may not fit.
        labels: (N,) from 0.
        classes: How many there are.
        learning_rates: The peak learning rates of a cosine schedule.
        device: Takes one batch at a time.
        weight_decay: Unset, it is 1 / N, which is scikit-learn's C = 1.
        epochs: Unset, at least 10 and at least 1,000 steps.
        seed: Decides the order.
    """
    count = len(features)
    decay = 1 / count if weight_decay is None else weight_decay
    mean, basis, penalty = _whiten(features, decay, device)
    weights = mean.new_zeros(len(mean), len(learning_rates), classes)
    biases = mean.new_zeros(len(learning_rates), classes)
    velocities = torch.zeros_like(weights), torch.zeros_like(biases)
    peaks, penalty = mean.new_tensor(learning_rates)[:, None], penalty[:, None, None]

    def logits(rows: Tensor) -> Tensor:
        return (rows @ weights.flatten(1)).unflatten(1, biases.shape) + biases  # (B, R, classes)

    per_epoch = math.ceil(count / _BATCH)
    steps = per_epoch * (epochs or max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch)))
    generator = torch.Generator().manual_seed(seed)
    for step in with_progress(range(steps), steps, "Steps of the probe"):
        if step % per_epoch == 0:
            batches = torch.randperm(count, generator=generator).tensor_split(per_epoch)
        rows, wanted = (x[batches[step % per_epoch]].to(device) for x in (features, labels))
        errors = (logits(rows).softmax(2) - F.one_hot(wanted, classes)[:, None]) / len(rows)
        gradients = (rows.T @ errors.flatten(1)).view_as(weights).addcmul_(penalty, weights), errors.sum(0)
        now = peaks * (1 + math.cos(math.pi * step / steps)) / 2
        for values, velocity, gradient in zip((weights, biases), velocities, gradients, strict=True):
            values.addcmul_(velocity.mul_(_MOMENTUM).add_(gradient), now, value=-1)

    objectives = (penalty * weights.square()).sum((0, 2)) / 2
    for rows, wanted in zip(features.split(_BATCH), labels.split(_BATCH), strict=True):
        objectives -= logits(rows.to(device)).log_softmax(2)[torch.arange(len(rows)), :, wanted].sum(0) / count
    if not objectives.isfinite().any():
        given = " ".join(map(str, learning_rates))
        raise UserError(f"The probe diverged at each of --probe-rates {given}. Give lower ones.")
    return Probe(mean, basis @ weights.transpose(0, 1), biases, objectives.nan_to_num(torch.inf, torch.inf))


def _whiten(features: Tensor, decay: float, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Move `features` to a basis where SGD converges quickly. The penalty is restated in it, so the optimum stays.

    Returns the mean, the (D, D) basis, and the penalty's (D,) factors.
    """
    parts = features.split(8 * _BATCH)
    mean = (torch.stack([part.sum(0, dtype=torch.float64) for part in parts]).sum(0) / len(features)).to(features.dtype)
    mean, covariance = mean.to(device), torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for part in parts:
        centred = part.to(device) - mean
        covariance += (centred.T @ centred).cpu() / len(features)
    std = covariance.diagonal().sqrt()
    std = std.where(std > 0, 1)
    variances, directions = torch.linalg.eigh(covariance / std / std[:, None])
    # Directions with less variance than this are ruled by the penalty, which a larger scale would make unstable.
    damped = variances.clamp(min=0) + max(30 * decay, 1e-5)
    basis = (directions / std[:, None] / damped.sqrt()).to(mean)
    for part in parts:
        part.copy_((part.to(device) - mean) @ basis)
    return mean, basis, (decay / damped).to(mean)


def label_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """1 where the right label scores highest, 2 where one other does, and so on. A tie or a NaN counts against it."""
    return (~(logits < logits.gather(1, labels[:, None]))).sum(1)
