"""Pictures of images and features."""

import io

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import save_image

_TILE = 128


def tiles(images: Tensor) -> Tensor:
    """(B, 3, H, W) at one size for display, on the host. Apple's GPU cannot average by a factor that is not whole."""
    return F.interpolate(images.float().cpu(), _TILE, mode="area" if images.shape[-1] > _TILE else "nearest")


def feature_colours(maps: Tensor) -> Tensor:
    """(B, h, w, D) -> (B, 3, h, w) in 0..1: the first three principal components, shared by all the maps."""
    cells = F.normalize(maps.flatten(0, 2).cpu().double())
    cells = cells - cells.mean(0)
    components = cells @ torch.linalg.eigh(cells.T @ cells).eigenvectors.flip(1)[:, :3]
    low, high = components.quantile(components.new_tensor([0.02, 0.98]), dim=0)
    colours = ((components - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
    return F.pad(colours, (0, 3 - colours.shape[1])).unflatten(0, maps.shape[:3]).permute(0, 3, 1, 2)


def png_grid(images: Tensor, columns: int) -> bytes:
    file = io.BytesIO()
    save_image(images, file, format="png", nrow=columns, pad_value=1)
    return file.getvalue()
