"""Data sets that are read in order, without a copy on disk. Imported only when one is opened."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets.distributed import split_dataset_by_node

from ssl_models.config.data import DataConfig
from ssl_models.data.decode import BrokenImage
from ssl_models.data.images import Images, MemoryStore
from ssl_models.data.randomness import Purpose, hash_keys
from ssl_models.data.tables import Columns, cell_bytes, opening
from ssl_models.errors import UserError

SHUFFLE_BUFFER = 2000


class Stream:
    def __init__(self, table: Any, config: DataConfig, location: str, root: Path) -> None:
        if table.features is None:
            raise UserError(
                f"{location} does not declare its columns, so it cannot be streamed. Leave out --streaming."
            )
        self._columns = Columns.find(table.features, config, location)
        self._table, self._location, self._root = self._columns.undecoded(table), location, root
        self._held_out: set[bytes] = set()

    def sample(self, size: int) -> Images:
        """The first images of a fixed shuffle, in memory."""
        with opening(self._location):
            rows = list(islice(self._table.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER), size))
        if not rows:
            raise UserError(f"{self._location} has no rows.")
        files = [self._file(row) for row in rows]
        store = MemoryStore((name for name, _ in files), lambda row: files[row][1])
        labels = [self._columns.class_name(row.get(self._columns.label)) for row in rows]
        return Images.with_class_names(store, np.arange(len(rows)), labels, set(self._columns.class_names))

    def hold_out(self, images: Images) -> None:
        """Keep these out of `files`."""
        self._held_out = {_digest(images.read(index)) for index in range(len(images))}

    def shards_per_process(self, processes: int) -> int:
        """With fewer shards than processes, each process reads them all and keeps its share of the rows."""
        return int(self._table.num_shards // processes or self._table.num_shards)

    def files(self, seed: int, first_step: int, rank: int, processes: int) -> Iterator[tuple[str, bytes]]:
        """One pass after another, each shuffled anew. It ends only if this process or worker has no share."""
        for turn in count():
            files = self.one_pass(int(hash_keys(Purpose.ORDER, seed, first_step, turn)[0]), rank, processes)
            if (first := next(files, None)) is None:
                return
            yield first
            yield from files

    def one_pass(self, order: int, rank: int, processes: int) -> Iterator[tuple[str, bytes]]:
        """Names and contents of this process's share. Inside a loader's worker, `datasets` divides that again."""
        shuffled = self._table.shuffle(seed=order, buffer_size=SHUFFLE_BUFFER)
        strategy = "shards" if shuffled.num_shards >= processes else "examples"
        with opening(self._location, "Run the same command again to continue from the last checkpoint."):
            for name, content in map(self._file, split_dataset_by_node(shuffled, rank, processes, strategy=strategy)):
                if not self._held_out or _digest(content) not in self._held_out:
                    yield name, content

    def _file(self, row: dict[str, Any]) -> tuple[str, bytes]:
        cell, content = None, b""
        with suppress(BrokenImage):
            content = cell_bytes(cell := self._columns.cell(row), self._root)
        path = cell.get("path") if isinstance(cell, dict) else cell if isinstance(cell, str) else None
        return f"{self._location}, {path or f'the image with CRC-32 {zlib.crc32(content):08x}'}", content


def _digest(content: bytes) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).digest()
