"""Decoded images of any sizes, as the bytes that travel to the device."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import get_worker_info

from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.pixels.levels import Decoded, gives_levels

READ_AHEAD = 2
"""Batches that a worker may hold, beside the one that is being received."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """What a loader's worker sends. Its tensors go to the device, and the rest stays on the host."""

    indices: list[int] = field(default_factory=list)
    """Where each sample lies in its data set."""
    broken: dict[str, str] = field(default_factory=dict)
    """The files that were met and could not be read, with the reasons."""
    is_piped: bool = False
    """Whether it came by value, for lack of shared memory."""

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **changed)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self.map_tensors(lambda x: x.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """For someone's own DataLoader, which calls this."""
        return self.map_tensors(Tensor.pin_memory)


@dataclass(frozen=True, kw_only=True)
class ImageBatch(Batch):
    pixels: Tensor
    """uint8: the bytes of each image's rows of pixels, end to end, then one spare row of the canvas."""
    sizes: Tensor
    """(B, 2) heights and widths."""
    keys: Tensor
    """(B,) the source of each image's random draws."""
    side: int
    """No image is higher or wider."""
    channels: int = 3
    dtype: torch.dtype = torch.uint8
    """Of a value in `pixels`: int16 for `Levels`."""
    checksums: list[int] = field(default_factory=list)
    """Of each image's bytes, from a reader that notes them."""

    def __len__(self) -> int:
        return len(self.sizes)

    def flat(self) -> Tensor:
        """(N, channels), a row for each pixel."""
        return self.pixels.view(self.dtype).view(-1, self.channels)

    def canvas(self) -> Tensor:
        """(B, channels, side, side), each image at the top left. What lies beyond an image is arbitrary."""
        heights, lengths = self.sizes[:, :1], self.channels * self.sizes[:, 1:]
        starts = (heights * lengths).cumsum(0) - heights * lengths
        rows = torch.arange(self.side, device=heights.device).minimum(heights - 1)
        windows = self.flat().flatten().unfold(0, self.channels * self.side, 1)  # A view: one starts at every value.
        return windows[starts + rows * lengths].unflatten(2, (self.side, self.channels)).permute(0, 3, 1, 2)


class Outbox:
    """Collects bytes in memory that it reuses: fresh memory would cost a page fault for every 4 kB.

    With `in_turns`, a loader's worker also reuses the shared buffers that it sends. Whoever receives one must then copy
    it before asking for the next batch, as `load_batches` does. The workers must be asked strictly in turn, which a
    stream's are not once one of them has ended.
    """

    def __init__(self, in_turns: bool) -> None:
        self._content, self._used, self._in_turns = bytearray(), 0, in_turns
        self._shared = deque([torch.empty(0, dtype=torch.uint8)] * (READ_AHEAD + 1))

    def append(self, content: bytes) -> None:
        self._content[self._used : self._used + len(content)] = content
        self._used += len(content)

    def send(self) -> Tensor:
        content, self._used = torch.from_numpy(np.frombuffer(self._content, np.uint8, self._used)), 0
        if get_worker_info() and self._in_turns:
            self._shared.rotate()
            with suppress(RuntimeError):  # Shared memory is full. The loader has another way.
                if len(self._shared[0]) < len(content):
                    self._shared[0] = torch.empty(len(content) * 9 // 8, dtype=torch.uint8).share_memory_()
                return self._shared[0][: len(content)].copy_(content)
        return content.clone()


class BatchPacker:
    """Collects the images of one batch after another."""

    def __init__(self, side: int, values: ValueMap | None = None, in_turns: bool = False) -> None:
        self.side, self.values = side, values
        self._channels = len(values.bands) if values else 3
        self._dtype = torch.int16 if gives_levels(values) else torch.uint8
        self._pixels = Outbox(in_turns)
        self._sizes: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, image: Decoded) -> None:
        self._pixels.append(image.tobytes())
        self._sizes.append((image.height, image.width))

    def finish(self, keys: ArrayLike, indices: Sequence[int] = (), broken: dict[str, str] | None = None) -> ImageBatch:
        self._pixels.append(bytes(self._channels * self._dtype.itemsize * self.side))
        sizes, self._sizes = self._sizes, []
        return ImageBatch(
            pixels=self._pixels.send(),
            sizes=torch.tensor(sizes, dtype=torch.int64).view(-1, 2),
            keys=torch.tensor(np.asarray(keys, np.int64)),
            side=self.side,
            channels=self._channels,
            dtype=self._dtype,
            indices=list(indices),
            broken=broken or {},
        )
