"""The index of a folder or archive, with what the tables among its files say of the images.

Such a side table is a metadata.csv or the like in any folder, or a list such as train.txt in the top folder.
"""

import logging
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import MAX_BYTES, decode_text
from ssl_models.data.formats.records import as_header_and_rows, json_records, parquet_records
from ssl_models.data.index import Index, Texts, texts
from ssl_models.data.sources.folders import Listing, image_rows, suffix, without_suffix
from ssl_models.data.sources.masks_among_images import label_rows
from ssl_models.data.sources.path_lists import NoImages, PathTable, parse_list, parse_records
from ssl_models.data.sources.sidecars import read_side_file, sidecar_labels
from ssl_models.data.sources.split_names import is_split_layout, is_split_name

log = logging.getLogger(__name__)

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv")
_LIST_SUFFIXES = ("txt", "csv", "tsv", "lst")
_TABLE_SUFFIXES = (*_LIST_SUFFIXES, "jsonl", "parquet")
_MAX_PARTS_IN_TAIL = 3


class _SideTable(NamedTuple):
    """A table that has been read, with the images that it describes."""

    name: str
    """Its whole path, for messages."""
    stem: str
    """Its name without folders and suffix, which may be that of a split."""
    columns: PathTable
    images: list[int | None]
    """For each of its rows, the index of the image that it names, or None if there is no such image."""


def index_of_listing(listing: Listing, label_column: str | None) -> Index:
    """Return the index of the images among some files, sorted by path.

    An image that no table names has no label. Where the tables give splits, it is in none.
    """
    table_rows = side_tables(listing.paths)
    rows = _sorted_image_rows(listing, table_rows)
    paths = [listing.paths[row] for row in rows]
    tables = _read_tables(listing, table_rows, paths, label_column)
    _refuse_misspelt_names(paths, tables)

    labels = _merged_column(paths, tables, "label", lambda columns: columns.labels)
    if labels is None:
        labels = sidecar_labels(listing, paths, label_column)
    if labels is None and label_column is not None:
        raise UserError(f"--label-column is {label_column}, but no table in {listing.location} gives such labels.")
    index = Index(
        location=str(listing.location),
        store=listing.store,
        rows=np.array(rows),
        paths=texts(paths),
        labels=labels,
        groups=_merged_column(paths, tables, "group", lambda columns: columns.groups),
    )
    if listing.splits:
        return replace(index, splits=texts(listing.splits.get(path, "") for path in paths))
    return _with_listed_splits(index, tables)


def side_tables(paths: Sequence[str]) -> list[int]:
    """Return the indices of the paths that are named like side tables."""
    top_folder = posixpath.dirname(posixpath.commonprefix([*paths]))

    def is_list_of_split(path: str) -> bool:
        return suffix(path) in _LIST_SUFFIXES and posixpath.dirname(path) == top_folder and is_split_name(_stem(path))

    candidates = [row for row, path in enumerate(paths) if suffix(path) in _TABLE_SUFFIXES]
    return [row for row in candidates if _is_metadata(paths[row]) or is_list_of_split(paths[row])]


def has_side_files(paths: Sequence[str]) -> bool:
    """Return whether any of the files may have columns: a side table, or a JSON file beside an image."""
    return bool(side_tables(paths)) or any(suffix(path) == "json" for path in paths)


