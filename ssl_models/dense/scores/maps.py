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
_NEAR_TO_FAR = ((250, 240, 90), (240, 120, 50), (170, 40, 120), (40, 20, 110))


def as_map(task: Task, output: Tensor, size: tuple[int, int] | None = None) -> Tensor:
    """(K, h, w) -> (1 or 3, H, W) on the CPU: classes, chances, unit normals or depths."""
    output, size = output.float(), size or (output.shape[1], output.shape[2])
    if task.has_classes:
        return predict_classes(output, size)[None].float().cpu()
    output = F.interpolate(output[None], size, mode="bilinear")[0].cpu()
    if task.kind == "saliency":
        return output.softmax(0)[1:]
    return (
        output.sigmoid() if task.kind == "edges" else F.normalize(output, dim=0) if task.kind == "normals" else output
    )


def as_levels(task: Task, values: Tensor) -> np.ndarray:
    """A map of chances or normals as (H, W) or (H, W, 3) uint8, rounded down."""
    levels = 127.5 * (values + 1) if task.kind == "normals" else 255 * values
    return levels.clamp(0, 255).to(torch.uint8).permute(1, 2, 0).squeeze(2).numpy()


def file_path(task: Task, name: str) -> str:
    """Return where the prediction for an image of that name lies, below the predictions' folder."""
    if task.kind == "depth":
        return f"{task.name}/{name}.npy"
    return f"{task.name}/img/{name}.png" if task.kind == "edges" else f"{task.name}/{name}.png"


def as_file(task: Task, values: Tensor, name: str) -> tuple[str, bytes]:
    """The path below the predictions' folder, and the content."""
    file = io.BytesIO()
    if task.kind == "depth":
        np.save(file, values[0].numpy())
        return file_path(task, name), file.getvalue()
    if task.has_classes:
        numbers = task.full_legend.values
        fits = numbers.max() < 256
        image = Image.fromarray(numbers.astype(np.uint8 if fits else np.uint16)[values[0].long().numpy()])
        if fits:
            palette = voc_colours(np.arange(256))
            palette[numbers] = task.full_legend.colours
            image.putpalette(palette.tobytes())
    else:
        image = Image.fromarray(as_levels(task, values))
    image.save(file, "PNG")
    return file_path(task, name), file.getvalue()


def as_colours(task: Task, values: Tensor, like: Tensor | None = None) -> Tensor:
    """(3, H, W) in 0..1. Depths are coloured over the range of `like`, by default their own."""
    unknown, known = values.isnan().any(0), values.nan_to_num(0)
    if task.has_classes:
        colours = torch.from_numpy(task.full_legend.colours)[known[0].long()].permute(2, 0, 1)
    elif task.kind == "depth":
        span = (values if like is None or like.isnan().all() else like).nan_to_num(torch.nan, torch.nan, torch.nan)
        near, far = np.nanquantile(span.numpy(), [0.02, 0.98]) if not span.isnan().all() else (0, 1)
        stops = np.linspace(near, max(far, np.nextafter(float(near), np.inf)), len(_NEAR_TO_FAR))
        colours = torch.from_numpy(
            np.stack([np.interp(known[0].numpy(), stops, x) for x in np.transpose(_NEAR_TO_FAR)])
        )
    else:
        colours = torch.from_numpy(np.atleast_3d(as_levels(task, known))).permute(2, 0, 1)
    return torch.where(unknown, torch.tensor(_UNKNOWN_COLOUR).view(3, 1, 1), colours).float() / 255
