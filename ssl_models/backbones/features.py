"""What a backbone gives for a batch of images, the same way for ConvNets, Swins and ViTs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import SwinTransformer, SwinTransformerV2, VisionTransformer
from torch import Tensor, nn

from ssl_models.backbones.building import channels_of, name_of
from ssl_models.core.errors import UserError
from ssl_models.nn.precision import at_least_float32

_SMALLEST_PATCH = 8
"""Finer patches, such as a Swin's, lose no more of the border than any strided convolution does."""


class Features:
    """Each part is computed when it is read, so a head that nobody uses never runs."""

    def __init__(self, backbone: Any, output: Tensor, grid: tuple[int, int] | None = None) -> None:
        self._backbone, self._output, self._grid = backbone, output, grid
        self._prefixes = getattr(backbone, "num_prefix_tokens", 0) if getattr(output, "ndim", 0) == 3 else 0

    @property
    def pooled(self) -> Tensor:
        """(B, D), as the backbone's own `forward` gives it."""
        return self._backbone.forward_head(self._output)

    @property
    def map(self) -> Tensor:
        """(B, h, w, D)."""
        if not isinstance(self._output, Tensor) or self._output.ndim < 3:  # CrossViT gives a list of token sets.
            raise UserError(f"{name_of(self._backbone)} gives no feature map. Choose another backbone.")
        if self._output.ndim == 4:
            is_last = getattr(self._backbone, "output_fmt", "NCHW") == "NHWC"
            return self._output if is_last else self._output.permute(0, 2, 3, 1)
        tokens = self._output[:, self._prefixes :]
        rows, columns = self._grid or (round(tokens.shape[1] ** 0.5),) * 2
        if tokens.ndim != 3 or rows * columns != tokens.shape[1]:
            raise UserError(f"{name_of(self._backbone)} gives no feature map. Choose another backbone.")
        return tokens.unflatten(1, (rows, columns))

    @property
    def prefix(self) -> Tensor:
        """(B, P, D): a ViT's class and register tokens. For other backbones P is 0."""
        return self._output[:, : self._prefixes] if self._output.ndim == 3 else self.map[:, 0, :0]


class _ModuleFeatures(Features):
    """The features of a user's module that has no `forward_head`, and perhaps no `forward_features` either."""

    def __init__(self, backbone: Any, images: Tensor) -> None:
        has_map = hasattr(backbone, "forward_features")
        super().__init__(backbone, backbone.forward_features(images) if has_map else images.new_empty(0))
        self._images = images

    @property
    def pooled(self) -> Tensor:
        return self._backbone(self._images)


def pools_a_map(backbone: Any) -> bool:
    """Whether it has timm's two steps, to a feature map and from there to the pooled vector."""
    return hasattr(backbone, "forward_features") and hasattr(backbone, "forward_head")


