"""The decoders, which turn an encoder's pyramid into one map of (T * B, H / 4, W / 4, C), one task after another.

All are called with the pyramid's channels-last maps, the height and width of their result, the tasks' names, and the
`turns` of `TaskBatchNorm`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.methods.multitask.network.attention import WindowAttention
from ssl_models.methods.multitask.network.batch_norm import TaskBatchNorm
from ssl_models.methods.multitask.network.conditioning import Prompts, task_vectors
from ssl_models.methods.multitask.network.heads import DECODER_STRIDE
from ssl_models.methods.multitask.network.swin import Block, Stage, reset_linear_layers
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec


class Fusion(nn.Module):
    """Projects each level to `width` channels, enlarges them, and mixes them by a 1x1 convolution and BatchNorm.

    Args:
        widths: The channels of each level of the pyramid.
        width: The channels of the result.
        tasks_apart: The tasks that have running statistics of their own.
    """

    def __init__(self, widths: Sequence[int], width: int, tasks_apart: Sequence[str] = ()) -> None:
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(level_width, width) for level_width in widths)
        self.linear_fuse = nn.ModuleList([nn.Conv2d(len(widths) * width, width, 1), TaskBatchNorm(width, tasks_apart)])

    def forward(
        self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None
    ) -> Tensor:
        """Return the fused (N, *size, width) map.

        Everything before the norm is linear. So each level meets one matrix, at its own size, and they are added.
        """
        mix, norm = self.linear_fuse
        mix_weights = mix.get_parameter("weight").flatten(1).chunk(len(maps), 1)
        levels: list[Tensor] = []
        for level, linear, mix_weight in zip(maps, self.linears, mix_weights, strict=True):
            with torch.autocast(level.device.type, enabled=False):
                weight = mix_weight @ linear.get_parameter("weight")
                bias = mix_weight @ linear.get_parameter("bias")
                if not levels:  # The convolution's own bias counts once.
                    bias = bias + mix.get_parameter("bias")
            levels.append(resized(F.linear(level, weight, bias), size))
        mixed = sum(levels[1:], levels[0])
        return F.leaky_relu(norm(mixed, tasks, turns))


class _ConditionalDecoder(nn.Module):
    """A decoder that all tasks share, and that begins with `Fusion`."""

    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__()
        tasks_apart = [task.name for task in spec.tasks] if spec.task_statistics else []
        self.transform = Fusion(widths, spec.decoder_width, tasks_apart)
        self.has_plain_encoder = spec.has_plain_encoder

    def fuse(self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None) -> Tensor:
        """Return the fused (T * B, *size, C) map. A plain encoder's maps are first copied for each task."""
        if self.has_plain_encoder and len(tasks) > 1:
            maps = [level.repeat(len(tasks), 1, 1, 1) for level in maps]
        return self.transform(maps, size, tasks, turns)


class PromptDecoder(_ConditionalDecoder):
    """PGT's decoder: fusion, and then Swin blocks with prompts of their own."""

    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__(widths, spec)
        width = spec.decoder_width
        depths = spec.decoder_depths
        block_count = sum(depths)
        drop_paths = (spec.decoder_drop_path * (1 - index / max(block_count - 1, 1)) for index in range(block_count))

        self.layers = nn.ModuleList()
        for depth, heads in zip(depths, spec.decoder_heads, strict=True):
            blocks = []
            for index in range(depth):
                attention = WindowAttention(
                    width,
                    heads,
                    spec.decoder_window,
                    side=min(spec.image_size) // DECODER_STRIDE,
                    shifted=index % 2 == 1,
                    dropout=spec.decoder_dropout,
                    attention_dropout=spec.decoder_attention_dropout,
                )
                blocks.append(Block(attention, next(drop_paths), spec.decoder_mlp_ratio, spec.decoder_dropout))
            self.layers.append(Stage(blocks))
        task_names = [task.name for task in spec.tasks]
        self.all_prompt_embeddings = Prompts(task_names, spec.decoder_prompts, depths, [width] * len(depths))
        reset_linear_layers(self)

    def forward(
        self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None
    ) -> Tensor:
        """Return the (T * B, *size, C) features of all `tasks`."""
        features = self.fuse(maps, size, tasks, turns)
        for stage, layer in enumerate(self.layers):
            features = layer(features, self.all_prompt_embeddings(stage, tasks), tasks)
        return features


class GateDecoder(_ConditionalDecoder):
    """TIT's decoder: fusion, and then one step of a convolutional GRU whose input is a learned map of the task."""

    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__(widths, spec)
        height, width = spec.image_size
        self.grid = (spec.task_map_channels, height // STRIDE, width // STRIDE)
        """The shape of a task's map before it is enlarged."""
        task_names = [task.name for task in spec.tasks]
        length = spec.task_vector_size
        # A list of pairs keeps the tasks' order, where `ParameterDict` would sort a dictionary.
        self.all_task_inds = nn.ParameterDict([(name, task_vectors([length], length)) for name in task_names])
        self.task_emb_gens = nn.ModuleDict(
            {name: nn.ModuleDict({"mlp": nn.Linear(length, math.prod(self.grid))}) for name in task_names}
        )
        gate_inputs = spec.task_map_channels + spec.decoder_width
        self.reset_gate = nn.Conv2d(gate_inputs, spec.decoder_width, 3, padding=1)
        self.update_gate = nn.Conv2d(gate_inputs, spec.decoder_width, 3, padding=1)
        self.out_gate = nn.Conv2d(gate_inputs, spec.decoder_width, 3, padding=1)

    def forward(
        self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None
    ) -> Tensor:
        """Return the (T * B, *size, C) features of all `tasks`."""
        state = self.fuse(maps, size, tasks, turns).permute(0, 3, 1, 2)
        task_maps = self._task_maps(tasks, size)
        update, reset = _apply_gates([self.update_gate, self.reset_gate], task_maps, state).sigmoid().chunk(2, 1)
        candidate = _apply_gates([self.out_gate], task_maps, reset * state).tanh()
        return (state + update * (candidate - state)).permute(0, 2, 3, 1)

    def _task_maps(self, tasks: Sequence[str], size: tuple[int, int]) -> Tensor:
        """Return the (T, channels, *size) maps that the tasks' learned vectors give."""
        generators: Any = self.task_emb_gens
        grids = torch.stack([generators[task]["mlp"](self.all_task_inds[task]) for task in tasks]).view(-1, *self.grid)
        return resized(grids.permute(0, 2, 3, 1), size).permute(0, 3, 1, 2)


def resized(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize channels-last (N, h, w, C) maps bilinearly to a height and width."""
    if maps.shape[1:3] == size:
        return maps
    return F.interpolate(maps.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)


def _apply_gates(gates: Sequence[Any], task_maps: Tensor, state: Tensor) -> Tensor:
    """Return the convolutions `gates` of the concatenated [task's map, state], side by side along the channels.

    The task's part of a convolution is the same for all its images, so it is computed once.
    """
    weight = torch.cat([gate.weight for gate in gates])
    bias = torch.cat([gate.bias for gate in gates])
    task_weight, state_weight = weight.split([task_maps.shape[1], state.shape[1]], 1)
    from_state = F.conv2d(state, state_weight, padding=1).unflatten(0, (len(task_maps), -1))  # (T, B, C, H, W)
    from_task = F.conv2d(task_maps, task_weight, bias, padding=1)[:, None]
    return (from_state + from_task).flatten(0, 1)
