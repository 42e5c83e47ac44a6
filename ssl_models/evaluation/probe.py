"""Logistic regression on cached features, by SGD at several learning rates at once.

Shapes use N for samples, B for a batch of them, D for features, K for classes and R for learning rates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress

_BATCH_SIZE = 1024
_WHITENED_AT_ONCE = 8 * _BATCH_SIZE
_MOMENTUM = 0.9
_FEWEST_STEPS = 1000
_FEWEST_EPOCHS = 10
_ROUNDING = 1e-4
"""Losses that differ by less than this share count as equal."""
_DAMPING_PER_DECAY = 30
_LEAST_DAMPING = 1e-5


@dataclass(frozen=True)
class Probe:
    """One linear classifier for each of R learning rates."""

    mean: Tensor
    """(D,) the mean of the training features."""
    weights: Tensor
    """(R, D, K), for features less their mean."""
    biases: Tensor
    """(R, K)."""
    objectives: Tensor
    """(R,) the penalised loss on the training features; infinite where a learning rate diverged."""

    @property
    def best(self) -> int:
        """The index of the learning rate with the lowest training loss, so that no evaluation image has a say.

        Of several whose losses differ only by rounding, it is the first.
        """
        is_lowest = self.objectives <= self.objectives.min() * (1 + _ROUNDING)
        return int(is_lowest.nonzero()[0])

    def logits(self, features: Tensor, index: int) -> Tensor:
        """Return the (..., K) logits of (..., D) `features`, by the classifier of the learning rate at `index`."""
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
        labels: (N,), counting from 0.
        classes: How many classes there are.
        learning_rates: The peak learning rates of a cosine schedule.
        device: Where the work is done. It holds one batch at a time.
        weight_decay: Unset, it is 1 / N, which is scikit-learn's C = 1.
        epochs: Unset, there are at least 10 epochs and at least 1,000 steps.
        seed: Decides the order of the samples.
    """
    sample_count = len(features)
    if weight_decay is None:
        weight_decay = 1 / sample_count
    whitening = _whiten_in_place(features, weight_decay, device)
    classifiers = _Classifiers(whitening.penalty, len(learning_rates), classes)
    peak_rates = whitening.mean.new_tensor(learning_rates)[:, None]

    steps_per_epoch = math.ceil(sample_count / _BATCH_SIZE)
    epochs = epochs or max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch))
    steps = steps_per_epoch * epochs
    generator = torch.Generator().manual_seed(seed)
    for step in with_progress(range(steps), steps, "Steps of the probe"):
        if step % steps_per_epoch == 0:
            batches = torch.randperm(sample_count, generator=generator).tensor_split(steps_per_epoch)
        batch = batches[step % steps_per_epoch]
        rates = peak_rates * (1 + math.cos(math.pi * step / steps)) / 2
        classifiers.step(features[batch].to(device), labels[batch].to(device), rates)

    objectives = classifiers.objectives(features, labels)
    if not objectives.isfinite().any():
        rates_text = " ".join(map(str, learning_rates))
        raise UserError(f"The probe diverged at each of --probe-rates {rates_text}. Give lower ones.")
    return Probe(
        mean=whitening.mean,
        weights=whitening.basis @ classifiers.weights.transpose(0, 1),
        biases=classifiers.biases,
        objectives=objectives.nan_to_num(nan=torch.inf, posinf=torch.inf),
    )


def label_ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the (B,) rank of each label among its (B, K) `logits`, where 1 is the highest.

    A tie or a NaN counts against the label.
    """
    is_below_label = logits < logits.gather(1, labels[:, None])
    return (~is_below_label).sum(1)


class _Classifiers:
    """R linear classifiers on whitened features, which one matrix product evaluates together.

    `penalty` holds the (D,) factors of the L2 penalty, and gives the device and the precision.
    """

    def __init__(self, penalty: Tensor, rate_count: int, class_count: int) -> None:
        self.weights = penalty.new_zeros(len(penalty), rate_count, class_count)
        self.biases = penalty.new_zeros(rate_count, class_count)
        self._weight_velocity = torch.zeros_like(self.weights)
        self._bias_velocity = torch.zeros_like(self.biases)
        self._penalty = penalty[:, None, None]

    def logits(self, features: Tensor) -> Tensor:
        """Return the (B, R, K) logits of (B, D) features."""
        return (features @ self.weights.flatten(1)).unflatten(1, self.biases.shape) + self.biases

    def step(self, features: Tensor, labels: Tensor, learning_rates: Tensor) -> None:
        """Take one step of SGD with momentum on a batch, at the (R, 1) `learning_rates`."""
        probabilities = self.logits(features).softmax(2)
        targets = F.one_hot(labels, self.biases.shape[1])[:, None]
        logit_gradient = (probabilities - targets) / len(features)
        weight_gradient = (features.T @ logit_gradient.flatten(1)).view_as(self.weights)
        weight_gradient.addcmul_(self._penalty, self.weights)
        bias_gradient = logit_gradient.sum(0)

        self._weight_velocity.mul_(_MOMENTUM).add_(weight_gradient)
        self._bias_velocity.mul_(_MOMENTUM).add_(bias_gradient)
        self.weights.addcmul_(self._weight_velocity, learning_rates, value=-1)
        self.biases.addcmul_(self._bias_velocity, learning_rates, value=-1)

    def objectives(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the (R,) penalty plus the mean cross-entropy over all (N, D) `features`, which are on the host."""
        objectives = (self._penalty * self.weights.square()).sum((0, 2)) / 2
        for batch, batch_labels in zip(features.split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=True):
            log_probabilities = self.logits(batch.to(self.weights.device)).log_softmax(2)
            log_likelihoods = log_probabilities[torch.arange(len(batch)), :, batch_labels]  # (B, R)
            objectives -= log_likelihoods.sum(0) / len(features)
        return objectives


class _Whitening(NamedTuple):
    """The change of basis, in which whitened features are `(features - mean) @ basis`."""

    mean: Tensor
    """(D,)."""
    basis: Tensor
    """(D, D)."""
    penalty: Tensor
    """(D,) the weight decay of each new direction."""


def _whiten_in_place(features: Tensor, weight_decay: float, device: torch.device) -> _Whitening:
    """Move `features` to a basis where SGD converges quickly. The penalty is restated in it, so the optimum stays."""
    blocks = features.split(_WHITENED_AT_ONCE)
    total = torch.stack([block.sum(0, dtype=torch.float64) for block in blocks]).sum(0)
    mean = (total / len(features)).to(features.dtype).to(device)
    covariance = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for block in blocks:
        centred = block.to(device) - mean
        covariance += (centred.T @ centred).cpu() / len(features)

    std = covariance.diagonal().sqrt()
    std = std.where(std > 0, 1)
    correlation = covariance / std / std[:, None]
    variances, directions = torch.linalg.eigh(correlation)
    # Directions with less variance than this are ruled by the penalty, which a larger scale would make unstable.
    damping = max(_DAMPING_PER_DECAY * weight_decay, _LEAST_DAMPING)
    damped_variances = variances.clamp(min=0) + damping
    basis = (directions / std[:, None] / damped_variances.sqrt()).to(mean)

    for block in blocks:
        block.copy_((block.to(device) - mean) @ basis)
    return _Whitening(mean, basis, penalty=(weight_decay / damped_variances).to(mean))
