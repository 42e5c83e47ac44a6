"""The TCA authors' feature files: an HDF5 dataset of (frames, channels) for each video, named by its id."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.data.loading.broken import ALWAYS_TOLERATED
from ssl_models.video.features.videos import BrokenVideo, Videos

log = logging.getLogger(__name__)

_MAX_VALUES_PER_VIDEO = 500_000_000
_TOLERATED_SHARE = 0.01


class Hdf5Videos(Videos):
    """The datasets of an HDF5 file that have its most common width."""

    def __init__(self, file: Path) -> None:
        names, shapes = _list_datasets(file)
        if not shapes:
            raise UserError(f"{file} holds no features: a float dataset of (frames, channels) for each video.")
        self.location = str(file)
        self.width = Counter(width for _, width in shapes.values()).most_common(1)[0][0]
        self.ids = sorted(name for name, (_, width) in shapes.items() if width == self.width)
        _report_left_out(file, sorted(names.difference(self.ids)), len(names), self.width)
        self.lengths = np.array([shapes[name][0] for name in self.ids], np.int64)
        self.originals = np.arange(len(self.ids))
        status = file.stat()
        self.stamps = [f"{status.st_size}-{status.st_mtime_ns}"] * len(self.ids)
        self._handle_by_process: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle_by_process": {}}

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        try:
            dataset = self._handle()[self.ids[index]]
            return torch.from_numpy(dataset[start:stop].astype(np.float32))
        except (OSError, KeyError) as error:
            raise BrokenVideo(str(error)) from None

    def _handle(self) -> Any:
        """Return the open file. Each process opens it for itself, as a handle does not survive a fork."""
        process = os.getpid()
        if process not in self._handle_by_process:
            for inherited in self._handle_by_process.values():
                inherited.close()  # Or HDF5 would share it with the new one.
            self._handle_by_process = {process: h5py.File(self.location, "r", locking=False)}
        return self._handle_by_process[process]


def _list_datasets(file: Path) -> tuple[set[str], dict[str, tuple[int, int]]]:
    """Return the names of all datasets, and the shapes of those that may be a video's features."""
    names = set()
    shapes = {}

    def visit(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        names.add(name)
        reads_other_files = item.is_virtual or item.external
        if reads_other_files or item.dtype.kind != "f" or item.ndim != 2:
            return
        if 0 < item.size <= _MAX_VALUES_PER_VIDEO:
            shapes[name] = item.shape

    try:
        with h5py.File(file, "r", locking=False) as opened:
            opened.visititems(visit)
    except (OSError, RuntimeError, KeyError) as error:
        raise UserError(f"{file} is no whole HDF5 file ({error}). Give one, or a feature store's folder.") from None
    return names, shapes


def _report_left_out(file: Path, left_out: list[str], total: int, width: int) -> None:
    """Warn of a few datasets that are no such features, and refuse a file that has many."""
    if not left_out:
        return
    examples = ", ".join(left_out[:5])
    fault = f"are not (frames, {width}) floats, or have more than {_MAX_VALUES_PER_VIDEO:,}: {examples}"
    if len(left_out) > max(ALWAYS_TOLERATED, _TOLERATED_SHARE * total):
        raise UserError(
            f"{len(left_out):,} of the {total:,} datasets of {file} {fault}. "
            "Give a file that holds only one kind of features."
        )
    log.warning(f"{len(left_out):,} dataset(s) of {file} are left out, as they {fault}")
