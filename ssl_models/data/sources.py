"""What `--data` may name, which reader opens it, and the built-in demo."""

import glob
import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from ssl_models.config.data import DEMO_DATA, DataConfig, is_demo
from ssl_models.config.fields import refuse_unused
from ssl_models.data import archives
from ssl_models.data.decode import SUFFIXES
from ssl_models.data.folders import FileStore, Listing, Splits, suffix, walk
from ssl_models.data.images import UNLABELLED, Images, JoinedStore, MemoryStore
from ssl_models.data.path_lists import open_path_list
from ssl_models.data.repositories import declared_splits
from ssl_models.data.side_tables import open_listing, side_tables
from ssl_models.data.splits import WHOLE, evaluation_split, scored_split, splits_of_shards, training_split
from ssl_models.data.tiles import tiled
from ssl_models.data.webdataset import is_webdataset
from ssl_models.errors import UserError, did_you_mean
from ssl_models.outputs import users_files

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Images)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+|@[\w./-]+){0,2}")
_LIST_SUFFIXES = ("txt", "lst", "list", "csv", "tsv", "")
_KINDS = (
    "a folder, a zip or tar archive, a text list of paths, Parquet files, a saved data set or a Hub id (owner/name)"
)
_SIDE = 32
_TEST_IMAGES = 600


@dataclass(frozen=True)
class Source:
    splits: dict[str, Callable[[], Any]]
    """For each split, a function that opens it: as `Images` or, for a table with `--streaming`, as a `Stream`."""
    is_table: bool = False
    has_columns: bool = False
    """Whether a list, or a table among its images, gives the labels."""


@dataclass(frozen=True)
class TableSplits:
    location: str
    root: Path
    """What the paths in their cells are relative to."""
    splits: dict[str, Callable[[], Any]]
    """For each split, a function that opens its `Dataset` or `IterableDataset`."""

    def title(self, split: str) -> str:
        return f"{self.location} ({split})" if split else self.location


def absolute(location: str) -> str:
    """The same place from any working directory."""
    if is_demo(location) or _is_hub_id(location):
        return location
    return os.path.abspath(Path(location).expanduser())


def short_name(location: str) -> str:
    return location if is_demo(location) or _is_hub_id(location) else Path(absolute(location)).name


def open_splits(config: DataConfig) -> tuple[str, Any, Any]:
    """The training split's name, its `Images` or `Stream`, and the evaluation's if there is one."""
    location = config.data or DEMO_DATA
    source = open_source(location, config)
    other = None if config.eval_data is None else open_source(config.eval_data, config, "--eval-data")
    refuse_table_settings(config, source, other)
    return choose_splits(config, source, other)


def choose_splits(config: DataConfig, source: Source, other: Source | None) -> tuple[str, Any, Any]:
    """As `open_splits`, from the opened --data and --eval-data."""
    location = config.data or DEMO_DATA
    split = training_split(source.splits, config.split, location)
    train = source.splits[split]()
    if other is not None:
        return split, train, other.splits[scored_split(other.splits, config.eval_split, str(config.eval_data))]()
    name = evaluation_split(source.splits, config.eval_split, location, split)
    if WHOLE not in source.splits and (unused := sorted(set(source.splits) - {split, name})):
        log.info(f"Splits of {location} that are not used: {', '.join(unused)}.")
    return split, train, None if name is None else source.splits[name]()


def refuse_table_settings(config: DataConfig, source: Source, other: Source | None = None) -> None:
    if config.streaming and not source.is_table:
        raise UserError(
            f"--streaming is for Parquet, WebDataset shards and Hub ids. {config.data} is read in place; leave it out."
        )
    if not source.is_table and not (other and other.is_table):
        refuse_unused(config, "image_column", "a table as --data, such as Parquet or a Hub id")
        if not source.has_columns and not (other and other.has_columns):
            refuse_unused(config, "label_column", "a table or a list as --data, or a folder with a metadata.csv")


def open_source(location: str, config: DataConfig, flag: str = "--data") -> Source:
    source = _open_whole_images(location, config, flag)
    return replace(source, splits=in_tiles(source.splits, config.tile_size, tiled))


def in_tiles(
    splits: Mapping[str, Callable[[], S]], size: int | None, cut: Callable[[S, int], S]
) -> dict[str, Callable[[], S]]:
    return {name: partial(lambda own: cut(own(), size), own) if size else own for name, own in splits.items()}


def _open_whole_images(location: str, config: DataConfig, flag: str) -> Source:
    if location == DEMO_DATA:
        return Source(open_demo())
    found = locate(location, config.streaming, flag)
    if isinstance(found, Listing):
        has_columns = config.label_column is not None and bool(side_tables(found.paths))
        return Source(open_listing(found, config.label_column if has_columns else None), has_columns=has_columns)
    if isinstance(found, Path):
        with _reading(location, flag):
            return Source(open_path_list(found, config.label_column), has_columns=True)

    def open_split(name: str) -> Any:
        from ssl_models.data.streams import Stream
        from ssl_models.data.tables import table_images

        reader = Stream if config.streaming else table_images
        return reader(found.splits[name](), config, found.title(name), found.root)

    return Source({name: partial(open_split, name) for name in found.splits}, is_table=True)


