"""Fits trained tensors to a backbone that is built for another image size, stem or number of channels."""

import math
from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.stems import first_convolution


def with_fitted_positions(tensors: Mapping[str, Tensor], backbone: nn.Module, antialias: bool) -> dict[str, Tensor]:
    """Return the tensors with a ViT's position embeddings resized to the grid of `backbone`.

    Embeddings that form no square stay as they are.
    """
    vit = adapt(backbone)
    positions = tensors.get("pos_embed")  # (1, P + h * w, D)
    prefix_count = vit.prefix_positions
    if positions is None or prefix_count is None or positions.shape == vit.module.pos_embed.shape:
        return dict(tensors)
    if positions.ndim != 3 or not _is_square(max(positions.shape[1] - prefix_count, 0)):
        return dict(tensors)
    fitted = resample_abs_pos_embed(
        positions, new_size=vit.patch_embedding.grid_size, num_prefix_tokens=prefix_count, antialias=antialias
    )
    return {**tensors, "pos_embed": fitted}


def with_fitted_stem(tensors: Mapping[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """Return the tensors with the first convolution's kernels resized to those of `backbone`."""
    layer_name, convolution = first_convolution(backbone)
    name = f"{layer_name}.weight"
    kernel = tensors.get(name)
    if kernel is None or kernel.ndim != 4 or kernel.shape == convolution.weight.shape:
        return dict(tensors)
    return {**tensors, name: resized_kernel(kernel, convolution.kernel_size[0])}


def resized_kernel(kernel: Tensor, side: int) -> Tensor:
    """Return (O, I, k, k) as (O, I, side, side): the same filters for images that are scaled by side / k.

    Each weight is shared among the new ones by the area that they have in common, so every filter keeps its sum.
    """
    old_side = kernel.shape[-1]
    subdivided = kernel.float().repeat_interleave(side, dim=2).repeat_interleave(side, dim=3)
    return F.avg_pool2d(subdivided, old_side) * (old_side / side) ** 2


def with_fitted_rgb_kernels(
    tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor], channels: int, colours: Sequence[int] = ()
) -> dict[str, Tensor]:
    """Return the tensors with each RGB kernel adapted where its namesake in `wanted` takes `channels` channels.

    `colours` are the indices of the red, green and blue channel. Those get the kernels, and the others zeros.
    Without them, as in timm, the kernels are summed for one channel, and otherwise repeated and scaled by 3 / channels.
    """
    fitted = dict(tensors)
    if channels == 3:
        return fitted
    for name in tensors.keys() & wanted.keys():
        kernel = tensors[name]
        if not _is_kernel_for(kernel, 3) or not _is_kernel_for(wanted[name], channels):
            continue
        if colours:
            fitted[name] = kernel.new_zeros(len(kernel), channels, *kernel.shape[2:])
            fitted[name][:, list(colours)] = kernel
        else:
            fitted[name] = adapt_input_conv(channels, kernel)
    return fitted


def _is_kernel_for(tensor: Tensor, channels: int) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] == channels


def _is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count
