"""The files in which a run lists the samples that it has learned from, so that none of them is ever scored."""

import json
from collections.abc import Collection
from pathlib import Path

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.storage import write_atomically

FORMAT_VERSION = 1


def write_record(file: Path, key: str, samples: Collection[str]) -> None:
    """Write the texts that identify the samples, under `key`."""
    record = {"format_version": FORMAT_VERSION, key: sorted(samples)}
    write_atomically(file, json.dumps(record).encode())


def read_record(file: Path, key: str) -> set[str]:
    """Return what `write_record` wrote."""
    try:
        record = json.loads(file.read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, file)
        return set(record[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Copy it again.") from None
