"""Rendering: the work on pixels that turns a batch's canvas and its draws into views. A run may compile it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.pixels.levels import in_0_to_255
from ssl_models.data.views import colour, geometry
from ssl_models.data.views.draws import Draws
from ssl_models.data.views.specs import ViewSpec
from ssl_models.data.views.standardize import Standardize


def render_views(
    canvas: Tensor,
    groups: Sequence[Sequence[ViewSpec]],
    draws: Draws,
    preprocessing: Preprocessing,
    standardize: Standardize,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return, for each group of V views, (V * B, C, S, S) standardised views, view-major.

    Args:
        canvas: (B, C, H, W) bytes or levels, with each image at the top left.
        groups: The specs of the views.
        draws: What chance decided, for the views of all groups in their order.
        preprocessing: Gives the interpolation, and says whether the images are in colour.
        standardize: Holds the mean and standard deviation.
        dtype: The precision of the views.
    """
    canvas = in_0_to_255(canvas, _product_dtype(canvas, dtype))
    views = []
    start = 0
    for group in groups:
        stop = start + len(group)
        group_draws = Draws(*(values[start:stop] for values in draws))
        views.append(_render_group(canvas, group, group_draws, preprocessing, standardize, dtype))
        start = stop
    return views


def _render_group(
    canvas: Tensor,
    group: Sequence[ViewSpec],
    draws: Draws,
    preprocessing: Preprocessing,
    standardize: Standardize,
    dtype: torch.dtype,
) -> Tensor:
    """Render views of one size. A change that none of their specs allows costs nothing."""
    is_colour = preprocessing.is_colour
    may_be_turned = draws.orientation.shape[-1] > 0
    may_be_jittered = any(spec.jitter for spec in group)

    crops = draws.crops.transpose(0, 1)
    images = geometry.resized_crops(canvas, crops, draws.flipped.T, group[0].size, preprocessing.interpolation)
    images = images.to(dtype, memory_format=torch.contiguous_format)
    if may_be_turned:
        images = geometry.reoriented(images, draws.orientation.flatten(0, 1))
    if is_colour and may_be_jittered:
        images = colour.jitter(images, draws.jitter_amounts.flatten(0, 1), draws.jitter_order.flatten(0, 1))
    if is_colour and any(spec.greyscale for spec in group):
        images = colour.greyscale(images, draws.greyed.flatten())
    if any(spec.blur for spec in group):
        images = geometry.blur(images.to(canvas.dtype), draws.sigma.flatten()).to(images.dtype)
    if is_colour and any(spec.solarize for spec in group):
        images = colour.solarize(images, draws.solarized.flatten())
    images = standardize(images)
    if not is_colour and may_be_jittered:
        images = colour.gain_and_offset(images, draws.channel_amounts.flatten(0, 1))
    return images


def _product_dtype(canvas: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the precision of the matrix products that resize and blur, for views of the precision `dtype`."""
    # float16 resolves an eighth of a grey level and uses the tensor cores; bfloat16 resolves only whole levels.
    if canvas.is_cuda and canvas.dtype == torch.uint8 and dtype == torch.float32:
        return torch.float16
    return dtype
