"""Data sets that are read in order, without a copy on disk. Imported only when a table is opened."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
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
from ssl_models.data.images import ALONE, Images
from ssl_models.data.index import Index, texts
from ssl_models.data.sources.locating import TableSplits
from ssl_models.data.sources.shaping import Exclusion
from ssl_models.data.sources.split_names import is_training_name
from ssl_models.data.sources.stream_order import Place, shuffled_in_blocks, start_of_pass
from ssl_models.data.sources.table_columns import Columns, cell_text
from ssl_models.data.sources.table_store import cell_bytes
from ssl_models.data.sources.tables import opening
from ssl_models.data.stores import MemoryStore

SHUFFLE_BUFFER = 2000
"""That of `Stream.sample`. Stored runs rest on it, since it decides which images they hold out."""
_MOST_EMPTY_PASSES = 100

TableRow = dict[str, Any]


def stream_splits(tables: TableSplits, config: DataConfig, exclusion: Exclusion) -> dict[str, Callable[[], "Stream"]]:
    """Return, for each split, a function that opens it as a stream.

    A column of splits is not scanned ahead, so it gives the training rows and any split that a flag names.
    """
    if config.name_pattern is not None or exclusion.unmatched:
        raise UserError("With --streaming, --name-pattern has no effect, and --exclude must match whole shards.")

    def open_split(name: str, is_wanted: Callable[[str], bool] | None = None) -> Stream:
        return Stream(tables.splits[name](), config, tables.title(name), tables.root, is_wanted)

    table_name = min(tables.splits)
    if len(tables.splits) > 1 or not open_split(table_name).has_split_column:
        return {name: partial(open_split, name) for name in tables.splits}
    splits: dict[str, Callable[[], Stream]] = {table_name: partial(open_split, table_name, is_training_name)}
    for wanted in (config.split, config.eval_split):
        if wanted:
            splits[wanted] = partial(open_split, table_name, partial(_is_same_name, wanted))
    return splits


class Stream:
    """The images of a table that is read in order.

    Args:
        table: An `IterableDataset`.
        config: Names the columns of images and labels.
        location: The table's name, for messages.
        root: What the paths in its cells are relative to.
        is_wanted: Picks rows by their cell in the column of splits. Without it, all rows are read.
    """

    def __init__(
        self, table: Any, config: DataConfig, location: str, root: Path, is_wanted: Callable[[str], bool] | None = None
    ) -> None:
        if table.features is None:
            raise UserError(
                f"{location} does not declare its columns, so it cannot be streamed. Leave out --streaming."
            )
        self._columns = Columns.find(table.features, config, location)
        self._table = self._columns.undecoded(table)
        self._location = location
        self._root = root
        self._is_wanted = is_wanted
        self._held_out_digests: set[bytes] = set()
        self._held_out_groups: set[str] = set()

    @property
    def has_split_column(self) -> bool:
        """Whether a column gives each row's split."""
        return self._columns.split is not None

    def sample(self, size: int) -> Images:
        """Return the first `size` images of a fixed shuffle, in memory."""
        with opening(self._location):
            shuffled = self._table.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
            rows = list(islice(filter(self._is_wanted_row, shuffled), size))
        if not rows:
            lacking = "rows" if self._is_wanted is None else "rows of that split. Name one with --split"
            raise UserError(f"{self._location} has no {lacking}.")

        columns = self._columns
        names, contents = zip(*map(self._file, rows), strict=True)
        label_cells = [None if columns.label is None else row.get(columns.label) for row in rows]
        index = Index(
            location=self._location,
            store=MemoryStore(names, contents.__getitem__),
            rows=np.arange(len(rows)),
            paths=texts(names),
            labels=texts(columns.class_name(cell) or "" for cell in label_cells),
            groups=None if columns.group is None else texts(self._text(row, columns.group) for row in rows),
            declared_classes=set(columns.class_names),
        )
        return index.images()

    def hold_out(self, images: Images) -> None:
        """Keep these images out of `files`, with all others of their groups."""
        self._held_out_digests = {_digest(images.read(index)) for index in range(len(images))}
        if images.groups is not None:
            self._held_out_groups = {images.groups.names[code] for code in images.groups.codes if code != ALONE}

    def lanes_per_process(self, processes: int, workers: int) -> int:
        """Return how many readers each process has: one for each worker, as long as each gets a shard.

        With fewer shards than processes, each process reads them all and keeps its share of the rows.
        """
        return max(1, min(workers, int(self._table.num_shards) // processes))

    def files(self, order: Sequence[int], lane: int, lanes: int, start: Place) -> Iterator[tuple[str, bytes, Place]]:
        """Yield without end the name and bytes of each image in one of so many `lanes`, and the place after it.

        Each pass deals the shards to the lanes anew, as follows from the numbers in `order`.
        """
        empty_passes = 0
        for pass_number in count(start["pass_number"]):
            begin = start if pass_number == start["pass_number"] else start_of_pass(pass_number)
            empty_passes += 1
            for file in self.one_pass(order, lane, lanes, begin):
                empty_passes = 0
                yield file
            if empty_passes == _MOST_EMPTY_PASSES:
                raise UserError(
                    "The stream has no images for one of the processes or workers. Use fewer, or more shards."
                )

    def one_pass(self, order: Sequence[int], lane: int, lanes: int, start: Place) -> Iterator[tuple[str, bytes, Place]]:
        """Yield what `files` does, from `start` to the end of that pass."""
        seed = int(hash_keys(Purpose.ORDER, *order, start["pass_number"])[0])
        # The library's own shuffle buffer is no part of its state, so it only orders and interleaves the shards.
        interleaved = self._table.shuffle(seed=seed, buffer_size=1)
        strategy = "shards" if interleaved.num_shards >= lanes else "examples"
        with opening(self._location, "Run the same command again to continue from the last checkpoint."):
            share = split_dataset_by_node(interleaved, lane, lanes, strategy=strategy)
            for row, place in shuffled_in_blocks(share, (seed, lane), start):
                if not self._is_wanted_row(row) or self._text(row, self._columns.group) in self._held_out_groups:
                    continue
                name, content = self._file(row)
                if not self._held_out_digests or _digest(content) not in self._held_out_digests:
                    yield name, content, place

    def _text(self, row: TableRow, column: str | None) -> str:
        return "" if column is None else cell_text(row[column], self._table.features[column])

    def _is_wanted_row(self, row: TableRow) -> bool:
        return self._is_wanted is None or self._is_wanted(self._text(row, self._columns.split))

    def _file(self, row: TableRow) -> tuple[str, bytes]:
        """Return a name for a row's image, and its bytes. Those of an unreadable one are empty."""
        cell = None
        content = b""
        with suppress(BrokenImage):
            cell = self._columns.cell(row)
            content = cell_bytes(cell, self._root)
        # A shuffled row has no number, so an image without a path is known by its bytes.
        name = _path_in(cell) or f"the image with CRC-32 {zlib.crc32(content):08x}"
        return f"{self._location}, {name}", content


def _is_same_name(wanted: str, split: str) -> bool:
    return split.lower() == wanted.lower()


def _path_in(cell: Any) -> str | None:
    if isinstance(cell, dict):
        return cell.get("path")
    return cell if isinstance(cell, str) else None


def _digest(content: bytes) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).digest()
