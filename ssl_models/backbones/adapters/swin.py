"""timm's Swin transformers (Liu et al. 2021), of both versions."""

from torch import Tensor

from ssl_models.backbones.adapters.inputs import resize_to_whole_cells, zero_masked_pixels
from ssl_models.backbones.interface import Backbone, Features

_LAST_CELL = (32, 32)
"""The height and width in pixels of a cell of the last stage."""


class SwinBackbone(Backbone):
    """A Swin, which timm builds for one image size."""

    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
        """Run the network's own forward pass, on images of any size whose masked pixels are zero."""
        images = zero_masked_pixels(images, mask)
        if tuple(images.shape[2:]) != tuple(self.patch_embedding.img_size):
            self._allow_any_size()
            images = resize_to_whole_cells(images, _LAST_CELL)
        return Features(self, self.module.forward_features(images))

    def _allow_any_size(self) -> None:
        """Do what timm's `strict_img_size=False` does. The features at the size that it was built for stay the same."""
        if not self.patch_embedding.strict_img_size:
            return
        self.patch_embedding.strict_img_size = False
        for stage in self.module.layers:
            for block in stage.blocks:
                block.dynamic_mask = True
