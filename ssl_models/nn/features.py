"""What a built backbone gives: its feature map and width, and which of its parameters have a part in them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.errors import UserError


def prepare_for_dense_training(backbone: Any, image_sizes: Iterable[int]) -> int:
    """Check that the backbone gives a feature map at each size, and return the map's width.

    Parameters that come after the map, such as ConvNeXt's last norm, are frozen: they get no gradient.
    """
    name, was_training = backbone.pretrained_cfg["architecture"], backbone.training
    backbone.eval()
    for size in image_sizes:
        try:
            features = backbone.forward_features(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"--backbone {name} cannot take crops of {size} pixels ({error}). "
                "Choose a convolutional backbone, or raise --image-size and --local-crop-size."
            ) from error
        if features.ndim != 4 or getattr(backbone, "output_fmt", "NCHW") != "NCHW":
            raise UserError(f"--backbone {name} gives no convolutional feature map. Try resnet50 or convnext_tiny.")
    freeze_unused(backbone, features)
    backbone.train(was_training)
    return int(features.shape[1])


def prepare_for_pooled_training(backbone: Any, image_size: int) -> int:
    """Check that the backbone takes the size, freeze what has no part in its output, and return that output's width."""
    was_training = backbone.training
    try:
        features = backbone.eval()(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"--image-size is {image_size}, which this backbone cannot take ({error}). Change it."
        ) from error
    freeze_unused(backbone, features)
    backbone.train(was_training)
    return int(features.shape[1])


def feature_map(backbone: Any, images: Tensor) -> Tensor:
    """(B, 3, S, S) -> (B, h, w, D), whether the backbone gives a map or tokens."""
    features = backbone.forward_features(images)
    if features.ndim == 4:
        return features if getattr(backbone, "output_fmt", "NCHW") == "NHWC" else features.permute(0, 2, 3, 1)
    tokens = features[:, getattr(backbone, "num_prefix_tokens", 0) :]
    side = round(tokens.shape[1] ** 0.5)
    if tokens.ndim != 3 or side * side != tokens.shape[1]:
        raise UserError(f"{backbone.pretrained_cfg['architecture']} gives no feature map. Choose another backbone.")
    return tokens.unflatten(1, (side, side))


def freeze_unused(backbone: nn.Module, features: Tensor) -> None:
    """DDP stops at a parameter that gets no gradient."""
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
