"""Open Parquet, saved Arrow, WebDataset and Hub data sets, through `datasets`. Imported only when one is opened."""

import glob
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Otherwise even opening a local file sends a request.

import datasets

from ssl_models.core.distributed import process_index
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.webdataset import field_suffix, fields_of

Tables = dict[str, Callable[[], Any]]
"""For each split, a function that opens its `Dataset` or `IterableDataset`."""

WEBDATASET_KEY = "__key__"
"""The column that has each sample's key. Only the tables of WebDataset shards have it."""
IMAGE_NAMES = ("image", "img", "picture", "photo", *sorted(SUFFIXES), "image_path", "path", "file_name", "filename")
"""What tables usually call their column of images, the likeliest first."""

_TEXT_FIELDS = ("cls", "cls2", "index", "inx", "id", "txt", "text", "transcript")
_MAX_SHARDS_OF_SAVED_TABLE = 64
_MOST_REMOTE_SHARDS_INSPECTED = 8
_MAX_CAUSE_LENGTH = 300


def shard_tables(builder: str, files: Sequence[Path | str], splits: Sequence[str], streaming: bool) -> Tables:
    """Return the tables that one of `datasets`' builders, such as "parquet", makes. `splits` has each file's split.

    A file that is a text is a URL.
    """
    files_by_split = defaultdict(list)
    for file, split in zip(files, splits, strict=True):
        files_by_split[split].append(file)

    def load(shards: Sequence[Path | str]) -> Any:
        is_remote = isinstance(shards[0], str)
        patterns = [shard if isinstance(shard, str) else glob.escape(str(shard)) for shard in shards]
        with opening(shards[0] if len(shards) == 1 or is_remote else os.path.commonpath(shards)):
            features = None
            if builder == "webdataset":
                inspected = shards[:_MOST_REMOTE_SHARDS_INSPECTED] if is_remote else shards
                features = _webdataset_features(fields_of(inspected, only_starts=streaming or is_remote))
            return datasets.load_dataset(
                builder, data_files=patterns, split="train", streaming=streaming, features=features
            )

    return {split: partial(load, shards) for split, shards in files_by_split.items()}


def saved_tables(folder: Path, streaming: bool) -> Tables:
    """Return the tables that `save_to_disk` has written to a folder."""
    with opening(folder):
        saved = datasets.load_from_disk(str(folder))
    return given_tables(saved, streaming)


def given_tables(dataset: Any, streaming: bool) -> Tables:
    """Return the tables of a `Dataset` or an `IterableDataset`, or of a dictionary of those by split."""
    tables = dataset if isinstance(dataset, dict) else {WHOLE: dataset}

    def load(table: Any) -> Any:
        if isinstance(table, datasets.IterableDataset):
            if not streaming:
                raise UserError("An IterableDataset can only be pretrained on, with streaming=True and max_steps.")
            return table
        if not streaming:
            return table
        return table.to_iterable_dataset(num_shards=max(1, min(len(table), _MAX_SHARDS_OF_SAVED_TABLE)))

    return {str(split): partial(load, table) for split, table in tables.items()}


def hub_tables(location: str, streaming: bool) -> Tables:
    """Return the tables of a Hub id: `owner/name`, and perhaps `:configuration` and `@revision` in any order."""
    name, *marks_and_values = re.split("([:@])", location)
    options = dict(zip(marks_and_values[::2], marks_and_values[1::2], strict=True))
    remedy = "It is no file or folder here, so it was taken for a Hub id. Check it; a gated set needs `hf auth login`."
    with opening(location, remedy):
        tables = datasets.load_dataset(name, options.get(":"), revision=options.get("@"), streaming=streaming)
    return {str(split): partial(tables.get, split) for split in tables}


@contextmanager
def opening(
    location: object, remedy: str = "Check that the files are whole, and all have the same columns."
) -> Iterator[None]:
    """Turn whatever `datasets` raises into a `UserError` that ends with `remedy`, and keep its output quiet.

    Its progress bars show only on the first process, and only in a terminal.
    """
    datasets.logging.set_verbosity(logging.CRITICAL)
    wants_bars = process_index() == 0 and sys.stderr.isatty()
    hides_bars = not wants_bars and not datasets.are_progress_bars_disabled()
    if hides_bars:
        datasets.disable_progress_bars()
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # datasets, pyarrow and the Hub's client share no base class.
        first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"Could not open {location}: {first_line[:_MAX_CAUSE_LENGTH]}\n{remedy}") from error
    finally:
        if hides_bars:
            datasets.enable_progress_bars()


def _webdataset_features(fields: Mapping[str, Sequence[str]]) -> Any:
    """Return the columns for WebDataset's fields, or None if there are arrays, whose shapes only `datasets` finds."""
    text = datasets.Value("string")
    features = {}
    for field, json_keys in fields.items():
        suffix = field_suffix(field)
        if suffix == "npy":
            return None
        if suffix in SUFFIXES:
            features[field] = datasets.Image()
        elif json_keys:
            features[field] = dict.fromkeys(json_keys, text)
        elif suffix in _TEXT_FIELDS:
            features[field] = text
    return datasets.Features({**features, WEBDATASET_KEY: text})
