"""Readers, which do the work of a loader's workers: they read, decode and pack one batch at a time.

A reader returns a `UserError` instead of raising it, since a DataLoader would wrap its message in a traceback.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import BatchPacker, ImageBatch
from ssl_models.data.loading.broken import FATAL
from ssl_models.data.pixels.levels import Decoded, decode_as
from ssl_models.data.stores import Rows, checksum

MAX_FAILURES_IN_A_ROW = 200


class BatchReader(Dataset[ImageBatch | UserError]):
    """Maps a request for samples to a batch. A subclass changes its three steps: `read`, `add` and `finish`.

    A request is the samples' indices and their random keys, each (B,) or for pairs (B, 2). The two images of a pair lie
    side by side in the batch.

    Args:
        images: What the indices refer to.
        value_map: How stored values become channels. None reads the images as 8-bit photos.
        side: Images with a longer side are shrunk.
        replace: Whether a sample with a broken image gives way to another one. Otherwise it is left out.
        spare_pairs: (N, 2) indices of the pairs that may replace a pair, so that none ever mixes two identities.
    """

    def __init__(
        self, images: Images, value_map: ValueMap | None, side: int, replace: bool, spare_pairs: Rows | None = None
    ) -> None:
        self.images = images
        self.replace = replace
        self.spare_pairs = spare_pairs
        self.packer = BatchPacker(side, value_map, in_turns=True)

    def __getitem__(self, request: tuple[Rows, Rows]) -> ImageBatch | UserError:
        # From here on, a sample is a list of one index or of two.
        samples, keys_of_samples = (np.column_stack([column]).tolist() for column in request)
        indices = []
        keys = []
        broken: dict[str, str] = {}
        for sample, sample_keys in zip(samples, keys_of_samples, strict=True):
            images = self._read_sample(sample, broken)
            if not images and self.replace:
                sample, images = self._read_replacement(sample_keys[0], broken)
                if not images:
                    return nothing_readable(broken)
            if images:
                for image, key in zip(images, sample_keys, strict=True):
                    self.add(image, key)
                indices += sample
                keys += sample_keys
        return self.finish(keys, indices, broken)

    def read(self, index: int) -> Any:
        """Return one image in the form that `add` takes, or raise `BrokenImage`."""
        image, _ = decode_as(self.images.read(index), self.packer.value_map, self.packer.side)
        return image

    def add(self, decoded: Any, key: int) -> None:
        """Put what `read` returned into the current batch. `key` is the source of the image's random draws."""
        self.packer.add(decoded)

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> ImageBatch:
        """Return the batch of the images that were added, and start the next."""
        return self.packer.finish(keys, indices, broken)

    def _read_sample(self, sample: list[int], broken: dict[str, str]) -> list[Any]:
        """Return all of the sample's images, or none. What goes wrong is noted in `broken`."""
        images = []
        for index in sample:
            try:
                images.append(self.read(index))
            except BrokenImage as error:
                broken[self.images.name(index)] = str(error)
            except UserError as error:
                broken[FATAL] = str(error)
        return images if len(images) == len(sample) else []

    def _read_replacement(self, key: int, broken: dict[str, str]) -> tuple[list[int], list[Any]]:
        """Return the indices and images of another sample, which `key` decides. Both are empty if none can be read."""
        for attempt in range(MAX_FAILURES_IN_A_ROW):
            draw = int(hash_keys(Purpose.REPLACEMENT, key, attempt)[0])
            if self.spare_pairs is None:
                sample = [draw % len(self.images)]
            else:
                sample = self.spare_pairs[draw % len(self.spare_pairs)].tolist()
            images = self._read_sample(sample, broken)
            if images:
                return sample, images
        return [], []


class ChecksumReader(BatchReader):
    """Leaves out broken images, and gives each batch the checksums of the very bytes that were decoded for it."""

    def __init__(self, images: Images, value_map: ValueMap | None, side: int) -> None:
        super().__init__(images, value_map, side, replace=False)
        self._checksums: list[int] = []

    def read(self, index: int) -> tuple[Decoded, int]:
        content = self.images.read(index)
        image, _ = decode_as(content, self.packer.value_map, self.packer.side)
        return image, checksum_number(content)

    def add(self, decoded: tuple[Decoded, int], key: int) -> None:
        image, file_checksum = decoded
        self.packer.add(image)
        self._checksums.append(file_checksum)

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> ImageBatch:
        batch = dataclasses.replace(super().finish(keys, indices, broken), checksums=self._checksums)
        self._checksums = []
        return batch


def checksum_number(content: bytes) -> int:
    """Return a checksum of a file's bytes that fits an int64, and is not negative."""
    return int(checksum(content) or "0", 16) >> 1


def nothing_readable(broken: dict[str, str]) -> UserError:
    """Return the error for a reader that gives up."""
    if FATAL in broken:
        return UserError(broken[FATAL])
    name, reason = next(iter(broken.items()))
    return UserError(
        f"{MAX_FAILURES_IN_A_ROW} images in a row could not be read, such as {name}: {reason}. check_data lists all."
    )
