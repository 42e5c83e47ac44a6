"""Read what `locate` has found into indexes. This is the one place that tells files, tables and lists apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.index import WHOLE, Index
from ssl_models.data.sources.addresses import is_table_row
from ssl_models.data.sources.folders import Listing
from ssl_models.data.sources.list_index import index_of_table, read_path_table
from ssl_models.data.sources.locating import Located, TableSplits, locate, reading_of
from ssl_models.data.sources.shaping import Exclusion
from ssl_models.data.sources.side_tables import has_side_files, index_of_listing
from ssl_models.data.stores import Store

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream

Indexes = dict[str, Callable[[], Index]]
"""For each split that is stored apart, as a table's may be, a function that gives its index. Else only WHOLE."""


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The samples of a source, with what the source itself says of them."""

    indexes: Indexes = field(default_factory=dict)
    streams: "Mapping[str, Callable[[], Stream]] | None" = None
    """In place of `indexes`, for a table with --streaming."""
    is_table: bool = False
    has_columns: bool = False
    """Whether a list, or a table among its images, gives the labels."""
    names_tables: bool = False
    """Whether it is a list of the rows of tables."""


def read_contents(located: Located, location: str, flag: str, config: DataConfig, exclusion: Exclusion) -> Contents:
    """Read what lies at `location`, which the user gave as `flag`."""
    match located:
        case Listing():
            return _read_files(located, config)
        case TableSplits():
            return _read_tables(located, config, exclusion)
        case Path():
            with reading_of(location, flag):
                return _read_list(located, config, exclusion)


def _read_files(listing: Listing, config: DataConfig) -> Contents:
    # --label-column may be meant for --eval-data alone, so it binds only files that may have columns.
    has_columns = config.label_column is not None and has_side_files(listing.paths)
    index = index_of_listing(listing, config.label_column if has_columns else None)
    return Contents(indexes={WHOLE: lambda: index}, has_columns=has_columns)


def _read_tables(tables: TableSplits, config: DataConfig, exclusion: Exclusion) -> Contents:
    # These import `datasets`, which takes a second.
    from ssl_models.data.sources.streams import stream_splits
    from ssl_models.data.sources.table_index import table_index

    if config.streaming:
        return Contents(streams=stream_splits(tables, config, exclusion), is_table=True)
    if len(tables.splits) > 1 and "(?P<split>" in (config.name_pattern or ""):
        raise UserError(
            f"{tables.location} has the splits {', '.join(tables.splits)}, and --name-pattern finds others. "
            "Leave that group out of the pattern, or give the files of one split as --data."
        )

    # Decided before any split is read, since a glob that matches rows of one split must apply to the others too.
    wants_paths = bool(exclusion.unmatched or config.name_pattern)
    indexes: Indexes = {split: partial(table_index, tables, split, config, wants_paths) for split in tables.splits}
    return Contents(indexes=indexes, is_table=True)


def _read_list(file: Path, config: DataConfig, exclusion: Exclusion) -> Contents:
    table, root = read_path_table(file, config.label_column, exclusion)
    index = index_of_table(file, table, root, partial(_open_listed_table, config.image_column))
    return Contents(indexes={WHOLE: lambda: index}, has_columns=True, names_tables=is_table_row(table.paths[0]))


def _open_listed_table(image_column: str | None, location: str, split: str) -> tuple[Store, int]:
    """Return the store and the number of the images in a table whose rows a list names."""
    from ssl_models.data.sources.table_index import table_index

    tables = locate(location, streaming=False, flag="A table in the list")
    if not isinstance(tables, TableSplits) or split not in tables.splits:
        raise UserError(f"The list names rows of {location}, which is no such table any more. Write it again.")
    index = table_index(tables, split, DataConfig(image_column=image_column))
    return index.store, len(index)
