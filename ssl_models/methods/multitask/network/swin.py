"""Swin's blocks and encoder, told their tasks by prompts or adapters. The tensors have timm's names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from timm.layers import DropPath, Mlp
from timm.models.swin_transformer import PatchMerging
from torch import Tensor, nn

from ssl_models.backbones.swins import SwinForm
from ssl_models.methods.multitask.network.attention import WindowAttention
from ssl_models.methods.multitask.network.conditioning import Prompts, make_adapter
from ssl_models.methods.multitask.spec import NetworkSpec

WINDOW = 7
STAGE_STRIDES = (4, 8, 16, 32)
"""The side of a cell of each stage's map, in pixels."""

_Branch = Callable[[Tensor, Tensor | None], Tensor]
"""A block's attention or MLP, as a function of the maps and any prompts."""


class SwinEncoder(nn.Module):
    """A Swin Transformer (Liu et al. 2021) with the spec's prompts or adapters. `widths` are its stages' channels."""

    def __init__(self, form: SwinForm, spec: NetworkSpec, channels: int = 3) -> None:
        super().__init__()
        self.widths = [form.width * 2**stage for stage in range(len(STAGE_STRIDES))]
        self.is_plain = spec.has_plain_encoder
        block_count = sum(form.depths)
        drop_paths = (spec.drop_path * index / (block_count - 1) for index in range(block_count))

        self.patch_embed = _Stem(channels, form.width)
        self.layers = nn.ModuleList()
        for stage, (width, depth, heads) in enumerate(zip(self.widths, form.depths, form.heads, strict=True)):
            side = min(spec.image_size) // STAGE_STRIDES[stage]
            blocks = []
            for index in range(depth):
                attention = WindowAttention(
                    width, heads, WINDOW, side, shifted=index % 2 == 1, dropout=0, attention_dropout=0
                )
                blocks.append(Block(attention, next(drop_paths), new_adapter=partial(make_adapter, spec, width)))
            downsample = PatchMerging(width // 2) if stage > 0 else None
            self.layers.append(Stage(blocks, downsample))
        task_names = [task.name for task in spec.tasks]
        self.all_prompt_embeddings = Prompts(task_names, spec.prompts, form.depths, self.widths)
        reset_linear_layers(self)

    def group_matcher(self, coarse: bool) -> dict[str, Any]:
        """Return its layers for --layer-decay, in timm's form."""
        blocks = [(r"^layers\.(\d+)\.downsample", (0,)), (r"^layers\.(\d+)\.blocks\.(\d+)", None)]
        return {"stem": "^patch_embed|^all_prompt_embeddings", "blocks": blocks}

    def forward(self, images: Tensor, tasks: Sequence[str]) -> list[Tensor]:
        """Return each stage's (T * B, h, w, D) maps for (B, C, H, W) images. A plain encoder gives (B, h, w, D)."""
        maps = self.patch_embed(images)
        pyramid = []
        for stage, layer in enumerate(self.layers):
            # The tasks part ways in the very first block.
            copies = len(tasks) if stage == 0 and not self.is_plain else 1
            maps = layer(maps, self.all_prompt_embeddings(stage, tasks), tasks, copies)
            pyramid.append(maps)
        return pyramid


class Block(nn.Module):
    """Attention and an MLP, as two residual branches that each end in any adapter and in stochastic depth.

    Args:
        attention: The block's attention, which also gives its width.
        drop_path: The probability that a sample skips a branch.
        mlp_ratio: The MLP is this many times wider than the block.
        dropout: The dropout in the MLP.
        new_adapter: Builds one branch's adapter, or returns None.
    """

    def __init__(
        self,
        attention: WindowAttention,
        drop_path: float,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        new_adapter: Callable[[], nn.Module | None] = lambda: None,
    ) -> None:
        super().__init__()
        width = attention.proj.out_features
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, int(width * mlp_ratio), drop=dropout)
        self.adapters_att = new_adapter()
        self.adapters_mlp = new_adapter()
        self.drop_path = DropPath(drop_path)

    def forward(self, maps: Tensor, prompts: Tensor | None, tasks: Sequence[str], copies: int = 1) -> Tensor:
        """Transform (N, H, W, D) maps, with any (T, P, D) prompts.

        Maps that all tasks still share may come once, with the number of `copies` to make of them.
        """
        if copies > 1 and prompts is None:
            # Without prompts the attention is the same for all tasks, so it is computed once and then copied.
            attended = self._attention_branch(maps, None)
            maps = maps.repeat(copies, 1, 1, 1)
            attended = attended.repeat(copies, 1, 1, 1)
            maps = maps + self.drop_path(_adapt(self.adapters_att, attended, tasks))
        else:
            if copies > 1:
                maps = maps.repeat(copies, 1, 1, 1)
            maps = self._add_branch(maps, self._attention_branch, prompts, self.adapters_att, tasks)
        return self._add_branch(maps, self._mlp_branch, None, self.adapters_mlp, tasks)

    def _attention_branch(self, maps: Tensor, prompts: Tensor | None) -> Tensor:
        return self.attn(self.norm1(maps), prompts)

    def _mlp_branch(self, maps: Tensor, _prompts: Tensor | None) -> Tensor:
        return self.mlp(self.norm2(maps))

    def _add_branch(
        self, maps: Tensor, branch: _Branch, prompts: Tensor | None, adapter: nn.Module | None, tasks: Sequence[str]
    ) -> Tensor:
        """Add a branch's adapted output to the maps, with stochastic depth."""
        return maps + self.drop_path(_adapt(adapter, branch(maps, prompts), tasks))


class Stage(nn.Module):
    """Blocks of one width, after any halving of the maps' sides."""

    def __init__(self, blocks: Sequence[Block], downsample: nn.Module | None = None) -> None:
        super().__init__()
        self.downsample = downsample or nn.Identity()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, maps: Tensor, prompts: Tensor | None, tasks: Sequence[str], copies: int = 1) -> Tensor:
        """Transform (N, H, W, D) maps, with any (blocks, T, P, D) prompts. The first block makes the `copies`."""
        maps = self.downsample(maps)
        prompts_by_block = [None] * len(self.blocks) if prompts is None else prompts
        for block, block_prompts in zip(self.blocks, prompts_by_block, strict=True):
            maps = block(maps, block_prompts, tasks, copies)
            copies = 1
        return maps


def reset_linear_layers(module: nn.Module) -> None:
    """Initialise every linear layer in a module as Swin does: small normal weights, and biases of zero."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class _Stem(nn.Module):
    """Embeds the 4x4 patches of (B, C, H, W) images as channels-last maps."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, kernel_size=4, stride=4)
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


def _adapt(adapter: nn.Module | None, features: Tensor, tasks: Sequence[str]) -> Tensor:
    return features if adapter is None else adapter(features, tasks)
