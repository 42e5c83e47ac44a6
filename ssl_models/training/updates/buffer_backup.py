"""A copy of a model's buffers, by which a skipped step leaves BatchNorm's statistics as they were."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class BufferBackup:
    """A model's buffers as they were before a step. The copies are flat, so that a few kernels handle all of them."""

    def __init__(self, model: nn.Module) -> None:
        self._named_by_dtype: dict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
        self._flat_views_by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._backup: list[Tensor] = []

        stored_names = model.state_dict().keys()  # The other buffers are constants.
        for name, buffer in model.named_buffers():
            if name in stored_names:
                self._named_by_dtype[buffer.dtype][name] = buffer
                self._flat_views_by_dtype[buffer.dtype].append(buffer.as_strided((buffer.numel(),), (1,)))

    def flat_copies(self) -> list[Tensor]:
        """Return copies of the buffers as they are now, joined into one tensor for each dtype."""
        return [torch.cat(views) for views in self._flat_views_by_dtype.values()]

    def take(self) -> None:
        """Back up the buffers as they are now."""
        self._backup = self.flat_copies()

    def by_name(self, from_backup: bool) -> dict[str, Tensor]:
        """Return the buffers in their own shapes, either from the backup or as they are now."""
        flat_tensors = self._backup if from_backup else self.flat_copies()
        buffers = {}
        for named, flat in zip(self._named_by_dtype.values(), flat_tensors, strict=True):
            parts = flat.split([buffer.numel() for buffer in named.values()])
            for (name, buffer), part in zip(named.items(), parts, strict=True):
                buffers[name] = part.as_strided(buffer.shape, buffer.stride())
        return buffers

    def restore(self) -> None:
        """Put the backup back into the model."""
        self._write(self._backup)

    def restore_unless(self, applied: Tensor, present: list[Tensor]) -> None:
        """Put the backup back if `applied` is false, without reading that. `present` is from `flat_copies`."""
        pairs = zip(present, self._backup, strict=True)
        self._write([torch.where(applied, after, before) for after, before in pairs])

    def _write(self, flat_tensors: list[Tensor]) -> None:
        for views, flat in zip(self._flat_views_by_dtype.values(), flat_tensors, strict=True):
            torch._foreach_copy_(views, list(flat.split([len(view) for view in views])))
