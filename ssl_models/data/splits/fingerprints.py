"""Fingerprints, by which a job knows that its images are still the same, wherever they are kept."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain

import numpy as np

from ssl_models.core.migrations.fingerprints import earlier_fingerprint
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images, Rows
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.workers import in_threads

_MOST_FILES = 20_000
_MOST_BYTES = 1 << 30
_FEWEST_FILES = 16
_FILES_AT_ONCE = 64
_THREADS = 8


def fingerprint(images: Images, stored: str | None = None) -> str:
    """Cover the images' order, labels, byte sizes and mapping of values, and their bytes.

    Of more than 20,000 files or 1 GiB, the bytes of an even spread within those limits are read. `stored` is the
    fingerprint that a folder already holds. It is returned if it stands for these same images.
    """
    values = (
        {name: value for name, value in asdict(images.values).items() if name != "example"} if images.values else {}
    )
    digest = hashlib.sha256(images.labels.tobytes() + json.dumps(values, sort_keys=True).encode())
    files = images
    if isinstance(images.store, TileStore):
        digest.update(np.append(images.rows, images.store.size).tobytes())
        files = images.store.scenes
    sizes = files.store.byte_sizes(files.rows)
    digest.update(sizes.tobytes())
    affordable = max(_FEWEST_FILES, len(files) * _MOST_BYTES // max(int(sizes.sum()), 1))
    indices = np.linspace(0, len(files) - 1, min(len(files), _MOST_FILES, affordable)).round().astype(int)
    for checksum in checksums(files, indices):
        digest.update(checksum.encode() + b"\0")
    current = digest.hexdigest()
    if stored not in (None, current) and stored == migrated_fingerprint(images):
        return stored
    return current


def checksums(images: Images, indices: Rows) -> Iterator[str]:
    """Yield the checksum of each of these images, or "" for one that cannot be read. Threads hide a slow disk."""

    def of_part(part: Rows) -> list[str]:
        return [images.checksum(index) for index in part.tolist()]

    parts = (indices[start : start + _FILES_AT_ONCE] for start in range(0, len(indices), _FILES_AT_ONCE))
    return chain.from_iterable(in_threads(of_part, parts, _THREADS))


def migrated_fingerprint(images: Images) -> str:
    """Return the other fingerprint that a stored folder may have for these images."""

    def read(index: int) -> bytes | None:
        with suppress(BrokenImage):
            return images.read(index)
        return None

    values = asdict(images.values) if images.values else None
    return earlier_fingerprint(images.labels, images.store.byte_sizes(images.rows), values, read)
