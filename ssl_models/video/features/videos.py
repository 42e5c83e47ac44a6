"""The frame features of many videos, whether a store, an HDF5 file or memory holds them."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.stores import Rows
from ssl_models.video.features.names import Names

_FINGERPRINTED_VIDEOS = 64
_FINGERPRINTED_FRAMES = 8


class BrokenVideo(Exception):
    """One video cannot be used; the message says why."""


class Videos:
    """A collection of videos, each a (T, C) tensor with about one row a second.

    A video is addressed by its index. The indices follow the order of the ids, so that no result depends on how the
    videos were stored. A subclass sets the attributes and implements `frames`.
    """

    location: str
    ids: Sequence[str]
    lengths: Rows
    """The number of frames of each video."""
    width: int
    """The number of values in a frame."""
    identity: str | None = None
    """A digest of the backbone and whitening that made the features, where those are known."""
    originals: Rows
    """For an altered copy, the index of the video that it was made from. For any other video, its index."""
    stamps: Sequence[str]
    """For each video, a text that changes when the video does. For a file it begins with the size and a dash."""

    def __len__(self) -> int:
        return len(self.ids)

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        """Return the (T, C) frames from `start` to `stop`, which the caller must not change. Raises `BrokenVideo`."""
        raise NotImplementedError

    def times(self, index: int) -> Tensor:
        """Return the (T,) time of each frame, in seconds."""
        return torch.arange(int(self.lengths[index]), dtype=torch.float32)

    def checked(self, index: int) -> Tensor:
        """Return all frames, or raise `BrokenVideo` if there are none or one is not finite in half precision."""
        frames = self.frames(index)
        if not len(frames):
            raise BrokenVideo("it has no frames")
        fits_half_precision = frames.abs().max() <= torch.finfo(torch.float16).max  # False for NaN too.
        if not fits_half_precision:
            raise BrokenVideo("its features are not all finite")
        return frames

    def name(self, index: int) -> str:
        """Return how a message refers to a video."""
        return f"{self.ids[index]} in {self.location}"

    @cached_property
    def names(self) -> Names:
        """The lookup from a name to an index."""
        return Names(self.ids)

    def without_copies(self) -> Rows:
        """Return the indices of the videos that are no altered copies."""
        return np.flatnonzero(self.originals == np.arange(len(self)))

    def content_key(self, index: int) -> str:
        """Return a short text that is the same for this video under another id, or in another place."""
        middle = int(self.lengths[index]) // 2
        digest = hashlib.sha256(self.lengths[index].tobytes())
        with suppress(BrokenVideo):
            digest.update(self.frames(index, max(middle - 2, 0), middle + 2).half().numpy().tobytes())
        return digest.hexdigest()[:16]

    def fingerprint(self, indices: Rows) -> str:
        """Return a digest of the lengths of these videos, and of the first frames of a few of them."""
        digest = hashlib.sha256(self.lengths[indices].tobytes())
        stride = max(1, len(indices) // _FINGERPRINTED_VIDEOS)
        for index in indices[::stride].tolist():
            try:
                digest.update(self.frames(index, 0, _FINGERPRINTED_FRAMES).half().numpy().tobytes())
            except BrokenVideo:
                digest.update(b"broken")
        return digest.hexdigest()


class VideosInMemory(Videos):
    """Videos given as a dictionary from id to (T, C) features."""

    def __init__(self, location: str, features: dict[str, Tensor]) -> None:
        self.location = location
        self.ids = sorted(features)
        self._features = [features[name] for name in self.ids]
        self.lengths = np.array([len(frames) for frames in self._features])
        self.width = self._features[0].shape[1]
        self.originals = np.arange(len(features))
        self.stamps = [""] * len(features)

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        return self._features[index][start:stop]