class _ImageFinder:
    """Finds the image that a path in a table means, by its index in `paths`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._image_by_path = {path: image for image, path in enumerate(paths)}
        self._images_by_tail: dict[str, list[int]] = defaultdict(list)  # Filled only if a path is not found as it is.

    def find(self, path: str, table_folder: str, table_without_suffix: str) -> list[int]:
        """Return the images that `path` may mean.

        A path starts at its table's folder, as for `datasets`, or at the folder that the table is named after. Failing
        that, it is known by as much of its end as any image has, with its suffix or without.
        """
        for start in (table_folder, table_without_suffix):
            image = self._image_by_path.get(posixpath.normpath(posixpath.join(start, path)))
            if image is not None:
                return [image]
        images = self._find_by_tail(path)
        # Kaggle's train.csv names 1.png, which both train_images/ and test_images/ hold.
        named_like_table = [image for image in images if self._paths[image].startswith(table_without_suffix)]
        return named_like_table or images

    def _find_by_tail(self, path: str) -> list[int]:
        if not self._images_by_tail:
            for image_path, image in self._image_by_path.items():
                for tail in _tails(image_path):
                    self._images_by_tail[tail].append(image)
                    self._images_by_tail[without_suffix(tail)].append(image)
        for tail in _tails(path):
            if tail in self._images_by_tail:
                return self._images_by_tail[tail]
        return []


def _tails(path: str) -> list[str]:
    """Return a path's last three parts, its last two and its last one, in lower case."""
    parts = unicodedata.normalize("NFC", path).casefold().split("/")[-_MAX_PARTS_IN_TAIL:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _stem(path: str) -> str:
    return posixpath.basename(path).rpartition(".")[0]


def _is_metadata(path: str) -> bool:
    return posixpath.basename(path).lower() in _METADATA_NAMES


def _sorted_image_rows(listing: Listing, table_rows: Sequence[int]) -> list[int]:
    """Return the listing's rows of the images, without those that are masks of others."""
    rows = image_rows(listing.paths, listing.location, table_rows, listing.store.read)
    masks = label_rows(listing, rows)
    if masks:
        log.info(f"{len(masks):,} file(s) of {listing.location} label other images, and are not taken for images.")
    return sorted(set(rows) - masks, key=listing.paths.__getitem__)


def _read_tables(
    listing: Listing, table_rows: Sequence[int], image_paths: Sequence[str], label_column: str | None
) -> list[_SideTable]:
    if not table_rows:
        return []
    finder = _ImageFinder(image_paths)
    tables = [_read_table(listing, row, label_column, finder) for row in table_rows]
    return [table for table in tables if table is not None]


def _read_table(listing: Listing, row: int, label_column: str | None, finder: _ImageFinder) -> _SideTable | None:
    """Read the file in this row of the listing. Return None if it is named like a side table, but names no images."""
    path = listing.paths[row]
    name = listing.store.name(row)
    folder = posixpath.dirname(path)
    path_without_suffix = path.rpartition(".")[0]

    def exists(listed_path: str) -> bool:
        return bool(finder.find(listed_path, folder, path_without_suffix))

    content = read_side_file(listing.store, row)
    try:
        columns = _parse_table(content, name, label_column, exists)
    except NoImages:
        if _is_metadata(path) and len(content.strip().splitlines()) < 2:
            raise UserError(f"{name} has no rows. Export it again, or leave it out with --exclude.") from None
        log.info(f"{name} names no images, so no labels or splits are taken from it.")
        return None

    images: list[int | None] = []
    for listed_path in columns.paths:
        candidates = finder.find(listed_path, folder, path_without_suffix)
        if len(candidates) > 1:
            raise UserError(f"{name} names {listed_path}, and several images have that name. Add their folders to it.")
        images.append(candidates[0] if candidates else None)
    log.info(f"{name} describes {len(images) - images.count(None):,} image(s).")
    return _SideTable(name, _stem(path), columns, images)


def _parse_table(content: bytes, name: str, label_column: str | None, exists: Callable[[str], bool]) -> PathTable:
    if len(content) > MAX_BYTES:
        raise UserError(f"{name} is larger than {MAX_BYTES:,} bytes, the limit. Give it as --data instead.")
    if suffix(name) in _LIST_SUFFIXES:
        return parse_list(decode_text(content, "surrogateescape"), name, label_column, exists)
    read_records = parquet_records if suffix(name) == "parquet" else json_records
    header, rows = as_header_and_rows(read_records(content, name), list_column=label_column)
    return parse_records(header, rows, name, label_column, exists)


def _refuse_misspelt_names(paths: Sequence[str], tables: Sequence[_SideTable]) -> None:
    """Refuse a table that names absent images while it leaves out present ones from the same folders.

    A table may name more images than were downloaded, or fewer than are here. Both at once is a misspelling.
    """
    named = {image for table in tables for image in table.images if image is not None}
    described_folders = {posixpath.dirname(paths[image]) for image in named}
    unnamed = (path for image, path in enumerate(paths) if image not in named)
    left_out = next((path for path in unnamed if not named or posixpath.dirname(path) in described_folders), None)
    if left_out is None:
        return
    for table in tables:
        if None in table.images:
            absent = table.columns.paths[table.images.index(None)]
            raise UserError(
                f"{table.name} names {table.images.count(None):,} image(s) that are not there, such as {absent}, "
                f"while it lacks others that are, such as {left_out}. Fix those names, or leave the table or those "
                "images out with --exclude."
            )


def _merged_column(
    paths: Sequence[str], tables: Sequence[_SideTable], noun: str, cells_of: Callable[[PathTable], list[str] | None]
) -> Texts | None:
    """Return what one column of the tables says of each image, or None if nothing. Messages call a cell `noun`."""
    column = [""] * len(paths)
    for table in tables:
        for image, cell in zip(table.images, cells_of(table.columns) or (), strict=False):
            if image is None or not cell:
                continue
            if column[image] not in ("", cell):
                raise UserError(
                    f"{table.name} gives {paths[image]} the {noun} {cell}, and it already has {column[image]}. "
                    "Keep one. For a classifier with several labels for an image, join them in one cell, as in cat;dog."
                )
            column[image] = cell
    return texts(column) if any(column) else None


def _with_listed_splits(index: Index, tables: Sequence[_SideTable]) -> Index:
    """Add the splits that a column gives, or the names of lists such as train.txt. An image in two gets two rows."""
    names_give_splits = is_split_layout({table.stem for table in tables})
    memberships: set[tuple[int, str]] = set()
    for table in tables:
        split_of_table = table.stem if names_give_splits and is_split_name(table.stem) else ""
        cells = table.columns.splits or [""] * len(table.images)
        for image, cell in zip(table.images, cells, strict=True):
            split = cell or split_of_table
            if image is not None and split:
                memberships.add((image, split))
    if not memberships:
        return index
    in_no_split = set(range(len(index))) - {image for image, _ in memberships}
    memberships |= {(image, "") for image in in_no_split}
    images, splits = zip(*sorted(memberships), strict=True)
    return replace(index.take(np.array(images)), splits=texts(splits))
