"""One shard of a folder of embeddings.

While a shard is being filled, new rows go into small files beside it, its pieces, so that saving never rewrites the
earlier rows. At the end the shard and its pieces become one file.
"""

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
from ssl_models.core.signals import stop_request
from ssl_models.core.storage import path_in_utf8, write_atomically, writing_to
from ssl_models.data.stores import Rows
from ssl_models.weights.files import read_metadata, read_weights

FORMAT_VERSION = 2
INDEX_FILE = "index.json"
SECONDS_BETWEEN_SAVES = 60
_MOST_UNSAVED_BYTES = 32 * 2**20
"""Few enough to be written in the seconds between a signal and the launcher's kill."""


class EmbeddedRows(NamedTuple):
    """The embeddings of N images. The fields are the names of the tensors in a shard's file."""

    indices: Tensor
    """(N,) the images' positions in the data."""
    embeddings: Tensor
    """(N, D)."""
    checksums: Tensor
    """(N,) of the bytes that each row was made from."""

    def take(self, rows: Tensor) -> "EmbeddedRows":
        """Return the rows that an index or a mask selects."""
        return EmbeddedRows(self.indices[rows], self.embeddings[rows], self.checksums[rows])


@dataclass(frozen=True)
class EmbeddingShard:
    """The file, and the pieces, that hold the embeddings of one stretch of the images."""

    file: Path
    indices: Rows
    """The images that belong into it, whether they have a row or not."""
    identity: Mapping[str, Any]
    """The identity of the job that writes to it now."""
    size: int
    """The job's --shard-size. The last shard may have fewer `indices`."""

    @property
    def names_file(self) -> Path:
        """The JSON file that lists the names of its images."""
        return self.file.with_suffix(".json")

    def pieces(self) -> list[Path]:
        """Return the files of its pieces, the oldest first."""
        return sorted(self.file.parent.glob(f"{self.file.stem}-piece-*.safetensors"))

    def files(self) -> list[Path]:
        """Return its files that exist. A row in a later one replaces the same image's row in an earlier one."""
        return [self.file, *self.pieces()] if self.file.exists() else self.pieces()

    def fingerprints(self) -> Mapping[str, str | None] | None:
        """Return what a shard of format 1 has in place of checksums, or None if it has those or does not exist."""
        return read_identity(self.file)["fingerprints"] if self.file.exists() else None

    def read(self) -> EmbeddedRows:
        """Return the newest row of each image, from all of its files."""
        return _merge_rows([EmbeddedRows(**read_weights(file)[0]) for file in self.files()])

    def add(self, rows: EmbeddedRows) -> None:
        """Save `rows` as a new piece. The first rows go into the shard's own file, by which its folder is known."""
        pieces = self.pieces()
        if not pieces and not self.file.exists():
            self._write(self.file, rows)
            return
        number = int(pieces[-1].stem.rpartition("-")[2]) + 1 if pieces else 0
        self._write(self.file.with_name(f"{self.file.stem}-piece-{number:06}.safetensors"), rows)

    def replace_with(self, rows: EmbeddedRows) -> None:
        """Make `rows` the whole shard, and delete its pieces."""
        self._write(self.file, rows)
        with writing_to(self.file.parent):
            for piece in self.pieces():
                piece.unlink()

    def _write(self, file: Path, rows: EmbeddedRows) -> None:
        # Without its index, the folder counts as unfinished until the job writes a new one.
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
        self._batches: list[EmbeddedRows] = []
        self._byte_count = 0
        self._last_save_time = monotonic()

    def add(self, batch: EmbeddedRows) -> None:
        """Keep a batch, and save all that are kept if they have grown too large or too old."""
        with self._lock:
            self._batches.append(batch)
            self._byte_count += batch.embeddings.nbytes
            is_due = monotonic() - self._last_save_time > SECONDS_BETWEEN_SAVES
            if is_due or self._byte_count > _MOST_UNSAVED_BYTES:
                self.save()

    def save(self) -> None:
        """Add the batches to the shard, if there are any."""
        with self._lock:
            if self._batches:
                self._shard.add(_merge_rows(self._batches))
            self._batches = []
            self._byte_count = 0
            self._last_save_time = monotonic()

    def save_on_signal(self, _signal_number: int) -> None:
        """Save from the thread that receives a stop signal."""
        with suppress(UserError):  # The main thread tries again, and says what is wrong.
            self.save()


def shard_files(folder: Path) -> list[Path]:
    """Return the files of all shards and pieces in a folder, sorted."""
    return sorted(folder.glob("embeddings-*.safetensors"))


def read_identity(file: Path) -> dict[str, Any]:
    """Return what a shard or piece says of the job that wrote it."""
    metadata = read_metadata(file)
    check_format_version(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
    try:
        return upgrade_identity(metadata)
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{file} is no shard of embeddings. Move it away, or give another --output-dir.") from None


def read_tensor(file: Path, name: str) -> Tensor:
    """Return one tensor of a shard or piece, such as its "indices", without reading the large embeddings."""
    with path_in_utf8(file) as path, safe_open(path, "pt") as stored:
        return stored.get_tensor(name).clone()


def _merge_rows(parts: Sequence[EmbeddedRows]) -> EmbeddedRows:
    """Return all rows in the order of their indices. Of several for one image, the last is kept."""
    parts = [part for part in parts if len(part.indices)]
    if not parts:
        return EmbeddedRows(torch.zeros(0, dtype=torch.int64), torch.zeros(0, 0), torch.zeros(0, dtype=torch.int64))
    merged = EmbeddedRows(
        indices=torch.cat([part.indices for part in parts]),
        embeddings=torch.cat([part.embeddings for part in parts]),
        checksums=torch.cat([part.checksums for part in parts]),
    )
    indices, order = merged.indices.sort(stable=True)
    is_last_of_its_image = torch.diff(indices, append=indices[-1:] + 1) != 0
    return merged.take(order[is_last_of_its_image])
