"""Whether tars are WebDataset shards, and which fields they have.

In WebDataset, neighbouring files with one key form a sample. A file's key ends at the first dot of its name, and the
rest is its field: `0007.seg.png` is the field `seg.png` of the sample `0007`.
"""

import json
import tarfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.formats.records import is_scalar
from ssl_models.data.sources.archives import DAMAGE
from ssl_models.data.sources.folders import is_hidden, suffix

_SAMPLED_MEMBERS = 256
_MAX_FIELDS = 16
_MAX_ALTERNATIVE_FIELDS = 4
"""How many more fields a shard may have than its fullest sample, as when its images come in several formats."""
_MAX_JSON_BYTES = 1 << 20


class _File(NamedTuple):
    key: str
    field: str
    info: tarfile.TarInfo


class _Sample(NamedTuple):
    key: str
    fields: set[str]


def is_webdataset(archive: Path) -> bool:
    """Return whether a tar's first samples share a few fields: an image and a class or, at its top level, others."""
    try:
        with tarfile.open(archive) as tar:
            files = list(_files(tar, _SAMPLED_MEMBERS))
    except DAMAGE:
        return False
    samples = [_Sample(key, {file.field for file in group}) for key, group in groupby(files, key=lambda file: file.key)]
    if not _are_regular(samples):
        return False
    if any(map(_has_image_and_class, samples)):
        return True
    described_images = list(filter(_is_described_image, samples))
    return 2 * len(described_images) > len(samples)


def fields_of(shards: Sequence[Path | str], only_starts: bool) -> dict[str, list[str]]:
    """Return each field of any sample, and for a JSON field the keys of the scalars in its first file.

    `datasets` would take the first five samples for all, and give a shard of PNGs after one of JPEGs as empty. With
    `only_starts`, only the first samples of each shard are looked at.
    """
    fields: dict[str, list[str]] = {}
    for shard in shards:
        with _open_shard(shard) as tar:
            for file in _files(tar, _SAMPLED_MEMBERS if only_starts else None):
                if file.field not in fields:
                    fields[file.field] = _scalar_keys(tar, file.info) if field_suffix(file.field) == "json" else []
    return fields


def field_suffix(field: str) -> str:
    """Return the suffix that gives a field's format: "png" for both `png` and `seg.png`."""
    return suffix(f".{field}")


@contextmanager
def _open_shard(shard: Path | str) -> Iterator[tarfile.TarFile]:
    """Open a file, or read a URL in order, since not every storage can seek."""
    if isinstance(shard, Path):
        with tarfile.open(shard) as tar:
            yield tar
        return
    with fsspec.open(shard) as remote, tarfile.open(fileobj=remote, mode="r|*") as tar:
        yield tar


def _files(tar: tarfile.TarFile, max_members: int | None) -> Iterator[_File]:
    for info in islice(tar, max_members):
        folder, slash, name = info.name.removeprefix("./").rpartition("/")
        stem, dot, field = name.partition(".")
        if info.isfile() and dot and not is_hidden(name):
            yield _File(folder + slash + stem, field, info)


def _are_regular(samples: Collection[_Sample]) -> bool:
    """Return whether the samples have few fields between them, and the files of each lie together."""
    all_fields = {field for sample in samples for field in sample.fields}
    most_in_one_sample = max((len(sample.fields) for sample in samples), default=0)
    has_few_fields = len(all_fields) <= min(_MAX_FIELDS, most_in_one_sample + _MAX_ALTERNATIVE_FIELDS)
    has_unique_keys = len({sample.key for sample in samples}) == len(samples)
    return has_few_fields and has_unique_keys


def _has_image_and_class(sample: _Sample) -> bool:
    suffixes = set(map(field_suffix, sample.fields))
    return "cls" in suffixes and ("npy" in suffixes or not suffixes.isdisjoint(SUFFIXES))


def _is_described_image(sample: _Sample) -> bool:
    """Return whether a sample is an image with other files, at the top level. In a folder, that may name its class."""
    suffixes = set(map(field_suffix, sample.fields))
    has_image = not suffixes.isdisjoint(SUFFIXES)
    has_other_file = not suffixes <= SUFFIXES
    return has_image and has_other_file and "/" not in sample.key


def _scalar_keys(tar: tarfile.TarFile, info: tarfile.TarInfo) -> list[str]:
    """Return the keys of the texts and numbers in a JSON object, or none if the member holds no such object."""
    file: Any = tar.extractfile(info)
    with suppress(ValueError, AttributeError, RecursionError):
        record = json.loads(file.read(_MAX_JSON_BYTES))
        return [key for key, value in record.items() if is_scalar(value)]
    return []
