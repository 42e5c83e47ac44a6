"""Volumes that are unpacked once into the user's cache, so that a slice is read without the rest of its volume."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ssl_models.core.progress import with_progress
from ssl_models.core.storage import cache_folder, replacing, write_atomically, writing_to
from ssl_models.data.formats.slices import VolumeFacts
from ssl_models.data.images import Images
from ssl_models.data.stores import checksum
from ssl_models.data.volumes.cuts import Cut
from ssl_models.data.volumes.opened import open_volume, refusing_broken
from ssl_models.data.workers import in_threads, usable_cores

log = logging.getLogger(__name__)

_VERSION = 1
"""Raise it when the files in the cache would change."""
_MOST_THREADS = 4
"""Each holds a whole volume."""
_OWNER_ONLY = 0o700


class CachedVolume(NamedTuple):
    """A volume in the cache."""

    file: Path
    """A .npy file of (slices, rows, columns) values."""
    cut: Cut
    facts: VolumeFacts


def cached_volumes(volumes: Images) -> list[CachedVolume]:
    """Return each volume's place in the cache, and unpack those that are not there yet. Processes share that work."""
    folder = cache_folder() / f"volumes-{_VERSION}"
    with writing_to(folder):
        folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    unpacked = []

    def find_or_unpack(index: int) -> CachedVolume:
        with refusing_broken(volumes.name(index)):
            file = folder / f"{_key(volumes, index)}.npy"
            description = file.with_suffix(".json")
            with FileLock(file.with_suffix(".lock")):
                if not (file.exists() and description.exists()):
                    _unpack(volumes.read(index), file, description)
                    unpacked.append(index)
        cut, facts = json.loads(description.read_bytes())
        return CachedVolume(file, Cut(*cut), VolumeFacts(*facts))

    found = in_threads(find_or_unpack, range(len(volumes)), min(usable_cores(), _MOST_THREADS))
    cached = list(with_progress(found, len(volumes), "Volumes opened"))
    if unpacked:
        log.info(f"Unpacked {len(unpacked):,} volume(s) once, into {folder}. XDG_CACHE_HOME chooses another place.")
    return cached


def _key(volumes: Images, index: int) -> str:
    """Return a name that changes when the volume does. Only a member of an archive must be read for it."""
    path = Path(volumes.name(index))
    if not path.exists():
        return checksum(volumes.read(index))
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
        status = file.stat()
        digest.update(os.fsencode(f"{file.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0"))
    if path.is_dir():  # --exclude may have left some of its files out.
        digest.update(volumes.store.byte_sizes(volumes.rows[index : index + 1]).tobytes())
    return digest.hexdigest()[:24]


def _unpack(content: bytes, file: Path, description: Path) -> None:
    opened = open_volume(content)
    with replacing(file) as partial, partial.open("wb") as stream:
        np.save(stream, np.ascontiguousarray(opened.slices), allow_pickle=False)
    write_atomically(description, json.dumps([opened.cut, opened.facts]).encode())
