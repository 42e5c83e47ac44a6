"""timm's vision transformers (Dosovitskiy et al. 2021), DINOv2's among them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.adapters.inputs import resize_to_whole_cells
from ssl_models.backbones.interface import Backbone, Features
from ssl_models.core.errors import UserError
from ssl_models.nn.precision import at_least_float32


class VitBackbone(Backbone):
    """A plain ViT. timm's forward pass takes one image size and no mask, so for anything else it is repeated here."""

    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
        """Run the network with `mask_token` in place of the masked patches, and its positions fitted to the images."""
        if mask is None and self._is_built_for(images):
            return Features(self, self.module.forward_features(images), self.patch_embedding.grid_size)
        patches = self._embed_patches(images)  # (B, h, w, D)
        if mask is not None:
            patches = torch.where(mask[..., None], mask_token, patches)
        grid = (patches.shape[1], patches.shape[2])
        tokens = self._add_prefix_and_positions(patches.flatten(1, 2), grid)
        tokens = self.module.norm_pre(tokens)
        for block in self._blocks_for(grid):
            tokens = block(tokens)
        return Features(self, self.module.norm(tokens), grid)

    @property
    def has_block_maps(self) -> bool:
        return isinstance(getattr(self.patch_embedding, "proj", None), nn.Conv2d)

    def block_maps(self, images: Tensor, count: int) -> list[Tensor]:
        patches = self._embed_patches(images)
        grid = (patches.shape[1], patches.shape[2])
        tokens = self.module.norm_pre(self._add_prefix_and_positions(patches.flatten(1, 2), grid))
        blocks = self._blocks_for(grid)
        maps = []
        for depth, block in enumerate(blocks):
            tokens = block(tokens)
            if depth >= len(blocks) - count:
                maps.append(Features(self, self.module.norm(tokens), grid).map)
        return maps

    @property
    def patch_size(self) -> int:
        """The side of its patches in pixels."""
        return self.patch_embedding.patch_size[0]

    def _is_built_for(self, images: Tensor) -> bool:
        """Return whether timm's own forward pass takes these images, and sees all of their pixels."""
        built_size = tuple(self.patch_embedding.img_size)
        return tuple(images.shape[2:]) == built_size and all(side % self.patch_size == 0 for side in built_size)

    def _embed_patches(self, images: Tensor) -> Tensor:
        stem = self.patch_embedding
        if not isinstance(getattr(stem, "proj", None), nn.Conv2d):
            raise _whole_images_error(self)
        patches = stem.proj(resize_to_whole_cells(images, stem.patch_size))
        return stem.norm(patches.permute(0, 2, 3, 1))

    def _add_prefix_and_positions(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return (B, P + N, D): the class and register tokens, then the patches, with any learned positions added."""
        vit = self.module
        prefix = [token.expand(len(patches), -1, -1) for token in (vit.cls_token, vit.reg_token) if token is not None]
        if vit.pos_embed is None:
            return torch.cat([*prefix, patches], 1)
        positions = self._positions_for(grid)
        return vit.pos_drop(torch.cat([*prefix, patches], 1) + positions)

    def _positions_for(self, grid: tuple[int, int]) -> Tensor:
        """Return the position embeddings of all tokens, (P + N, D). They are zero for prefix tokens that have none."""
        vit = self.module
        embedded_prefixes = self.prefix_positions or 0
        of_patches = vit.pos_embed[0, embedded_prefixes:].unflatten(0, self.patch_embedding.grid_size)
        of_patches = _resize_positions(of_patches, grid).flatten(0, 1)
        positions = torch.cat([vit.pos_embed[0, :embedded_prefixes], of_patches])
        return F.pad(positions, (0, 0, vit.num_prefix_tokens - embedded_prefixes, 0))

    def _blocks_for(self, grid: tuple[int, int]) -> Sequence[Callable[[Tensor], Tensor]]:
        """Return each block as a function of the tokens of a grid with these rows and columns."""
        return list(self.module.blocks)


class HybridVitBackbone(Backbone):
    """A ViT on top of a ConvNet. Its patches overlap, so none can be masked."""

    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
        """Run the network's own forward pass. A mask, or another size than it was built for, is refused."""
        if mask is not None or tuple(images.shape[2:]) != tuple(self.patch_embedding.img_size):
            raise _whole_images_error(self)
        return Features(self, self.module.forward_features(images))


def _whole_images_error(vit: Backbone) -> UserError:
    return UserError(f"{vit.name} has a convolutional stem, and takes only whole images of its own size.")


def _resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """Resize position embeddings (h, w, D) to `grid`, with timm's result.

    Written as two matrix products, the resizing has a repeatable gradient on a GPU.
    """
    if positions.shape[:2] == grid:
        return positions
    with torch.autocast(positions.device.type, enabled=False):
        precise = at_least_float32(positions)
        row_weights = _bicubic_weights(positions.shape[0], grid[0], like=precise)
        column_weights = _bicubic_weights(positions.shape[1], grid[1], like=precise)
        with_new_rows = (row_weights @ precise.flatten(1)).unflatten(1, positions.shape[1:])
        return (column_weights @ with_new_rows).to(positions.dtype)


def _bicubic_weights(length: int, new_length: int, like: Tensor) -> Tensor:
    """Return the (new_length, length) matrix that resizes one axis."""
    identity = torch.eye(length, dtype=like.dtype, device=like.device)
    return F.interpolate(identity[None, None], (new_length, length), mode="bicubic", antialias=True)[0, 0]
