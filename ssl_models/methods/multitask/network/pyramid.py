"""Any of timm's backbones as the encoder of a multi-task network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.features import freeze_unused
from ssl_models.backbones.interface import Backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.methods.multitask.network.decoders import resized

_LEVELS = 4
_FINE_CELL = 8
"""A number of pixels that divides the sides of every input."""


class Pyramid:
    """Gives a backbone's last four feature maps. It is not a module, so the backbone's tensors keep timm's names.

    Args:
        backbone: The network, which each call is given again.
        spec: What it was built from.
        image_size: The height and width of the training images, at which it is tried.
        whole_patches: Whether to resize images that a ViT's patches do not divide.

    Attributes:
        tile: The side of the tiles into which images are cut, for a backbone that is built for one size, or None.
        widths: The number of features of each level.
    """

    def __init__(
        self, backbone: nn.Module, spec: BackboneSpec, image_size: tuple[int, int], whole_patches: bool
    ) -> None:
        self.tile = spec.image_size
        self._patch = _patch_of_all_levels(adapt(backbone)) if whole_patches else None
        try:
            self._read_levels = adapt(backbone).stage_reader(_LEVELS)
            with torch.no_grad():
                maps = self._trial_maps(backbone, image_size)
            if not maps or any(level.ndim != 4 for level in maps):
                raise ValueError("it has no maps")
        except (RuntimeError, AssertionError, AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"--backbone {spec.name} gives no feature pyramid for images of {image_size[0]}x{image_size[1]} "
                f"({error}). Try resnet50, convnext_tiny or swin_t, or another --image-size."
            ) from error
        self.widths = [level.shape[-1] for level in maps]

    def __call__(self, backbone: nn.Module, images: Tensor) -> list[Tensor]:
        """Return each level's map, (B, h, w, D), for images (B, C, H, W)."""
        if self.tile is not None and images.shape[2:] != (self.tile, self.tile):
            return self._by_tiles(backbone, images, self.tile)
        if self._patch is not None:
            images = self._in_whole_patches(backbone, images, self._patch)
        return self._read_levels(backbone, images)

    def freeze_unused(self, backbone: nn.Module, image_size: tuple[int, int]) -> None:
        """Freeze the parameters that no level passes through, such as a classifier's last norm."""
        maps = self._trial_maps(backbone, image_size)
        freeze_unused(backbone, torch.stack([level.sum() for level in maps]))

    def _trial_maps(self, backbone: nn.Module, image_size: tuple[int, int]) -> list[Tensor]:
        """Return the maps of one blank image, computed in eval mode. The backbone is left in training mode."""
        maps = self(backbone.eval(), torch.zeros(1, adapt(backbone).channels, *image_size))
        backbone.train()
        return maps

    def _in_whole_patches(self, backbone: nn.Module, images: Tensor, patch: int) -> Tensor:
        """Resize the images to whole patches, since a ViT drops or pads the rows and columns beyond its last one."""
        height, width = images.shape[2:]
        if height % patch == 0 and width % patch == 0:
            return images
        if self.tile is None or adapt(backbone).pads_to_whole_patches:
            size = (math.ceil(height / patch) * patch, math.ceil(width / patch) * patch)
            return F.interpolate(images, size, mode="bilinear")
        # It is built for just this size, so the part that it drops must still be there.
        dropped = self.tile % patch
        return F.pad(F.interpolate(images, self.tile - dropped, mode="bilinear"), (0, dropped, 0, dropped))

    def _by_tiles(self, backbone: nn.Module, images: Tensor, side: int) -> list[Tensor]:
        """Cut the images into tiles of `side` pixels, and join the tiles' maps at each level."""
        count, _, height, width = images.shape
        padded = F.pad(images, (0, -width % side, 0, -height % side))
        # (B, rows, columns, C, side, side)
        tiles = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5)
        maps = []
        for tile_maps in self(backbone, tiles.flatten(0, 2)):
            # (B * rows * columns, h, w, D) -> (B, rows * h, columns * w, D)
            joined = tile_maps.unflatten(0, tiles.shape[:3]).transpose(2, 3).flatten(3, 4).flatten(1, 2)
            cells_per_tile = tile_maps.shape[1]
            ends_within_a_cell = height * cells_per_tile % side or width * cells_per_tile % side
            if self._patch is not None and ends_within_a_cell:
                # With finer cells the padding can be cut off exactly.
                cells_per_tile = side // _FINE_CELL
                joined = resized(joined, (tiles.shape[1] * cells_per_tile, tiles.shape[2] * cells_per_tile))
            rows = _divide_up(height * cells_per_tile, side)
            columns = _divide_up(width * cells_per_tile, side)
            maps.append(joined[:count, :rows, :columns])
        return maps


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _patch_of_all_levels(backbone: Backbone) -> int | None:
    """Return the side of a patch if every level has one cell for each patch, as a ViT's have, and otherwise None."""
    patch = getattr(backbone.patch_embedding, "patch_size", None)
    side = patch[0] if isinstance(patch, tuple) else patch
    strides = {stage.stride for stage in backbone.stages[-_LEVELS:]}
    return side if strides == {side} else None
