"""The index of a folder or archive, with what its metadata tables, its lists or a JSON beside each image say."""

import io
import json
import logging
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import MAX_BYTES, decode_text
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.index import Index, Texts, texts
from ssl_models.data.sources.folders import Listing, image_rows, suffix
from ssl_models.data.sources.masks_among_images import label_rows
from ssl_models.data.sources.path_lists import NoImages, PathTable, parse_list, parse_records
from ssl_models.data.sources.split_names import is_split_layout, is_split_name

log = logging.getLogger(__name__)

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv")
_LISTS = ("txt", "csv", "tsv", "lst")
_SIDECARS_LOOKED_AT = 16

Described = tuple[int, PathTable, list[int | None]]
"""A table's row in the listing, its columns, and the image that each of its paths names."""


def side_tables(paths: Sequence[str]) -> list[int]:
    """Return their rows. A list that is named after a split counts only in the top folder."""
    top = posixpath.dirname(posixpath.commonprefix([*paths]))
    return [
        row
        for row, path in enumerate(paths)
        if (ending := suffix(path)) in (*_LISTS, "jsonl", "parquet")
        and (
            posixpath.basename(path).lower() in _METADATA
            or (ending in _LISTS and posixpath.dirname(path) == top and is_split_name(_stem(path)))
        )
    ]


def has_side_files(paths: Sequence[str]) -> bool:
    """Whether any file may have columns."""
    return bool(side_tables(paths)) or any(suffix(path) == "json" for path in paths)


def index_of_listing(listing: Listing, label_column: str | None) -> Index:
    """An image that no table names has no label. Where the tables give splits, it is in none."""
    tables = side_tables(listing.paths)
    rows = image_rows(listing.paths, listing.location, tables, listing.store.read)
    masks = label_rows(listing, rows)
    if masks:
        log.info(f"{len(masks):,} file(s) of {listing.location} label other images, and are not taken for images.")
    rows = sorted(set(rows) - masks, key=listing.paths.__getitem__)
    paths = [listing.paths[row] for row in rows]
    index = Index(location=str(listing.location), store=listing.store, rows=np.array(rows), paths=texts(paths))

    finder = _Finder(paths) if tables else None
    described = [found for row in tables if finder and (found := _read(listing, row, label_column, finder))]
    _refuse_mismatch(listing, paths, described)
    labels = _column(listing, paths, described, "label", lambda table: table.labels)
    if labels is None:
        labels = _sidecar_labels(listing, paths, label_column)
    if label_column is not None and labels is None:
        raise UserError(f"--label-column is {label_column}, but no table in {listing.location} gives such labels.")
    groups = _column(listing, paths, described, "group", lambda table: table.groups)
    index = replace(index, labels=labels, groups=groups)
    if listing.splits:
        return replace(index, splits=texts(listing.splits.get(path, "") for path in paths))
    return _with_listed_splits(index, listing, described)


def _stem(path: str) -> str:
    return posixpath.basename(path).rpartition(".")[0]


def _read(listing: Listing, row: int, label_column: str | None, finder: "_Finder") -> Described | None:
    """Return None for a file that has such a name, but is not about images."""
    path, name = listing.paths[row], listing.store.name(row)
    starts = (posixpath.dirname(path), path.rpartition(".")[0])

    def exists(listed: str) -> bool:
        return bool(finder.find(starts, listed))

    try:
        content = listing.store.read(row)
        if len(content) > MAX_BYTES:
            raise UserError(f"{name} is larger than {MAX_BYTES:,} bytes, the limit. Give it as --data instead.")
        if suffix(path) in _LISTS:
            table = parse_list(decode_text(content, "surrogateescape"), name, label_column, exists)
        else:
            records = _records(content, name)
            header = list(dict.fromkeys(key for record in records for key, x in record.items() if _is_plain(x)))
            cells = [["" if record.get(key) is None else str(record[key]) for key in header] for record in records]
            table = parse_records(header, cells, name, label_column, exists)
    except NoImages:
        if posixpath.basename(path).lower() in _METADATA and len(content.strip().splitlines()) < 2:
            raise UserError(f"{name} has no rows. Export it again, or leave it out with --exclude.") from None
        log.info(f"{name} names no images, so no labels or splits are taken from it.")
        return None
    except BrokenImage as error:
        raise UserError(f"{name} cannot be read: {error}. Fix it, or leave it out with --exclude.") from None
    images: list[int | None] = []
    for listed in table.paths:
        found = finder.find(starts, listed)
        if len(found) > 1:
            raise UserError(f"{name} names {listed}, and several images have that name. Add their folders to it.")
        images.append(found[0] if found else None)
    log.info(f"{name} describes {len(images) - images.count(None):,} image(s).")
    return row, table, images


def _records(content: bytes, name: str) -> list[dict[str, Any]]:
    if suffix(name) == "parquet":
        import pyarrow.parquet

        try:
            return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{name} is not a whole Parquet file ({error}). Copy it again.") from None
    text = decode_text(content, "surrogateescape")
    if text.lstrip().startswith("["):
        records = _parse_json(text, name, first_line=1)
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = [_parse_json(line, name, number) for number, line in lines if line.strip()]
    if not all(isinstance(record, dict) for record in records):
        raise UserError(f'{name} must hold an object on each line, as in {{"file_name": "1.jpg", "label": "cat"}}.')
    return records


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{name}, line {line:,}, is not whole JSON ({error.msg}). Fix or remove it.") from None
    except RecursionError:
        raise UserError(f"{name}, line {first_line:,}, is nested too deeply. Fix or remove it.") from None


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float)


