"""BatchNorm for a batch that holds the maps of several tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import process_count
from ssl_models.nn.batch_norm import normalize_globally

_MOMENTUM = 0.1
_EPS = 1e-5


class TaskBatchNorm(nn.Module):
    """BatchNorm over all processes, as if each task's maps had passed through it alone.

    In training, each task is normalised by its own statistics. Each of `tasks_apart` also has its own running average.
    Without those, all update one in the order of `turns`, as the authors' do, though it then fits no task.
    """

    def __init__(self, width: int, tasks_apart: Sequence[str] = ()) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.tasks = nn.ModuleDict({task: _add_statistics(nn.Module(), width) for task in tasks_apart})
        if not tasks_apart:
            _add_statistics(self, width)

    def forward(self, maps: Tensor, tasks: Sequence[str], turns: Tensor | None) -> Tensor:
        """Normalise (T * B, H, W, C) maps. `turns` is (T,), each task's position in the order of the updates."""
        holders = [self.tasks[task] for task in tasks] if self.tasks else [self]
        running_means = [holder.get_buffer("running_mean") for holder in holders]
        running_variances = [holder.get_buffer("running_var") for holder in holders]
        if not self.training:
            return self._normalize_by(maps, running_means, running_variances)

        task_count = len(tasks)
        # With each task's channels side by side, one call normalises all: (B * H * W, T * C).
        columns = maps.reshape(task_count, -1, maps.shape[-1]).transpose(0, 1).flatten(1)
        normalized, means, variances = normalize_globally(
            columns, self.weight.repeat(task_count), self.bias.repeat(task_count), _EPS, process_count()
        )
        with torch.no_grad():
            if turns is None:
                turns = torch.arange(task_count, device=maps.device)
            # Each update that comes after a task's own shrinks that task's share of a common average.
            later_updates = (task_count - 1 - turns[:, None]).to(running_means[0].dtype)
            shares = _MOMENTUM * (1 - _MOMENTUM) ** later_updates
            self._update_averages(running_means, means.view(task_count, -1), shares)
            self._update_averages(running_variances, variances.view(task_count, -1), shares)
        return normalized.unflatten(1, (task_count, -1)).transpose(0, 1).reshape(maps.shape)

    def _normalize_by(self, maps: Tensor, means: list[Tensor], variances: list[Tensor]) -> Tensor:
        """Normalise by given (C,) statistics: one for each task, or one for all."""
        scale = self.weight * (torch.stack(variances) + _EPS).rsqrt()
        shift = self.bias - torch.stack(means) * scale
        rows = maps.reshape(len(means), -1, maps.shape[-1])
        return torch.addcmul(shift[:, None], rows, scale[:, None]).to(maps.dtype).view(maps.shape)

    def _update_averages(self, averages: list[Tensor], statistics: Tensor, shares: Tensor) -> None:
        """Move each task's running average to its row of (T, C) `statistics`, or the common one to all by `shares`."""
        if self.tasks:
            for average, task_statistics in zip(averages, statistics, strict=True):
                average.mul_(1 - _MOMENTUM).add_(_MOMENTUM * task_statistics)
        else:
            averages[0].mul_((1 - _MOMENTUM) ** len(statistics)).add_((shares * statistics).sum(0))


def _add_statistics(module: nn.Module, width: int) -> nn.Module:
    module.register_buffer("running_mean", torch.zeros(width))
    module.register_buffer("running_var", torch.ones(width))
    return module
