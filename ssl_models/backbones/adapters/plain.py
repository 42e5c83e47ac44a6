"""A module that follows few of timm's conventions or none, such as a user's own."""

from torch import Tensor

from ssl_models.backbones.adapters.inputs import zero_masked_pixels
from ssl_models.backbones.interface import Backbone, Features


class PlainBackbone(Backbone):
    """A module whose `forward` gives the pooled features. It gives a map only if it has a `forward_features`."""

    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
        """Return the features of images whose masked pixels are zero."""
        return _PlainFeatures(self, zero_masked_pixels(images, mask))

    @property
    def pools_a_map(self) -> bool:
        """False, since it has no `forward_head` that would take the map."""
        return False


class _PlainFeatures(Features):
    """Features whose pooled vector takes a forward pass of its own."""

    def __init__(self, backbone: Backbone, images: Tensor) -> None:
        has_map = hasattr(backbone.module, "forward_features")
        output = backbone.module.forward_features(images) if has_map else images.new_empty(0)
        super().__init__(backbone, output)
        self._images = images

    @property
    def pooled(self) -> Tensor:
        return self._backbone.module(self._images)
