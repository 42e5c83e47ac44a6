"""From a pyramid to one map of (T * B, H / 4, W / 4, C), one task after another, and on to each task's output."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.core.distributed import process_count
from ssl_models.methods.multitask.network.attention import WindowAttention
from ssl_models.methods.multitask.network.swin import Block, Prompts, Stage, reset_linear_layers, task_vectors
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec
from ssl_models.nn.batch_norm import normalize_globally

_MOMENTUM, _EPS = 0.1, 1e-5


def _add_statistics(module: nn.Module, width: int) -> nn.Module:
    module.register_buffer("running_mean", torch.zeros(width))
    module.register_buffer("running_var", torch.ones(width))
    return module


class TaskBatchNorm(nn.Module):
    """BatchNorm over all processes, as if each task's maps had passed through it alone.

    In training, each task is normalised by its own statistics. Each of the tasks `apart` also has its own running
    average. Without those, all update one in the order of `turns`, as the authors' do, though it then fits no task.
    """

    def __init__(self, width: int, apart: Sequence[str] = ()) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.tasks = nn.ModuleDict({task: _add_statistics(nn.Module(), width) for task in apart})
        if not apart:
            _add_statistics(self, width)

    def forward(self, x: Tensor, tasks: Sequence[str], turns: Tensor | None) -> Tensor:
        """x: (T * B, H, W, C). turns: (T,), each task's place in the order."""
        groups, owners = len(tasks), [self.tasks[task] for task in tasks] if self.tasks else [self]
        means, variances = ([owner.get_buffer(name) for owner in owners] for name in ("running_mean", "running_var"))
        if not self.training:
            scale = self.weight * (torch.stack(variances) + _EPS).rsqrt()
            shift, rows = self.bias - torch.stack(means) * scale, x.reshape(len(owners), -1, x.shape[-1])
            return torch.addcmul(shift[:, None], rows, scale[:, None]).to(x.dtype).view(x.shape)
        columns = x.reshape(groups, -1, x.shape[-1]).transpose(0, 1).flatten(1)  # (B * H * W, groups * C)
        y, *statistics = normalize_globally(
            columns, self.weight.repeat(groups), self.bias.repeat(groups), _EPS, process_count()
        )
        with torch.no_grad():
            turns = torch.arange(groups, device=x.device) if turns is None else turns
            shares = _MOMENTUM * (1 - _MOMENTUM) ** (groups - 1 - turns[:, None]).to(means[0].dtype)
            for running, values in zip((means, variances), (x.view(groups, -1) for x in statistics), strict=True):
                if self.tasks:
                    for average, own in zip(running, values, strict=True):
                        average.mul_(1 - _MOMENTUM).add_(_MOMENTUM * own)
                else:
                    running[0].mul_((1 - _MOMENTUM) ** groups).add_((shares * values).sum(0))
        return y.unflatten(1, (groups, -1)).transpose(0, 1).reshape(x.shape)


class Fusion(nn.Module):
    def __init__(self, widths: Sequence[int], width: int, tasks_apart: Sequence[str] = ()) -> None:
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(inputs, width) for inputs in widths)
        self.linear_fuse = nn.ModuleList([nn.Conv2d(len(widths) * width, width, 1), TaskBatchNorm(width, tasks_apart)])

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
        return F.leaky_relu(norm(sum(levels[1:], levels[0]), tasks, turns))


def resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, h, w, C) -> (N, H, W, C)."""
    return (
        x if x.shape[1:3] == size else F.interpolate(x.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)
    )


class _AfterFusion(nn.Module):
    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__()
        apart = [task.name for task in spec.tasks if spec.task_statistics]
        self.transform, self.is_shared = Fusion(widths, spec.decoder_width, apart), spec.has_plain_encoder

    def fuse(self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None) -> Tensor:
        if self.is_shared and len(tasks) > 1:
            maps = [x.repeat(len(tasks), 1, 1, 1) for x in maps]
        return self.transform(maps, size, tasks, turns)


class PromptDecoder(_AfterFusion):
    """PGT's: Swin blocks with prompts of their own."""

    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__(widths, spec)
        width, depths, blocks = spec.decoder_width, spec.decoder_depths, sum(spec.decoder_depths)
        drop_paths = (spec.decoder_drop_path * (1 - index / max(blocks - 1, 1)) for index in range(blocks))
        shape, dropouts = (
            (spec.decoder_window, min(spec.image_size) // 4),
            (spec.decoder_dropout, spec.decoder_attention_dropout),
        )
        self.layers = nn.ModuleList()
        for depth, heads in zip(depths, spec.decoder_heads, strict=True):
            attentions = (WindowAttention(width, heads, *shape, index % 2 == 1, *dropouts) for index in range(depth))
            self.layers.append(
                Stage([Block(x, next(drop_paths), spec.decoder_mlp_ratio, spec.decoder_dropout) for x in attentions])
            )
        names = [task.name for task in spec.tasks]
        self.all_prompt_embeddings = Prompts(names, spec.decoder_prompts, depths, [width] * len(depths))
        reset_linear_layers(self)

    def forward(
        self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None
    ) -> Tensor:
        x = self.fuse(maps, size, tasks, turns)
        for stage, layer in enumerate(self.layers):
            x = layer(x, self.all_prompt_embeddings(stage, tasks), tasks)
        return x


class GateDecoder(_AfterFusion):
    """TIT's: one step of a convolutional GRU, whose input is a learned map of the task."""

    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__(widths, spec)
        self.grid = spec.task_map_channels, spec.image_size[0] // STRIDE, spec.image_size[1] // STRIDE
        names, length, cells = [task.name for task in spec.tasks], spec.task_vector_size, torch.Size(self.grid).numel()
        self.all_task_inds = nn.ParameterDict([(name, task_vectors([length], length)) for name in names])
        self.task_emb_gens = nn.ModuleDict({name: nn.ModuleDict({"mlp": nn.Linear(length, cells)}) for name in names})
        self.reset_gate, self.update_gate, self.out_gate = (
            nn.Conv2d(spec.task_map_channels + spec.decoder_width, spec.decoder_width, 3, padding=1) for _ in range(3)
        )

    def forward(
        self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None
    ) -> Tensor:
        x = self.fuse(maps, size, tasks, turns).permute(0, 3, 1, 2)
        generators: Any = self.task_emb_gens
        grids = torch.stack([generators[task]["mlp"](self.all_task_inds[task]) for task in tasks]).view(-1, *self.grid)
        task_maps = resized(grids.permute(0, 2, 3, 1), size).permute(0, 3, 1, 2)
        update, reset = _gates([self.update_gate, self.reset_gate], task_maps, x).sigmoid().chunk(2, 1)
        candidate = _gates([self.out_gate], task_maps, reset * x).tanh()
        return (x + update * (candidate - x)).permute(0, 2, 3, 1)


def _gates(convolutions: Sequence[nn.Conv2d], task_maps: Tensor, x: Tensor) -> Tensor:
    """The convolutions of [task's map, x], side by side. The task's part is the same for all its images."""
    weight, bias = (torch.cat([getattr(layer, name) for layer in convolutions]) for name in ("weight", "bias"))
    for_task, for_image = weight.split([task_maps.shape[1], x.shape[1]], 1)
    own = F.conv2d(x, for_image, padding=1).unflatten(0, (len(task_maps), -1))
    return (own + F.conv2d(task_maps, for_task, bias, padding=1)[:, None]).flatten(0, 1)


class TransposeHead(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.upsample1 = nn.ConvTranspose2d(width, width // 2, 2, 2)
        self.upsample2 = nn.ConvTranspose2d(width // 2, width // 4, 2, 2)
        self.last_conv = nn.Conv2d(width // 4, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        """The three layers are linear and their windows do not overlap, so one matrix gives a cell's 4x4 pixels."""
        first, second, last = self.upsample1, self.upsample2, self.last_conv
        assert first.bias is not None and second.bias is not None and last.bias is not None
        with torch.autocast(x.device.type, enabled=False):
            tail = torch.einsum("mnyx,kn->myxk", second.weight, last.weight.flatten(1))
            weight = torch.einsum("cmij,myxk->iyjxkc", first.weight, tail)
            bias = torch.einsum("m,myxk->yxk", first.bias, tail) + last.weight.flatten(1) @ second.bias + last.bias
        count, height, width, _ = x.shape
        cells = F.linear(x, weight.flatten(0, 4), bias.repeat(2, 2, 1).flatten()).view(count, height, width, 4, 4, -1)
        return cells.transpose(2, 3).reshape(count, 4 * height, 4 * width, -1).permute(0, 3, 1, 2)


class BaseHead(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.last_conv = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.last_conv(x.permute(0, 3, 1, 2)), scale_factor=4, mode="bilinear")
