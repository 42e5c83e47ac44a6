"""What the host reads from a device that has no values.

Ones until the first backward pass there, since the evaluation before it refuses a count of zero. Then the stub's own
zeros, which tell a loss scaler that all is finite.
"""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def install() -> None:
    _ReadOnes().__enter__()


class _ReadOnes(TorchDispatchMode):
    is_training = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch.compile would fall back to eager.

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.is_training |= torch._C._current_graph_task_id() >= 0 and getattr(result, "is_cuda", False)
        if self.is_training or types or op not in (aten._local_scalar_dense.default, aten._to_copy.default):
            return result
        if not args[0].is_cuda or getattr(result, "is_cuda", False):
            return result
        return result.fill_(1) if isinstance(result, torch.Tensor) else type(result)(1)
