"""The networks of transformers that timm has no equal of."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ssl_models.backbones.adapters.inputs import resize_to_whole_cells, zero_masked_pixels
from ssl_models.backbones.interface import Backbone, Features


class TransformersBackbone(Backbone):
    """A `TransformersNetwork`."""

    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
        """Run the network once. A plain ViT gets `mask_token` for its masked patches, and any other gets zeros."""
        if self.patch_size is None:
            return _TransformersFeatures(self, zero_masked_pixels(images, mask))
        images = resize_to_whole_cells(images, (self.patch_size, self.patch_size))
        if mask is None:
            return _TransformersFeatures(self, images)
        stem = self.patch_embedding
        stem.replacement = (mask, mask_token)
        try:
            return _TransformersFeatures(self, images)
        finally:
            stem.replacement = None

    @property
    def pools_a_map(self) -> bool:
        """False, since its pooled vector cannot be had from its map alone."""
        return False

    @property
    def patch_size(self) -> int | None:
        return self.module.patch_size

    @property
    def patch_embedding(self) -> Any:
        return None if self.patch_size is None else self.module.stem

    @property
    def no_decay_names(self) -> Collection[str]:
        """The parameters outside linear layers and convolutions, such as tokens and position embeddings."""
        return {
            f"{layer_name}.{name}"
            for layer_name, layer in self.module.named_modules()
            if not isinstance(layer, nn.Linear | nn.Conv2d | nn.MultiheadAttention)
            for name, _ in layer.named_parameters(recurse=False)
        }

    @property
    def layer_ids(self) -> dict[str, int]:
        """Each block is a layer. What lies outside the blocks counts to the last block before it, or to the stem."""
        block_of = {weight: number for number, block in enumerate(self.blocks, 1) for weight in block.parameters()}
        layer = 0
        layer_ids = {}
        for name, weight in self.module.named_parameters():
            layer = block_of.get(weight, layer)
            layer_ids[name] = layer
        return layer_ids


class _TransformersFeatures(Features):
    def __init__(self, backbone: Backbone, images: Tensor) -> None:
        network = backbone.module
        last, own_pooled = network.outputs(images)
        super().__init__(backbone, last, network.grid(images))
        self._pooled = network.pool(last, own_pooled, images)
        self._prefix_tokens = network.prefix_count(last, images)

    @property
    def pooled(self) -> Tensor:
        return self._pooled

    def _prefix_count(self) -> int:
        return self._prefix_tokens
