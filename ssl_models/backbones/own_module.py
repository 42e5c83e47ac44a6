"""A module of the user's own as a backbone."""

import hashlib
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.core.lent import MODULE_PREFIX, borrow

WRAPPER_PREFIX = "own_module."
"""What a module's keys start with once it is wrapped."""


class OwnModule(nn.Module):
    """Gives timm's two steps to a module that maps images to vectors (B, D) or to a map (B, D, h, w)."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.own_module = module

    def forward_features(self, images: Tensor) -> Tensor:
        """Return what the module gives."""
        output = self.own_module(images)
        if isinstance(output, Tensor) and output.ndim in (2, 4):
            return output
        what = (
            f"a tensor of shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        )
        raise UserError(
            f"{type(self.own_module).__name__} returns {what}, and a backbone must return one tensor: vectors (B, D) "
            "or a map (B, D, h, w). Wrap it in a module whose forward returns the one that you want."
        )

    def forward_head(self, output: Tensor) -> Tensor:
        """Return (B, D): the vectors, or the mean of the map."""
        return output.mean((2, 3)) if output.ndim == 4 else output

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def name_of(module: nn.Module) -> str:
    """Return a name that differs for modules of another class or other layers, so that no run mistakes the two."""
    shapes = [(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()]
    return f"{MODULE_PREFIX}{type(module).__name__}-{hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]}"


def copy_of_module(name: str) -> Any:
    """Return a backbone with the present weights of the module that is lent under `name`.

    It is a copy, because a run freezes, moves and rewrites layers, and the user's module must keep its own.
    """
    module = borrow(name)
    try:
        copy = deepcopy(module).cpu()
    except (RuntimeError, TypeError) as error:
        raise UserError(f"copy.deepcopy cannot copy {type(module).__name__}, as a run must: {error}") from None
    follows_timm = hasattr(copy, "forward_features") and hasattr(copy, "forward_head")
    return copy if follows_timm else OwnModule(copy)
