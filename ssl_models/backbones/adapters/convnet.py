"""timm's ConvNets."""

from torch import Tensor

from ssl_models.backbones.adapters.inputs import zero_masked_pixels
from ssl_models.backbones.interface import Backbone, Features


class ConvNetBackbone(Backbone):
    """A ConvNet, or any other network with timm's `forward_features` and `forward_head` that has no closer adapter."""

    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
        """Run the network's own forward pass, on images whose masked pixels are zero."""
        return Features(self, self.module.forward_features(zero_masked_pixels(images, mask)))
