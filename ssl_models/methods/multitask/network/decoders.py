"""From a pyramid to one map of (T * B, H / 4, W / 4, C), one task after another.

Each is called with the pyramid, the map's size, the tasks and their turns. A pyramid that all tasks share has B rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.methods.multitask.network.attention import WindowAttention
from ssl_models.methods.multitask.network.fusion import Fusion, resized
from ssl_models.methods.multitask.network.swin import Block, Prompts, Stage, reset_linear_layers, task_vectors
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec


class _AfterFusion(nn.Module):
    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__()
        self.transform, self.is_shared = Fusion(widths, spec.decoder_width), spec.has_plain_encoder

    def fuse(self, maps: Sequence[Tensor], size: tuple[int, int], tasks: Sequence[str], turns: Tensor | None) -> Tensor:
        if self.is_shared and len(tasks) > 1:
            maps = [x.repeat(len(tasks), 1, 1, 1) for x in maps]
        return self.transform(maps, size, tasks, turns)


class PromptDecoder(_AfterFusion):
    """PGT's: Swin blocks with prompts of their own."""

    def __init__(self, widths: Sequence[int], spec: NetworkSpec) -> None:
        super().__init__(widths, spec)
        width, depths, blocks = spec.decoder_width, spec.decoder_depths, sum(spec.decoder_depths)
        rates = (spec.decoder_drop_path * (1 - index / max(blocks - 1, 1)) for index in range(blocks))
        shape, dropouts = (
            (spec.decoder_window, min(spec.image_size) // 4),
            (spec.decoder_dropout, spec.decoder_attention_dropout),
        )
        self.layers = nn.ModuleList()
        for depth, heads in zip(depths, spec.decoder_heads, strict=True):
            attentions = (WindowAttention(width, heads, *shape, index % 2 == 1, *dropouts) for index in range(depth))
            self.layers.append(
                Stage([Block(x, next(rates), spec.decoder_mlp_ratio, spec.decoder_dropout) for x in attentions])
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
