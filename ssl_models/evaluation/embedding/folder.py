"""A folder of embeddings: shards of rows, each beside the names of its images, and an index."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.distributed import on_main, process_index
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.signals import on_stop_signal
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images, Rows
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.embedding.shards import (
    FORMAT_VERSION,
    INDEX_FILE,
    Embedded,
    EmbeddingShard,
    UnsavedRows,
    read_identity,
    read_small,
)
from ssl_models.evaluation.embedding.stale_rows import StaleRows, fingerprints_of
from ssl_models.weights.files import read_weights

log = logging.getLogger(__name__)

_FILES = "embeddings-*.safetensors"


class EmbeddingFolder:
    """EmbeddingShard n holds the readable ones among `shard_size` images, each with the checksum of its bytes.

    `identity` holds the digests of the "network" and of the images' "names", and what a later job inherits. All
    processes call `write`.
    """

    def __init__(self, folder: Path, images: Images, shard_size: int, identity: Mapping[str, Any]) -> None:
        self.folder = folder
        self._images = images
        self._identity = identity
        self._shard_size = shard_size
        self._stale_rows = StaleRows(images)
        parts = np.split(np.arange(len(images)), range(shard_size, len(images), shard_size))
        self._shards = [
            (EmbeddingShard(folder / f"embeddings-{number:05}.safetensors", identity, shard_size), part)
            for number, part in enumerate(parts)
        ]

    def write(self, embedder: Embedder, about: Mapping[str, Any]) -> dict[str, Any]:
        """Embed the images that have no row or have changed, and return the index."""
        has_moved = on_main(partial(self._check_job, embedder.network.digest))
        plans = [on_main(partial(self._plan, shard, part, has_moved)) for shard, part in self._shards]
        stored = sum(plan["stored"] for plan in plans)
        changed = sum(len(plan["stale"]) for plan in plans)
        # Another data set may have the same names. Its embeddings must not replace these.
        if has_moved and 2 * sum(plan["other"] for plan in plans) > stored:
            raise self._of_another_job()
        if stored:
            log.info(
                f"{self.folder} already holds {stored - changed:,} of the {len(self._images):,} embeddings, and "
                f"{changed:,} of files that have changed since."
            )
        for (shard, part), plan in zip(self._shards, plans, strict=True):
            stale = np.array(plan["stale"], np.int64)
            wanted = np.union1d(stale, np.array(plan["missing"], np.int64))
            embedded = self._embed(embedder, shard, wanted) if len(wanted) else wanted
            on_main(partial(self._finish, shard, part, np.setdiff1d(stale, embedded)))
        return on_main(lambda: self._write_index(about))

    def read(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The images' indices and their embeddings, a shard at a time."""
        for shard, _ in self._shards:
            tensors = read_weights(shard.file)[0]
            if len(tensors["indices"]):
                yield tensors["indices"], tensors["embeddings"]

    def _of_another_job(self) -> UserError:
        return UserError(
            f"{self.folder} holds embeddings of other images, weights or settings. Give another --output-dir."
        )

    def _check_job(self, digest: Callable[[str], str]) -> bool:
        """Refuse the files of another job, and return whether the images have moved. `digest` is the network's."""
        is_this_network = cache(lambda stored: digest(stored) == stored)
        identities = {file: read_identity(file) for file in sorted(self.folder.glob(_FILES))}
        has_moved = False
        for shard, part in self._shards:
            for file in shard.files():
                identity = identities.pop(file)
                if identity["shard_size"] != self._shard_size or not is_this_network(identity["network"]):
                    raise self._of_another_job()
                if identity["names"] != self._identity["names"]:
                    has_moved |= self._has_moved(shard, part, file)
        if identities:
            raise self._of_another_job()
        if has_moved and not all(self._has_matching_fingerprints(shard) for shard, _ in self._shards):
            raise self._of_another_job()
        return has_moved

    def _has_matching_fingerprints(self, shard: EmbeddingShard) -> bool:
        """A shard with checksums has none, and is compared row by row later."""
        fingerprints = fingerprints_of(shard)
        return fingerprints is None or self._stale_rows.matches(shard.file, fingerprints)

    def _has_moved(self, shard: EmbeddingShard, part: Rows, file: Path) -> bool:
        """For a shard's `file` that was written when the images had other names. Refuses other images."""
        if not np.isin(read_small(file, "indices").numpy(), part).all():
            raise self._of_another_job()
        if not shard.names_file.is_file():
            return True
        listed = json.loads(shard.names_file.read_bytes())
        before = listed["names"] + listed["unreadable"]
        now = self._names(part)
        if _relative(before) != _relative(now):
            raise self._of_another_job()
        return sorted(before) != sorted(now)

    def _plan(self, shard: EmbeddingShard, part: Rows, has_moved: bool) -> dict[str, Any]:
        """Return how many rows a shard has "stored", which are "stale", and which are "missing".

        "other" counts the rows that may be those of other images.
        """
        fingerprints = fingerprints_of(shard)
        is_known_as_the_same = has_moved and fingerprints is not None
        if fingerprints:
            self._stale_rows.add_checksums(shard, self._stale_rows.matches(shard.file, fingerprints))
        stored, stale = self._stale_rows.find(shard)
        return {
            "stored": len(stored),
            "stale": stale.tolist(),
            "missing": np.setdiff1d(part, stored).tolist(),
            "other": 0 if is_known_as_the_same else len(stale),
        }

    def _embed(self, embedder: Embedder, shard: EmbeddingShard, wanted: Rows) -> Rows:
        """Add the rows of these images to a shard, and return those that could be read. No finished batch is lost."""
        unsaved = UnsavedRows(shard)
        embedded: list[int] = []
        # A batch may take longer than a launcher waits after a signal, and Python answers none during one operation.
        with on_stop_signal(unsaved.save_on_signal) if process_index() == 0 else nullcontext():
            try:
                for batch in embedder.stream_with_checksums(self._images, wanted):
                    on_main(partial(unsaved.add, Embedded(*batch)))
                    embedded += batch[0].tolist()
                on_main(unsaved.save)
            finally:
                unsaved.save()
        return np.array(embedded, np.int64)

    def _finish(self, shard: EmbeddingShard, part: Rows, unreadable: Rows) -> None:
        """Make one file of a shard and its pieces, without the rows of images that can no longer be read."""
        if len(unreadable) or shard.files() != [shard.file]:
            rows = shard.read()
            shard.replace_with(rows.take(~torch.isin(rows.indices, torch.from_numpy(unreadable))))
        self._write_names(shard, part)

    def _names(self, indices: Rows) -> list[str]:
        return [self._images.name(index) for index in indices.tolist()]

    def _write_names(self, shard: EmbeddingShard, part: Rows) -> dict[str, list[str]]:
        """As the images are named now."""
        indices = read_small(shard.file, "indices").numpy()
        listed = {"names": self._names(indices), "unreadable": self._names(np.setdiff1d(part, indices))}
        content = json.dumps(listed, indent=0).encode()
        if not shard.names_file.is_file() or shard.names_file.read_bytes() != content:
            write_atomically(shard.names_file, content)
        return listed

    def _write_index(self, about: Mapping[str, Any]) -> dict[str, Any]:
        shards, unreadable = [], []
        for shard, part in self._shards:
            listed = self._write_names(shard, part)
            unreadable += listed["unreadable"]
            if listed["names"]:
                files = {"embeddings": shard.file.name, "names": shard.names_file.name}
                shards.append({**files, "images": len(listed["names"])})
        if not shards:
            raise UserError(f"None of the {len(self._images)} images can be read. check_data says why.")
        images = len(self._images) - len(unreadable)
        index = {
            "format_version": FORMAT_VERSION,
            **about,
            "images": images,
            "shards": shards,
            "unreadable": unreadable,
        }
        write_atomically(self.folder / INDEX_FILE, json.dumps(index, indent=2).encode())
        return index


def stored_job(folder: Path) -> dict[str, Any] | None:
    """Return the identity of the job whose embeddings the folder holds, if it holds any."""
    first = min(folder.glob(_FILES), default=None)
    return None if first is None else read_identity(first)


def _relative(names: Sequence[str]) -> list[str]:
    """Sorted, and without the folder, archive or table that all share."""
    place = re.match(r".*(/|:|, row )|", os.path.commonprefix(names))  # noqa: RUF071
    return sorted(name[place.end() if place else 0 :] for name in names)


def read_embeddings(folder: Path) -> tuple[list[str], Tensor]:
    """The names and rows of a finished folder."""
    index = json.loads((folder / INDEX_FILE).read_bytes())
    check_format_version(index["format_version"], FORMAT_VERSION, folder / INDEX_FILE)
    shards = index["shards"]
    names = [name for shard in shards for name in json.loads((folder / shard["names"]).read_bytes())["names"]]
    return names, torch.cat([read_weights(folder / shard["embeddings"])[0]["embeddings"] for shard in shards])
