"""What lies at the place that `--data` names: files, tables, or a list of paths."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.lent import DATASET_PREFIX, borrow
from ssl_models.core.records import users_files
from ssl_models.core.settings.data import is_demo
from ssl_models.data.formats.photos import NIFTI_SUFFIXES, SUFFIXES
from ssl_models.data.index import WHOLE
from ssl_models.data.sources import archives
from ssl_models.data.sources.folders import FileStore, Listing, suffix, walk
from ssl_models.data.sources.repositories import declared_splits
from ssl_models.data.sources.shaping import Exclusion
from ssl_models.data.sources.split_names import splits_of_shards
from ssl_models.data.sources.urls import is_url, list_url, with_numbers
from ssl_models.data.sources.webdataset import is_webdataset

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+|@[\w./-]+){0,2}")
_LIST_SUFFIXES = ("txt", "lst", "list", "csv", "tsv", "")
_TABLE_SUFFIXES = ("parquet", "arrow")
_PACKED_ENDINGS = (*archives.ENDINGS, ".parquet", ".arrow")
"""The endings of files that hold many images."""
_KINDS = (
    "a folder, a zip or tar archive, a text list of paths, Parquet files, a saved data set or a Hub id (owner/name)"
)
_MAX_SUGGESTED_NAMES = 1000
_MAX_PREVIEWS = 1000
_PACKED_BYTES_PER_PREVIEW_BYTE = 10


@dataclass(frozen=True)
class TableSplits:
    """Tables that `datasets` reads: Parquet, Arrow, WebDataset shards, or a data set on the Hub."""

    location: str
    root: Path
    """What the paths in their cells are relative to."""
    splits: dict[str, Callable[[], Any]]
    """For each split, a function that opens its `Dataset` or `IterableDataset`."""

    def title(self, split: str) -> str:
        """Return the name of one split's table, which also begins the names of its rows."""
        return f"{self.location} ({split})" if split else self.location


Located = Listing | TableSplits | Path
"""The files of a folder or archive, tables, or the file of a list of paths."""


def locate(location: str, streaming: bool, flag: str, exclusion: Exclusion | None = None) -> Located:
    """Return the files or tables at `location` that `exclusion` leaves, or the file of a list of paths.

    `location` is a path, a pattern of paths, a Hub id, a URL, or the name of a lent data set. Messages call it `flag`.
    """
    if _is_hub_id(location):
        return TableSplits(location, Path.cwd(), _tables_module().hub_tables(location, streaming))
    if location.startswith(DATASET_PREFIX):
        return TableSplits(location, Path.cwd(), _tables_module().given_tables(borrow(location), streaming))

    locator = _Locator(location, streaming, Exclusion() if exclusion is None else exclusion)
    if is_url(location):
        return locator.among_urls(list_url(location, flag), flag)
    path = Path(absolute(location))
    with reading_of(location, flag):
        repository, colon, configuration = str(path).rpartition(":")
        if colon and not path.exists() and Path(repository, "README.md").is_file():
            return locator.in_folder(Path(repository), configuration)
        if _is_saved_dataset(path):
            return TableSplits(absolute(location), path, _tables_module().saved_tables(path, streaming))
        if path.is_dir():
            return locator.in_folder(path, configuration=None)
        if path.is_file():
            if path.name.lower().endswith((*_PACKED_ENDINGS, ".tif", ".tiff")):
                return locator.among_files(path.parent, [path.name], declared={})
            if suffix(path.name) in _LIST_SUFFIXES:
                return path
            raise UserError(f"{flag} is {location}, a kind of file that cannot be read as a data set. Give {_KINDS}.")

    matches = _expand_pattern(str(path))
    if matches:
        return locator.among_matches(matches)
    siblings = [sibling.name for sibling in islice(path.parent.glob("*"), _MAX_SUGGESTED_NAMES)]
    raise UserError(f"{flag} is {location}, which does not exist.{did_you_mean(path.name, siblings)} Give {_KINDS}.")


def absolute(location: str) -> str:
    """Return a location that means the same from any working directory."""
    if _is_name(location) or is_url(location):
        return location
    return os.path.abspath(Path(location).expanduser())


