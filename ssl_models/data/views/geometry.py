"""Cropping, resizing, flipping and blurring as batched matrix products, with Pillow's kernels."""

import math

import torch
from torch import Tensor

from ssl_models.core.preprocessing import Interpolation, Preprocessing

CROP_ATTEMPTS = 10
CROP_DRAWS = 2 * CROP_ATTEMPTS + 2
"""The random numbers of one crop: an area and an aspect for each attempt, and then its left and its top."""
_MIN_ASPECT = 3 / 4
_MAX_ASPECT = 4 / 3


def random_crops(sizes: Tensor, area: Tensor, draws: Tensor) -> Tensor:
    """Return crops that are distributed as torchvision's `RandomResizedCrop` picks them.

    Args:
        sizes: (..., 2) each image's height and width.
        area: (..., 2) the smallest and largest share of the image's area.
        draws: (..., CROP_DRAWS) uniform numbers.

    Returns:
        (..., 4) left, top, width and height, in whole pixels.
    """
    image_height, image_width = sizes.to(draws.dtype).split(1, dim=-1)
    area_draws, aspect_draws, left_draw, top_draw = draws.split([CROP_ATTEMPTS, CROP_ATTEMPTS, 1, 1], dim=-1)

    # All attempts are made at once, and the first that fits into the image counts.
    areas = image_height * image_width * torch.lerp(area[..., :1], area[..., 1:], area_draws)
    aspects = _MIN_ASPECT * torch.exp(aspect_draws * math.log(_MAX_ASPECT / _MIN_ASPECT))
    widths = (areas * aspects).sqrt().round()
    heights = (areas / aspects).sqrt().round()
    fits = (widths > 0) & (widths <= image_width) & (heights > 0) & (heights <= image_height)
    any_fits, first_fit = fits.to(torch.uint8).max(-1, keepdim=True)
    any_fits = any_fits.bool()

    # When no attempt fits, the crop is the largest central one of an allowed aspect.
    fallback_width = torch.minimum(image_width, (image_height * _MAX_ASPECT).round())
    fallback_height = torch.minimum(image_height, (image_width / _MIN_ASPECT).round())
    width = torch.where(any_fits, widths.gather(-1, first_fit), fallback_width)
    height = torch.where(any_fits, heights.gather(-1, first_fit), fallback_height)
    left = _crop_start(image_width - width, left_draw, is_random=any_fits)
    top = _crop_start(image_height - height, top_draw, is_random=any_fits)
    return torch.cat([left, top, width, height], dim=-1)


