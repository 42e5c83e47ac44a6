"""A way back for a model's running statistics."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class Snapshot:
    """A model's buffers as they were before a step, flat so that a few kernels handle all of them."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        stored = model.state_dict().keys()  # The other buffers are constants.
        for name, buffer in model.named_buffers():
            if name in stored:
                self._groups[buffer.dtype].append(buffer.as_strided((buffer.numel(),), (1,)))
        self._before: list[Tensor] = []

    def flat(self) -> list[Tensor]:
        """Copies of the buffers as they are now, one tensor for each dtype."""
        return [torch.cat(group) for group in self._groups.values()]

    def take(self) -> None:
        self._before = self.flat()

    def restore_unless(self, applied: Tensor, now: list[Tensor]) -> None:
        self._write([torch.where(applied, after, before) for after, before in zip(now, self._before, strict=True)])

    def restore(self) -> None:
        self._write(self._before)

    def _write(self, flat: list[Tensor]) -> None:
        for group, values in zip(self._groups.values(), flat, strict=True):
            torch._foreach_copy_(group, list(values.split([len(buffer) for buffer in group])))
