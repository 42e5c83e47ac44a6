"""DINO (Caron et al. 2021), iBOT (Zhou et al. 2022) and KoLeo (Sablayrolles et al. 2019). Give them float32."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import all_stack

STUDENT_TEMPERATURE = 0.1
_SINKHORN_ROUNDS = 3


def dino_loss(student: Tensor, targets: Tensor) -> Tensor:
    """Return, for each image, the mean cross-entropy between each teacher view and every other view of the student.

    Args:
        student: (B, V, K) logits, the two global views first.
        targets: (B, 2, K) the teacher's probabilities for the global views.
    """
    log_probabilities = F.log_softmax(student / STUDENT_TEMPERATURE, dim=-1)
    of_other_views = log_probabilities.sum(1, keepdim=True) - log_probabilities[:, :2]
    pairs = 2 * (student.shape[1] - 1)
    return -(targets * of_other_views).sum((1, 2)) / pairs


def ibot_loss(student: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """Return, for each image, the mean cross-entropy over its patches.

    Args:
        student: (B, M, K) logits.
        targets: (B, M, K) the teacher's probabilities.
        counts: (B, M) 1 for a patch that counts, and 0 for padding.
    """
    cross_entropies = -(targets * F.log_softmax(student / STUDENT_TEMPERATURE, dim=-1)).sum(2)
    return (cross_entropies * counts).sum(1) / counts.sum(1).clamp(min=1)


def koleo_loss(features: Tensor) -> Tensor:
    """Return the mean of -log(distance to the nearest other row) of (N, D) unit vectors. Duplicates get no gradient."""
    with torch.no_grad():
        is_itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
        nearest = (features @ features.T).masked_fill(is_itself, -2).argmax(1)  # No cosine is as low as -2.
    squared_distances = (features - features[nearest]).square().sum(1)
    return -squared_distances.clamp(min=1e-10).log().mean() / 2


def sinkhorn_offsets(blocks: Callable[[], Iterable[tuple[Tensor, Tensor]]], processes: int) -> Tensor:
    """Return the (K,) to add before a softmax, so that the prototypes are used equally (Caron et al. 2020).

    Args:
        blocks: Gives this process's (B, M, K) logits over their temperature, with their (B, M) counts of 1 or 0.
        processes: How many call this together.
    """

    def log_usage(offsets: Tensor | None) -> Tensor:
        """Return the log of each prototype's total, over all rows that count."""
        of_blocks = []
        for logits, counts in blocks():
            log_shares = logits if offsets is None else F.log_softmax(logits + offsets, dim=-1)
            of_blocks.append((log_shares + counts.log()[..., None]).logsumexp((0, 1)))
        return all_stack(torch.stack(of_blocks).logsumexp(0), processes).logsumexp(0)

    offsets = -log_usage(None)
    for _ in range(_SINKHORN_ROUNDS - 1):
        offsets = offsets - log_usage(offsets)
    return offsets
