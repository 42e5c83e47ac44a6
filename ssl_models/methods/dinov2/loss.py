"""DINO (Caron et al. 2021), iBOT (Zhou et al. 2022) and KoLeo (Sablayrolles et al. 2019). Give them float32."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import all_stack

STUDENT_TEMPERATURE = 0.1
_SINKHORN_ROUNDS = 3


def dino_loss(student: Tensor, targets: Tensor) -> Tensor:
    """For each image, the mean cross-entropy between each of the teacher's views and every other view of the student.

    `student` is (B, V, K) logits, the two global views first, and `targets` is (B, 2, K) probabilities.
    """
    logs = F.log_softmax(student / STUDENT_TEMPERATURE, dim=-1)
    of_others = logs.sum(1, keepdim=True) - logs[:, :2]
    return -(targets * of_others).sum((1, 2)) / (2 * (student.shape[1] - 1))


def ibot_loss(student: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """For each view, the mean cross-entropy over those of its (B, M, K) patches whose (B, M) `counts` is 1."""
    entropies = -(targets * F.log_softmax(student / STUDENT_TEMPERATURE, dim=-1)).sum(2)
    return (entropies * counts).sum(1) / counts.sum(1).clamp(min=1)


def koleo_loss(features: Tensor) -> Tensor:
    """The mean of -log(distance to the nearest other row), for (N, D) unit vectors. Duplicates get no gradient."""
    with torch.no_grad():
        own = torch.eye(len(features), dtype=torch.bool, device=features.device)
        nearest = (features @ features.T).masked_fill(own, -2).argmax(1)
    return -(features - features[nearest]).square().sum(1).clamp(min=1e-10).log().mean() / 2


def sinkhorn_offsets(blocks: Callable[[], Iterable[tuple[Tensor, Tensor]]], processes: int) -> Tensor:
    """The (K,) to add before a softmax, so that the prototypes are used equally (Caron et al. 2020).

    `blocks` gives this process's (B, M, K) logits over their temperature, with their (B, M) counts of 1 or 0.
    """
    offsets = None
    for _ in range(_SINKHORN_ROUNDS):
        sums = []
        for logits, counts in blocks():
            logs = logits if offsets is None else F.log_softmax(logits + offsets, dim=-1)
            sums.append((logs + counts.log()[..., None]).logsumexp((0, 1)))
        total = all_stack(torch.stack(sums).logsumexp(0), processes).logsumexp(0)
        offsets = -total if offsets is None else offsets - total
    assert offsets is not None
    return offsets
