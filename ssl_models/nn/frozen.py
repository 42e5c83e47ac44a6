"""Modules that no optimizer trains: frozen backbones, and teachers."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

M = TypeVar("M", bound=nn.Module)


def freeze(module: M, stored: bool = True) -> M:
    """In place. It takes no gradient, and stays in eval mode whatever `train` its parents get.

    Unless it is `stored`, its tensors enter no state dict, and loading one leaves them as they are. That suits a
    teacher that each start loads from its own file.
    """
    module.requires_grad_(False).eval()
    module.train = partial(_stay_in_eval_mode, module)  # type: ignore[assignment,method-assign]
    if not stored:
        module.register_state_dict_post_hook(_leave_out)
        module.register_load_state_dict_pre_hook(_fill_in)
    return module


def freeze_before(module: nn.Module, part: nn.Module) -> None:
    """In place: no gradient for the parameters that precede `part`. timm declares layers in the order that they run."""
    first = next(part.parameters())
    for parameter in takewhile(lambda x: x is not first, module.parameters()):
        parameter.requires_grad_(False)


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, _BatchNorm) for part in module.modules())


def freeze_statistics(module: nn.Module) -> None:
    """In place: its BatchNorm layers stay in eval mode, and still learn their scales."""
    module.train = partial(_train_all_but_norms, module)  # type: ignore[method-assign]
    module.train(module.training)


def _train_all_but_norms(module: nn.Module, mode: bool = True) -> nn.Module:
    for part in nn.Module.train(module, mode).modules():
        part.training &= not isinstance(part, _BatchNorm)
    return module


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(module, False)


def _leave_out(_module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    for name in [name for name in state if prefix and name.startswith(prefix)]:  # Its own state dict stays whole.
        del state[name]


def _fill_in(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if prefix:
        state.update({prefix + name: tensor for name, tensor in module.state_dict().items()})


@torch.no_grad()
def move_towards(teacher: Sequence[Tensor], student: Sequence[Tensor], share: float | Tensor) -> None:
    """teacher += share * (student - teacher), as multi-tensor operations.

    `share` may be a scalar on the device, so a skipped step can pass zero without the host knowing.
    """
    differences = torch._foreach_sub(list(student), list(teacher))
    torch._foreach_mul_(differences, share)
    torch._foreach_add_(list(teacher), differences)
