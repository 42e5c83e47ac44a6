"""Parquet, saved Arrow, WebDataset and Hub data sets, through `datasets`. Imported only when one is opened."""

import glob
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Otherwise even opening a local file sends a request.

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ssl_models.config.shared import DataConfig
from ssl_models.data.decode import SUFFIXES, BrokenImage
from ssl_models.data.folders import read_file
from ssl_models.data.images import LABEL_NAMES, Images, Rows
from ssl_models.data.splits import WHOLE, split_of_shard
from ssl_models.distributed import process_index
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

Tables = dict[str, Callable[[], Any]]
"""For each split, a function that opens its `Dataset` or `IterableDataset`."""

IMAGE_NAMES = ("image", "img", "picture", "photo", *sorted(SUFFIXES), "image_path", "path", "file_name", "filename")


@contextmanager
def opening(
    location: object, remedy: str = "Check that the files are whole, and all have the same columns."
) -> Iterator[None]:
    datasets.logging.set_verbosity(logging.CRITICAL)
    if hides_bars := (process_index() or not sys.stderr.isatty()) and not datasets.are_progress_bars_disabled():
        datasets.disable_progress_bars()
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # datasets, pyarrow and the Hub's client share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(f"Could not open {location}: {cause}\n{remedy}") from error
    finally:
        if hides_bars:
            datasets.enable_progress_bars()


def shard_tables(builder: str, files: Sequence[Path], streaming: bool) -> Tables:
    """The files' paths name their splits, if one of them names a training split."""
    root = os.path.commonpath([file.parent for file in files])
    shards = defaultdict(list)
    for file in files:
        shards[split_of_shard(str(file.relative_to(root))) or "other"].append(file)
    groups = shards if len(shards) > 1 and {"train", "training"} & set(shards) else {WHOLE: list(files)}

    def load(group: Sequence[Path]) -> Any:
        patterns = [glob.escape(str(file)) for file in group]
        with opening(group[0] if len(group) == 1 else root):
            return datasets.load_dataset(builder, data_files=patterns, split="train", streaming=streaming)

    return {name: partial(load, group) for name, group in groups.items()}


def saved_tables(folder: Path, streaming: bool) -> Tables:
    with opening(folder):
        saved = datasets.load_from_disk(str(folder))

    def load(table: Any) -> Any:
        return table.to_iterable_dataset(num_shards=max(1, min(len(table), 64))) if streaming else table

    return {
        name: partial(load, table) for name, table in (saved if isinstance(saved, dict) else {WHOLE: saved}).items()
    }


def hub_tables(location: str, streaming: bool) -> Tables:
    """`location` is `owner/name`, or `owner/name:configuration`."""
    name, _, configuration = location.partition(":")
    remedy = "It is no file or folder here, so it was taken for a Hub id. Check it; a gated set needs `hf auth login`."
    with opening(location, remedy):
        loaded = datasets.load_dataset(name, configuration or None, streaming=streaming)
    return {str(split): partial(loaded.get, split) for split in loaded}


@dataclass(frozen=True)
class Columns:
    """Where a table keeps its images and labels."""

    image: str
    label: str | None
    class_names: Sequence[str] | None

    @classmethod
    def find(cls, features: Mapping[str, Any], config: DataConfig, location: str) -> "Columns":
        image = _find_column(features, config.image_column, "--image-column", datasets.Image, IMAGE_NAMES, location)
        if image is None:
            raise UserError(f"{location} has no image column. Name it with --image-column: {', '.join(features)}.")
        kind = features[image]
        is_struct = isinstance(kind, dict) and bool({"bytes", "path"} & set(kind))
        if not (
            isinstance(kind, datasets.Image)
            or is_struct
            or str(getattr(kind, "dtype", "")).endswith(("binary", "string"))
        ):
            raise UserError(
                f"Column {image!r} of {location} holds {kind}, not image files or their paths. "
                f"Choose another with --image-column: {', '.join(features)}."
            )
        single = {
            name: kind for name, kind in features.items() if isinstance(kind, datasets.Value | datasets.ClassLabel)
        }
        label = _find_column(single, config.label_column, "--label-column", datasets.ClassLabel, LABEL_NAMES, location)
        return cls(image, label, getattr(features.get(label or ""), "names", None))

    def class_name(self, value: object) -> str | None:
        if value is None or value == -1 or value != value:
            return None
        if self.class_names and isinstance(value, int) and 0 <= value < len(self.class_names):
            return self.class_names[value]
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def undecoded(self, table: Any) -> Any:
        """The table with only these columns, and with images as files: `decode` alone decides what they show."""
        table = table.select_columns([self.image] if self.label is None else [self.image, self.label])
        if isinstance(table.features[self.image], datasets.Image):
            table = table.cast_column(self.image, datasets.Image(decode=False))
        return table


def _find_column(
    features: Mapping[str, Any], wanted: str | None, flag: str, kind: type, usual: Sequence[str], location: str
) -> str | None:
    if wanted is not None:
        if wanted not in features:
            raise UserError(f"{flag} is {wanted!r}, which is no such column of {location}: {', '.join(features)}.")
        return wanted
    typed = [name for name, feature in features.items() if isinstance(feature, kind)]
    named = [name for common in usual for name in typed or features if name.lower() == common]
    if not named and len(typed) > 1:
        raise UserError(f"{location} has several columns of that kind. Choose one with {flag}: {', '.join(typed)}.")
    return next(iter(named or typed), None)


def cell_bytes(cell: Any, root: Path) -> bytes:
    """An image cell holds bytes, a path (relative to `root`), or a dictionary of both."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not cell:
        raise BrokenImage("it is empty")
    if isinstance(cell, bytes):
        return cell
    return read_file(os.path.join(root, cell))


class TableStore:
    def __init__(self, table: Any, column: str, location: str, root: Path) -> None:
        self._table, self._column, self._location, self._root = table.select_columns([column]), column, location, root

    def read(self, row: int) -> bytes:
        return cell_bytes(self._table[row][self._column], self._root)

    def name(self, row: int) -> str:
        return f"{self._location}, row {row}"

    def byte_sizes(self, rows: Rows) -> Rows:
        sizes = []
        for part in self._table.with_format("arrow").iter(batch_size=10_000):
            cells = part.column(0)
            if pa.types.is_struct(cells.type):
                cells = pc.struct_field(cells, "bytes" if "bytes" in cells.type.names else "path")
            sizes.append(pc.binary_length(cells).fill_null(0).to_numpy())
        return np.concatenate(sizes).astype(np.int64)[rows]


def table_images(table: Any, config: DataConfig, location: str, root: Path) -> Images:
    if not len(table):
        raise UserError(f"{location} has no rows.")
    columns = Columns.find(table.features, config, location)
    table = columns.undecoded(table.with_format(None))
    values = [None] * len(table) if columns.label is None else table[columns.label][:]
    store = TableStore(table, columns.image, location, root)
    return Images.with_class_names(store, np.arange(len(table)), [columns.class_name(value) for value in values])
