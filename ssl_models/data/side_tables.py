"""Labels and splits from the tables that lie among images: `datasets`' metadata files, and lists such as train.txt."""

import io
import json
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ssl_models.data.csv_files import MAX_BYTES, decode_text
from ssl_models.data.decode import BrokenImage
from ssl_models.data.folders import Listing, Splits, image_rows, split_by_folders, suffix
from ssl_models.data.path_lists import Entry, entries_of_rows, entries_of_text
from ssl_models.data.splits import is_split_layout, is_split_name
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv")
_LISTS = ("txt", "csv", "tsv", "lst")


def side_tables(paths: Sequence[str]) -> list[int]:
    """Their rows. A list that is named after a split counts only in the top folder."""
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


def open_listing(listing: Listing, label_column: str | None) -> Splits:
    """An image that no table names has no label. Where the tables give splits, it is left out."""
    tables = {row: _read(listing, row, label_column) for row in side_tables(listing.paths)}
    finder = _Finder(listing.paths) if tables else None
    found = {row: own for row, x in tables.items() if finder and (own := finder.match(listing, row, x))}
    rows = image_rows(listing.paths, listing.location, found, listing.store.read)
    labels = {image: x.label for own in found.values() for image, x in own if x.label}
    if label_column is not None and not labels:
        raise UserError(f"--label-column is {label_column}, but no table in {listing.location} gives such labels.")
    splits = {row: {listing.splits[path]} for row, path in enumerate(listing.paths) if path in listing.splits}
    by_name = is_split_layout({_stem(listing.paths[row]) for row in found})
    for row, own in found.items() if not splits else ():
        stem = _stem(listing.paths[row])
        for image, entry in own:
            if name := entry.split or (stem if by_name and is_split_name(stem) else ""):
                splits.setdefault(image, set()).add(name)
    for row in found:
        log.info(f"{listing.store.name(row)} describes {len(found[row]):,} image(s).")
    if labels and (bare := len(set(rows) - {image for own in found.values() for image, _ in own})) and not splits:
        log.warning(f"{bare:,} image(s) of {listing.location} are in none of its tables, and so have no label.")
    return split_by_folders(listing.store, listing.paths, rows, labels, splits, str(listing.location))


def _stem(path: str) -> str:
    return posixpath.basename(path).rpartition(".")[0]


def _read(listing: Listing, row: int, label_column: str | None) -> list[Entry]:
    """A file of that name need not be about images."""
    name, ending = listing.store.name(row), suffix(listing.paths[row])
    try:
        if len(content := listing.store.read(row)) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        if ending in _LISTS:
            return entries_of_text(decode_text(content, "surrogateescape"), name, label_column)
        records = _records(content, ending)
        header = list(dict.fromkeys(key for record in records for key, x in record.items() if _is_plain(x)))
        rows = [["" if record.get(key) is None else str(record[key]) for key in header] for record in records]
        return entries_of_rows(header, rows, name, label_column)
    except (UserError, BrokenImage, ValueError, AttributeError, OSError, RecursionError) as error:
        if label_column is not None and isinstance(error, UserError):
            raise
        log.warning(f"No labels or splits are taken from {name}: {error}")
        return []


def _records(content: bytes, ending: str) -> list[dict[str, Any]]:
    if ending == "jsonl":
        text = decode_text(content).strip()
        return json.loads(text) if text[:1] == "[" else [json.loads(x) for x in re.split("[\r\n]", text) if x.strip()]
    import pyarrow.parquet

    return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float)


class _Finder:
    """A path starts at its table's folder, as for `datasets`, or at the folder that the table is named after.

    Failing that, it is known by as much of its end as only one image has.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._rows = {path: row for row, path in enumerate(paths)}
        self._by_ending: dict[str, list[int]] = defaultdict(list)

    def match(self, listing: Listing, table: int, entries: Sequence[Entry]) -> list[tuple[int, Entry]]:
        path = listing.paths[table]
        starts = posixpath.dirname(path), path.rpartition(".")[0]
        found = [(row, x) for x in entries if (row := self._find(starts, x.path)) is not None]
        if len(found) < len(entries):
            lost = next(x.path for x in entries if self._find(starts, x.path) is None)
            log.warning(
                f"{len(entries) - len(found):,} of the {len(entries):,} images that {listing.store.name(table)} names "
                f"are not in {listing.location}, such as {lost}."
            )
        return found

    def _find(self, starts: Sequence[str], path: str) -> int | None:
        for start in starts:
            if (row := self._rows.get(posixpath.normpath(posixpath.join(start, path)))) is not None:
                return row
        if not self._by_ending:
            for own, row in self._rows.items():
                for ending in _endings(own):
                    self._by_ending[ending].append(row)
        rows = next(filter(None, map(self._by_ending.get, _endings(path))), [])
        return rows[0] if len(rows) == 1 else None


def _endings(path: str) -> list[str]:
    """The longest first."""
    parts = path.casefold().split("/")[-3:]
    return ["/".join(parts[at:]) for at in range(len(parts))]
