"""Any vision network of transformers as a backbone. That library is imported only when one is built."""

import inspect
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.core.errors import UserError

NAME_PREFIX = "transformers_"
"""Begins the name of such a backbone. Its `model_type` follows."""
TOWER_PREFIX = "tower."


def import_transformers(what: object) -> Any:
    """Return the library, or say that `what` needs it."""
    if not find_spec("transformers"):
        raise UserError(f"{what} is a network that only transformers can build. Install that: pip install transformers")
    import transformers

    return transformers


def model_class_named(transformers: Any, name: str) -> Any:
    """Return the library's model of that name, or None. The name comes from a file, and so may be anything's."""
    found = getattr(transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


class PatchConvolution(nn.Conv2d):
    """The convolution that embeds a ViT's patches. It can put a token in the place of some."""

    replacement: tuple[Tensor, Tensor | float] | None = None
    """A (B, h, w) mask and the (D,) token, for the forward pass that is under way."""

    def forward(self, images: Tensor) -> Tensor:
        patches = super().forward(images)
        if self.replacement is None:
            return patches
        mask, token = self.replacement
        return torch.where(mask[..., None], token, patches.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).to(patches.dtype)


class TransformersNetwork(nn.Module):
    """Maps images (B, C, H, W) to pooled features (B, D), through a network of transformers.

    Attributes:
        tower: That network. Its weights keep their shapes at any image size.
        patch_size: The side of its patches if it is a plain ViT, and otherwise None.
        num_features: The width of its last map, if its config says.
    """

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        config = tower.config
        stage_widths = getattr(config, "hidden_sizes", None)
        self.num_features = stage_widths[-1] if stage_widths else getattr(config, "hidden_size", None)
        self._argument_names = tuple(inspect.signature(tower.forward).parameters)
        self.patch_size: int | None = None

        stem = self.stem
        patch_size = getattr(config, "patch_size", None)
        has_stages = stage_widths is not None or hasattr(config, "depths")
        if type(stem) is nn.Conv2d and not has_stages and stem.kernel_size == stem.stride == (patch_size, patch_size):
            stem.__class__ = PatchConvolution
            self.patch_size = patch_size

    @property
    def stem(self) -> Any:
        """Its first convolution, or None."""
        return next((layer for layer in self.tower.modules() if isinstance(layer, nn.Conv2d)), None)

    def takes(self, argument: str) -> bool:
        """Return whether the tower's forward pass has this argument."""
        return argument in self._argument_names

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the last tokens (B, N, D) or map (B, D, h, w), and the network's own pooled output if it has one."""
        options: dict[str, Any] = {}
        if self.takes("interpolate_pos_encoding"):
            options["interpolate_pos_encoding"] = True
        if self.takes("noise") and self.patch_size:  # MAE sorts its patches by this, and would shuffle.
            patches = (images.shape[2] // self.patch_size) * (images.shape[3] // self.patch_size)
            options["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        output = self.tower(pixel_values=images, **options)
        last = output.feature_maps[-1] if hasattr(output, "feature_maps") else output.last_hidden_state
        return last, getattr(output, "pooler_output", None)

    def pool(self, last: Tensor, own: Tensor | None, images: Tensor) -> Tensor:
        """Return (B, D) from what `outputs` gave: the network's `own`, or else its class token, or else the mean."""
        if own is not None:
            return own.flatten(1)
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.prefix_count(last, images) else last.mean(1)

    def grid(self, images: Tensor) -> tuple[int, int] | None:
        """Return the rows and columns of a plain ViT's patches."""
        if self.patch_size is None:
            return None
        return images.shape[2] // self.patch_size, images.shape[3] // self.patch_size

    def prefix_count(self, last: Tensor, images: Tensor) -> int:
        """Return how many class and register tokens precede the patches among the `last` tokens."""
        grid = self.grid(images)
        return 0 if grid is None or last.ndim == 4 else last.shape[1] - grid[0] * grid[1]

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last tokens or map."""
        return self.outputs(images)[0]

    def forward(self, images: Tensor) -> Tensor:
        return self.pool(*self.outputs(images), images)


def describe_tower(tower: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON from which `build_network` makes the same network. `options` are those of its constructor."""
    config = tower.config.to_dict()
    for name in ("_name_or_path", "transformers_version", "architectures", "id2label", "label2id", "dtype"):
        config.pop(name, None)
    return {"class": type(tower).__name__, "config": config, "options": dict(options)}


def build_tower(name: str, description: Mapping[str, Any], **changes: Any) -> Any:
    """Return transformers' network for what `describe_tower` gave, with fresh weights and `changes` to its config."""
    tower_class = model_class_named(import_transformers(name), str(description.get("class")))
    if tower_class is None:
        raise UserError(
            f"{name} needs --weights that describe it, and a transformers that has its class. Give those, or run "
            "pip install -U transformers."
        )
    config = tower_class.config_class.from_dict({**description["config"], **changes})
    return tower_class(config, **description["options"])


def build_network(name: str, description: Mapping[str, Any], channels: int, drop_path: float) -> TransformersNetwork:
    """Return the backbone of that description, which takes `channels` channels and drops no patch."""
    config = description.get("config", {})
    if drop_path and "drop_path_rate" not in config:
        raise UserError(f"--drop-path is {drop_path}, which {name} does not offer. Leave it out.")
    changes = {"num_channels": channels, "drop_path_rate": drop_path, "mask_ratio": 0.0}
    tower = build_tower(name, description, **{key: value for key, value in changes.items() if key in config})
    return TransformersNetwork(tower)
