"""Adasum: each process takes its own optimizer step, and the changes are merged (Maleki et al. 2021)."""

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import all_stack, all_sum, process_count
from ssl_models.training.updates.gradient_exchange import HALF_PRECISIONS, Exchange, gradient_of


class Adasum(Exchange):
    """Orthogonal changes add up, and equal ones average. The processes' optimizer states differ."""

    by_ddp = False

    def __init__(self, model: nn.Module, compression: str) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._sent_dtype = HALF_PRECISIONS.get(compression)

    @torch.no_grad()
    def share(self, loss_scale: Tensor) -> None:
        """Spread a gradient that is not finite on one process to all, so that they skip the step together."""
        gradients = [gradient_of(weight) for weight in self._weights]
        largest = nn.utils.get_total_norm(gradients, float("inf"))
        zero_or_nan = 0 * all_sum(largest)
        gradients[0].add_(zero_or_nan)

    def common_norm(self, norm: Tensor) -> Tensor:
        return all_sum(norm) / process_count()

    def state(self, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"each/{key}": all_stack(tensor, process_count()).cpu() for key, tensor in optimizer_state.items()}

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, applied: Tensor) -> None:
        starts = [weight.clone() for weight in self._weights]
        optimizer.step()
        change = torch.cat([(weight - start).flatten() for weight, start in zip(self._weights, starts, strict=True)])
        sent = change.to(self._sent_dtype or change.dtype)
        all_changes = all_stack(sent, process_count()).to(change.dtype)  # (processes, all weights)

        changes_by_weight = all_changes.split([start.numel() for start in starts], dim=1)
        for weight, start, changes in zip(self._weights, starts, changes_by_weight, strict=True):
            weight.copy_(start + adasum(changes).view(weight.shape))


def adasum(rows: Tensor) -> Tensor:
    """Merge (processes, N) changes into (N,), in pairs up a binary tree. An odd one out waits for the next level."""
    while len(rows) > 1:
        paired = len(rows) // 2 * 2
        first, second = rows[:paired].unflatten(0, (-1, 2)).unbind(1)
        overlap = (first * second).sum(1, keepdim=True)
        merged = _weight_in_pair(first, overlap) * first + _weight_in_pair(second, overlap) * second
        rows = torch.cat([merged, rows[paired:]])
    return rows[0]


def _weight_in_pair(change: Tensor, overlap: Tensor) -> Tensor:
    """Return 1 - overlap / (2 |change|^2), or 1 for a change of zero."""
    share = (overlap / change.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0)
    return 1 - share / 2
