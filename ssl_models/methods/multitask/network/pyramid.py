"""Any of timm's backbones as an encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models import FeatureHooks
from torch import Tensor

from ssl_models.errors import UserError
from ssl_models.nn.backbones import BackboneSpec, channels_of
from ssl_models.nn.features import freeze_unused

_LEVELS = 4


class Pyramid:
    """Gives a backbone's last four feature maps. It is no module, so the backbone's tensors keep timm's names."""

    def __init__(self, backbone: Any, spec: BackboneSpec, image_size: tuple[int, int]) -> None:
        levels = list(getattr(backbone, "feature_info", ()))[-_LEVELS:]
        self.tile, self._levels, self._hooks = spec.image_size, len(levels), None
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
        if self._hooks is None:
            maps = backbone.forward_intermediates(
                images, indices=self._levels, stop_early=True, intermediates_only=True
            )
        else:
            self._hooks.get_output(images.device)  # Drops what recomputed blocks left in the last backward pass.
            backbone.forward_features(images)
            maps = self._hooks.get_output(images.device).values()
        return [x.permute(0, 2, 3, 1) for x in maps]

    def _by_tiles(self, backbone: Any, images: Tensor, side: int) -> list[Tensor]:
        """For a backbone that is built for one size."""
        count, _, height, width = images.shape
        padded = F.pad(images, (0, -width % side, 0, -height % side))
        tiles = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5)
        maps = []
        for x in self(backbone, tiles.flatten(0, 2)):
            whole = x.unflatten(0, tiles.shape[:3]).transpose(2, 3).flatten(3, 4).flatten(1, 2)
            maps.append(whole[:count, : -(-height * x.shape[1] // side), : -(-width * x.shape[2] // side)])
        return maps
