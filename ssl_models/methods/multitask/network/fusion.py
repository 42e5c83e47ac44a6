"""The decoder that the others begin with: a pyramid's levels, merged at a quarter of the image's size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.distributed import process_count
from ssl_models.nn.batch_norm import normalize_globally

_MOMENTUM, _EPS = 0.1, 1e-5


class TaskBatchNorm(nn.Module):
    """BatchNorm over all processes, as if each task's maps had passed through it alone.

    Each task is normalised by its own statistics, and all update one running average, in the order of `turns`.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor, groups: int, turns: Tensor | None) -> Tensor:
        """x: (groups * B, H, W, C). turns: (groups,), each one's place in the order."""
        if not self.training:
            scale = self.weight * (self.running_var + _EPS).rsqrt()
            return torch.addcmul(self.bias - self.running_mean * scale, x, scale).to(x.dtype)
        columns = x.reshape(groups, -1, x.shape[-1]).transpose(0, 1).flatten(1)  # (B * H * W, groups * C)
        y, *statistics = normalize_globally(
            columns, self.weight.repeat(groups), self.bias.repeat(groups), _EPS, process_count()
        )
        with torch.no_grad():
            turns = torch.arange(groups, device=x.device) if turns is None else turns
            shares = _MOMENTUM * (1 - _MOMENTUM) ** (groups - 1 - turns[:, None]).to(self.running_mean.dtype)
            for running, values in zip((self.running_mean, self.running_var), statistics, strict=True):
                running.mul_((1 - _MOMENTUM) ** groups).add_((shares * values.view(groups, -1)).sum(0))
        return y.unflatten(1, (groups, -1)).transpose(0, 1).reshape(x.shape)


class Fusion(nn.Module):
    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(inputs, width) for inputs in widths)
        self.linear_fuse = nn.ModuleList([nn.Conv2d(len(widths) * width, width, 1), TaskBatchNorm(width)])

    def forward(
        self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None
    ) -> Tensor:
        """Everything before the norm is linear. So each level meets one matrix, at its own size, and they are added."""
        mix, norm = self.linear_fuse
        parts = mix.get_parameter("weight").flatten(1).chunk(len(maps), 1)
        levels: list[Tensor] = []
        for x, linear, part in zip(maps, self.linears, parts, strict=True):
            with torch.autocast(x.device.type, enabled=False):
                weight, bias = part @ linear.get_parameter("weight"), part @ linear.get_parameter("bias")
                bias = bias if levels else bias + mix.get_parameter("bias")
            levels.append(resized(F.linear(x, weight, bias), size))
        return F.leaky_relu(norm(sum(levels[1:], levels[0]), len(tasks), turns))


def resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, h, w, C) -> (N, H, W, C)."""
    return (
        x if x.shape[1:3] == size else F.interpolate(x.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)
    )
