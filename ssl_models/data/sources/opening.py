"""From `--data` to the images of each split, by way of its index; and the built-in demo."""

import io
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DEMO_DATA, DataConfig
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.data.images import UNLABELLED, Images, JoinedStore, MemoryStore, Store
from ssl_models.data.index import WHOLE, Splits
from ssl_models.data.sources.addresses import is_table_row
from ssl_models.data.sources.folders import Listing
from ssl_models.data.sources.layout import splits_of
from ssl_models.data.sources.list_index import index_of_table, read_path_table
from ssl_models.data.sources.locating import TableSplits, locate, reading_of
from ssl_models.data.sources.shaping import Exclusion, refuse_unmatched, with_name_pattern
from ssl_models.data.sources.side_tables import has_side_files, index_of_listing
from ssl_models.data.sources.split_names import evaluation_split, scored_split, training_split
from ssl_models.data.sources.tiles import tiled

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Images)

_SIDE = 32
_TEST_IMAGES = 600


@dataclass(frozen=True)
class Source:
    splits: dict[str, Callable[[], Any]]
    """For each split, a function that opens it: as `Images` or, for a table with `--streaming`, as a `Stream`."""
    is_table: bool = False
    has_columns: bool = False
    """Whether a list, or a table among its images, gives the labels."""
    names_tables: bool = False
    """Whether it is a list of the rows of tables."""
    unmatched: Collection[str] = ()
    """The globs of --exclude that leave nothing of it out."""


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
    """Refuse the settings that mean nothing to either source."""
    if config.streaming and not source.is_table:
        raise UserError(
            f"--streaming is for Parquet, WebDataset shards and Hub ids. {config.data} is read in place; leave it out."
        )
    unmatched = set(source.unmatched) & set(source.unmatched if other is None else other.unmatched)
    refuse_unmatched(unmatched)
    if not any(found and (found.is_table or found.names_tables) for found in (source, other)):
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
        refuse_shaping(config, "the built-in demo")
        return Source(open_demo())
    exclusion = Exclusion(config.exclude)
    found = locate(location, config.streaming, flag, exclusion)
    if isinstance(found, TableSplits):
        splits = _tables().open_tables(found, config, exclusion)
        return Source(splits, is_table=True, unmatched=exclusion.unmatched)
    if isinstance(found, Listing):
        has_columns = config.label_column is not None and has_side_files(found.paths)
        index = index_of_listing(found, config.label_column if has_columns else None)
        names_tables = False
    else:
        with reading_of(location, flag):
            table, root = read_path_table(found, config.label_column, exclusion)
            index = index_of_table(found, table, root, partial(_open_listed_table, config))
        has_columns, names_tables = True, is_table_row(table.paths[0])
    splits = splits_of(with_name_pattern(index, config.name_pattern))
    return Source(splits, has_columns=has_columns, names_tables=names_tables, unmatched=exclusion.unmatched)


def refuse_shaping(config: DataConfig, source: str) -> None:
    if config.exclude or config.name_pattern is not None:
        raise UserError(f"--exclude and --name-pattern have no effect on {source}. Leave them out.")


def _open_listed_table(config: DataConfig, location: str, split: str) -> tuple[Store, int]:
    found = locate(location, streaming=False, flag="A table in the list")
    if not isinstance(found, TableSplits) or split not in found.splits:
        raise UserError(f"The list names rows of {location}, which is no such table any more. Write it again.")
    index = _tables().table_index(found, split, DataConfig(image_column=config.image_column))
    return index.store, len(index)


def _tables() -> Any:
    from ssl_models.data.sources import table_index

    return table_index


def every_image(source: Source) -> Images:
    """All splits, one after another."""
    if WHOLE in source.splits:
        return source.splits[WHOLE]()
    parts = [source.splits[name]() for name in sorted(source.splits)]
    count = sum(map(len, parts))
    return Images(JoinedStore(parts), np.arange(count), np.full(count, UNLABELLED), [])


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
