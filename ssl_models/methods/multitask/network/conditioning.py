"""The parameters that tell a shared network which task it computes: PGT's prompts and TIT's adapters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.methods.multitask.spec import NetworkSpec

_VALUES_IN_A_PATCH = 3 * 4 * 4


class Prompts(nn.ModuleDict):
    """Learned tokens: for each task and stage, a tensor of (blocks, P, D). It is empty where `count`, P, is 0."""

    def __init__(self, tasks: Sequence[str], count: int, depths: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        if not count:
            return
        shapes = [(depth, count, width) for depth, width in zip(depths, widths, strict=True)]
        for task in tasks:
            self[task] = nn.ParameterList([task_vectors(shape, widths[0]) for shape in shapes])

    def forward(self, stage: int, tasks: Sequence[str]) -> Tensor | None:
        """Return one stage's prompts for `tasks` as (blocks, T, P, D), or None if there are none."""
        if not len(self):
            return None
        prompts_by_task: list[Any] = [self[task] for task in tasks]
        return torch.stack([stages[stage] for stages in prompts_by_task], 1)


def task_vectors(shape: Sequence[int], width: int) -> nn.Parameter:
    """Return a parameter that is drawn uniformly from Xavier's range for a 4x4 RGB patch and `width` outputs."""
    bound = math.sqrt(6 / (_VALUES_IN_A_PATCH + width))
    return nn.Parameter(torch.empty(*shape).uniform_(-bound, bound))


class TaskLinear(nn.ModuleDict):
    """A linear layer for each task, computed as one batched product."""

    def __init__(self, tasks: Sequence[str], inputs: int, outputs: int) -> None:
        super().__init__({task: nn.Linear(inputs, outputs) for task in tasks})

    def forward(self, features: Tensor, tasks: Sequence[str]) -> Tensor:
        """Map (T * B, ..., inputs) to (T * B, ..., outputs), each task's part with its own layer."""
        layers: list[Any] = [self[task] for task in tasks]
        weight = torch.stack([layer.weight for layer in layers])
        bias = torch.stack([layer.bias for layer in layers])
        rows = features.reshape(len(tasks), -1, features.shape[-1])
        return torch.baddbmm(bias[:, None], rows, weight.mT).view(*features.shape[:-1], -1)


class PlainAdapter(nn.Module):
    """A residual bottleneck of which each task has its own."""

    def __init__(self, tasks: Sequence[str], width: int, hidden: int) -> None:
        super().__init__()
        self.down = TaskLinear(tasks, width, hidden)
        self.up = TaskLinear(tasks, hidden, width)

    def forward(self, features: Tensor, tasks: Sequence[str]) -> Tensor:
        """Adapt (T * B, H, W, D) features to their tasks."""
        hidden = F.gelu(self.down(features, tasks))
        return features + self.up(hidden, tasks)


class MixAdapter(nn.Module):
    """TIT's residual bottleneck. Both projections are factored, and only one small factor belongs to the task."""

    def __init__(self, tasks: Sequence[str], width: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.down_shared = nn.Linear(width, rank)
        self.down_task = TaskLinear(tasks, rank, hidden)
        self.up_1 = nn.Linear(hidden, rank)
        self.up_2 = nn.Linear(rank, width)

    def forward(self, features: Tensor, tasks: Sequence[str]) -> Tensor:
        """Adapt (T * B, H, W, D) features to their tasks."""
        hidden = F.gelu(self.down_task(self.down_shared(features), tasks))
        return features + self.up_2(self.up_1(hidden))


def make_adapter(spec: NetworkSpec, width: int) -> nn.Module | None:
    """Return a new adapter of the spec's kind for a block with `width` channels, or None if it has no adapters."""
    if spec.adapter == "none":
        return None
    tasks = [task.name for task in spec.tasks]
    hidden = width // spec.down_ratio
    rank = hidden // spec.reduction_ratio
    narrowest = {"plain": hidden, "mix": rank}[spec.adapter]
    if not narrowest:
        raise UserError(f"--down-ratio and --reduction-ratio leave nothing of this backbone's {width} channels.")
    if spec.adapter == "mix":
        return MixAdapter(tasks, width, hidden, rank)
    return PlainAdapter(tasks, width, hidden)