def _refuse_mismatch(listing: Listing, paths: Sequence[str], described: Sequence[Described]) -> None:
    """A table may name more images than were downloaded, or fewer than are here. Both at once is a misspelling."""
    named = {image for _, _, images in described for image in images if image is not None}
    folders = {posixpath.dirname(paths[image]) for image in named}
    passed_over = (path for at, path in enumerate(paths) if at not in named)
    unnamed = next((path for path in passed_over if not named or posixpath.dirname(path) in folders), None)
    for row, table, images in described:
        if None in images and unnamed is not None:
            raise UserError(
                f"{listing.store.name(row)} names {images.count(None):,} image(s) that are not there, such as "
                f"{table.paths[images.index(None)]}, while it lacks others that are, such as {unnamed}. Fix those "
                "names, or leave the table or those images out with --exclude."
            )


def _column(
    listing: Listing,
    paths: Sequence[str],
    described: Sequence[Described],
    what: str,
    cells_of: Callable[[PathTable], list[str] | None],
) -> Texts | None:
    """Return what the tables say of each image, or None if they say nothing."""
    column = [""] * len(paths)
    for row, table, images in described:
        for image, cell in zip(images, cells_of(table) or (), strict=False):
            if image is None or not cell:
                continue
            if column[image] not in ("", cell):
                raise UserError(
                    f"{listing.store.name(row)} gives {paths[image]} the {what} {cell}, and it already has "
                    f"{column[image]}. Keep one."
                )
            column[image] = cell
    return texts(column) if any(column) else None


def _with_listed_splits(index: Index, listing: Listing, described: Sequence[Described]) -> Index:
    """From a column of splits, or from the names of lists such as train.txt. An image in two splits gets two rows."""
    by_name = is_split_layout({_stem(listing.paths[row]) for row, _, _ in described})
    members = set()
    for row, table, images in described:
        stem = _stem(listing.paths[row])
        usual = stem if by_name and is_split_name(stem) else ""
        for image, split in zip(images, table.splits or [""] * len(images), strict=True):
            if image is not None and (split or usual):
                members.add((image, split or usual))
    if not members:
        return index
    members |= {(image, "") for image in set(range(len(index))) - {image for image, _ in members}}
    places, splits = zip(*sorted(members), strict=True)
    return replace(index.take(np.array(places)), splits=texts(splits))


def _sidecar_labels(listing: Listing, paths: Sequence[str], label_column: str | None) -> Texts | None:
    """Return the labels of `a.json` or `a.cls` beside each `a.jpg`, as WebDataset has them, or None."""
    sidecars = {
        path.rpartition(".")[0]: row for row, path in enumerate(listing.paths) if suffix(path) in ("json", "cls")
    }
    rows = [sidecars.get(path.rpartition(".")[0]) for path in paths] if sidecars else []
    present = [row for row in rows if row is not None]
    keys = LABEL_NAMES if label_column is None else (label_column,)

    def label(row: int) -> str:
        name = listing.store.name(row)
        try:
            text = decode_text(listing.store.read(row), "surrogateescape")
        except BrokenImage as error:
            raise UserError(f"{name} cannot be read: {error}. Fix it, or leave it out with --exclude.") from None
        if suffix(name) == "cls":
            return text.strip()
        record = _parse_json(text, name, first_line=1) if text.strip() else {}
        return next((str(record[key]) for key in keys if isinstance(record, dict) and _is_plain(record.get(key))), "")

    if not any(map(label, present[:: len(present) // _SIDECARS_LOOKED_AT + 1])):
        return None
    log.info(f"The labels are those of the files beside the images, such as {listing.store.name(present[0])}.")
    return texts("" if row is None else label(row) for row in rows)


class _Finder:
    """A path starts at its table's folder, as for `datasets`, or at the folder that the table is named after.

    Failing that, it is known by as much of its end as any image has, with its suffix or without.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._places = {path: at for at, path in enumerate(paths)}
        self._by_ending: dict[str, list[int]] = defaultdict(list)

    def find(self, starts: Sequence[str], path: str) -> list[int]:
        """Return the places of the images that `path` may mean."""
        for start in starts:
            place = self._places.get(posixpath.normpath(posixpath.join(start, path)))
            if place is not None:
                return [place]
        if not self._by_ending:
            for known, place in self._places.items():
                for ending in _endings(known):
                    self._by_ending[ending].append(place)
                    self._by_ending[ending.rpartition(".")[0]].append(place)
        found = next(filter(None, map(self._by_ending.get, _endings(path))), [])
        # Kaggle's train.csv names 1.png, which both train_images/ and test_images/ hold.
        named_alike = [place for place in found if self._paths[place].startswith(starts[-1])]
        return named_alike if len(found) > 1 and named_alike else found


def _endings(path: str) -> list[str]:
    """The longest first."""
    parts = unicodedata.normalize("NFC", path).casefold().split("/")[-3:]
    return ["/".join(parts[at:]) for at in range(len(parts))]
