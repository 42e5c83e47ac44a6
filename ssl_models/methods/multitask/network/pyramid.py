"""Any of timm's backbones as an encoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import FeatureHooks
from torch import Tensor

from ssl_models.backbones.building import BackboneSpec, channels_of
from ssl_models.backbones.features import freeze_unused
from ssl_models.core.errors import UserError
from ssl_models.methods.multitask.network.decoders import resized

_LEVELS = 4
_FINE_CELL = 8
"""Pixels. It divides the sides of every input."""


class Pyramid:
    """Gives a backbone's last four feature maps. It is no module, so the backbone's tensors keep timm's names."""

    def __init__(self, backbone: Any, spec: BackboneSpec, image_size: tuple[int, int], whole_patches: bool) -> None:
        levels = list(getattr(backbone, "feature_info", ()))[-_LEVELS:]
        self.tile = spec.image_size
        self._levels = len(levels)
        self._hooks = None
        self._patch = _patch_size(backbone, levels) if whole_patches else None
        try:
            if not hasattr(backbone, "forward_intermediates"):
                self._hooks = FeatureHooks(levels, backbone.named_modules())
            with torch.no_grad():
                maps = self(backbone.eval(), torch.zeros(1, channels_of(backbone), *image_size))
            if not maps or any(x.ndim != 4 for x in maps):
                raise ValueError("it has no maps")
            backbone.train()
        except (RuntimeError, AssertionError, AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"--backbone {spec.name} gives no feature pyramid for images of {image_size[0]}x{image_size[1]} "
                f"({error}). Try resnet50, convnext_tiny or swin_t, or another --image-size."
            ) from error
        self.widths = [x.shape[-1] for x in maps]

    def freeze_unused(self, backbone: Any, image_size: tuple[int, int]) -> None:
        """Such as a classifier's last norm, which no level passes through."""
        maps = self(backbone.eval(), torch.zeros(1, channels_of(backbone), *image_size))
        freeze_unused(backbone.train(), torch.stack([x.sum() for x in maps]))

    def __call__(self, backbone: Any, images: Tensor) -> list[Tensor]:
        """Each level's (B, h, w, D)."""
        if self.tile is not None and images.shape[2:] != (self.tile, self.tile):
            return self._by_tiles(backbone, images, self.tile)
        if self._patch is not None:
            images = self._in_whole_patches(backbone, images, self._patch)
        if self._hooks is None:
            maps = backbone.forward_intermediates(
                images, indices=self._levels, stop_early=True, intermediates_only=True
            )
        else:
            self._hooks.get_output(images.device)  # Drops what recomputed blocks left in the last backward pass.
            backbone.forward_features(images)
            maps = self._hooks.get_output(images.device).values()
        return [x.permute(0, 2, 3, 1) for x in maps]

    def _in_whole_patches(self, backbone: Any, images: Tensor, patch: int) -> Tensor:
        """A ViT drops the rows and columns beyond its last whole patch, or pads them. So resize the images to fit."""
        height, width = images.shape[2:]
        if height % patch == 0 and width % patch == 0:
            return images
        if self.tile is None or getattr(backbone.patch_embed, "dynamic_img_pad", False):
            size = math.ceil(height / patch) * patch, math.ceil(width / patch) * patch
            return F.interpolate(images, size, mode="bilinear")
        # It is built for just this size, so the part that it drops must still be there.
        spare = self.tile % patch
        return F.pad(F.interpolate(images, self.tile - spare, mode="bilinear"), (0, spare, 0, spare))

    def _by_tiles(self, backbone: Any, images: Tensor, side: int) -> list[Tensor]:
        """For a backbone that is built for one size."""
        count, _, height, width = images.shape
        padded = F.pad(images, (0, -width % side, 0, -height % side))
        tiles = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5)
        maps = []
        for x in self(backbone, tiles.flatten(0, 2)):
            whole = x.unflatten(0, tiles.shape[:3]).transpose(2, 3).flatten(3, 4).flatten(1, 2)
            cells = x.shape[1]  # Along a tile's side.
            ends_within_a_cell = height * cells % side or width * cells % side
            if self._patch is not None and ends_within_a_cell:
                cells = side // _FINE_CELL
                whole = resized(whole, (tiles.shape[1] * cells, tiles.shape[2] * cells))
            maps.append(whole[:count, : -(-height * cells // side), : -(-width * cells // side)])
        return maps


def _patch_size(backbone: Any, levels: Sequence[Mapping[str, Any]]) -> int | None:
    """Return None unless all levels have one cell for each patch, as a plain ViT's have."""
    patch = getattr(getattr(backbone, "patch_embed", None), "patch_size", None)
    side = patch[0] if isinstance(patch, tuple) else patch
    return side if {level["reduction"] for level in levels} == {side} else None
