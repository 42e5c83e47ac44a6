"""Batches: decoded images of any sizes, packed into the bytes that travel to the device."""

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
    """What a loader's worker sends. Fields that are tensors go to the device, and the rest stays on the host."""

    indices: list[int] = field(default_factory=list)
    """Where each sample lies in its data set."""
    broken: dict[str, str] = field(default_factory=dict)
    """The files that were met and could not be read, with the reasons."""
    is_piped: bool = False
    """Whether the batch came by value, for lack of shared memory."""

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return the batch with `change` applied to each field that is a tensor."""
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changed)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return the batch with its tensors on `device`."""
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Return the batch in page-locked memory. A user's own DataLoader calls this."""
        return self.map_tensors(Tensor.pin_memory)


def is_host_tensor(value: object) -> bool:
    """Return whether a batch's field is a tensor that stays on the host. A tuple of one tensor marks it so."""
    return isinstance(value, tuple) and len(value) == 1 and isinstance(value[0], Tensor)


@dataclass(frozen=True, kw_only=True)
class ImageBatch(Batch):
    """B images of different sizes, without padding. `canvas` lays them out as one tensor."""

    pixels: Tensor
    """uint8: the bytes of each image's rows of pixels, end to end, then one spare row of the canvas."""
    sizes: Tensor
    """(B, 2) heights and widths."""
    keys: Tensor
    """(B,) integers, each the source of one image's random draws."""
    side: int
    """The side of the canvas. No image is higher or wider."""
    channels: int = 3
    dtype: torch.dtype = torch.uint8
    """The type of the values whose bytes are in `pixels`: int16 for `Levels`."""
    checksums: list[int] = field(default_factory=list)
    """The checksum of each image's file, from a reader that notes them."""
    bookmark: Any = None
    """Where a stream's reader stood after this batch."""

    def __len__(self) -> int:
        return len(self.sizes)

    def flat(self) -> Tensor:
        """Return (N, channels) values, a row for each pixel."""
        return self.pixels.view(self.dtype).view(-1, self.channels)

    def canvas(self) -> Tensor:
        """Return (B, channels, side, side) with each image at the top left. What lies beyond an image is arbitrary."""
        heights = self.sizes[:, :1]
        row_lengths = self.channels * self.sizes[:, 1:]
        image_starts = (heights * row_lengths).cumsum(0) - heights * row_lengths
        image_rows = torch.arange(self.side, device=heights.device).minimum(heights - 1)  # (B, side)
        # This is a view, in which a row of the canvas starts at every value. The spare row completes the last ones.
        windows = self.flat().flatten().unfold(0, self.channels * self.side, 1)
        canvas_rows = windows[image_starts + image_rows * row_lengths]  # (B, side, side * channels)
        return canvas_rows.unflatten(2, (self.side, self.channels)).permute(0, 3, 1, 2)


class Outbox:
    """Collects bytes in memory that it reuses, since fresh memory would cost a page fault for every 4 kB.

    Args:
        in_turns: A loader's worker also reuses the shared buffers that it sends. Whoever receives one must then copy it
            before asking for the next batch, as `load_batches` does. The workers must be asked strictly in turn, which
            a stream's are not once one of them has ended.
    """

    def __init__(self, in_turns: bool) -> None:
        self._in_turns = in_turns
        self._content = bytearray()
        self._used_bytes = 0
        self._shared_buffers = deque([torch.empty(0, dtype=torch.uint8)] * (READ_AHEAD + 1))

    def append(self, content: bytes) -> None:
        """Add bytes after those that were collected so far."""
        end = self._used_bytes + len(content)
        self._content[self._used_bytes : end] = content
        self._used_bytes = end

    def send(self) -> Tensor:
        """Return a uint8 copy of all that was collected, and start again."""
        content = torch.from_numpy(np.frombuffer(self._content, np.uint8, self._used_bytes))
        self._used_bytes = 0
        if get_worker_info() and self._in_turns:
            with suppress(RuntimeError):  # Shared memory is full. The loader has another way.
                return self._next_shared_buffer(len(content)).copy_(content)
        return content.clone()

    def _next_shared_buffer(self, size: int) -> Tensor:
        self._shared_buffers.rotate()
        if len(self._shared_buffers[0]) < size:
            with_headroom = size * 9 // 8
            self._shared_buffers[0] = torch.empty(with_headroom, dtype=torch.uint8).share_memory_()
        return self._shared_buffers[0][:size]


class BatchPacker:
    """Packs decoded images into one `ImageBatch` after another.

    Args:
        side: The side of the batches' canvas.
        value_map: The mapping by which the images were decoded, which decides their channels and their type.
        in_turns: See `Outbox`.
    """

    def __init__(self, side: int, value_map: ValueMap | None = None, in_turns: bool = False) -> None:
        self.side = side
        self.value_map = value_map
        self._channels = len(value_map.bands) if value_map else 3
        self._dtype = torch.int16 if gives_levels(value_map) else torch.uint8
        self._pixels = Outbox(in_turns)
        self._sizes: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, image: Decoded) -> None:
        """Add an image to the current batch."""
        self._pixels.append(image.tobytes())
        self._sizes.append((image.height, image.width))

    def finish(self, keys: ArrayLike, indices: Sequence[int] = (), broken: dict[str, str] | None = None) -> ImageBatch:
        """Return the batch of the images that were added, and start the next."""
        spare_row = bytes(self._channels * self._dtype.itemsize * self.side)
        self._pixels.append(spare_row)
        sizes = self._sizes
        self._sizes = []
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
