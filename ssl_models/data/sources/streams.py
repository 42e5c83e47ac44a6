"""Data sets that are read in order, without a copy on disk. Imported only when one is opened."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets.distributed import split_dataset_by_node

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import ALONE, Images, MemoryStore
from ssl_models.data.index import Index, texts
from ssl_models.data.sources.locating import TableSplits
from ssl_models.data.sources.shaping import Exclusion
from ssl_models.data.sources.split_names import is_training_name
from ssl_models.data.sources.tables import Columns, cell_bytes, cell_text, opening

SHUFFLE_BUFFER = 2000


def stream_splits(found: TableSplits, config: DataConfig, exclusion: Exclusion) -> dict[str, Callable[[], "Stream"]]:
    """A column of splits is not scanned ahead, so it gives the training rows and any split that a flag names."""
    if config.name_pattern is not None or exclusion.unmatched:
        raise UserError("With --streaming, --name-pattern has no effect, and --exclude must match whole shards.")

    def open_split(name: str, is_wanted: Callable[[str], bool] | None = None) -> Stream:
        return Stream(found.splits[name](), config, found.title(name), found.root, is_wanted)

    if len(found.splits) > 1 or not open_split(name := min(found.splits)).has_split_column:
        return {name: partial(open_split, name) for name in found.splits}
    splits = {name: partial(open_split, name, is_training_name)}
    for wanted in filter(None, (config.split, config.eval_split)):
        splits[wanted] = partial(open_split, name, partial(_is_named, wanted))
    return dict(splits)


def _is_named(wanted: str, split: str) -> bool:
    return split.lower() == wanted.lower()


class Stream:
    """With `is_wanted`, only the rows for whose split that is true."""

    def __init__(
        self, table: Any, config: DataConfig, location: str, root: Path, is_wanted: Callable[[str], bool] | None = None
    ) -> None:
        if table.features is None:
            raise UserError(
                f"{location} does not declare its columns, so it cannot be streamed. Leave out --streaming."
            )
        self._columns = Columns.find(table.features, config, location)
        self._table, self._location, self._root = self._columns.undecoded(table), location, root
        self._is_wanted = is_wanted
        self._held_out: set[bytes] = set()
        self._held_out_groups: set[str] = set()

    @property
    def has_split_column(self) -> bool:
        return self._columns.split is not None

    def _text(self, row: dict[str, Any], column: str | None) -> str:
        return "" if column is None else cell_text(row[column], self._table.features[column])

    def _wanted_rows(self, rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for row in rows:
            if self._is_wanted is None or self._is_wanted(self._text(row, self._columns.split)):
                yield row

    def sample(self, size: int) -> Images:
        """The first images of a fixed shuffle, in memory."""
        with opening(self._location):
            rows = list(islice(self._wanted_rows(self._table.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)), size))
        if not rows:
            lacking = "rows" if self._is_wanted is None else "rows of that split. Name one with --split"
            raise UserError(f"{self._location} has no {lacking}.")
        files = [self._file(row) for row in rows]
        index = Index(
            location=self._location,
            store=MemoryStore((name for name, _ in files), lambda row: files[row][1]),
            rows=np.arange(len(rows)),
            paths=texts(name for name, _ in files),
            labels=texts(self._columns.class_name(row.get(self._columns.label or "")) or "" for row in rows),
            groups=None if self._columns.group is None else texts(self._text(row, self._columns.group) for row in rows),
            declared_classes=set(self._columns.class_names),
        )
        return index.images()

    def hold_out(self, images: Images) -> None:
        """Keep these out of `files`, with all others of their groups."""
        self._held_out = {_digest(images.read(index)) for index in range(len(images))}
        if images.groups is not None:
            self._held_out_groups = {images.groups.names[code] for code in images.groups.codes if code != ALONE}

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
            for row in self._wanted_rows(split_dataset_by_node(shuffled, rank, processes, strategy=strategy)):
                if self._text(row, self._columns.group) in self._held_out_groups:
                    continue
                name, content = self._file(row)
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