def short_name(location: str) -> str:
    """Return the last part of a path, or the whole of a Hub id or of a demo's name."""
    if _is_name(location):
        return location
    return Path(absolute(location)).name


@contextmanager
def reading_of(location: str, flag: str) -> Iterator[None]:
    """Turn an error of the file system into a `UserError` that names the flag and its location."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{flag} is {location}, which cannot be read: {error.strerror}.") from None


@dataclass(frozen=True)
class _Locator:
    """Decides whether the files at one location are images, archives of images, or tables."""

    location: str
    streaming: bool
    exclusion: Exclusion

    def in_folder(self, root: Path, configuration: str | None) -> Listing | TableSplits:
        """Return what a folder holds. If its README declares configurations, only the files of one count."""
        paths = self._without_excluded(walk(root, self.exclusion.leaves_out))
        declared = declared_splits(root, paths, configuration)
        if declared:
            names_splits = set(declared.values()) != {WHOLE}
            return self.among_files(root, list(declared), declared if names_splits else {})
        located = self.among_files(root, paths, declared={})
        if isinstance(located, TableSplits):
            _refuse_several_versions(root, paths)
        return located

    def among_matches(self, matches: Sequence[Path]) -> Listing | TableSplits:
        """Return what the files hold that a pattern has matched."""
        root = Path(os.path.commonpath([match.parent for match in matches]))
        paths = [match.relative_to(root).as_posix() for match in matches]
        paths = self._without_excluded(users_files(root, paths, is_whole=False))
        return self.among_files(root, paths, declared={})

    def among_urls(self, urls: Sequence[str], flag: str) -> TableSplits:
        """Return the tables among these files on object storage. Tars win, as Parquet beside them describes them."""
        folder = os.path.commonprefix([*urls]).rpartition("/")[0]  # noqa: RUF071 (A URL is no path.)
        paths = self._without_excluded([url[len(folder) + 1 :] for url in urls])
        for builder, ending in (("webdataset", ".tar"), ("parquet", ".parquet")):
            shards = [path for path in paths if path.lower().endswith(ending)]
            if shards:
                files = [f"{folder}/{shard}" for shard in shards]
                tables = _tables_module().shard_tables(builder, files, splits_of_shards(shards), self.streaming)
                return TableSplits(self.location, Path.cwd(), tables)
        raise UserError(
            f"{flag} is {self.location}, where there are no Parquet files or WebDataset tars. Only those are read from "
            "a URL; copy or mount anything else."
        )

    def among_files(self, root: Path, paths: Sequence[str], declared: Mapping[str, str]) -> Listing | TableSplits:
        """Return what these files hold. `declared` has each path's split, where a README gives it.

        Image files win, so that a stray archive or table among them changes nothing.
        """
        if (SUFFIXES | NIFTI_SUFFIXES).isdisjoint(map(suffix, paths)):
            packed = self._among_packed_files(root, paths, declared)
            if packed is not None:
                return packed
        listing = Listing(FileStore(root, paths), paths, root, declared)
        _refuse_previews_beside_packed_files(listing)
        return listing

    def _among_packed_files(
        self, root: Path, paths: Sequence[str], declared: Mapping[str, str]
    ) -> Listing | TableSplits | None:
        """Return the tables among the files, or else the contents of the archives. Return None if there are neither."""
        archive_paths = sorted(path for path in paths if path.lower().endswith(archives.ENDINGS))
        # img2dataset writes a table of addresses beside each tar. Such tables only describe the archives.
        describing_stems = {path.partition(".tar")[0] for path in archive_paths}
        if archive_paths:
            describing_stems.add("metadata")
        for builder in _TABLE_SUFFIXES:
            tables = [path for path in paths if suffix(path) == builder]
            shards = sorted(path for path in tables if path.rpartition(".")[0] not in describing_stems)
            if shards:
                return self._table_splits(builder, root, shards, declared)

        if not archive_paths:
            return None
        first = archive_paths[0]
        if is_webdataset(root / first) or (self.streaming and suffix(first) != "zip"):
            return self._table_splits("webdataset", root, archive_paths, declared)
        splits = [declared.get(path) for path in archive_paths]
        return archives.list_archives([root / path for path in archive_paths], self.location, splits, self.exclusion)

    def _table_splits(
        self, builder: str, root: Path, shards: Sequence[str], declared: Mapping[str, str]
    ) -> TableSplits:
        """Return the tables that one of `datasets`' builders makes of these files."""
        if declared:
            splits = [declared[shard] for shard in shards]
        else:
            shared_folder = os.path.commonpath([os.path.dirname(shard) for shard in shards])
            splits = splits_of_shards([shard[len(shared_folder) :] for shard in shards])
        tables = _tables_module().shard_tables(builder, [root / shard for shard in shards], splits, self.streaming)
        return TableSplits(absolute(self.location), root, tables)

    def _without_excluded(self, paths: list[str]) -> list[str]:
        if not self.exclusion:
            return paths
        return [paths[index] for index in self.exclusion.kept(paths, self.location)]