def locate(location: str, streaming: bool, flag: str) -> Listing | TableSplits | Path:
    """What lies at `location`: files, tables, or the file of a list of paths."""
    if _is_hub_id(location):
        return TableSplits(location, Path.cwd(), _tables().hub_tables(location, streaming))
    path = Path(absolute(location))
    with _reading(location, flag):
        folder, colon, configuration = str(path).rpartition(":")
        if colon and not path.exists() and Path(folder, "README.md").is_file():
            return _in_folder(location, streaming, Path(folder), configuration)
        is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
        if is_saved and any(path.glob("**/*.arrow")):
            return TableSplits(location, path, _tables().saved_tables(path, streaming))
        if path.is_dir():
            return _in_folder(location, streaming, path, None)
        if path.is_file():
            if path.name.lower().endswith((*archives.ENDINGS, ".parquet", ".arrow", ".tif", ".tiff")):
                return _among(location, streaming, path.parent, [path.name])
            if suffix(path.name) in _LIST_SUFFIXES:
                return path
            raise UserError(f"{flag} is {location}, a kind of file that cannot be read as a data set. Give {_KINDS}.")
    if matches := _expand(str(path)):
        root = Path(os.path.commonpath([match.parent for match in matches]))
        paths = [match.relative_to(root).as_posix() for match in matches]
        return _among(location, streaming, root, users_files(root, paths, is_whole=False))
    siblings = [sibling.name for sibling in islice(path.parent.glob("*"), 1000)]
    raise UserError(f"{flag} is {location}, which does not exist.{did_you_mean(path.name, siblings)} Give {_KINDS}.")


def every_image(source: Source) -> Images:
    """All splits, one after another."""
    if WHOLE in source.splits:
        return source.splits[WHOLE]()
    parts = [source.splits[name]() for name in sorted(source.splits)]
    count = sum(map(len, parts))
    return Images(JoinedStore(parts), np.arange(count), np.full(count, UNLABELLED), [])


def _is_hub_id(location: str) -> bool:
    is_file_name = location.lower().endswith((*archives.ENDINGS, ".parquet", ".txt", ".csv"))
    return bool(_HUB_ID.fullmatch(location)) and not is_file_name and not Path(location.partition("/")[0]).exists()


def _expand(pattern: str) -> list[Path]:
    """The files that match a pattern with `*`, or with a range such as `{000..127}`."""
    if numbers := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", pattern):
        before, after = pattern[: numbers.start()], pattern[numbers.end() :]
        span = range(int(numbers[1]), int(numbers[2]) + 1)
        files = [Path(f"{before}{number:0{len(numbers[1])}}{after}") for number in span]
        if missing := next((file for file in files if not file.is_file()), None):
            raise UserError(f"{pattern} includes {missing}, which does not exist.")
        return files
    return [path for path in map(Path, sorted(glob.glob(pattern, recursive=True))) if path.is_file()]


@contextmanager
def _reading(location: str, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{flag} is {location}, which cannot be read: {error.strerror}.") from None


def _in_folder(location: str, streaming: bool, root: Path, configuration: str | None) -> Listing | TableSplits:
    paths = walk(root)
    if declared := declared_splits(root, paths, configuration):
        given = {} if {*declared.values()} == {WHOLE} else declared
        return _among(location, streaming, root, list(declared), given)
    found = _among(location, streaming, root, paths)
    if isinstance(found, TableSplits):
        _refuse_versions(root, paths)
    return found


def _refuse_versions(root: Path, paths: Sequence[str]) -> None:
    """Such as 160px/ and 320px/, which hold the same images."""
    folders = defaultdict(set)
    for path in paths:
        top, slash, rest = path.partition("/")
        if slash and suffix(rest) in ("parquet", "arrow") and "train" in rest.lower() and "=" not in top:
            folders[rest].add(top)
    if versions := sorted({top for tops in folders.values() if len(tops) > 1 for top in tops}):
        raise UserError(
            f"{', '.join(versions)} in {root} each hold a training split. Give one, such as {root / versions[0]}, or "
            f"join them with a pattern: '{root}/**/*.parquet'."
        )


def _among(
    location: str, streaming: bool, root: Path, paths: Sequence[str], given: Mapping[str, str] = {}
) -> Listing | TableSplits:
    """Image files win, so that a stray archive or table among them changes nothing. `given` has each path's split."""

    def tables(builder: str, shards: Sequence[str]) -> TableSplits:
        shared = os.path.commonpath([os.path.dirname(path) for path in shards])
        splits = [given[x] for x in shards] if given else splits_of_shards([x[len(shared) :] for x in shards])
        return TableSplits(
            location, root, _tables().shard_tables(builder, [root / x for x in shards], splits, streaming)
        )

    if not any(suffix(path) in SUFFIXES for path in paths):
        packed = sorted(path for path in paths if path.lower().endswith(archives.ENDINGS))
        # img2dataset writes a table of addresses beside each tar.
        described = {"metadata", *(path.partition(".tar")[0] for path in packed)} if packed else set()
        for builder in ("parquet", "arrow"):
            if shards := sorted(x for x in paths if suffix(x) == builder and x.rpartition(".")[0] not in described):
                return tables(builder, shards)
        if packed and (is_webdataset(root / packed[0]) or (streaming and suffix(packed[0]) != "zip")):
            return tables("webdataset", packed)
        if packed:
            return archives.list_archives([root / path for path in packed], location, [given.get(x) for x in packed])
    return Listing(FileStore(root, paths), paths, root, given)


def _tables() -> Any:
    from ssl_models.data import tables  # `datasets` takes a second to import, and plain folders do not need it.

    return tables


def open_demo() -> Splits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    names = [f"digit {row}" for row in range(len(digits.images))]
    store = MemoryStore(names, lambda row: _enlarged(digits.images[row]))
    images = Images.with_class_names(store, np.arange(len(names)), [str(digit) for digit in digits.target])
    train, test = np.split(images.rows, [-_TEST_IMAGES])
    return {"train": partial(images.take, train), "test": partial(images.take, test)}


def _enlarged(ink: np.ndarray) -> bytes:
    """(8, 8) values in 0..16 -> a PNG file."""
    image = Image.fromarray((ink * 255 / 16).astype(np.uint8)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
