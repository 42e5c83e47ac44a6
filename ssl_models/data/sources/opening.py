"""From `--data` to the images of each split. A source passes these steps once, in this order:

1. `locating`: find what lies at the place: files, tables, or a list of paths.
2. `reading`: read that into an `Index`, with the labels, groups and splits that the source itself gives.
3. `shaping`: apply --exclude and --name-pattern.
4. `layout`: take the splits, classes and groups that are still missing from the folders.
5. `volumes.slicing`: cut volumes into slices.
6. `tiles`: cut large images, with --tile-size.

`split_names` then says which split is for training and which for evaluation.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DEMO_DATA, DataConfig
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.data.images import Images, plain_images
from ssl_models.data.index import WHOLE, Index, Splits
from ssl_models.data.sources.demo import open_demo
from ssl_models.data.sources.layout import splits_of
from ssl_models.data.sources.locating import locate
from ssl_models.data.sources.reading import Contents, Indexes, read_contents
from ssl_models.data.sources.shaping import Exclusion, refuse_unmatched, with_name_pattern
from ssl_models.data.sources.split_names import evaluation_split, scored_split, training_split
from ssl_models.data.sources.tiles import tiled
from ssl_models.data.stores import JoinedStore
from ssl_models.data.volumes.slicing import sliced

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream

log = logging.getLogger(__name__)

Train = TypeVar("Train")
Evaluation = TypeVar("Evaluation")
AnyImages = TypeVar("AnyImages", bound=Images)


@dataclass(frozen=True)
class Source:
    """An opened source: its splits, and what decides which flags apply to it."""

    splits: dict[str, Callable[[], Any]]
    """For each split, a function that opens it: as `Images` or, for a table with `--streaming`, as a `Stream`."""
    is_table: bool = False
    has_columns: bool = False
    """Whether a list, or a table among its images, gives the labels."""
    names_tables: bool = False
    """Whether it is a list of the rows of tables."""
    unmatched: Collection[str] = ()
    """The globs of --exclude that leave nothing of it out."""


class ChosenSplits(NamedTuple, Generic[Train, Evaluation]):
    """The split to train on and the split to evaluate on, both opened."""

    train_name: str
    train: Train
    evaluation: Evaluation | None
    """None if there is neither --eval-data nor a split for evaluation."""


def open_train_and_evaluation(config: DataConfig) -> ChosenSplits[Images, Images]:
    """Open the images to train on and those to evaluate on, for a `config` without --streaming."""
    return _open_splits(config)


def open_training_stream(config: DataConfig) -> "ChosenSplits[Stream, Stream | Images]":
    """Open the stream to train on, for a `config` with --streaming. Only a table is also evaluated on as a stream."""
    return _open_splits(config)


def open_source(location: str, config: DataConfig, flag: str = "--data", slices_volumes: bool = True) -> Source:
    """Open the folder, archive, list or table at `location`. Messages call it `flag`."""
    if location == DEMO_DATA:
        refuse_shaping(config, "the built-in demo")
        return Source(in_tiles(open_demo(), config.tile_size, tiled))

    exclusion = Exclusion(config.exclude)
    located = locate(location, config.streaming, flag, exclusion)
    contents = read_contents(located, location, flag, config, exclusion)
    splits: Mapping[str, Callable[[], Any]]
    if contents.streams is None:
        indexes = _shape(contents, config.name_pattern, exclusion)
        splits = _lay_out(indexes, contents.is_table)
        if slices_volumes:
            splits = {name: partial(_open_slices, open_split) for name, open_split in splits.items()}
    else:
        splits = contents.streams  # A stream's rows are not known ahead, so it has no index.
    return Source(
        in_tiles(splits, config.tile_size, tiled),
        is_table=contents.is_table,
        has_columns=contents.has_columns,
        names_tables=contents.names_tables,
        unmatched=exclusion.unmatched,
    )


def choose_splits(config: DataConfig, source: Source, other: Source | None) -> ChosenSplits[Any, Any]:
    """Open the training split of `source`, and the evaluation split of `other` (--eval-data) or else of `source`."""
    location = config.data or DEMO_DATA
    train_name = training_split(source.splits, config.split, location)
    train = source.splits[train_name]()
    if other is not None:
        eval_name = scored_split(other.splits, config.eval_split, str(config.eval_data))
        return ChosenSplits(train_name, train, other.splits[eval_name]())

    held_out_name = evaluation_split(source.splits, config.eval_split, location, train_name)
    unused = sorted(set(source.splits) - {train_name, held_out_name})
    if unused and WHOLE not in source.splits:
        log.info(f"Splits of {location} that are not used: {', '.join(unused)}.")
    evaluation = None if held_out_name is None else source.splits[held_out_name]()
    return ChosenSplits(train_name, train, evaluation)


def every_image(source: Source) -> Images:
    """Return the images of all splits, one split after another. Only a source without splits keeps its labels."""
    if WHOLE in source.splits:
        return source.splits[WHOLE]()
    parts = [source.splits[name]() for name in sorted(source.splits)]
    return plain_images(JoinedStore(parts), np.arange(sum(map(len, parts))))


def in_tiles(
    splits: Mapping[str, Callable[[], AnyImages]], size: int | None, cut: Callable[[AnyImages, int], AnyImages]
) -> dict[str, Callable[[], AnyImages]]:
    """Return splits that `cut` their images into tiles of `size` pixels when opened. Without a size they stay whole."""
    if not size:
        return dict(splits)

    def open_tiles(open_split: Callable[[], AnyImages]) -> AnyImages:
        return cut(open_split(), size)

    return {name: partial(open_tiles, open_split) for name, open_split in splits.items()}


def refuse_table_settings(config: DataConfig, source: Source, other: Source | None = None) -> None:
    """Refuse the settings that mean nothing to `source`, nor to `other` (--eval-data) if there is one."""
    if config.streaming and not source.is_table:
        raise UserError(
            f"--streaming is for Parquet, WebDataset shards and Hub ids. {config.data} is read in place; leave it out."
        )
    sources = [source] if other is None else [source, other]
    refuse_unmatched([glob for glob in source.unmatched if all(glob in opened.unmatched for opened in sources)])
    if any(opened.is_table or opened.names_tables for opened in sources):
        return
    refuse_unused(config, "image_column", "a table as --data, such as Parquet or a Hub id")
    if not any(opened.has_columns for opened in sources):
        refuse_unused(config, "label_column", "a table or a list as --data, or a folder with a metadata.csv")


def refuse_shaping(config: DataConfig, source: str) -> None:
    """Refuse --exclude and --name-pattern for a source without paths, which the message calls `source`."""
    if config.exclude or config.name_pattern is not None:
        raise UserError(f"--exclude and --name-pattern have no effect on {source}. Leave them out.")


def _open_splits(config: DataConfig) -> ChosenSplits[Any, Any]:
    """Open --data and --eval-data, and choose their splits."""
    source = open_source(config.data or DEMO_DATA, config)
    eval_source = None if config.eval_data is None else open_source(config.eval_data, config, "--eval-data")
    refuse_table_settings(config, source, eval_source)
    return choose_splits(config, source, eval_source)


def _shape(contents: Contents, name_pattern: str | None, exclusion: Exclusion) -> Indexes:
    """Apply --exclude and --name-pattern to each index. It is read only when needed, as that may copy a large table."""

    def shaped(read_index: Callable[[], Index]) -> Index:
        index = read_index()
        if contents.is_table:  # Excluded files were never listed, but a table's rows are known only now.
            index = exclusion.apply(index)
        return with_name_pattern(index, name_pattern)

    indexes: Indexes = {name: partial(shaped, read_index) for name, read_index in contents.indexes.items()}
    if contents.is_table and exclusion.unmatched:  # Only the rows can tell whether the remaining globs match.
        return {name: _read_now(read_index) for name, read_index in indexes.items()}
    return indexes


def _read_now(read_index: Callable[[], Index]) -> Callable[[], Index]:
    index = read_index()
    return lambda: index


def _lay_out(indexes: Indexes, is_table: bool) -> Splits:
    """Return the splits of a source. A table's names of files say nothing of splits, unlike the folders of files."""
    if len(indexes) > 1:
        return {name: partial(_read_images, read_index) for name, read_index in indexes.items()}
    (name,) = indexes
    index = indexes[name]()
    if is_table and index.splits is None:
        return {name: index.images}
    return splits_of(index)


def _open_slices(open_split: Callable[[], Images]) -> Images:
    return sliced(open_split())


def _read_images(read_index: Callable[[], Index]) -> Images:
    return read_index().images()
