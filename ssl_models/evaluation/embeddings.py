"""A folder of embeddings: shards of rows, each beside the names of its images, and an index."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.data.fingerprints import fingerprint
from ssl_models.data.images import Images, Rows, plain_images
from ssl_models.distributed import on_main, process_index
from ssl_models.errors import UserError, check_format_version
from ssl_models.evaluation.embedder import Embedder, fill
from ssl_models.outputs import path_in_utf8
from ssl_models.signals import stop_request
from ssl_models.storage import write_atomically, writing_to
from ssl_models.weights.files import read_metadata, read_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX_FILE = "index.json"


class EmbeddingFolder:
    """Shard n holds the readable ones among `shard_size` images, so a stopped job continues at the first it lacks.

    `identity` holds digests of the "network", the "data" and its "names". All processes call `write`.
    """

    def __init__(self, folder: Path, images: Images, shard_size: int, identity: Mapping[str, Any]) -> None:
        self.folder, self._images, self._identity, self._shard_size = folder, images, identity, shard_size
        self._parts = np.split(np.arange(len(images)), range(shard_size, len(images), shard_size))
        self._shards = [folder / f"embeddings-{number:05}.safetensors" for number in range(len(self._parts))]
        self._metadata = {"format_version": str(FORMAT_VERSION), "identity": json.dumps([identity, shard_size])}

    def write(self, embedder: Embedder, about: Mapping[str, Any]) -> dict[str, Any]:
        """Embed what is missing, also the files that could not be read earlier, and return the index."""
        if (unread := on_main(self._finished_shards)) is None:
            raise UserError(
                f"{self.folder} holds embeddings of other images, weights or settings. Give another --output-dir."
            )
        if unread:
            log.info(f"{len(unread):,} of {len(self._shards):,} shard(s) in {self.folder} are already finished.")
        for shard, whole in zip(self._shards, self._parts, strict=True):
            if len(part := np.array(unread.get(shard.name, whole), np.int64)):
                found = fill(embedder.stream(self._images, part=part), len(part), keep=process_index() == 0)
                on_main(partial(self._write_shard, shard, whole, *found, adds=shard.name in unread))
        return on_main(lambda: self._write_index(about))

    def read(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The images' indices and their embeddings, a shard at a time."""
        for shard in self._shards:
            tensors = read_weights(shard)[0]
            if len(tensors["indices"]):
                yield tensors["indices"], tensors["embeddings"]

    def _finished_shards(self) -> dict[str, list[int]] | None:
        """For each, the images that it lacks. None if they belong to another job."""
        parts, unread = dict(zip(self._shards, self._parts, strict=True)), {}
        for shard in sorted(self.folder.glob("embeddings-*.safetensors")):
            metadata = read_metadata(shard)
            check_format_version(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION, shard)
            if shard not in parts or not self._is_ours(shard, parts[shard], metadata):
                return None
            if shard.with_suffix(".json").is_file():
                unread[shard.name] = np.setdiff1d(parts[shard], _indices(shard)).tolist()
        return unread

    def _is_ours(self, shard: Path, part: Rows, metadata: Mapping[str, str]) -> bool:
        """The data may have moved, and files that could not be read may have changed."""
        if metadata.get("identity") == self._metadata["identity"]:
            return True
        with suppress(KeyError, ValueError, IndexError):
            identity, shard_size = json.loads(metadata["identity"])
            if (identity["network"], shard_size) != (self._identity["network"], self._shard_size):
                return False
            if (file := shard.with_suffix(".json")).is_file():
                listed = json.loads(file.read_bytes())
                if _relative(listed["names"] + listed["unreadable"]) != _relative(self._names(part)):
                    return False
            return identity["data"] == self._identity["data"] or metadata["content"] == self._content(
                _indices(shard), metadata["content"]
            )
        return False

    def _names(self, indices: Rows) -> list[str]:
        return [self._images.name(index) for index in indices.tolist()]

    def _content(self, indices: Rows, stored: str | None = None) -> str:
        return fingerprint(plain_images(self._images.store, self._images.rows[indices]), stored)

    def _write_shard(self, shard: Path, part: Rows, indices: Tensor, embeddings: Tensor, adds: bool) -> None:
        if adds and not len(indices):
            return
        if adds and len((earlier := read_weights(shard)[0])["indices"]):
            indices, order = torch.cat([earlier["indices"], indices]).sort()
            embeddings = torch.cat([earlier["embeddings"], embeddings])[order]
        with writing_to(self.folder):
            (self.folder / INDEX_FILE).unlink(missing_ok=True)
        metadata = {**self._metadata, "content": self._content(indices.numpy())}
        write_atomically(shard, safetensors.torch.save({"embeddings": embeddings, "indices": indices}, metadata))
        self._write_names(shard, part)
        stop_request.has_progress = True

    def _write_names(self, shard: Path, part: Rows) -> dict[str, list[str]]:
        """As the images are named now."""
        indices, file = _indices(shard), shard.with_suffix(".json")
        listed = {"names": self._names(indices), "unreadable": self._names(np.setdiff1d(part, indices))}
        content = json.dumps(listed, indent=0).encode()
        if not file.is_file() or file.read_bytes() != content:
            write_atomically(file, content)
        return listed

    def _write_index(self, about: Mapping[str, Any]) -> dict[str, Any]:
        shards, unreadable = [], []
        for shard, part in zip(self._shards, self._parts, strict=True):
            listed = self._write_names(shard, part)
            unreadable += listed["unreadable"]
            if listed["names"]:
                shards.append(
                    {"embeddings": shard.name, "names": shard.with_suffix(".json").name, "images": len(listed["names"])}
                )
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


def stored_network(folder: Path) -> str | None:
    """Return the digest of the network whose embeddings the folder holds, if it holds any."""
    for shard in sorted(folder.glob("embeddings-*.safetensors")):
        with suppress(KeyError, ValueError, IndexError):
            return json.loads(read_metadata(shard)["identity"])[0]["network"]
    return None


def _indices(shard: Path) -> Rows:
    with path_in_utf8(shard) as path, safetensors.safe_open(path, "np") as stored:
        return stored.get_tensor("indices")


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
