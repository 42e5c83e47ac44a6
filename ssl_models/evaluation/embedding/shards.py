"""One shard of a folder of embeddings, and the pieces in which its new rows are kept until it is whole."""

import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.embeddings import upgrade_identity
from ssl_models.core.outputs import path_in_utf8
from ssl_models.core.signals import stop_request
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.weights.files import read_metadata, read_weights

FORMAT_VERSION = 2
INDEX_FILE = "index.json"
SECONDS_BETWEEN_SAVES = 60
_MOST_UNSAVED_BYTES = 1 << 25
"""Few enough to be written in the seconds between a signal and the launcher's kill."""


class Embedded(NamedTuple):
    indices: Tensor
    """(N,) places in the data."""
    embeddings: Tensor
    checksums: Tensor
    """(N,) of the bytes that each row was made from."""

    def take(self, rows: Tensor) -> "Embedded":
        return Embedded(*(tensor[rows] for tensor in self))


def joined(parts: Sequence[Embedded]) -> Embedded:
    """Return the rows in the order of their indices. Of several for one image, the last is kept."""
    parts = [part for part in parts if len(part.indices)]
    if not parts:
        return Embedded(torch.zeros(0, dtype=torch.int64), torch.zeros(0, 0), torch.zeros(0, dtype=torch.int64))
    everything = Embedded(*map(torch.cat, zip(*parts, strict=True)))
    indices, order = everything.indices.sort(stable=True)
    is_last = torch.diff(indices, append=indices[-1:] + 1) != 0
    return everything.take(order[is_last])


def read_identity(file: Path) -> dict[str, Any]:
    """Return what a shard or piece says of its job."""
    metadata = read_metadata(file)
    check_format_version(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
    try:
        return upgrade_identity(metadata)
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{file} is no shard of embeddings. Move it away, or give another --output-dir.") from None


def read_small(file: Path, name: str) -> Tensor:
    """Return the indices or the checksums, and read nothing else."""
    with path_in_utf8(file) as path, safe_open(path, "pt") as stored:
        return stored.get_tensor(name).clone()


@dataclass(frozen=True)
class EmbeddingShard:
    file: Path
    identity: Mapping[str, Any]
    """Of the job that writes to it now."""
    size: int

    @property
    def names_file(self) -> Path:
        return self.file.with_suffix(".json")

    def pieces(self) -> list[Path]:
        """The oldest first."""
        return sorted(self.file.parent.glob(f"{self.file.stem}-piece-*.safetensors"))

    def files(self) -> list[Path]:
        """Those that exist. A row in a later one replaces that of an earlier one."""
        return [self.file, *self.pieces()] if self.file.exists() else self.pieces()

    def read(self) -> Embedded:
        return joined([Embedded(**read_weights(file)[0]) for file in self.files()])

    def add(self, rows: Embedded) -> None:
        """The first rows go into the shard's own file, by which its folder is known."""
        pieces = self.pieces()
        if not pieces and not self.file.exists():
            self._write(self.file, rows)
            return
        number = int(pieces[-1].stem.rpartition("-")[2]) + 1 if pieces else 0
        self._write(self.file.with_name(f"{self.file.stem}-piece-{number:06}.safetensors"), rows)

    def replace_with(self, rows: Embedded) -> None:
        self._write(self.file, rows)
        with writing_to(self.file.parent):
            for piece in self.pieces():
                piece.unlink()

    def _write(self, file: Path, rows: Embedded) -> None:
        with writing_to(file.parent):
            (file.parent / INDEX_FILE).unlink(missing_ok=True)
        metadata = {"format_version": str(FORMAT_VERSION), "identity": json.dumps([self.identity, self.size])}
        write_atomically(file, safetensors.torch.save(rows._asdict(), metadata))
        stop_request.has_progress = True


class UnsavedRows:
    """The batches that have been embedded since a shard's last piece. Another thread may save them at any time."""

    def __init__(self, shard: EmbeddingShard) -> None:
        self._shard = shard
        self._lock = threading.RLock()
        self._batches: list[Embedded] = []
        self._bytes = 0
        self._saved_at = monotonic()

    def add(self, batch: Embedded) -> None:
        with self._lock:
            self._batches.append(batch)
            self._bytes += batch.embeddings.nbytes
            if self._bytes > _MOST_UNSAVED_BYTES or monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
                self.save()

    def save(self) -> None:
        with self._lock:
            if self._batches:
                self._shard.add(joined(self._batches))
            self._batches = []
            self._bytes = 0
            self._saved_at = monotonic()

    def save_on_signal(self, _number: int) -> None:
        with suppress(UserError):  # The main thread tries again, and says what is wrong.
            self.save()
