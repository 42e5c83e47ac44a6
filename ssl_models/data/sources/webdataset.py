"""Whether tars are WebDataset shards, and which fields they have. A key ends at the first dot of a file's name."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from ssl_models.data.formats.photos import SUFFIXES
from ssl_models.data.sources.archives import DAMAGE
from ssl_models.data.sources.folders import is_hidden, suffix

_LOOKED_AT, _MOST_FIELDS, _LARGEST_JSON = 256, 16, 1 << 20


def _files(tar: tarfile.TarFile, most: int | None) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each file's key and field."""
    for info in islice(tar, most):
        folder, slash, name = info.name.removeprefix("./").rpartition("/")
        if info.isfile() and "." in name and not is_hidden(name):
            yield folder + slash + name.partition(".")[0], name.partition(".")[2], info


def is_webdataset(archive: Path) -> bool:
    """Whether its first samples share a few fields: an image and a class or, at its top level, other files."""
    try:
        with tarfile.open(archive) as tar:
            files = list(_files(tar, _LOOKED_AT))
    except DAMAGE:
        return False
    samples = [(key, {field for _, field, _ in own}) for key, own in groupby(files, key=lambda file: file[0])]
    kinds = [(key, {suffix(f".{field}") for field in fields}) for key, fields in samples]
    whole = sum(bool(own & SUFFIXES and own - SUFFIXES and ("cls" in own or "/" not in key)) for key, own in kinds)
    labelled = any("cls" in own and own & (SUFFIXES | {"npy"}) for _, own in kinds)
    fields = {field for _, own in samples for field in own}
    is_regular = len(fields) <= min(_MOST_FIELDS, 4 + max((len(own) for _, own in samples), default=0))
    is_regular &= len({key for key, _ in samples}) == len(samples)
    return is_regular and (labelled or 2 * whole > len(samples))


def fields_of(shards: Sequence[Path], only_starts: bool) -> dict[str, list[str]]:
    """Each field of any sample, and for a JSON field the keys of the plain values in its first file.

    `datasets` would take the first five samples for all, and give a shard of PNGs after one of JPEGs as empty.
    """
    fields: dict[str, list[str]] = {}
    for shard in shards:
        with tarfile.open(shard) as tar:
            for _, field, info in _files(tar, _LOOKED_AT if only_starts else None):
                if field not in fields:
                    fields[field] = _plain_keys(tar, info) if suffix(f".{field}") == "json" else []
    return fields


def _plain_keys(tar: tarfile.TarFile, info: tarfile.TarInfo) -> list[str]:
    file: Any = tar.extractfile(info)
    with suppress(ValueError, AttributeError, RecursionError):
        return [key for key, x in json.loads(file.read(_LARGEST_JSON)).items() if isinstance(x, str | int | float)]
    return []
