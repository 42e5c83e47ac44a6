"""The authors' feature files: a dataset of (frames, channels) for each video, named by its id."""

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

_MOST_VALUES = 500_000_000
_TOLERATED_SHARE = 0.01


class Hdf5Videos(Videos):
    """Each process opens the file for itself, as a handle does not survive a fork."""

    def __init__(self, file: Path) -> None:
        self.location, shapes = str(file), {}

        def note(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                is_inside = not (item.is_virtual or item.external)  # Those would read other files.
                shapes[name] = (
                    item.shape
                    if is_inside and item.dtype.kind == "f" and item.ndim == 2 and item.size <= _MOST_VALUES
                    else None
                )

        try:
            with h5py.File(file, "r", locking=False) as opened:
                opened.visititems(note)
        except (OSError, RuntimeError, KeyError) as error:
            raise UserError(f"{file} is no whole HDF5 file ({error}). Give one, or a feature store's folder.") from None
        widths = Counter(shape[1] for shape in shapes.values() if shape and all(shape))
        if not widths:
            raise UserError(f"{file} holds no features: a float dataset of (frames, channels) for each video.")
        self.width = widths.most_common(1)[0][0]
        self.ids = sorted(name for name, shape in shapes.items() if shape and shape[0] and shape[1] == self.width)
        others = sorted(set(shapes) - set(self.ids))
        unusable = f"are not (frames, {self.width}) floats, or have more than {_MOST_VALUES:,}: {', '.join(others[:5])}"
        if len(others) > max(ALWAYS_TOLERATED, _TOLERATED_SHARE * len(shapes)):
            raise UserError(
                f"{len(others):,} of the {len(shapes):,} datasets of {file} {unusable}. "
                "Give a file that holds only one kind of features."
            )
        if others:
            log.warning(f"{len(others):,} dataset(s) of {file} are left out, as they {unusable}")
        self.lengths = np.array([(shapes[name] or [0])[0] for name in self.ids], np.int64)
        self.originals, status = np.arange(len(self.ids)), file.stat()
        self.stamps = [f"{status.st_size}-{status.st_mtime_ns}"] * len(self.ids)
        self._handles: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handles": {}}

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        try:
            if os.getpid() not in self._handles:
                for inherited in self._handles.values():
                    inherited.close()  # Or HDF5 would share it with the new one.
                self._handles = {os.getpid(): h5py.File(self.location, "r", locking=False)}
            return torch.from_numpy(self._handles[os.getpid()][self.ids[index]][start:stop].astype(np.float32))
        except (OSError, KeyError) as error:
            raise BrokenVideo(str(error)) from None