def centre_crops(sizes: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return the (B, 4) left, top, width and height of the evaluation crops, for (B, 2) heights and widths."""
    image_extents = sizes.flip(-1).float()  # Width and height.
    if preprocessing.crop_mode == "squash":
        largest_crop = image_extents
    else:
        largest_crop = image_extents.amin(-1, keepdim=True).expand_as(image_extents)
    crop_extents = (largest_crop * preprocessing.crop_share).round().clamp(min=1)
    corner = ((image_extents - crop_extents) / 2).round()
    return torch.cat([corner, crop_extents], dim=-1)


def crop_boxes(crops: Tensor, flipped: Tensor, sizes: Tensor, orientation: Tensor | None = None) -> Tensor:
    """Return where each view's first and last column and row lie in its image.

    Args:
        crops: (..., 4) left, top, width and height.
        flipped: (...) which views are mirrored.
        sizes: (..., 2) each image's height and width.
        orientation: (..., 2) as `reoriented` takes it. None, or (..., 0), where no view is reoriented.

    Returns:
        (..., 4) x0, y0, x1, y1 in 0..1. With an `orientation`, a fifth value is 1 for a view that was then transposed.
    """
    left, top, width, height = crops.unbind(-1)
    last_row, last_column = (sizes - 1).clamp(min=1).unbind(-1)
    x0, x1 = _swapped_where(flipped, left / last_column, (left + width - 1) / last_column)
    y0 = top / last_row
    y1 = (top + height - 1) / last_row
    if orientation is None or not orientation.shape[-1]:
        return torch.stack([x0, y0, x1, y1], dim=-1)
    upended, transposed = orientation.unbind(-1)
    y0, y1 = _swapped_where(upended, y0, y1)
    return torch.stack([x0, y0, x1, y1, transposed.to(x0)], dim=-1)


def reoriented(images: Tensor, orientation: Tensor) -> Tensor:
    """Flip and transpose square images.

    Args:
        images: (N, C, S, S).
        orientation: (N, 2) whether an image's rows are reversed, and whether it is then transposed.
    """
    upended, transposed = orientation[..., None, None, None].unbind(1)
    images = torch.where(upended, images.flip(2), images)
    return torch.where(transposed, images.mT, images)


def resized_crops(
    canvas: Tensor, crops: Tensor, flipped: Tensor, size: int, kernel: Interpolation = "bicubic"
) -> Tensor:
    """Cut V crops out of each image, and resize them with antialiasing.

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
    canvas_height, canvas_width = canvas.shape[2:]
    column_weights = _resizing_matrix(left, width, size, canvas_width, flipped, kernel).to(canvas.dtype)
    row_weights = _resizing_matrix(top, height, size, canvas_height, torch.zeros_like(flipped), kernel).to(canvas.dtype)
    # Columns first, with overshoot clipped after each pass, as Pillow does. h and w are the canvas's, y and x a view's.
    narrowed = torch.einsum("bchw,bvxw->bvchx", canvas, column_weights).clamp(0, 255)
    resized = torch.einsum("bvyh,bvchx->vbcyx", row_weights, narrowed).clamp(0, 255)
    return resized.flatten(0, 1)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur square images (N, C, S, S), each by its own `sigma` (N,); 0 leaves an image as it is.

    This is Pillow's Gaussian: three passes of an extended box filter (Gwosdek et al. 2011), edges repeated.
    """
    one_pass = _box_filter_matrix(_box_radius(sigma), images.shape[-1]).to(images.dtype)
    three_passes = one_pass @ one_pass @ one_pass
    along_rows = torch.einsum("nchw,nxw->nchx", images, three_passes)
    return torch.einsum("nyh,nchx->ncyx", three_passes, along_rows)


def _crop_start(slack: Tensor, draw: Tensor, is_random: Tensor) -> Tensor:
    """Return the first pixel of a crop that is `slack` pixels shorter than its image: a random one, or centred."""
    random_start = torch.minimum(draw * (slack + 1), slack)
    return torch.where(is_random, random_start, slack / 2).floor()


def _swapped_where(condition: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(condition, second, first), torch.where(condition, first, second)


def _resizing_matrix(
    start: Tensor, length: Tensor, size: int, extent: int, reverse: Tensor, kernel: Interpolation
) -> Tensor:
    """Return (..., size, extent): the weight of each source pixel in each output pixel, along one axis.

    Args:
        start: (...) the crop's first source pixel.
        length: (...) how many source pixels the crop has.
        size: How many output pixels there are.
        extent: How many source pixels the canvas has.
        reverse: (...) whether the output runs backwards.
        kernel: How pixels are weighted.
    """
    start = start[..., None, None]
    length = length[..., None, None]
    output_pixels = torch.arange(size, device=start.device)[:, None]
    output_pixels = torch.where(reverse[..., None, None], size - 1 - output_pixels, output_pixels).to(start.dtype)
    source_pixels = torch.arange(extent, device=start.device) - start  # Counted from the crop's start.

    # Shrinking widens the kernel by the same factor, which is the antialiasing.
    scale = length / size
    between_centres = source_pixels + 0.5 - (output_pixels + 0.5) * scale
    distance = (between_centres / scale.clamp(min=1)).abs().clamp(max=2)
    weights = (1 - distance).clamp(min=0) if kernel == "bilinear" else _bicubic_kernel(distance)
    is_in_crop = (source_pixels >= 0) & (source_pixels < length)
    weights = weights * is_in_crop
    return weights / weights.sum(-1, keepdim=True)


def _bicubic_kernel(distance: Tensor) -> Tensor:
    """Return the weights of Keys' cubic kernel with a = -0.5, for distances from 0 to 2."""
    is_near = distance < 1
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return torch.where(is_near, near, far)


def _box_radius(sigma: Tensor) -> Tensor:
    """Return the (N, 1, 1) radius of the box filter of which three passes have the (N,) standard deviation `sigma`."""
    variance = sigma[:, None, None].square() / 3
    whole = (((12 * variance + 1).sqrt() - 1) / 2).floor()
    fraction = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1).square()))
    return whole + fraction + 0.5


def _box_filter_matrix(radius: Tensor, size: int) -> Tensor:
    """Return (N, size, size): the weight of each source pixel in each output pixel, for boxes of this radius."""
    pixels = torch.arange(size, device=radius.device).to(radius.dtype)
    # A pixel's weight is the part of the box that it covers; the outer two reach outward without end.
    lower_edges = torch.where(pixels == 0, -torch.inf, pixels - 0.5) - pixels[:, None]
    upper_edges = torch.where(pixels == size - 1, torch.inf, pixels + 0.5) - pixels[:, None]
    covered = (upper_edges.minimum(radius) - lower_edges.maximum(-radius)).clamp(min=0)
    return covered / (2 * radius)