def features(backbone: Any, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> Features:
    """Of (B, 3, H, W) images of any size. The map covers the whole image.

    `mask` is (B, h, w), and true at the cells of the map that the backbone must not see. A ViT gets `mask_token`
    there. For other backbones those pixels become zero.
    """
    if type(backbone) is VisionTransformer and (mask is not None or not _is_built_for(backbone, images)):
        return _of_vit(backbone, images, mask, mask_token)
    if mask is not None:
        images = images.masked_fill(F.interpolate(mask[:, None].float(), images.shape[2:], mode="nearest-exact") > 0, 0)
    if isinstance(backbone, SwinTransformer | SwinTransformerV2) and not _is_built_for(backbone, images):
        _allow_any_size(backbone)
        images = _in_whole_cells(images, (32, 32))
    if not pools_a_map(backbone):
        return _ModuleFeatures(backbone, images)
    return Features(backbone, backbone.forward_features(images))


def _is_built_for(transformer: Any, images: Tensor) -> bool:
    stem = transformer.patch_embed
    return tuple(images.shape[2:]) == tuple(stem.img_size) and not any(x % patch_of(transformer) for x in stem.img_size)


def patch_of(backbone: Any) -> int:
    """The side of a plain ViT's patches, and 1 for any other backbone."""
    is_plain = type(backbone) is VisionTransformer and not hasattr(backbone.patch_embed, "backbone")
    return backbone.patch_embed.patch_size[0] if is_plain else 1


def patch_misfit(backbone: Any, size: int, flag: str = "--image-size") -> str | None:
    """What to tell a user, if a ViT's patches do not divide the size."""
    patch = _side_of_patches(backbone)
    if size % patch == 0:
        return None
    below = size - size % patch
    nearest = " or ".join(str(x) for x in (below, below + patch) if x)
    return f"{flag} is {size}, which the {patch}-pixel patches of {name_of(backbone)} do not divide. Use {nearest}."


def _side_of_patches(backbone: Any) -> int:
    """The side of the patches into which any kind of ViT cuts an image, leaving out the rest. 1 for other networks."""
    stem = getattr(backbone, "patch_embed", None)
    if patch_of(backbone) > 1 or not isinstance(stem, PatchEmbed):
        return patch_of(backbone)
    side = stem.patch_size[0]
    return side if side >= _SMALLEST_PATCH and not stem.dynamic_img_pad else 1


def _in_whole_cells(images: Tensor, cell: tuple[int, int]) -> Tensor:
    """Padding or cropping would move the cells away from the places that a dense loss assumes."""
    size = tuple(max(1, round(side / step)) * step for side, step in zip(images.shape[2:], cell, strict=True))
    return images if size == tuple(images.shape[2:]) else F.interpolate(images, size, mode="bilinear")


def _allow_any_size(swin: Any) -> None:
    """As timm's `strict_img_size=False`. The features at its own size stay the same."""
    if swin.patch_embed.strict_img_size:
        swin.patch_embed.strict_img_size = False
        for stage in swin.layers:
            for block in stage.blocks:
                block.dynamic_mask = True


def _of_vit(vit: Any, images: Tensor, mask: Tensor | None, mask_token: Tensor | float) -> Features:
    """timm's forward pass, with resized position embeddings and the mask."""
    stem = vit.patch_embed
    if not isinstance(getattr(stem, "proj", None), nn.Conv2d) or hasattr(stem, "backbone"):
        raise UserError(f"{name_of(vit)} has a convolutional stem, and takes only whole images of its own size.")
    patches = stem.norm(stem.proj(_in_whole_cells(images, stem.patch_size)).permute(0, 2, 3, 1))
    if mask is not None:
        patches = torch.where(mask[..., None], mask_token, patches)
    grid, x = (patches.shape[1], patches.shape[2]), patches.flatten(1, 2)
    prefix = [token.expand(len(x), -1, -1) for token in (vit.cls_token, vit.reg_token) if token is not None]
    positions, placed = vit.pos_embed, 0 if vit.no_embed_class else vit.num_prefix_tokens
    if positions is not None:
        cells = _resized(positions[0, placed:].unflatten(0, stem.grid_size), grid).flatten(0, 1)
        positions = F.pad(torch.cat([positions[0, :placed], cells]), (0, 0, vit.num_prefix_tokens - placed, 0))
    x = torch.cat([*prefix, x], 1)
    x = x if positions is None else vit.pos_drop(x + positions)
    return Features(vit, vit.norm(vit.blocks(vit.norm_pre(x))), grid)


def _resized(cells: Tensor, grid: tuple[int, int]) -> Tensor:
    """(h, w, D) as timm resizes position embeddings. As two products it has a repeatable gradient on a GPU."""
    if cells.shape[:2] == grid:
        return cells
    with torch.autocast(cells.device.type, enabled=False):
        precise = at_least_float32(cells)
        units = (torch.eye(side, dtype=precise.dtype, device=cells.device)[None, None] for side in cells.shape[:2])
        rows, columns = (
            F.interpolate(unit, (side, unit.shape[3]), mode="bicubic", antialias=True)[0, 0]
            for unit, side in zip(units, grid, strict=True)
        )
        return (columns @ (rows @ precise.flatten(1)).unflatten(1, cells.shape[1:])).to(cells.dtype)


def prepare_for_dense_training(backbone: Any, image_sizes: Iterable[int]) -> int:
    """Check that the backbone gives a map at each size, freeze what has no part in it, and return its width."""
    problem = "--image-size or --local-crop-size is {}"
    (width,) = {_try(backbone, lambda x: features(backbone, x).map, size, problem) for size in image_sizes}
    return width


def prepare_for_pooled_training(
    backbone: Any, image_size: int, whole_patches: bool = False, has_begun: bool = False
) -> int:
    """The same for its pooled features.

    A size at which a ViT would not see the last rows and columns is refused. Unless `whole_patches` is set, the size
    that the architecture was published for is always taken, such as SigLIP's 384 pixels for patches of 14. A run that
    `has_begun` keeps its size.
    """
    published_size = getattr(backbone, "pretrained_cfg", {}).get("input_size", [None])[-1]
    problem = patch_misfit(backbone, image_size)
    if problem and not has_begun and (whole_patches or image_size != published_size):
        raise UserError(problem)
    return _try(backbone, backbone, image_size, "--image-size is {}")


def _try(backbone: Any, forward: Callable[[Tensor], Tensor], size: int, problem: str) -> int:
    was_training = backbone.training
    backbone.eval()
    try:
        output = forward(torch.zeros(1, channels_of(backbone), size, size))
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{problem.format(size)}, which this backbone cannot take ({error}). Change it, or --backbone."
        ) from error
    freeze_unused(backbone, output)
    backbone.train(was_training)
    return int(output.shape[-1])


def freeze_unused(backbone: nn.Module, output: Tensor) -> None:
    """DDP stops at a parameter that gets no gradient, such as ConvNeXt's last norm for a feature map."""
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
