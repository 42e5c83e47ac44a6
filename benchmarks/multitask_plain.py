"""PGT and TIT written the plain way, for one task at a time, on the product's parameters.

Prompts join every window as tokens, attention is spelled out, and no two layers are merged.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.dense.tasks import Task

IGNORED = 255


def forward(network: Any, images: Tensor, task: str) -> Tensor:
    encoder, decoder, head = network.backbone, network.decoders["all"], network.heads[task]
    x, maps = encoder.patch_embed(images), []
    for index, stage in enumerate(encoder.layers):
        x = _stage(stage, stage.downsample(x), encoder.all_prompt_embeddings, index, task)
        maps.append(x)
    x = _fuse(decoder.transform, maps, task)
    if network.spec.decoder == "gate":
        x = _gate(decoder, x, task)
    else:
        x = x.permute(0, 2, 3, 1)
        for index, stage in enumerate(decoder.layers):
            x = _stage(stage, x, decoder.all_prompt_embeddings, index, task)
        x = x.permute(0, 3, 1, 2)
    return head.last_conv(head.upsample2(head.upsample1(x)))


def _stage(stage: Any, x: Tensor, prompts: Any, index: int, task: str) -> Tensor:
    for number, block in enumerate(stage.blocks):
        own = prompts[task][index][number] if len(prompts) else None
        x = x + block.drop_path(_adapted(block.adapters_att, _attend(block.attn, block.norm1(x), own), task))
        x = x + block.drop_path(_adapted(block.adapters_mlp, block.mlp(block.norm2(x)), task))
    return x


def _adapted(adapter: Any, x: Tensor, task: str) -> Tensor:
    if adapter is None:
        return x
    return x + adapter.up_2(adapter.up_1(F.gelu(adapter.down_task[task](adapter.down_shared(x)))))


def _windows(x: Tensor, size: int) -> Tensor:
    """(B, H, W, C) -> (B, windows, tokens, C)."""
    return x.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


@cache
def _mask(height: int, width: int, size: int, shift: int, device: torch.device) -> Tensor:
    rows, columns = (
        torch.bucketize(torch.arange(x), torch.tensor([x - size, x - shift]), right=True) for x in (height, width)
    )
    regions = _windows((3 * rows[:, None] + columns)[None, :, :, None], size)[0]
    return (-100.0 * (regions != regions.mT)).to(device)


def _attend(attention: Any, x: Tensor, prompts: Tensor | None) -> Tensor:
    (count, height, width, channels), size, shift = x.shape, attention.window, attention.shift
    x = F.pad(x, (0, 0, 0, -width % size, 0, -height % size))
    padded, extra = x.shape[1:3], 0 if prompts is None else len(prompts)
    tokens = _windows(x.roll((-shift, -shift), (1, 2)) if shift else x, size)
    if prompts is not None:
        tokens = torch.cat([prompts.expand(*tokens.shape[:2], -1, -1), tokens], 2)
    query, key, value = attention.qkv(tokens).unflatten(3, (3, attention.heads, -1)).permute(3, 0, 1, 4, 2, 5)
    bias = attention.relative_position_bias_table[attention.position_index].permute(2, 0, 1)
    logits = (query * query.shape[-1] ** -0.5) @ key.mT + F.pad(bias, (extra, 0, extra, 0))
    if shift:
        logits = logits + F.pad(_mask(*padded, size, shift, x.device), (extra, 0, extra, 0))[:, None]
    tokens = attention.proj((logits.softmax(-1) @ value).transpose(2, 3).flatten(3))[:, :, extra:]
    x = tokens.reshape(count, padded[0] // size, -1, size, size, channels).transpose(2, 3).reshape(x.shape)
    return (x.roll((shift, shift), (1, 2)) if shift else x)[:, :height, :width]


def _fuse(fusion: Any, maps: list[Tensor], task: str) -> Tensor:
    projected = (linear(x).permute(0, 3, 1, 2) for linear, x in zip(fusion.linears, maps, strict=True))
    mix, norm = fusion.linear_fuse
    x = mix(torch.cat([F.interpolate(x, maps[0].shape[1:3], mode="bilinear") for x in projected], 1))
    kept = norm.tasks[task] if norm.tasks else norm
    return F.leaky_relu(F.batch_norm(x, kept.running_mean, kept.running_var, norm.weight, norm.bias, norm.training))


def _gate(decoder: Any, x: Tensor, task: str) -> Tensor:
    grid = decoder.task_emb_gens[task]["mlp"](decoder.all_task_inds[task]).view(1, *decoder.grid)
    own = F.interpolate(grid, x.shape[2:], mode="bilinear").expand(len(x), -1, -1, -1)
    update, reset = (gate(torch.cat([own, x], 1)).sigmoid() for gate in (decoder.update_gate, decoder.reset_gate))
    return (1 - update) * x + update * decoder.out_gate(torch.cat([own, reset * x], 1)).tanh()


def loss(task: Task, output: Tensor, label: Tensor) -> Tensor:
    """For NYUD's four kinds, by selecting the labelled pixels."""
    if task.has_classes:
        return F.cross_entropy(output, label[:, 0].long(), ignore_index=IGNORED)
    known = (label != IGNORED).all(1, keepdim=True)
    if task.kind == "edges":
        ratio = output.new_tensor(task.positive_weight / (1 - task.positive_weight))
        return (1 - task.positive_weight) * F.binary_cross_entropy_with_logits(
            output[known], label[known], pos_weight=ratio
        )
    output = F.normalize(output) if task.kind == "normals" else output
    return (output.masked_select(known) - label.masked_select(known)).abs().sum() / max(int(known.sum()), 1)
