"""A folder of embeddings: shards of rows, each beside a file with the names of its images, and an index.

Shard n holds the readable images among the n-th `shard_size` of the data, each with the checksum of its bytes. The
index is written last and removed before any shard changes, so a folder that has one is finished.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.distributed import on_main, process_index
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.signals import on_stop_signal
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.stores import Rows
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.embedding.same_job import another_job_error, check_same_job
from ssl_models.evaluation.embedding.shards import (
    FORMAT_VERSION,
    INDEX_FILE,
    EmbeddedRows,
    EmbeddingShard,
    UnsavedRows,
    read_identity,
    read_tensor,
    shard_files,
)
from ssl_models.evaluation.embedding.stale_rows import StaleRows
from ssl_models.weights.files import read_weights

log = logging.getLogger(__name__)


class _ShardPlan(TypedDict):
    """What a shard holds and needs. It is JSON, because the main process sends it to the others."""

    stored_count: int
    stale: list[int]
    """The images that have a row, but have changed or cannot be read."""
    missing: list[int]
    """The images that have no row."""
    doubtful_count: int
    """How many rows may be those of other images with the same names."""


class EmbeddingFolder:
    """The folder into which one job writes its embeddings.

    Args:
        path: Where it is.
        images: All images of the job.
        value_map: The mapping by which they are decoded.
        shard_size: Images in one shard.
        identity: The digests of the "network" and of the images' "names", and the choices that a later job inherits.
    """

    def __init__(
        self, path: Path, images: Images, value_map: ValueMap | None, shard_size: int, identity: Mapping[str, Any]
    ) -> None:
        self.path = path
        self._images = images
        self._stale_rows = StaleRows(images, value_map)
        shard_indices = np.split(np.arange(len(images)), range(shard_size, len(images), shard_size))
        self._shards = [
            EmbeddingShard(path / f"embeddings-{number:05}.safetensors", indices, identity, shard_size)
            for number, indices in enumerate(shard_indices)
        ]

    def write(self, embedder: Embedder, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Embed the images that have no row or have changed, and return the index, which also holds `settings`.

        All processes must call this.
        """
        plans = self._plan(embedder)
        for shard, plan in zip(self._shards, plans, strict=True):
            stale = np.array(plan["stale"], np.int64)
            to_embed = np.union1d(stale, np.array(plan["missing"], np.int64))
            embedded = self._embed(embedder, shard, to_embed) if len(to_embed) else to_embed
            on_main(partial(self._finish_shard, shard, unreadable=np.setdiff1d(stale, embedded)))
        return on_main(lambda: self._write_index(settings))

    def read(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the images' (N,) indices and their (N, D) embeddings, a shard at a time."""
        for shard in self._shards:
            tensors = read_weights(shard.file)[0]
            if len(tensors["indices"]):
                yield tensors["indices"], tensors["embeddings"]

    def _plan(self, embedder: Embedder) -> list[_ShardPlan]:
        """Return what each shard needs, and refuse a folder that holds another job's embeddings."""
        has_moved = on_main(
            lambda: check_same_job(self.path, self._shards, self._images, self._stale_rows, embedder.network.digest)
        )
        plans = [on_main(partial(self._plan_shard, shard, has_moved)) for shard in self._shards]
        stored_count = sum(plan["stored_count"] for plan in plans)
        stale_count = sum(len(plan["stale"]) for plan in plans)
        doubtful_count = sum(plan["doubtful_count"] for plan in plans)
        # Another data set may have the same names. Its embeddings must not replace these.
        if has_moved and doubtful_count > stored_count / 2:
            raise another_job_error(self.path)
        if stored_count:
            log.info(
                f"{self.path} already holds {stored_count - stale_count:,} of the {len(self._images):,} embeddings, "
                f"and {stale_count:,} of files that have changed since."
            )
        return plans

    def _plan_shard(self, shard: EmbeddingShard, has_moved: bool) -> _ShardPlan:
        """Compare a shard with its images. One that has fingerprints gets checksums in their place first."""
        fingerprints = shard.fingerprints()
        if fingerprints:
            is_trusted = self._stale_rows.matches_fingerprints(shard.file, fingerprints)
            self._stale_rows.add_checksums(shard, is_trusted)
        stored, stale = self._stale_rows.find(shard)
        # After a move, `check_same_job` has made sure that the fingerprints are those of these images.
        has_the_same_images = has_moved and fingerprints is not None
        return {
            "stored_count": len(stored),
            "stale": stale.tolist(),
            "missing": np.setdiff1d(shard.indices, stored).tolist(),
            "doubtful_count": 0 if has_the_same_images else len(stale),
        }

    def _embed(self, embedder: Embedder, shard: EmbeddingShard, indices: Rows) -> Rows:
        """Add the rows of these images to a shard, and return those that could be read. No finished batch is lost."""
        unsaved = UnsavedRows(shard)
        embedded: list[int] = []
        # A batch may take longer than a launcher waits after a signal, and Python answers none during one operation.
        saving_on_signal = on_stop_signal(unsaved.save_on_signal) if process_index() == 0 else nullcontext()
        with saving_on_signal:
            try:
                for batch in embedder.stream_with_checksums(self._images, indices):
                    rows = EmbeddedRows(*batch)
                    on_main(partial(unsaved.add, rows))
                    embedded += rows.indices.tolist()
                on_main(unsaved.save)
            finally:
                unsaved.save()
        return np.array(embedded, np.int64)

    def _finish_shard(self, shard: EmbeddingShard, unreadable: Rows) -> None:
        """Make one file of a shard and its pieces, without the rows of images that can no longer be read."""
        if len(unreadable) or shard.files() != [shard.file]:
            rows = shard.read()
            is_readable = ~torch.isin(rows.indices, torch.from_numpy(unreadable))
            shard.replace_with(rows.take(is_readable))
        self._write_names(shard)

    def _write_names(self, shard: EmbeddingShard) -> dict[str, list[str]]:
        """Write and return the present "names" of a shard's rows, and those of its "unreadable" images."""
        embedded = read_tensor(shard.file, "indices").numpy()
        unreadable = np.setdiff1d(shard.indices, embedded)
        listing = {
            "names": [self._images.name(index) for index in embedded.tolist()],
            "unreadable": [self._images.name(index) for index in unreadable.tolist()],
        }
        content = json.dumps(listing, indent=0).encode()
        if not shard.names_file.is_file() or shard.names_file.read_bytes() != content:
            write_atomically(shard.names_file, content)
        return listing

    def _write_index(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        shard_entries = []
        unreadable = []
        for shard in self._shards:
            listing = self._write_names(shard)
            unreadable += listing["unreadable"]
            if listing["names"]:
                entry = {"embeddings": shard.file.name, "names": shard.names_file.name, "images": len(listing["names"])}
                shard_entries.append(entry)
        if not shard_entries:
            raise UserError(f"None of the {len(self._images)} images can be read. check_data says why.")
        index = {
            "format_version": FORMAT_VERSION,
            **settings,
            "images": len(self._images) - len(unreadable),
            "shards": shard_entries,
            "unreadable": unreadable,
        }
        write_atomically(self.path / INDEX_FILE, json.dumps(index, indent=2).encode())
        return index


def stored_job(folder: Path) -> dict[str, Any] | None:
    """Return the identity of the job whose embeddings the folder holds, or None if it holds none."""
    files = shard_files(folder)
    return read_identity(files[0]) if files else None


def read_embeddings(folder: Path) -> tuple[list[str], Tensor]:
    """Return the names of a finished folder's images, and their (N, D) embeddings in the same order."""
    index = json.loads((folder / INDEX_FILE).read_bytes())
    check_format_version(index["format_version"], FORMAT_VERSION, folder / INDEX_FILE)
    names = []
    embeddings = []
    for shard in index["shards"]:
        names += json.loads((folder / shard["names"]).read_bytes())["names"]
        tensors = read_weights(folder / shard["embeddings"])[0]
        embeddings.append(tensors["embeddings"])
    return names, torch.cat(embeddings)
