"""The work of a loader's workers: read, decode, pack. A `UserError` is returned, so that it arrives as it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from ssl_models.core.distributed import process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images, Rows, checksum
from ssl_models.data.loading.batches import BatchPacker, ImageBatch
from ssl_models.data.loading.broken import FATAL
from ssl_models.data.pixels.levels import Decoded, decode_as

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream

_ATTEMPTS = 200


class BatchReader(Dataset[ImageBatch | UserError]):
    """Maps indices and keys, (B,) or for pairs (B, 2), to a batch. The two images of a pair lie side by side.

    A sample with a broken image is left out or, with `replace`, gives way to another: to any image, or to one of
    `spare_pairs`, so that no pair ever mixes two identities.
    """

    def __init__(self, images: Images, side: int, replace: bool, spare_pairs: Rows | None = None) -> None:
        self.images, self.replace, self.spare_pairs = images, replace, spare_pairs
        self.packer = BatchPacker(side, images.values, in_turns=True)

    def __getitem__(self, request: tuple[Rows, Rows]) -> ImageBatch | UserError:
        indices, keys = [], []
        broken: dict[str, str] = {}
        for sample, own_keys in zip(*(np.column_stack([part]).tolist() for part in request), strict=True):
            images = self._decode(sample, broken)
            for attempt in range(_ATTEMPTS if self.replace and not images else 0):
                sample = self._spare(int(hash_keys(Purpose.REPLACEMENT, own_keys[0], attempt)[0]))
                if images := self._decode(sample, broken):
                    break
            if images:
                for image, key in zip(images, own_keys, strict=True):
                    self.add(image, key)
                indices += sample
                keys += own_keys
            elif self.replace:
                return _nothing_readable(broken)
        return self.finish(keys, indices, broken)

    def read(self, index: int) -> Any:
        """What `add` takes."""
        return self.images.decode(index, self.packer.side)[0]

    def add(self, decoded: Any, key: int) -> None:
        self.packer.add(decoded)

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> ImageBatch:
        return self.packer.finish(keys, indices, broken)

    def _spare(self, draw: int) -> list[int]:
        pairs = self.spare_pairs
        return [draw % len(self.images)] if pairs is None else pairs[draw % len(pairs)].tolist()

    def _decode(self, sample: list[int], broken: dict[str, str]) -> list[Any]:
        """All of the sample's images, or none."""
        images = []
        for index in sample:
            try:
                images.append(self.read(index))
            except BrokenImage as error:
                broken[self.images.name(index)] = str(error)
            except UserError as error:
                broken[FATAL] = str(error)
        return images if len(images) == len(sample) else []


class ChecksumReader(BatchReader):
    """Also notes the checksum of the very bytes that it decodes."""

    def __init__(self, images: Images, side: int) -> None:
        super().__init__(images, side, replace=False)
        self._checksums: list[int] = []

    def read(self, index: int) -> tuple[Decoded, int]:
        content = self.images.read(index)
        return decode_as(content, self.images.values, self.packer.side)[0], checksum_number(content)

    def add(self, decoded: tuple[Decoded, int], key: int) -> None:
        self.packer.add(decoded[0])
        self._checksums.append(decoded[1])

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> ImageBatch:
        batch = dataclasses.replace(super().finish(keys, indices, broken), checksums=self._checksums)
        self._checksums = []
        return batch


def checksum_number(content: bytes) -> int:
    """Return a checksum that fits an int64, and is not negative."""
    return int(checksum(content) or "0", 16) >> 1


class StreamReader(IterableDataset[ImageBatch | UserError]):
    """Full batches without end. A broken image gives way to the next one."""

    def __init__(self, stream: Stream, packer: BatchPacker, batch_size: int, seed: int, first_step: int) -> None:
        self.stream, self.batch_size, self.packer = stream, batch_size, packer
        self.share = seed, first_step, process_index(), process_count()

    def __iter__(self) -> Iterator[ImageBatch | UserError]:
        worker = info.id if (info := get_worker_info()) else 0
        batches, failures = count(), 0
        broken: dict[str, str] = {}
        try:
            for name, content in self.stream.files(*self.share):
                try:
                    self.packer.add(decode_as(content, self.packer.values, self.packer.side)[0])
                    failures = 0
                except BrokenImage as error:
                    broken[name], failures = str(error), failures + 1
                    if failures == _ATTEMPTS:
                        raise _nothing_readable(broken) from None
                if len(self.packer) == self.batch_size:
                    keys = hash_keys(Purpose.VIEWS, *self.share, worker, next(batches), np.arange(self.batch_size))
                    yield self.packer.finish(keys, broken=broken)
                    broken = {}
        except UserError as error:
            yield error


def _nothing_readable(broken: dict[str, str]) -> UserError:
    if FATAL in broken:
        return UserError(broken[FATAL])
    name, reason = next(iter(broken.items()))
    return UserError(f"{_ATTEMPTS} images in a row could not be read, such as {name}: {reason}. check_data lists all.")
