"""A teacher that follows its student."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def move_towards(teacher: Sequence[Tensor], student: Sequence[Tensor], share: float | Tensor) -> None:
    """teacher += share * (student - teacher), as multi-tensor operations.

    `share` may be a scalar on the device, so a skipped step can pass zero without the host knowing.
    """
    differences = torch._foreach_sub(list(student), list(teacher))
    torch._foreach_mul_(differences, share)
    torch._foreach_add_(list(teacher), differences)
