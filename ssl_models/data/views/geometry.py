"""Cropping, resizing, flipping and blurring as batched matrix products, with Pillow's kernels."""

import math

import torch
from torch import Tensor

from ssl_models.core.preprocessing import Interpolation, Preprocessing

CROP_ATTEMPTS = 10
CROP_DRAWS = 2 * CROP_ATTEMPTS + 2
_ASPECTS = (3 / 4, 4 / 3)


def random_crops(sizes: Tensor, area: Tensor, draws: Tensor) -> Tensor:
    """Crops distributed as torchvision's `RandomResizedCrop` picks them.

    Args:
        sizes: (..., 2) each image's height and width.
        area: (..., 2) the smallest and largest share of the image's area.
        draws: (..., CROP_DRAWS) uniform numbers.

    Returns:
        (..., 4) left, top, width and height, in whole pixels.
    """
    height, width = sizes.to(draws.dtype).split(1, dim=-1)
    area_draw, aspect_draw, left_draw, top_draw = draws.split([CROP_ATTEMPTS, CROP_ATTEMPTS, 1, 1], dim=-1)
    pixels = height * width * torch.lerp(area[..., :1], area[..., 1:], area_draw)
    aspect = _ASPECTS[0] * torch.exp(aspect_draw * math.log(_ASPECTS[1] / _ASPECTS[0]))
    widths, heights = (pixels * aspect).sqrt().round(), (pixels / aspect).sqrt().round()
    fits = (widths > 0) & (widths <= width) & (heights > 0) & (heights <= height)
    found, first = fits.to(torch.uint8).max(-1, keepdim=True)
    found = found.bool()

    # When no attempt fits: the largest central crop of an allowed aspect.
    w = torch.where(found, widths.gather(-1, first), torch.minimum(width, (height * _ASPECTS[1]).round()))
    h = torch.where(found, heights.gather(-1, first), torch.minimum(height, (width / _ASPECTS[0]).round()))
    left = torch.where(found, torch.minimum(left_draw * (width - w + 1), width - w), (width - w) / 2)
    top = torch.where(found, torch.minimum(top_draw * (height - h + 1), height - h), (height - h) / 2)
    return torch.cat([left.floor(), top.floor(), w, h], dim=-1)


def centre_crops(sizes: Tensor, preprocessing: Preprocessing) -> Tensor:
    """(B, 2) heights and widths -> (B, 4) left, top, width and height."""
    whole = sizes.flip(-1).float()
    kept = whole if preprocessing.crop_mode == "squash" else whole.amin(-1, keepdim=True).expand_as(whole)
    kept = (kept * preprocessing.crop_share).round().clamp(min=1)
    return torch.cat([((whole - kept) / 2).round(), kept], dim=-1)


def crop_boxes(crops: Tensor, flipped: Tensor, sizes: Tensor, orientation: Tensor | None = None) -> Tensor:
    """(..., 4) x0, y0, x1, y1 in 0..1: where a view's first and last column and row came from.

    With an `orientation`, as `reoriented` takes it, a fifth value is 1 for a view that was then transposed.
    """
    left, top, width, height = crops.unbind(-1)
    last_row, last_column = (sizes - 1).clamp(min=1).unbind(-1)
    x0, x1 = left / last_column, (left + width - 1) / last_column
    y0, y1 = top / last_row, (top + height - 1) / last_row
    x0, x1 = torch.where(flipped, x1, x0), torch.where(flipped, x0, x1)
    if orientation is None or not orientation.shape[-1]:
        return torch.stack([x0, y0, x1, y1], dim=-1)
    upended, transposed = orientation.unbind(-1)
    return torch.stack([x0, torch.where(upended, y1, y0), x1, torch.where(upended, y0, y1), transposed.to(x0)], dim=-1)


def reoriented(images: Tensor, orientation: Tensor) -> Tensor:
    """(N, C, S, S). The (N, 2) `orientation` says whose rows are reversed, and which are then transposed."""
    upended, transposed = orientation[..., None, None, None].unbind(1)
    images = torch.where(upended, images.flip(2), images)
    return torch.where(transposed, images.mT, images)


def resized_crops(
    canvas: Tensor, crops: Tensor, flipped: Tensor, size: int, kernel: Interpolation = "bicubic"
) -> Tensor:
    """Antialiased crops.

    Args:
        canvas: (B, C, H, W) values in 0..255, in the precision of the products. Pixels outside a crop have no effect.
        crops: (B, V, 4) left, top, width and height.
        flipped: (B, V) which views are mirrored.
        size: Side of the result.
        kernel: How pixels are weighted.

    Returns:
        (V * B, C, size, size), view-major, in 0..255.
    """
    left, top, width, height = crops.unbind(-1)
    columns = _resizing_matrix(left, width, size, canvas.shape[3], flipped, kernel).to(canvas.dtype)
    rows = _resizing_matrix(top, height, size, canvas.shape[2], torch.zeros_like(flipped), kernel).to(canvas.dtype)
    # Columns first, with overshoot clipped after each pass, as Pillow does.
    narrow = torch.einsum("bchw,bvxw->bvchx", canvas, columns).clamp(0, 255)
    return torch.einsum("bvyh,bvchx->vbcyx", rows, narrow).clamp(0, 255).flatten(0, 1)


def _resizing_matrix(
    start: Tensor, length: Tensor, size: int, extent: int, reverse: Tensor, kernel: Interpolation
) -> Tensor:
    """(..., size, extent): the weight of each source pixel in each output pixel."""
    start, length = start[..., None, None], length[..., None, None]
    output = torch.arange(size, device=start.device)[:, None]
    output = torch.where(reverse[..., None, None], size - 1 - output, output).to(start.dtype)
    source = torch.arange(extent, device=start.device) - start
    scale = length / size
    x = ((source + 0.5 - (output + 0.5) * scale) / scale.clamp(min=1)).abs().clamp(max=2)
    if kernel == "bilinear":
        weight = (1 - x).clamp(min=0)
    else:
        weight = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)  # Keys, a = -0.5
    weight = weight * ((source >= 0) & (source < length))
    return weight / weight.sum(-1, keepdim=True)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur square images (N, C, S, S), each by its own `sigma` (N,); 0 leaves an image as it is.

    This is Pillow's Gaussian: three passes of an extended box filter (Gwosdek et al. 2011), edges repeated.
    """
    variance = sigma[:, None, None].square() / 3
    whole = (((12 * variance + 1).sqrt() - 1) / 2).floor()
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1).square()))
    radius = whole + part + 0.5
    size = images.shape[-1]
    pixel = torch.arange(size, device=images.device).to(sigma.dtype)
    # A pixel's weight is the part of the box that it covers; the outer two reach outward without end.
    lower = torch.where(pixel == 0, -torch.inf, pixel - 0.5) - pixel[:, None]
    upper = torch.where(pixel == size - 1, torch.inf, pixel + 0.5) - pixel[:, None]
    box = ((upper.minimum(radius) - lower.maximum(-radius)).clamp(min=0) / (2 * radius)).to(images.dtype)
    matrix = box @ box @ box
    return torch.einsum("nyh,nchx->ncyx", matrix, torch.einsum("nchw,nxw->nchx", images, matrix))
