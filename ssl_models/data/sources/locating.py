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
from ssl_models.core.outputs import users_files
from ssl_models.core.settings.data import is_demo
from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.index import WHOLE
from ssl_models.data.sources import archives
from ssl_models.data.sources.folders import FileStore, Listing, suffix, walk
from ssl_models.data.sources.repositories import declared_splits
from ssl_models.data.sources.shaping import Exclusion
from ssl_models.data.sources.split_names import splits_of_shards
from ssl_models.data.sources.webdataset import is_webdataset

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+|@[\w./-]+){0,2}")
_LIST_SUFFIXES = ("txt", "lst", "list", "csv", "tsv", "")
_KINDS = (
    "a folder, a zip or tar archive, a text list of paths, Parquet files, a saved data set or a Hub id (owner/name)"
)
_FEW_IMAGES = 1000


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


def locate(
    location: str, streaming: bool, flag: str, exclusion: Exclusion | None = None
) -> Listing | TableSplits | Path:
    """Return the files or tables at `location` that `exclusion` leaves, or the file of a list of paths."""
    exclusion = Exclusion() if exclusion is None else exclusion
    if _is_hub_id(location):
        return TableSplits(location, Path.cwd(), _tables().hub_tables(location, streaming))
    path = Path(absolute(location))
    with reading_of(location, flag):
        folder, colon, configuration = str(path).rpartition(":")
        if colon and not path.exists() and Path(folder, "README.md").is_file():
            return _in_folder(location, streaming, exclusion, Path(folder), configuration)
        is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
        if is_saved and any(path.glob("**/*.arrow")):
            return TableSplits(absolute(location), path, _tables().saved_tables(path, streaming))
        if path.is_dir():
            return _in_folder(location, streaming, exclusion, path, None)
        if path.is_file():
            if path.name.lower().endswith((*archives.ENDINGS, ".parquet", ".arrow", ".tif", ".tiff")):
                return _among(location, streaming, exclusion, path.parent, [path.name])
            if suffix(path.name) in _LIST_SUFFIXES:
                return path
            raise UserError(f"{flag} is {location}, a kind of file that cannot be read as a data set. Give {_KINDS}.")
    if matches := _expand(str(path)):
        root = Path(os.path.commonpath([match.parent for match in matches]))
        paths = [match.relative_to(root).as_posix() for match in matches]
        return _among(
            location, streaming, exclusion, root, _kept(users_files(root, paths, is_whole=False), exclusion, location)
        )
    siblings = [sibling.name for sibling in islice(path.parent.glob("*"), 1000)]
    raise UserError(f"{flag} is {location}, which does not exist.{did_you_mean(path.name, siblings)} Give {_KINDS}.")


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
def reading_of(location: str, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{flag} is {location}, which cannot be read: {error.strerror}.") from None


def _kept(paths: list[str], exclusion: Exclusion, location: str) -> list[str]:
    return [paths[at] for at in exclusion.kept(paths, location)] if exclusion else paths


def _in_folder(
    location: str, streaming: bool, exclusion: Exclusion, root: Path, configuration: str | None
) -> Listing | TableSplits:
    paths = _kept(walk(root, exclusion.leaves_out), exclusion, location)
    if declared := declared_splits(root, paths, configuration):
        given = {} if {*declared.values()} == {WHOLE} else declared
        return _among(location, streaming, exclusion, root, list(declared), given)
    found = _among(location, streaming, exclusion, root, paths)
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
    location: str,
    streaming: bool,
    exclusion: Exclusion,
    root: Path,
    paths: Sequence[str],
    given: Mapping[str, str] = {},
) -> Listing | TableSplits:
    """Image files win, so that a stray archive or table among them changes nothing. `given` has each path's split."""

    def tables(builder: str, shards: Sequence[str]) -> TableSplits:
        shared = os.path.commonpath([os.path.dirname(path) for path in shards])
        splits = [given[x] for x in shards] if given else splits_of_shards([x[len(shared) :] for x in shards])
        return TableSplits(
            absolute(location), root, _tables().shard_tables(builder, [root / x for x in shards], splits, streaming)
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
            return archives.list_archives(
                [root / path for path in packed], location, [given.get(x) for x in packed], exclusion
            )
    listing = Listing(FileStore(root, paths), paths, root, given)
    _refuse_two_readings(listing)
    return listing


def _refuse_two_readings(listing: Listing) -> None:
    """A few pictures beside far larger tables or archives may be only their previews."""
    images = np.flatnonzero([suffix(path) in SUFFIXES for path in listing.paths])
    if not 0 < len(images) < _FEW_IMAGES:
        return
    is_packed = [path.lower().endswith((*archives.ENDINGS, ".parquet", ".arrow")) for path in listing.paths]
    packed = np.flatnonzero(is_packed)
    packed = packed[[not listing.paths[row].endswith("metadata.parquet") for row in packed.tolist()]]
    if len(packed) and listing.store.byte_sizes(packed).sum() > 10 * listing.store.byte_sizes(images).sum():
        image, table = (listing.paths[rows[0]] for rows in (images, packed))
        raise UserError(
            f"{listing.location} holds {len(images):,} image file(s), such as {image}, and far more in files such as "
            f"{table}. For the first add --exclude '*.{suffix(table)}', and for the second "
            f"--exclude '*.{suffix(image)}'."
        )


def _tables() -> Any:
    from ssl_models.data.sources import tables

    return tables
