"""timm's Eva family of ViTs, which holds DINOv3 (Siméoni et al. 2025), EVA-02 and the Perception Encoder."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ssl_models.backbones.adapters.vit import VitBackbone
from ssl_models.core.errors import UserError


class EvaBackbone(VitBackbone):
    """A ViT whose blocks may rotate queries and keys by each patch's position (RoPE, Su et al. 2021)."""

    @property
    def has_block_maps(self) -> bool:
        return super().has_block_maps and getattr(self.module.rope, "feat_shape", None) is None

    def _is_built_for(self, images: Tensor) -> bool:
        if self.module.dynamic_img_size:
            return super()._is_built_for(images)
        # Its rotations fit one grid, so it keeps timm's way with a size that its patches do not divide.
        return tuple(images.shape[2:]) == tuple(self.patch_embedding.img_size)

    def _blocks_for(self, grid: tuple[int, int]) -> Sequence[Callable[[Tensor], Tensor]]:
        rotations = self._rotations_for(grid)
        blocks = []
        for depth, block in enumerate(self.module.blocks):
            # Mixed RoPE learns other frequencies for each block.
            rope = rotations[depth] if rotations is not None and self.module.rope_mixed else rotations
            blocks.append(partial(block, rope=rope))
        return blocks

    def _rotations_for(self, grid: tuple[int, int]) -> Tensor | None:
        """Return the sines and cosines for the patches of `grid`, or None for a network without rotary positions."""
        rope = self.module.rope
        if rope is None:
            return None
        if getattr(rope, "feat_shape", None) is None:
            return rope.get_embed(shape=grid)
        # Built without `dynamic_img_size`, as EVA-02 is, it holds the rotations of one grid only.
        if tuple(rope.feat_shape) != grid:
            height, width = self.patch_embedding.img_size
            raise UserError(
                f"{self.name} has rotary positions for images of {height}x{width} pixels only. Give all views that "
                "size, or choose a backbone that takes any, such as vit_small_patch16_dinov3."
            )
        return rope.get_embed()
