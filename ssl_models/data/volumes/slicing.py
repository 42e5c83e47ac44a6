"""Volumes as sets of slices."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from ssl_models.data.formats.rasters import as_npy, reading
from ssl_models.data.images import Images, plain_images
from ssl_models.data.stores import Rows
from ssl_models.data.volumes.cache import cached_volumes
from ssl_models.data.volumes.names import are_volumes, slice_name
from ssl_models.data.volumes.opened import slice_file

log = logging.getLogger(__name__)


def sliced(files: Images) -> Images:
    """Return the slices of volumes, each with its volume's label and group. Other images stay as they are."""
    if not are_volumes(files):
        return files
    store = SliceStore(files)
    planes = Counter(volume.cut.plane for volume in store.cached for _ in range(volume.cut.shape[0]))
    amounts = " and ".join(f"{count:,} {plane}" for plane, count in planes.most_common())
    log.info(f"{len(files):,} volume(s) make {amounts} slices.")
    repeated = files.take(np.arange(len(files)).repeat(store.counts))
    return replace(repeated, store=store, rows=np.arange(len(repeated)))


def sliced_labels(files: Images) -> Images:
    """Return the slices of label volumes. Other labels stay as they are."""
    if not are_volumes(files):
        return files
    store = LabelSliceStore(files)
    return plain_images(store, np.arange(store.counts.sum()))


class SliceStore:
    """A store whose files are slices: each volume's in their order, and one volume after another.

    Attributes:
        cached: Where each volume lies unpacked, and how it is cut.
        counts: (N,) numbers of slices in the volumes.
    """

    def __init__(self, volumes: Images) -> None:
        self._volumes = volumes
        self.cached = cached_volumes(volumes)
        self.counts = np.array([volume.cut.shape[0] for volume in self.cached], np.int64)
        self._first_rows = self.counts.cumsum() - self.counts

    def read(self, row: int) -> bytes:
        """Return a slice as the bytes of a file, or raise `BrokenImage`."""
        volume, index = self._position(row)
        with reading():
            return slice_file(self._slices(volume), index, self.cached[volume].facts)

    def name(self, row: int) -> str:
        """Return the name of a slice's volume, followed by the slice's number."""
        volume, index = self._position(row)
        return slice_name(self._volumes.name(volume), index)

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return about the size of each slice's file: that of three slices of 32-bit values."""
        sizes = np.array([3 * 4 * volume.cut.shape[1] * volume.cut.shape[2] for volume in self.cached], np.int64)
        return sizes[self._first_rows.searchsorted(rows, side="right") - 1]

    def _position(self, row: int) -> tuple[int, int]:
        """Return the index of a slice's volume, and the slice's number in it."""
        volume = int(self._first_rows.searchsorted(row, side="right")) - 1
        return volume, row - int(self._first_rows[volume])

    def _slices(self, volume: int) -> np.ndarray:
        return np.load(self.cached[volume].file, mmap_mode="r", allow_pickle=False)


class LabelSliceStore(SliceStore):
    """A store of the slices of label volumes, each as a .npy file without its neighbours."""

    def read(self, row: int) -> bytes:
        volume, index = self._position(row)
        with reading():
            return as_npy(self._slices(volume)[index])
