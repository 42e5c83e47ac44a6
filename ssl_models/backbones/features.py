"""Checks, before training, that a backbone gives the features that a method needs."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.core.errors import UserError


def prepare_for_dense_training(backbone: nn.Module, image_sizes: Iterable[int]) -> int:
    """Check that the backbone gives a map at each size, freeze what has no part in it, and return the map's width."""

    def feature_map(images: Tensor) -> Tensor:
        return adapt(backbone).features(images).map

    (width,) = {_trial_pass(backbone, feature_map, size, "--image-size or --local-crop-size") for size in image_sizes}
    return width


def prepare_for_pooled_training(
    backbone: nn.Module, image_size: int, whole_patches: bool = False, has_begun: bool = False
) -> int:
    """Check that the backbone gives pooled features, freeze what has no part in them, and return their width.

    A size at which a ViT would not see the last rows and columns is refused. Unless `whole_patches` is set, the size
    that the architecture was published for is always taken, such as SigLIP's 384 pixels for patches of 14. A run that
    `has_begun` keeps its size.
    """
    problem = patch_misfit(backbone, image_size)
    may_miss_pixels = has_begun or (not whole_patches and image_size == adapt(backbone).published_size)
    if problem and not may_miss_pixels:
        raise UserError(problem)
    return _trial_pass(backbone, backbone, image_size, "--image-size")


def patch_misfit(backbone: nn.Module, size: int, flag: str = "--image-size") -> str | None:
    """Return what to tell the user if a ViT's patches do not divide `size`, the value of `flag`, and otherwise None."""
    view = adapt(backbone)
    patch = view.size_multiple
    if size % patch == 0:
        return None
    below = size - size % patch
    nearest = " or ".join(str(choice) for choice in (below, below + patch) if choice > 0)
    return f"{flag} is {size}, which the {patch}-pixel patches of {view.name} do not divide. Use {nearest}."


def freeze_unused(backbone: nn.Module, output: Tensor) -> None:
    """Freeze the parameters that have no part in `output`, such as a ConvNeXt's last norm for a feature map.

    DDP stops at a parameter that gets no gradient.
    """
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    if not output.requires_grad:  # A module of the user's own may be frozen already.
        return
    gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)


def _trial_pass(backbone: nn.Module, forward: Callable[[Tensor], Tensor], size: int, flag: str) -> int:
    """Run `forward` on one blank image, freeze what it does not use, and return the width of its output."""
    was_training = backbone.training
    backbone.eval()
    try:
        output = forward(torch.zeros(1, adapt(backbone).channels, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"{flag} is {size}, which this backbone cannot take ({error}). Change it, or --backbone."
        ) from error
    freeze_unused(backbone, output)
    backbone.train(was_training)
    return int(output.shape[-1])
