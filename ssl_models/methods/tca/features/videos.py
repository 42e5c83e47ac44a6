"""Frame features of many videos, whatever holds them."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.images import Rows

NOT_FINITE = "its features are not all finite"
_SAMPLED = 64


class BrokenVideo(Exception):
    """One video cannot be used; the message says why."""


class Videos:
    """In the order of their ids, so that nothing depends on how they were stored."""

    location: str
    ids: Sequence[str]
    lengths: Rows
    width: int
    identity: str | None = None
    """Of the backbone and whitening that made the features, where that is known."""
    originals: Rows
    """For an altered copy, the video that it was made from. For any other video, itself."""
    stamps: Sequence[str]
    """Each changes when its video does."""

    def __len__(self) -> int:
        return len(self.ids)

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        """(T, C), not to be changed. Raises `BrokenVideo`."""
        raise NotImplementedError

    def times(self, index: int) -> Tensor:
        """(T,) seconds."""
        return torch.arange(int(self.lengths[index]), dtype=torch.float32)

    def checked(self, index: int) -> Tensor:
        """All frames. One that is not finite in half precision spoils its video."""
        frames = self.frames(index)
        if not len(frames) or not frames.abs().max() <= torch.finfo(torch.float16).max:
            raise BrokenVideo(NOT_FINITE if len(frames) else "it has no frames")
        return frames

    def name(self, index: int) -> str:
        return f"{self.ids[index]} in {self.location}"

    def without_copies(self) -> Rows:
        return np.flatnonzero(self.originals == np.arange(len(self)))

    def fingerprint(self, indices: Rows) -> str:
        """Covers each video's length, and the features of a few."""
        digest = hashlib.sha256(self.lengths[indices].tobytes())
        for index in indices[:: max(1, len(indices) // _SAMPLED)].tolist():
            try:
                digest.update(self.frames(index, 0, 8).half().numpy().tobytes())
            except BrokenVideo:
                digest.update(b"broken")
        return digest.hexdigest()


class VideosInMemory(Videos):
    def __init__(self, location: str, features: dict[str, Tensor]) -> None:
        self.location, self.ids = location, sorted(features)
        self._features = [features[name] for name in self.ids]
        self.lengths, self.width = np.array([len(x) for x in self._features]), self._features[0].shape[1]
        self.originals, self.stamps = np.arange(len(features)), [""] * len(features)

    def frames(self, index: int, start: int = 0, stop: int | None = None) -> Tensor:
        return self._features[index][start:stop]
