"""TIT's adapters (Lu et al. 2024). Each takes the maps of several tasks, one task after another."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TaskLinear(nn.ModuleDict):
    """A linear layer for each task, as one batched product."""

    def __init__(self, tasks: Sequence[str], inputs: int, outputs: int) -> None:
        super().__init__({task: nn.Linear(inputs, outputs) for task in tasks})

    def forward(self, x: Tensor, tasks: Sequence[str]) -> Tensor:
        weight, bias = (torch.stack([getattr(self[task], name) for task in tasks]) for name in ("weight", "bias"))
        y = torch.baddbmm(bias[:, None], x.reshape(len(tasks), -1, x.shape[-1]), weight.mT)
        return y.view(*x.shape[:-1], -1)


class PlainAdapter(nn.Module):
    def __init__(self, tasks: Sequence[str], width: int, hidden: int) -> None:
        super().__init__()
        self.down, self.up = TaskLinear(tasks, width, hidden), TaskLinear(tasks, hidden, width)

    def forward(self, x: Tensor, tasks: Sequence[str]) -> Tensor:
        return x + self.up(F.gelu(self.down(x, tasks)), tasks)


class MixAdapter(nn.Module):
    """Both projections are factored, and only one small factor belongs to the task."""

    def __init__(self, tasks: Sequence[str], width: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.down_shared, self.down_task = nn.Linear(width, rank), TaskLinear(tasks, rank, hidden)
        self.up_1, self.up_2 = nn.Linear(hidden, rank), nn.Linear(rank, width)

    def forward(self, x: Tensor, tasks: Sequence[str]) -> Tensor:
        return x + self.up_2(self.up_1(F.gelu(self.down_task(self.down_shared(x), tasks))))