def _is_name(location: str) -> bool:
    """Return whether it names a demo, a data set on the Hub, or one that a call from Python has lent."""
    return is_demo(location) or _is_hub_id(location) or location.startswith(DATASET_PREFIX)


def _is_hub_id(location: str) -> bool:
    """Return whether a location has the form owner/name, and cannot well be a path."""
    is_file_name = location.lower().endswith((*archives.ENDINGS, ".parquet", ".txt", ".csv"))
    owner = location.partition("/")[0]
    return bool(_HUB_ID.fullmatch(location)) and not is_file_name and not Path(owner).exists()


def _is_saved_dataset(path: Path) -> bool:
    """Return whether `save_to_disk` of `datasets` wrote this folder."""
    has_description = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    return has_description and any(path.glob("**/*.arrow"))


def _expand_pattern(pattern: str) -> list[Path]:
    """Return the files that match a pattern with `*`, or with a range such as `{000..127}`."""
    numbered = with_numbers(pattern)
    if numbered is None:
        return [path for path in map(Path, sorted(glob.glob(pattern, recursive=True))) if path.is_file()]
    files = list(map(Path, numbered))
    for file in files:
        if not file.is_file():
            raise UserError(f"{pattern} includes {file}, which does not exist.")
    return files


def _refuse_several_versions(root: Path, paths: Sequence[str]) -> None:
    """Refuse folders such as 160px/ and 320px/, whose tables have the same names and so hold the same images."""
    folders_with_table = defaultdict(set)
    for path in paths:
        top_folder, slash, table = path.partition("/")
        is_partition = "=" in top_folder  # Such as year=2024, which is a part of one table.
        if slash and suffix(table) in _TABLE_SUFFIXES and "train" in table.lower() and not is_partition:
            folders_with_table[table].add(top_folder)
    versions = sorted({folder for folders in folders_with_table.values() if len(folders) > 1 for folder in folders})
    if versions:
        raise UserError(
            f"{', '.join(versions)} in {root} each hold a training split. Give one, such as {root / versions[0]}, or "
            f"join them with a pattern: '{root}/**/*.parquet'."
        )


def _refuse_previews_beside_packed_files(listing: Listing) -> None:
    """Refuse a few pictures beside far larger tables or archives, since they may be only their previews."""
    image_rows = np.flatnonzero([suffix(path) in SUFFIXES for path in listing.paths])
    if not 0 < len(image_rows) < _MAX_PREVIEWS:
        return
    packed_rows = np.flatnonzero(
        [path.lower().endswith(_PACKED_ENDINGS) and not path.endswith("metadata.parquet") for path in listing.paths]
    )
    if not len(packed_rows):
        return
    packed_bytes = listing.store.byte_sizes(packed_rows).sum()
    image_bytes = listing.store.byte_sizes(image_rows).sum()
    if packed_bytes > _PACKED_BYTES_PER_PREVIEW_BYTE * image_bytes:
        image = listing.paths[image_rows[0]]
        packed = listing.paths[packed_rows[0]]
        raise UserError(
            f"{listing.location} holds {len(image_rows):,} image file(s), such as {image}, and far more in files such "
            f"as {packed}. For the first add --exclude '*.{suffix(packed)}', and for the second "
            f"--exclude '*.{suffix(image)}'."
        )


def _tables_module() -> Any:
    """Import `tables` only when a table is opened, since `datasets` takes a second to import."""
    from ssl_models.data.sources import tables

    return tables
