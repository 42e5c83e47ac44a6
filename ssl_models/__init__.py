"""Train visual representations with HuggingFace Accelerate.

The names in `__all__` and the scripts' flags are the public interface; the submodules are not.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ssl_models.errors import UserError

if TYPE_CHECKING:
    from os import PathLike

    from torch import nn as torch_nn

__version__ = "0.1.0"
__all__ = ["UserError", "__version__", "load"]


def load(path: str | PathLike[str]) -> torch_nn.Module:
    """Return a trained network on the CPU, in eval mode.

    An image backbone maps normalised images (B, 3, H, W) to pooled features (B, D), and its
    `forward_features` gives the feature map.

    Args:
        path: A run's folder, its `backbone/` folder, a checkpoint folder, or the `model.safetensors` in any of them.

    Raises:
        UserError: The path holds no weights that this release can read.
    """
    from ssl_models.weights.loading import load_backbone

    return load_backbone(path)
