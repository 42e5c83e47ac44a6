"""What a raw output means: as a map like its label, as colours, and as a file in the authors' format."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssl_models.dense.classes.legend import voc_colours
from ssl_models.dense.scores.segmentation import predict_classes
from ssl_models.dense.tasks import Task

_UNKNOWN_COLOUR = (224, 224, 192)
_NEAR_TO_FAR_COLOURS = ((250, 240, 90), (240, 120, 50), (170, 40, 120), (40, 20, 110))
_COLOURED_DEPTH_QUANTILES = (0.02, 0.98)
_PALETTE_SIZE = 256


def as_map(task: Task, output: Tensor, size: tuple[int, int] | None = None) -> Tensor:
    """Turn a raw (K, h, w) output into a (1 or 3, H, W) map on the CPU, at `size` or else at its own.

    By the task's kind, the map holds class indices, probabilities, unit normals or depths.
    """
    output = output.float()
    size = size or (output.shape[1], output.shape[2])
    if task.has_classes:
        return predict_classes(output, size)[None].float().cpu()
    output = F.interpolate(output[None], size, mode="bilinear")[0].cpu()
    if task.kind == "saliency":
        return output.softmax(0)[1:]
    if task.kind == "edges":
        return output.sigmoid()
    if task.kind == "normals":
        return F.normalize(output, dim=0)
    return output


def as_levels(task: Task, values: Tensor) -> np.ndarray:
    """Return a map of probabilities as (H, W) uint8, or one of normals as (H, W, 3), rounded down."""
    levels = 127.5 * (values + 1) if task.kind == "normals" else 255 * values
    return levels.clamp(0, 255).to(torch.uint8).permute(1, 2, 0).squeeze(2).numpy()


def file_path(task: Task, name: str) -> str:
    """Return where the prediction for an image of that name lies, below the predictions' folder."""
    if task.kind == "depth":
        return f"{task.name}/{name}.npy"
    if task.kind == "edges":
        return f"{task.name}/img/{name}.png"
    return f"{task.name}/{name}.png"


def as_file(task: Task, values: Tensor, name: str) -> tuple[str, bytes]:
    """Return the `file_path` and the content of the file that stores a map from `as_map`."""
    content = io.BytesIO()
    if task.kind == "depth":
        np.save(content, values[0].numpy())
    elif task.has_classes:
        _mask_image(task, values).save(content, "PNG")
    else:
        Image.fromarray(as_levels(task, values)).save(content, "PNG")
    return file_path(task, name), content.getvalue()


def as_colours(task: Task, values: Tensor, like: Tensor | None = None) -> Tensor:
    """Return a map as (3, H, W) colours in 0..1. Depths are coloured over the range of `like`, or else their own."""
    is_unknown = values.isnan().any(0)
    without_nan = values.nan_to_num(0)
    if task.has_classes:
        palette = torch.from_numpy(task.full_legend.colours)
        colours = palette[without_nan[0].long()].permute(2, 0, 1)
    elif task.kind == "depth":
        reference = values if like is None or like.isnan().all() else like
        colours = _depth_colours(without_nan[0], reference)
    else:
        levels = np.atleast_3d(as_levels(task, without_nan))
        colours = torch.from_numpy(levels).permute(2, 0, 1)
    unknown_colour = torch.tensor(_UNKNOWN_COLOUR).view(3, 1, 1)
    return torch.where(is_unknown, unknown_colour, colours).float() / 255


def _mask_image(task: Task, classes: Tensor) -> Image.Image:
    """Return an image of the numbers that the labels store, with a palette if they fit in a byte."""
    stored_numbers = task.full_legend.values
    indices = classes[0].long().numpy()
    if stored_numbers.max() >= _PALETTE_SIZE:
        return Image.fromarray(stored_numbers.astype(np.uint16)[indices])
    image = Image.fromarray(stored_numbers.astype(np.uint8)[indices])
    palette = voc_colours(np.arange(_PALETTE_SIZE))
    palette[stored_numbers] = task.full_legend.colours
    image.putpalette(palette.tobytes())
    return image


def _depth_colours(depths: Tensor, reference: Tensor) -> Tensor:
    """Return (3, H, W) colours in 0..255 for (H, W) depths, spread over the range of the `reference` depths."""
    finite = reference.nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)
    near, far = (0, 1) if finite.isnan().all() else np.nanquantile(finite.numpy(), _COLOURED_DEPTH_QUANTILES)
    far = max(far, np.nextafter(float(near), np.inf))  # A constant map still needs a range.
    stops = np.linspace(near, far, len(_NEAR_TO_FAR_COLOURS))
    channels = [np.interp(depths.numpy(), stops, levels) for levels in np.transpose(_NEAR_TO_FAR_COLOURS)]
    return torch.from_numpy(np.stack(channels))
