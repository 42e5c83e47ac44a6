"""Train visual representations with HuggingFace Accelerate.

The names in `__all__` and the scripts' flags are the public interface; the submodules are not.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing

if TYPE_CHECKING:
    from os import PathLike

    from ssl_models.data.views.own_loop import pack_images
    from ssl_models.data.views.random_views import RandomViews, ViewSpec
    from ssl_models.library import embed, evaluate, train
    from ssl_models.methods.barlow_twins.config import BarlowTwinsModelConfig
    from ssl_models.methods.barlow_twins.loss import barlow_twins_loss
    from ssl_models.methods.barlow_twins.model import BarlowTwins
    from ssl_models.methods.clove.config import CloveModelConfig
    from ssl_models.methods.clove.loss import clove_loss
    from ssl_models.methods.clove.model import Clove
    from ssl_models.nn.batch_norm import share_batch_norm
    from ssl_models.training.command import TrainingResult
    from ssl_models.training.optimizers import Lars

__version__ = "0.1.0"
__all__ = [
    "BarlowTwins",
    "BarlowTwinsModelConfig",
    "Clove",
    "CloveModelConfig",
    "Lars",
    "Preprocessing",
    "RandomViews",
    "TrainingResult",
    "UserError",
    "ViewSpec",
    "__version__",
    "barlow_twins_loss",
    "clove_loss",
    "embed",
    "evaluate",
    "load",
    "pack_images",
    "share_batch_norm",
    "train",
]

# Imported on first use, so that importing the package does not import torch.
_HOMES = {
    "BarlowTwins": "methods.barlow_twins.model",
    "BarlowTwinsModelConfig": "methods.barlow_twins.config",
    "Clove": "methods.clove.model",
    "CloveModelConfig": "methods.clove.config",
    "Lars": "training.optimizers",
    "RandomViews": "data.views.random_views",
    "TrainingResult": "training.command",
    "ViewSpec": "data.views.random_views",
    "barlow_twins_loss": "methods.barlow_twins.loss",
    "clove_loss": "methods.clove.loss",
    "embed": "library",
    "evaluate": "library",
    "pack_images": "data.views.own_loop",
    "share_batch_norm": "nn.batch_norm",
    "train": "library",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(path: str | PathLike[str]) -> Any:
    """Return a trained network, a `torch.nn.Module`, on the CPU and in eval mode.

    An image backbone maps normalised images (B, C, H, W) to pooled features (B, D), and its `forward_features` gives
    the feature map. Its `preprocess` turns a Pillow image or a file into one such image.

    A multi-task network maps normalised images of any size to `{task: (B, K, H, W)}`, and also has a `preprocess`.

    A video encoder maps frame features (B, T, C) and lengths (B,) to unit vectors (B, D), and its `encode_frames` gives
    one for each frame.

    Args:
        path: A run's folder, its `backbone/` folder, a checkpoint folder, the `model.safetensors` in any of them,
            or the Hub id of an uploaded `backbone/`: "owner/name" or "owner/name@revision". Also an export, a timm
            name, and a folder or Hub id of timm's, or of transformers' DINOv2, ViT, Swin, ResNet or ConvNeXt.

    Raises:
        UserError: The path holds no weights that this release can read.
    """
    from ssl_models.data.views.own_loop import Preprocess
    from ssl_models.weights.loading import build_backbone
    from ssl_models.weights.start import read_described

    file, tensors, description = read_described(path)
    if description.kind == "video":
        from ssl_models.methods.tca.loading import build_encoder

        return build_encoder(file, tensors, description)
    if description.kind == "multitask":
        from ssl_models.methods.multitask.loading import build_network

        return build_network(file, tensors, description)
    backbone = build_backbone(file, tensors, description)
    backbone.preprocess = Preprocess(description.preprocessing)
    return backbone
