"""The one interface to a backbone, whatever its architecture. `adapters.adapt` gives it for a network."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from timm.layers import PatchEmbed
from timm.models import group_parameters
from torch import Tensor, nn

from ssl_models.backbones.stages import Stage, StageReader, list_stages
from ssl_models.core.errors import UserError
from ssl_models.nn.blocks import find_blocks

_SMALLEST_PATCH = 8
"""Finer patches, such as a Swin's, lose no more of the border than any strided convolution does."""


class Backbone(ABC):
    """A view of a network as a backbone.

    It is not a module and holds no state. So a model keeps the network itself, under the network's own state-dict
    keys, and makes a view where it needs one. `torch.compile` traces that without a graph break.

    The defaults here follow timm's conventions, and hold for a network that has none of timm's attributes too.
    """

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def features(self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | float = 0) -> "Features":
        """Run the network on images of any size. The map covers the whole image.

        Args:
            images: (B, C, H, W), normalised.
            mask: (B, h, w), true at the cells of the map that the network must not see.
            mask_token: (D,) or a number, which replaces each masked patch of a backbone that has a `patch_size`.
                For other backbones the masked pixels become zero.
        """

    @property
    def name(self) -> str:
        """The name that --backbone takes for it, or else that of its class."""
        timm_name = getattr(self.module, "pretrained_cfg", {}).get("architecture")
        return str(getattr(self.module, "form_name", None) or timm_name or type(self.module).__name__)

    @property
    def channels(self) -> int:
        """The number of channels of its images."""
        return getattr(self.module, "input_channels", 3)

    @property
    def width(self) -> int | None:
        """The number of features in a cell of its last map. It is None for a module that does not state it."""
        return getattr(self.module, "num_features", None)

    @property
    def has_small_stem(self) -> bool:
        """Whether it was built with --small-stem."""
        return getattr(self.module, "has_small_stem", False)

    @property
    def pools_a_map(self) -> bool:
        """Whether it has timm's two steps: `forward_features` to a map, and `forward_head` to the pooled vector."""
        return True

    @property
    def patch_size(self) -> int | None:
        """The side of its patches in pixels, if it is a ViT whose patches can be masked, and otherwise None."""
        return None

    @property
    def patch_embedding(self) -> Any:
        """The module that turns a transformer's patches into tokens, or None."""
        return getattr(self.module, "patch_embed", None)

    @property
    def prefix_positions(self) -> int | None:
        """How many of a ViT's learned position embeddings precede those of its patches. None for other networks."""
        if getattr(self.module, "pos_embed", None) is None or not hasattr(self.module, "no_embed_class"):
            return None
        return 0 if self.module.no_embed_class else self.module.num_prefix_tokens

    @property
    def pads_to_whole_patches(self) -> bool:
        """Whether its own forward pass pads an image that its patches do not divide."""
        return getattr(self.patch_embedding, "dynamic_img_pad", False)

    @property
    def size_multiple(self) -> int:
        """The number of pixels that must divide an image's sides, or the last rows and columns go unseen.

        That is the side of the patches of any kind of ViT, and 1 for other networks.
        """
        if self.patch_size is not None:
            return self.patch_size
        if not isinstance(self.patch_embedding, PatchEmbed) or self.pads_to_whole_patches:
            return 1
        side = self.patch_embedding.patch_size[0]
        return side if side >= _SMALLEST_PATCH else 1

    @property
    def published_size(self) -> int | None:
        """The image size that the architecture was published for, if timm knows it."""
        return getattr(self.module, "pretrained_cfg", {}).get("input_size", [None])[-1]

    @property
    def blocks(self) -> list[nn.Module]:
        """Its repeated units, such as bottlenecks or transformer blocks, in the order in which they run."""
        return find_blocks(self.module)

    @property
    def stages(self) -> list[Stage]:
        """The layers whose maps can feed a feature pyramid, from first to last. Each block of a ViT is one."""
        return list_stages(self.module)

    def stage_reader(self, count: int) -> StageReader:
        """Return what computes the maps of the last `count` stages. It may hook into the network, so make it once."""
        return StageReader(self.module, count)

    @property
    def has_block_maps(self) -> bool:
        """Whether it is a ViT that gives `block_maps` for images of any size and shape."""
        return False

    def block_maps(self, images: Tensor, count: int) -> list[Tensor]:
        """Return the (B, h, w, D) patch tokens after each of the last `count` blocks, under the network's last norm."""
        raise NotImplementedError

    @property
    def no_decay_names(self) -> Collection[str]:
        """The names of the parameters, such as tokens and position embeddings, that timm would not decay."""
        return getattr(self.module, "no_weight_decay", set)()

    @property
    def layer_ids(self) -> dict[str, int]:
        """Each parameter's layer, by name, counted from 0 at the stem. All are 0 if timm cannot tell layers apart."""
        matcher = self.module.group_matcher(coarse=False) if hasattr(self.module, "group_matcher") else {}
        return group_parameters(self.module, matcher, reverse=True)


class Features:
    """What a backbone gives for a batch of images.

    Each part is computed when it is read, so a head that nobody uses never runs.

    Args:
        backbone: The backbone that gave `output`.
        output: The result of timm's `forward_features`: a map, or tokens (B, N, D).
        grid: The rows and columns of the patch tokens. Without it they are taken to form a square.
    """

    def __init__(self, backbone: Backbone, output: Tensor, grid: tuple[int, int] | None = None) -> None:
        self._backbone = backbone
        self._output = output
        self._grid = grid

    @property
    def pooled(self) -> Tensor:
        """One vector for each image, (B, D), as the network's own `forward` gives it."""
        return self._backbone.module.forward_head(self._output)

    @property
    def map(self) -> Tensor:
        """The last feature map, (B, h, w, D)."""
        # CrossViT gives a list of token sets.
        if not isinstance(self._output, Tensor) or self._output.ndim not in (3, 4):
            raise self._no_map_error()
        if self._output.ndim == 3:
            return self._patch_tokens_as_map()
        if getattr(self._backbone.module, "output_fmt", "NCHW") == "NHWC":
            return self._output
        return self._output.permute(0, 2, 3, 1)

    @property
    def prefix(self) -> Tensor:
        """A ViT's class and register tokens, (B, P, D). For other backbones P is 0."""
        if self._output.ndim == 3:
            return self._output[:, : self._prefix_count()]
        return self.map[:, 0, :0]

    def _prefix_count(self) -> int:
        return getattr(self._backbone.module, "num_prefix_tokens", 0)

    def _patch_tokens_as_map(self) -> Tensor:
        tokens = self._output[:, self._prefix_count() :]
        side = round(tokens.shape[1] ** 0.5)
        rows, columns = self._grid or (side, side)
        if rows * columns != tokens.shape[1]:
            raise self._no_map_error()
        return tokens.unflatten(1, (rows, columns))

    def _no_map_error(self) -> UserError:
        return UserError(f"{self._backbone.name} gives no feature map. Choose another backbone.")
