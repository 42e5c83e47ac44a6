"""A plain ViT as the encoder of a multi-task network, for images of any size and shape."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.features import freeze_unused

_LEVELS = 4


class PatchMaps:
    """Gives the maps of a ViT's last four blocks. It takes the place of a `Pyramid`, and like that is not a module.

    Args:
        backbone: The network, which each call is given again.
        zoom: Images are enlarged by this factor first, so that small ones have enough patches.
    """

    def __init__(self, backbone: nn.Module, zoom: float) -> None:
        view = adapt(backbone)
        assert view.width is not None
        self._zoom = zoom
        self.widths = [view.width] * min(_LEVELS, len(view.blocks))

    def __call__(self, backbone: nn.Module, images: Tensor) -> list[Tensor]:
        """Return each level's map, (B, h, w, D), for images (B, C, H, W)."""
        view = adapt(backbone)
        patch = view.size_multiple
        size = [max(1, round(side * self._zoom / patch)) * patch for side in images.shape[2:]]
        if size != list(images.shape[2:]):
            images = F.interpolate(images, size, mode="bilinear")
        return view.block_maps(images, len(self.widths))

    def freeze_unused(self, backbone: nn.Module, image_size: tuple[int, int]) -> None:
        """Freeze the parameters that no level passes through, such as those of a pooling by attention."""
        maps = self(backbone.eval(), torch.zeros(1, adapt(backbone).channels, *image_size))
        backbone.train()
        freeze_unused(backbone, torch.stack([level.sum() for level in maps]))
