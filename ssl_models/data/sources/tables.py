"""Parquet, saved Arrow, WebDataset and Hub data sets, through `datasets`. Imported only when one is opened."""

import glob
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ssl_models.data.formats.rasters import as_npy, reading
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.path_lists import GROUP_NAMES
from ssl_models.data.sources.webdataset import fields_of

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Otherwise even opening a local file sends a request.

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ssl_models.core.distributed import process_index
from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.formats.photos import SUFFIXES, BrokenImage
from ssl_models.data.images import LABEL_NAMES, Rows
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import read_file

log = logging.getLogger(__name__)

Tables = dict[str, Callable[[], Any]]
"""For each split, a function that opens its `Dataset` or `IterableDataset`."""

_KEY = "__key__"
_TEXT_FIELDS = ("cls", "cls2", "index", "inx", "id", "txt", "text", "transcript")
IMAGE_NAMES = ("image", "img", "picture", "photo", *sorted(SUFFIXES), "image_path", "path", "file_name", "filename")
_ARRAY_NAMES = ("npy", "pixels", "pixel_values", "array", "bands")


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


def shard_tables(builder: str, files: Sequence[Path], splits: Sequence[str], streaming: bool) -> Tables:
    """`splits` has each file's."""
    groups = defaultdict(list)
    for file, split in zip(files, splits, strict=True):
        groups[split].append(file)

    def load(group: Sequence[Path]) -> Any:
        patterns = [glob.escape(str(file)) for file in group]
        with opening(group[0] if len(group) == 1 else os.path.commonpath(group)):
            features = _webdataset_features(fields_of(group, streaming)) if builder == "webdataset" else None
            return datasets.load_dataset(
                builder, data_files=patterns, split="train", streaming=streaming, features=features
            )

    return {name: partial(load, group) for name, group in groups.items()}


def _webdataset_features(fields: Mapping[str, Sequence[str]]) -> Any:
    """None where there are arrays, whose shapes only `datasets` can find."""
    text, features = datasets.Value("string"), {}
    for name, keys in fields.items():
        if (ending := suffix(f".{name}")) == "npy":
            return None
        if ending in SUFFIXES:
            features[name] = datasets.Image()
        elif keys or ending in _TEXT_FIELDS:
            features[name] = dict.fromkeys(keys, text) if keys else text
    return datasets.Features({**features, _KEY: text})


def saved_tables(folder: Path, streaming: bool) -> Tables:
    with opening(folder):
        saved = datasets.load_from_disk(str(folder))

    def load(table: Any) -> Any:
        return table.to_iterable_dataset(num_shards=max(1, min(len(table), 64))) if streaming else table

    return {
        name: partial(load, table) for name, table in (saved if isinstance(saved, dict) else {WHOLE: saved}).items()
    }


def hub_tables(location: str, streaming: bool) -> Tables:
    """`location` is `owner/name`, and perhaps `:configuration` and `@revision` in any order."""
    name, *rest = re.split("([:@])", location)
    options = dict(zip(rest[::2], rest[1::2], strict=True))
    remedy = "It is no file or folder here, so it was taken for a Hub id. Check it; a gated set needs `hf auth login`."
    with opening(location, remedy):
        loaded = datasets.load_dataset(name, options.get(":"), revision=options.get("@"), streaming=streaming)
    return {str(split): partial(loaded.get, split) for split in loaded}


