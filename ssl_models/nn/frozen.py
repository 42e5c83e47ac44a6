"""Modules that no optimizer trains: frozen backbones, and teachers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

M = TypeVar("M", bound=nn.Module)


def freeze(module: M, stored: bool = True) -> M:
    """Freeze the module in place and return it. It takes no gradient, and stays in eval mode when its parents train.

    Unless it is `stored`, its tensors stay out of its parents' state dicts, and loading one leaves them as they are.
    That suits a teacher that each start loads from its own file.
    """
    module.requires_grad_(False).eval()
    module.train = partial(_stay_in_eval_mode, module)  # type: ignore[assignment,method-assign]
    if not stored:
        module.register_state_dict_post_hook(_leave_out_of_state)
        module.register_load_state_dict_pre_hook(_fill_in_state)
    return module


def freeze_before(module: nn.Module, part: nn.Module) -> None:
    """Freeze the parameters of `module` that precede `part`. timm declares layers in the order in which they run."""
    first_trained = next(part.parameters())
    for parameter in module.parameters():
        if parameter is first_trained:
            break
        parameter.requires_grad_(False)


def has_batch_norm(module: nn.Module) -> bool:
    """Return whether any layer of the module is a BatchNorm."""
    return any(isinstance(part, _BatchNorm) for part in module.modules())


def freeze_statistics(module: nn.Module) -> None:
    """Keep the module's BatchNorm layers in eval mode from now on. They still learn their scales and biases."""
    module.train = partial(_train_all_but_norms, module)  # type: ignore[method-assign]
    module.train(module.training)


@torch.no_grad()
def move_towards(teacher: Sequence[Tensor], student: Sequence[Tensor], share: float | Tensor) -> None:
    """Do teacher += share * (student - teacher), as multi-tensor operations.

    `share` may be a scalar on the device, so a skipped step can pass zero without the host knowing.
    """
    differences = torch._foreach_sub(list(student), list(teacher))
    torch._foreach_mul_(differences, share)
    torch._foreach_add_(list(teacher), differences)


def _train_all_but_norms(module: nn.Module, mode: bool = True) -> nn.Module:
    nn.Module.train(module, mode)
    for part in module.modules():
        if isinstance(part, _BatchNorm):
            part.training = False
    return module


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(module, False)


def _leave_out_of_state(_module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    """Remove the module's tensors from a parent's state dict. Its own, which has no prefix, stays whole."""
    if not prefix:
        return
    for name in list(state):
        if name.startswith(prefix):
            del state[name]


def _fill_in_state(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Add the module's present tensors to the state dict that a parent is loading."""
    if prefix:
        state.update({prefix + name: tensor for name, tensor in module.state_dict().items()})
