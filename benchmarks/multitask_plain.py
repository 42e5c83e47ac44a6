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
"""The label of a pixel that does not count."""


def forward(network: Any, images: Tensor, task: str) -> Tensor:
    """Return one task's raw (B, K, H, W) output, from the parameters of a `MultiTaskNetwork`."""
    encoder = network.backbone
    features = encoder.patch_embed(images)
    pyramid = []
    for index, stage in enumerate(encoder.layers):
        features = _stage(stage, stage.downsample(features), encoder.all_prompt_embeddings, index, task)
        pyramid.append(features)

    decoder = network.decoders["all"]
    features = _fuse(decoder.transform, pyramid, task)
    if network.spec.decoder == "gate":
        features = _gate(decoder, features, task)
    else:
        features = features.permute(0, 2, 3, 1)
        for index, stage in enumerate(decoder.layers):
            features = _stage(stage, features, decoder.all_prompt_embeddings, index, task)
        features = features.permute(0, 3, 1, 2)

    head = network.heads[task]
    return head.last_conv(head.upsample2(head.upsample1(features)))


def loss(task: Task, output: Tensor, label: Tensor) -> Tensor:
    """Return the loss of any of NYUD's four kinds of task, by selecting the labelled pixels."""
    if task.has_classes:
        return F.cross_entropy(output, label[:, 0].long(), ignore_index=IGNORED)
    known = (label != IGNORED).all(1, keepdim=True)
    if task.kind == "edges":
        negative_weight = 1 - task.positive_weight
        ratio = output.new_tensor(task.positive_weight / negative_weight)
        return negative_weight * F.binary_cross_entropy_with_logits(output[known], label[known], pos_weight=ratio)
    if task.kind == "normals":
        output = F.normalize(output)
    errors = (output.masked_select(known) - label.masked_select(known)).abs()
    return errors.sum() / max(int(known.sum()), 1)


def _stage(stage: Any, maps: Tensor, prompts: Any, stage_index: int, task: str) -> Tensor:
    """Run a stage's blocks on (B, H, W, C) maps."""
    for block_index, block in enumerate(stage.blocks):
        block_prompts = prompts[task][stage_index][block_index] if len(prompts) else None
        attended = _attend(block.attn, block.norm1(maps), block_prompts)
        maps = maps + block.drop_path(_adapt(block.adapters_att, attended, task))
        transformed = block.mlp(block.norm2(maps))
        maps = maps + block.drop_path(_adapt(block.adapters_mlp, transformed, task))
    return maps


def _adapt(adapter: Any, maps: Tensor, task: str) -> Tensor:
    """Apply any mix adapter."""
    if adapter is None:
        return maps
    hidden = F.gelu(adapter.down_task[task](adapter.down_shared(maps)))
    return maps + adapter.up_2(adapter.up_1(hidden))


def _windows(maps: Tensor, size: int) -> Tensor:
    """Cut (B, H, W, C) maps into (B, windows, tokens, C)."""
    return maps.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


@cache
def _shift_mask(height: int, width: int, size: int, shift: int, device: torch.device) -> Tensor:
    """Return the (windows, tokens, tokens) logits that keep apart the nine regions of a shifted map."""

    def bands(length: int) -> Tensor:
        return torch.bucketize(torch.arange(length), torch.tensor([length - size, length - shift]), right=True)

    region_map = 3 * bands(height)[:, None] + bands(width)
    regions = _windows(region_map[None, :, :, None], size)[0]
    return torch.where(regions != regions.mT, -100.0, 0.0).to(device)


def _attend(attention: Any, maps: Tensor, prompts: Tensor | None) -> Tensor:
    """Attend within the windows of (B, H, W, C) maps, each of which begins with any (P, C) prompts."""
    count, height, width, channels = maps.shape
    size = attention.window
    shift = attention.shift
    maps = F.pad(maps, (0, 0, 0, -width % size, 0, -height % size))
    padded_height, padded_width = maps.shape[1:3]
    if shift:
        maps = maps.roll((-shift, -shift), (1, 2))
    tokens = _windows(maps, size)
    prompt_count = 0
    if prompts is not None:
        prompt_count = len(prompts)
        tokens = torch.cat([prompts.expand(*tokens.shape[:2], -1, -1), tokens], 2)

    query, key, value = attention.qkv(tokens).unflatten(3, (3, attention.heads, -1)).permute(3, 0, 1, 4, 2, 5)
    prompt_padding = (prompt_count, 0, prompt_count, 0)
    bias = attention.relative_position_bias_table[attention.position_index].permute(2, 0, 1)
    logits = (query * query.shape[-1] ** -0.5) @ key.mT + F.pad(bias, prompt_padding)
    if shift:
        mask = _shift_mask(padded_height, padded_width, size, shift, maps.device)
        logits = logits + F.pad(mask, prompt_padding)[:, None]
    attended = (logits.softmax(-1) @ value).transpose(2, 3).flatten(3)
    tokens = attention.proj(attended)[:, :, prompt_count:]

    maps = tokens.reshape(count, padded_height // size, -1, size, size, channels).transpose(2, 3).reshape(maps.shape)
    if shift:
        maps = maps.roll((shift, shift), (1, 2))
    return maps[:, :height, :width]


def _fuse(fusion: Any, pyramid: list[Tensor], task: str) -> Tensor:
    """Project, enlarge and mix a pyramid's levels into one (B, C, H, W) map."""
    size = pyramid[0].shape[1:3]
    levels = [
        F.interpolate(linear(level).permute(0, 3, 1, 2), size, mode="bilinear")
        for linear, level in zip(fusion.linears, pyramid, strict=True)
    ]
    mix, norm = fusion.linear_fuse
    mixed = mix(torch.cat(levels, 1))
    statistics = norm.tasks[task] if norm.tasks else norm
    normalized = F.batch_norm(
        mixed, statistics.running_mean, statistics.running_var, norm.weight, norm.bias, norm.training
    )
    return F.leaky_relu(normalized)


def _gate(decoder: Any, state: Tensor, task: str) -> Tensor:
    """Take one step of the convolutional GRU from a (B, C, H, W) state, with the task's map as its input."""
    grid = decoder.task_emb_gens[task]["mlp"](decoder.all_task_inds[task]).view(1, *decoder.grid)
    task_map = F.interpolate(grid, state.shape[2:], mode="bilinear").expand(len(state), -1, -1, -1)
    update = decoder.update_gate(torch.cat([task_map, state], 1)).sigmoid()
    reset = decoder.reset_gate(torch.cat([task_map, state], 1)).sigmoid()
    candidate = decoder.out_gate(torch.cat([task_map, reset * state], 1)).tanh()
    return (1 - update) * state + update * candidate