@dataclass(frozen=True)
class Columns:
    """Where a table keeps its images and labels."""

    images: Sequence[str]
    """A row's image is in the first that it fills: WebDataset has a column for each suffix."""
    label: str | None
    label_key: str | None
    """Where the label's column holds JSON objects."""
    class_names: Sequence[str]
    array_type: str | None = None
    """Where the images are arrays."""
    split: str | None = None
    group: str | None = None

    @classmethod
    def find(cls, features: Mapping[str, Any], config: DataConfig, location: str) -> "Columns":
        forms = defaultdict(list)
        for name in sorted(features, key=str.lower):
            is_field = _KEY in features and isinstance(features[name], datasets.Image)
            forms[name.rpartition(".")[0] + "." if is_field and config.image_column is None else name].append(name)
        firsts = {own[0]: own for own in forms.values()}
        candidates = {name: kind for name, kind in features.items() if name in firsts}
        image = _find_column(
            candidates, config.image_column, "--image-column", datasets.Image, (*IMAGE_NAMES, *_ARRAY_NAMES), location
        )
        arrays = [name for name, kind in features.items() if _array_type(kind)]
        image = image or (arrays[0] if len(arrays) == 1 else None)
        if image is None:
            raise UserError(f"{location} has no image column. Name it with --image-column: {', '.join(features)}.")
        kind = features[image]
        is_struct = isinstance(kind, dict) and bool({"bytes", "path"} & set(kind))
        if not (
            isinstance(kind, datasets.Image)
            or is_struct
            or image in arrays
            or str(getattr(kind, "dtype", "")).endswith(("binary", "string"))
        ):
            raise UserError(
                f"Column {image!r} of {location} holds {kind}, not image files, their paths or arrays of pixels. "
                f"Choose another with --image-column: {', '.join(features)}."
            )
        single = {
            name: kind for name, kind in features.items() if isinstance(kind, datasets.Value | datasets.ClassLabel)
        }
        inner = {f"{name}.{key}": (name, key) for name in features if _KEY in features for key in _keys(features[name])}
        single |= {name: features[column][key] for name, (column, key) in inner.items()}
        candidates = {name: kind for name, kind in single.items() if name.lower() != "split"}
        label = _find_column(
            candidates, config.label_column, "--label-column", datasets.ClassLabel, LABEL_NAMES, location
        )
        if label is None and _KEY in features:
            dotted = [name for usual in LABEL_NAMES for name in single if name.lower().endswith(f".{usual}")]
            label = dotted[0] if dotted else None
        column, key = inner.get(label or "", (label, None))
        images = firsts[image]
        class_names = getattr(features.get(label or ""), "names", None) or ()
        plain = {name: kind for name, kind in single.items() if name in features and name != label}
        return cls(
            images, column, key, class_names, _array_type(kind), _named(plain, ["split"]), _named(plain, GROUP_NAMES)
        )

    def cell(self, row: Mapping[str, Any]) -> Any:
        cell = next(filter(None, (row[name] for name in self.images)), None)
        return _array_file(cell, self.array_type) if cell and self.array_type else cell

    def class_name(self, value: Any) -> str | None:
        value = value if value is None or self.label_key is None else value[self.label_key]
        if value is None or value == -1 or value != value:
            return None
        if self.class_names and isinstance(value, int) and 0 <= value < len(self.class_names):
            return self.class_names[value]
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def undecoded(self, table: Any) -> Any:
        """The table with only these columns, and with images as files: `decode` alone decides what they show."""
        table = table.select_columns([*self.images, *filter(None, [self.label, self.split, self.group])])
        for name in self.images:
            if isinstance(table.features[name], datasets.Image):
                table = table.cast_column(name, datasets.Image(decode=False))
        return table


def _array_type(feature: Any) -> str | None:
    """The type of the numbers in a column of arrays, or of lists of lists."""
    axes = 0
    while hasattr(feature, "feature"):
        feature, axes = feature.feature, axes + 1
    dtype = str(getattr(feature, "dtype", ""))
    return dtype if axes + len(getattr(feature, "shape", ())) > 1 and re.fullmatch(r"(u?int|float)\d+", dtype) else None


def _array_file(cell: Any, dtype: str) -> bytes:
    with reading():
        return as_npy(np.array(cell, dtype))


def _named(features: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((column for name in names for column in features if column.lower() == name), None)


def cell_text(value: Any, feature: Any) -> str:
    """Of a split or a group. A `ClassLabel` stores the number of its name."""
    if value is None or value != value:
        return ""
    return feature.names[value] if isinstance(feature, datasets.ClassLabel) and value >= 0 else str(value).strip()


def _keys(feature: Any) -> list[str]:
    return [key for key, x in feature.items() if isinstance(x, datasets.Value)] if isinstance(feature, dict) else []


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
    """A row's file is in the first of `columns` that it fills."""

    def __init__(self, table: Any, columns: Sequence[str], location: str, root: Path) -> None:
        self._table, self._location, self._root = table.select_columns(list(columns)), location, root
        self._holds_arrays = bool(_array_type(table.features[columns[0]]))

    def read(self, row: int) -> bytes:
        if self._holds_arrays:
            return _as_file(self._table.with_format("arrow")[row].column(0))
        return cell_bytes(next(filter(None, self._table[row].values()), None), self._root)

    def name(self, row: int) -> str:
        return f"{self._location}, row {row}"

    def byte_sizes(self, rows: Rows) -> Rows:
        sizes = []
        for part in self._table.with_format("arrow").iter(batch_size=10_000):
            sizes.append(pc.coalesce(*map(_lengths, part.columns)).fill_null(0).to_numpy())
        return np.concatenate(sizes).astype(np.int64)[rows]


def _as_file(cell: Any) -> bytes:
    """Of one cell of an array column, without a Python number for each value."""
    values, shape = getattr(cell.chunk(0), "storage", cell.chunk(0)), []
    with reading():
        while hasattr(values.type, "value_type"):
            count, values = len(values), values.flatten()
            shape.append(len(values) // max(count, 1))
        return as_npy(values.to_numpy(zero_copy_only=False).reshape(shape))


def _lengths(cells: Any) -> Any:
    if hasattr(getattr(cells.type, "storage_type", cells.type), "value_type"):
        return pa.chunked_array([pc.list_value_length(getattr(x, "storage", x)) for x in cells.chunks])
    if pa.types.is_struct(cells.type):
        cells = pc.struct_field(cells, "bytes" if "bytes" in cells.type.names else "path")
    return pc.binary_length(cells)
