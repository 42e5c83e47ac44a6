"""Fingerprints, by which a job knows that its images are still the same, wherever they are kept."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

import numpy as np

from ssl_models.core.migrations.fingerprints import earlier_fingerprint
from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.stores import Rows
from ssl_models.data.workers import in_threads

_MAX_FILES_READ = 20_000
_MAX_BYTES_READ = 2**30
_MIN_FILES_READ = 16
"""So many files are read even if they are larger than the limit on bytes."""
_FILES_PER_TASK = 64
_THREADS = 8


def fingerprint(images: Images, value_map: ValueMap | None, stored: str | None = None) -> str:
    """Return a hash of the images' order, labels, byte sizes and mapping of values, and of their bytes.

    Of more than 20,000 files or 1 GiB, the bytes of an even spread within those limits are read.

    Args:
        images: What to cover.
        value_map: The mapping by which they are decoded, which is a preprocessing's `reading`.
        stored: The fingerprint that a folder already holds. It is returned if it stands for these same images.
    """
    digest = hashlib.sha256(images.labels.tobytes() + _mapping_as_json(value_map).encode())
    files = images
    if isinstance(images.store, TileStore):
        digest.update(np.append(images.rows, images.store.size).tobytes())
        files = images.store.scenes
    sizes = files.store.byte_sizes(files.rows)
    digest.update(sizes.tobytes())
    for checksum in checksums(files, _files_to_read(sizes)):
        digest.update(checksum.encode() + b"\0")
    current = digest.hexdigest()
    if stored not in (None, current) and stored == migrated_fingerprint(images, value_map):
        return stored
    return current


def migrated_fingerprint(images: Images, value_map: ValueMap | None) -> str:
    """Return the fingerprint of the earlier kind, which a stored folder may have for these images."""

    def read(index: int) -> bytes | None:
        try:
            return images.read(index)
        except BrokenImage:
            return None

    mapping = asdict(value_map) if value_map else None
    return earlier_fingerprint(images.labels, images.store.byte_sizes(images.rows), mapping, read)


def checksums(images: Images, indices: Rows) -> Iterator[str]:
    """Yield the checksum of each of these images, or "" for one that cannot be read. Threads hide a slow disk."""

    def checksums_of(chunk: Rows) -> list[str]:
        return [images.checksum(index) for index in chunk.tolist()]

    chunks = (indices[start : start + _FILES_PER_TASK] for start in range(0, len(indices), _FILES_PER_TASK))
    return chain.from_iterable(in_threads(checksums_of, chunks, _THREADS))


def _mapping_as_json(value_map: ValueMap | None) -> str:
    """Return the mapping without the name of its example file, which changes when the data move."""
    return json.dumps(value_map.to_json() if value_map else {}, sort_keys=True)


def _files_to_read(sizes: Rows) -> Rows:
    """Return the indices of evenly spread files, as many as the limits allow for files of these sizes."""
    total_bytes = max(int(sizes.sum()), 1)
    affordable = max(_MIN_FILES_READ, len(sizes) * _MAX_BYTES_READ // total_bytes)
    count = min(len(sizes), _MAX_FILES_READ, affordable)
    return np.linspace(0, len(sizes) - 1, count).round().astype(int)
