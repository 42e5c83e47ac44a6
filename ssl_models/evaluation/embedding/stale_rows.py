"""Which stored embeddings still belong to their images."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from ssl_models.core.console import with_progress
from ssl_models.core.migrations.embeddings import may_have_changed
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import is_photo
from ssl_models.data.images import Images, Rows, plain_images
from ssl_models.data.loading.readers import checksum_number
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.splits.fingerprints import migrated_fingerprint
from ssl_models.data.workers import in_threads
from ssl_models.evaluation.embedding.shards import Embedded, EmbeddingShard, read_identity, read_small
from ssl_models.weights.files import read_weights

T = TypeVar("T")

_FILES_AT_ONCE = 64
_THREADS = 8
_NO_CHECKSUM = -1
_UNREADABLE = -2
"""A checksum is never negative, so these two equal neither one nor each other."""


class StaleRows:
    """Compares the shards of a folder with the images as they are now. Only the main process uses it."""

    def __init__(self, images: Images) -> None:
        self._images = images

    @cached_property
    def _fingerprint_of_all(self) -> str:
        return migrated_fingerprint(self._images.read_as(None))

    def find(self, shard: EmbeddingShard) -> tuple[Rows, Rows]:
        """Return the indices of the images that have a row, and those of them that have changed or cannot be read."""
        stored: dict[int, int] = {}
        for file in shard.files():
            stored.update(zip(*(read_small(file, name).tolist() for name in ("indices", "checksums")), strict=True))
        indices = np.array(sorted(stored), np.int64)
        checksums = np.fromiter(self._of_each(self._checksum, indices), np.int64, len(indices))
        return indices, indices[checksums != np.array([stored[index] for index in indices.tolist()], np.int64)]

    def matches(self, file: Path, fingerprints: Mapping[str, str | None]) -> bool:
        """For a shard that has fingerprints in place of checksums."""
        if fingerprints["job"] == self._fingerprint_of_all:
            return True
        rows = self._images.rows[read_small(file, "indices").numpy()]
        return fingerprints["shard"] == migrated_fingerprint(plain_images(self._images.store, rows))

    def add_checksums(self, shard: EmbeddingShard, is_trusted: bool) -> None:
        """Write such a shard anew. A row that may not be its image's gets no checksum, and so counts as changed."""

        def checksum_if_sure(index: int) -> int:
            if is_trusted and not may_have_changed(self._images.name(index), shard.file):
                with suppress(BrokenImage):
                    content = self._images.read(index)
                    # Whatever scales a file by its own range may differ from the reading that gave its row.
                    if self._images.values or is_photo(content):
                        return checksum_number(content)
            return _NO_CHECKSUM

        stored = read_weights(shard.file)[0]
        checksums = list(self._of_each(checksum_if_sure, stored["indices"].numpy()))
        shard.replace_with(
            Embedded(stored["indices"], stored["embeddings"], torch.tensor(checksums, dtype=torch.int64))
        )

    def _checksum(self, index: int) -> int:
        with suppress(BrokenImage):
            return checksum_number(self._images.read(index))
        return _UNREADABLE

    def _of_each(self, function: Callable[[int], T], indices: Rows) -> Iterator[T]:
        """Threads hide a slow disk. They would take turns at scenes, though, and open each again for every tile."""
        threads = 0 if isinstance(self._images.store, TileStore) else _THREADS
        parts = (indices[start : start + _FILES_AT_ONCE].tolist() for start in range(0, len(indices), _FILES_AT_ONCE))
        found = chain.from_iterable(in_threads(lambda part: list(map(function, part)), parts, threads))
        return with_progress(found, len(indices), "Embedded files checked")


def fingerprints_of(shard: EmbeddingShard) -> Mapping[str, str | None] | None:
    """Return what a shard has in place of checksums, or None if it has those or does not exist."""
    return read_identity(shard.file)["fingerprints"] if shard.file.exists() else None
