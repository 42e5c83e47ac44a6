"""Swin's blocks and encoder, told their tasks by prompts or adapters. The tensors have timm's names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.layers import DropPath, Mlp
from timm.models.swin_transformer import PatchMerging
from torch import Tensor, nn

from ssl_models.errors import UserError
from ssl_models.methods.multitask.network.adapters import MixAdapter, PlainAdapter
from ssl_models.methods.multitask.network.attention import WindowAttention
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.nn.swins import SwinForm

WINDOW = 7


class Block(nn.Module):
    def __init__(
        self,
        attention: WindowAttention,
        drop_path: float,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        adapter: Callable[[], nn.Module | None] = lambda: None,
    ) -> None:
        super().__init__()
        width = attention.proj.out_features
        self.norm1, self.attn = nn.LayerNorm(width), attention
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, int(width * mlp_ratio), drop=dropout)
        self.adapters_att, self.adapters_mlp = adapter(), adapter()
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, prompts: Tensor | None, tasks: Sequence[str]) -> Tensor:
        y = self.attn(self.norm1(x), prompts)
        x = x + self.drop_path(y if self.adapters_att is None else self.adapters_att(y, tasks))
        y = self.mlp(self.norm2(x))
        return x + self.drop_path(y if self.adapters_mlp is None else self.adapters_mlp(y, tasks))


class Stage(nn.Module):
    def __init__(self, blocks: Sequence[Block], downsample: nn.Module | None = None) -> None:
        super().__init__()
        self.downsample, self.blocks = downsample or nn.Identity(), nn.ModuleList(blocks)

    def forward(self, x: Tensor, prompts: Tensor | None, tasks: Sequence[str]) -> Tensor:
        """prompts: (blocks, T, P, D)."""
        x = self.downsample(x)
        for block, own in zip(self.blocks, [None] * len(self.blocks) if prompts is None else prompts, strict=True):
            x = block(x, own, tasks)
        return x


class Prompts(nn.ModuleDict):
    """For each task and stage, a tensor of (blocks, P, D). Empty where P is 0."""

    def __init__(self, tasks: Sequence[str], count: int, depths: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        for task in tasks if count else ():
            shapes = [(depth, count, width) for depth, width in zip(depths, widths, strict=True)]
            self[task] = nn.ParameterList([task_vectors(shape, widths[0]) for shape in shapes])

    def forward(self, stage: int, tasks: Sequence[str]) -> Tensor | None:
        own: list[Any] = [self[task] for task in tasks] if len(self) else []
        return torch.stack([stages[stage] for stages in own], 1) if own else None


def task_vectors(shape: Sequence[int], width: int) -> nn.Parameter:
    """Xavier's range for a 4x4 RGB patch and `width` outputs."""
    bound = math.sqrt(6 / (48 + width))
    return nn.Parameter(torch.empty(*shape).uniform_(-bound, bound))


def reset_linear_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class _Stem(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Conv2d(3, width, 4, 4), nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class SwinEncoder(nn.Module):
    def __init__(self, form: SwinForm, spec: NetworkSpec) -> None:
        super().__init__()
        names = [task.name for task in spec.tasks]
        self.widths, self.is_plain = [form.width << stage for stage in range(4)], spec.has_plain_encoder
        rates = (spec.drop_path * index / (sum(form.depths) - 1) for index in range(sum(form.depths)))
        self.patch_embed, self.layers = _Stem(form.width), nn.ModuleList()
        for stage, (width, depth, heads) in enumerate(zip(self.widths, form.depths, form.heads, strict=True)):
            side, adapter = min(spec.image_size) // (4 << stage), _adapter_maker(spec, names, width)
            attentions = (WindowAttention(width, heads, WINDOW, side, index % 2 == 1, 0, 0) for index in range(depth))
            blocks = [Block(attention, next(rates), adapter=adapter) for attention in attentions]
            self.layers.append(Stage(blocks, PatchMerging(width // 2) if stage else None))
        self.all_prompt_embeddings = Prompts(names, spec.prompts, form.depths, self.widths)
        reset_linear_layers(self)

    def forward(self, images: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """Each stage's (T * B, h, w, D), one task after another. A plain encoder gives (B, h, w, D)."""
        x, maps = self.patch_embed(images), []
        if not self.is_plain:
            x = x.repeat(len(tasks), 1, 1, 1)
        for stage, layer in enumerate(self.layers):
            x = layer(x, self.all_prompt_embeddings(stage, tasks), tasks)
            maps.append(x)
        return maps


def _adapter_maker(spec: NetworkSpec, tasks: Sequence[str], width: int) -> Callable[[], nn.Module | None]:
    hidden = width // spec.down_ratio
    rank = hidden // spec.reduction_ratio
    if not {"none": width, "plain": hidden, "mix": rank}[spec.adapter]:
        raise UserError(f"--down-ratio and --reduction-ratio leave nothing of this backbone's {width} channels.")
    if spec.adapter == "mix":
        return lambda: MixAdapter(tasks, width, hidden, rank)
    return lambda: PlainAdapter(tasks, width, hidden) if spec.adapter == "plain" else None
