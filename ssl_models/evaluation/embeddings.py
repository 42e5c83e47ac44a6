"""A folder of embeddings: shards of rows, each beside the names of its images, and an index."""

import json
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.data.images import Images, Rows
from ssl_models.distributed import on_main, process_index
from ssl_models.errors import UserError, check_format_version
from ssl_models.evaluation.embedder import Embedder, fill
from ssl_models.storage import write_atomically
from ssl_models.weights.files import read_metadata, read_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX_FILE = "index.json"


class EmbeddingFolder:
    """Shard n holds the readable ones among `shard_size` images, so a stopped job continues at the first it lacks.

    `identity` is whatever decides the embeddings. All processes call `write`.
    """

    def __init__(self, folder: Path, images: Images, shard_size: int, identity: Mapping[str, Any]) -> None:
        self.folder, self._images = folder, images
        self._parts = np.split(np.arange(len(images)), range(shard_size, len(images), shard_size))
        self._shards = [folder / f"embeddings-{number:05}.safetensors" for number in range(len(self._parts))]
        self._metadata = {"format_version": str(FORMAT_VERSION), "identity": json.dumps([identity, shard_size])}

    def write(self, embedder: Embedder, about: Mapping[str, Any]) -> dict[str, Any]:
        """Embed what is missing, and return the index."""
        done = on_main(self._finished_shards)
        if done:
            log.info(f"{len(done):,} of {len(self._shards):,} shard(s) in {self.folder} are already finished.")
        for shard, part in zip(self._shards, self._parts, strict=True):
            if shard.name not in done:
                found = fill(embedder.stream(self._images, part=part), len(part), keep=process_index() == 0)
                on_main(partial(self._write_shard, shard, part, *found))
        return on_main(lambda: self._write_index(about))

    def read(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The images' indices and their embeddings, a shard at a time."""
        for shard in self._shards:
            tensors = read_weights(shard)[0]
            if len(tensors["indices"]):
                yield tensors["indices"], tensors["embeddings"]

    def _finished_shards(self) -> list[str]:
        found = sorted(self.folder.glob("embeddings-*.safetensors"))
        for shard in found:
            metadata = read_metadata(shard)
            check_format_version(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION, shard)
            if metadata.get("identity") != self._metadata["identity"]:
                raise UserError(
                    f"{self.folder} holds embeddings of other images, weights or settings. Give another --output-dir."
                )
        if not found and (self.folder / INDEX_FILE).exists():
            raise UserError(
                f"{self.folder} holds an {INDEX_FILE} that would be overwritten. Give another --output-dir."
            )
        return [shard.name for shard in found if shard.with_suffix(".json").is_file()]

    def _write_shard(self, shard: Path, part: Rows, indices: Tensor, embeddings: Tensor) -> None:
        names = {
            "names": [self._images.name(index) for index in indices.tolist()],
            "unreadable": [self._images.name(index) for index in np.setdiff1d(part, indices.numpy())],
        }
        write_atomically(shard, safetensors.torch.save({"embeddings": embeddings, "indices": indices}, self._metadata))
        write_atomically(shard.with_suffix(".json"), json.dumps(names, indent=0).encode())

    def _write_index(self, about: Mapping[str, Any]) -> dict[str, Any]:
        shards, unreadable = [], []
        for shard in self._shards:
            listed = json.loads(shard.with_suffix(".json").read_bytes())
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


def read_embeddings(folder: Path) -> tuple[list[str], Tensor]:
    """The names and rows of a finished folder."""
    shards = json.loads((folder / INDEX_FILE).read_bytes())["shards"]
    names = [name for shard in shards for name in json.loads((folder / shard["names"]).read_bytes())["names"]]
    return names, torch.cat([read_weights(folder / shard["embeddings"])[0]["embeddings"] for shard in shards])
