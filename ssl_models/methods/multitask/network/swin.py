"""Swin's blocks and encoder, told their tasks by prompts or adapters. The tensors have timm's names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp
from timm.models.swin_transformer import PatchMerging
from torch import Tensor, nn

from ssl_models.backbones.swins import SwinForm
from ssl_models.core.errors import UserError
from ssl_models.methods.multitask.network.attention import WindowAttention
from ssl_models.methods.multitask.spec import NetworkSpec

WINDOW = 7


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

    def forward(self, x: Tensor, prompts: Tensor | None, tasks: Sequence[str], copies: int = 1) -> Tensor:
        """Maps that the tasks still share may come once. They are copied for each task after the attention."""
        if copies > 1 and prompts is not None:
            x, copies = x.repeat(copies, 1, 1, 1), 1
        if copies > 1:
            x, y = (part.repeat(copies, 1, 1, 1) for part in (x, self._attend(x, None)))
            x = x + self.drop_path(y if self.adapters_att is None else self.adapters_att(y, tasks))
        else:
            x = self._add_branch(x, self._attend, prompts, self.adapters_att, tasks)
        return self._add_branch(x, lambda rows, _: self.mlp(self.norm2(rows)), None, self.adapters_mlp, tasks)

    def _attend(self, x: Tensor, prompts: Tensor | None) -> Tensor:
        return self.attn(self.norm1(x), prompts)

    def _add_branch(
        self,
        x: Tensor,
        branch: Callable[[Tensor, Tensor | None], Tensor],
        prompts: Tensor | None,
        adapter: nn.Module | None,
        tasks: Sequence[str],
    ) -> Tensor:
        """An eager CPU does not compute the maps that stochastic depth drops. A GPU would wait to learn which."""
        if not (self.training and self.drop_path.drop_prob and x.is_cpu and not torch.compiler.is_compiling()):
            y = branch(x, prompts)
            return x + self.drop_path(y if adapter is None else adapter(y, tasks))
        scale = self.drop_path(x.new_ones(len(x), 1, 1, 1))
        kept = scale.flatten().nonzero()[:, 0] if scale.any() else torch.tensor([0])  # DDP needs every gradient.
        if len(kept) == len(x):
            y = branch(x, prompts)
        else:
            own = None if prompts is None else prompts.index_select(0, kept * len(prompts) // len(x))
            y = branch(x.index_select(0, kept), own)
            y = y.new_zeros(x.shape).index_copy_(0, kept, y)
        return torch.addcmul(x, y if adapter is None else adapter(y, tasks), scale)


class Stage(nn.Module):
    def __init__(self, blocks: Sequence[Block], downsample: nn.Module | None = None) -> None:
        super().__init__()
        self.downsample, self.blocks = downsample or nn.Identity(), nn.ModuleList(blocks)

    def forward(self, x: Tensor, prompts: Tensor | None, tasks: Sequence[str], copies: int = 1) -> Tensor:
        """prompts: (blocks, T, P, D)."""
        x = self.downsample(x)
        for block, own in zip(self.blocks, [None] * len(self.blocks) if prompts is None else prompts, strict=True):
            x, copies = block(x, own, tasks, copies), 1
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
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Conv2d(channels, width, 4, 4), nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class SwinEncoder(nn.Module):
    def __init__(self, form: SwinForm, spec: NetworkSpec, channels: int = 3) -> None:
        super().__init__()
        names = [task.name for task in spec.tasks]
        self.widths, self.is_plain = [form.width << stage for stage in range(4)], spec.has_plain_encoder
        drop_paths = (spec.drop_path * index / (sum(form.depths) - 1) for index in range(sum(form.depths)))
        self.patch_embed, self.layers = _Stem(channels, form.width), nn.ModuleList()
        for stage, (width, depth, heads) in enumerate(zip(self.widths, form.depths, form.heads, strict=True)):
            side, adapter = min(spec.image_size) // (4 << stage), _adapter_maker(spec, names, width)
            attentions = (WindowAttention(width, heads, WINDOW, side, index % 2 == 1, 0, 0) for index in range(depth))
            blocks = [Block(attention, next(drop_paths), adapter=adapter) for attention in attentions]
            self.layers.append(Stage(blocks, PatchMerging(width // 2) if stage else None))
        self.all_prompt_embeddings = Prompts(names, spec.prompts, form.depths, self.widths)
        reset_linear_layers(self)

    def group_matcher(self, coarse: bool) -> dict[str, Any]:
        """Its layers for --layer-decay, in timm's form."""
        blocks = [(r"^layers\.(\d+)\.downsample", (0,)), (r"^layers\.(\d+)\.blocks\.(\d+)", None)]
        return {"stem": "^patch_embed|^all_prompt_embeddings", "blocks": blocks}

    def forward(self, images: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """Each stage's (T * B, h, w, D), one task after another. A plain encoder gives (B, h, w, D)."""
        x, maps = self.patch_embed(images), []
        for stage, layer in enumerate(self.layers):
            x = layer(x, self.all_prompt_embeddings(stage, tasks), tasks, 1 if stage or self.is_plain else len(tasks))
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
