"""A classifier's loss, and the scale that calibrates its logits. Shapes use N for images and K for classes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

_LOG_SCALE_BOUNDS = (-5.0, 5.0)


def cross_entropies(logits: Tensor, targets: Tensor, is_multi_label: bool) -> Tensor:
    """Return each image's (N,) negative log-likelihood, from (N, K) logits and (N, K) targets in 0..1."""
    targets = targets.to(logits.dtype)
    if is_multi_label:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    return F.cross_entropy(logits, targets, reduction="none")


def prior_offsets(class_counts: Tensor, images: int, balance: float, is_multi_label: bool) -> Tensor:
    """Return the (K,) offsets that are added to the logits in training, and only there (Menon et al. 2021).

    They explain a share `balance` of how rare each class is, which the classifier then does not hold against it.
    """
    shares = (class_counts.double() + 0.5) / (images + 1)
    log_priors = shares.logit() if is_multi_label else shares.log()
    return (balance * log_priors).to(torch.get_default_dtype())


@dataclass(frozen=True)
class HeldOutLogits:
    """The logits of images that the head which gave them had not learned from."""

    logits: Tensor
    """(N, K), on the host."""
    targets: Tensor
    """(N, K) booleans."""
    is_multi_label: bool

    def calibrating_scale(self) -> float:
        """Return the factor on the logits that makes the targets likeliest: temperature scaling (Guo et al. 2017).

        The targets are softened by the rule of succession, as by Platt 1999. Otherwise a few images that are all
        right would make every confidence 1.
        """
        logits = self.logits.double()
        targets = self.targets.double()
        if self.is_multi_label:
            softened = targets.lerp(1 - targets, 1 / (targets.numel() + 2))
        else:
            softened = targets.lerp((1 - targets) / (targets.shape[1] - 1), 1 / (len(targets) + 2))

        def loss(log_scale: float) -> float:
            return float(cross_entropies(logits * math.exp(log_scale), softened, self.is_multi_label).mean())

        return math.exp(minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, method="bounded").x)

    def calibrated(self) -> Tensor:
        """Return the (N, K) logits times their calibrating scale."""
        return self.logits * self.calibrating_scale()

    def calibrated_losses(self) -> Tensor:
        """Return each image's (N,) loss after calibration, by which heads of any confidence can be compared."""
        return cross_entropies(self.calibrated(), self.targets, self.is_multi_label)
