"""Frame features of many videos, whatever holds them, and how a video is found by its name."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.data.images import Rows

NOT_FINITE = "its features are not all finite"
_SAMPLED = 64
VIDEO_SUFFIXES = {"mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "wmv", "mpg", "mpeg", "ts", "mts", "m2ts"}
VIDEO_SUFFIXES |= {"3gp", "ogv", "ogm", "3g2", "asf", "divx", "dv", "f4v", "h264", "h265", "hevc", "ivf", "m2t", "m2v"}
VIDEO_SUFFIXES |= {"mpe", "mxf", "nut", "qt", "rm", "rmvb", "vob", "y4m"}
_SUFFIX = re.compile(rf"\.({'|'.join(VIDEO_SUFFIXES)})$")
_Places = dict[tuple[str, ...], list[tuple[int, str]]]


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

    @cached_property
    def names(self) -> "Names":
        return Names(self.ids)

    def without_copies(self) -> Rows:
        return np.flatnonzero(self.originals == np.arange(len(self)))

    def content_key(self, index: int) -> str:
        """Return a short text that is the same for this video under another id, or in another place."""
        middle = int(self.lengths[index]) // 2
        digest = hashlib.sha256(self.lengths[index].tobytes())
        with suppress(BrokenVideo):
            digest.update(self.frames(index, max(middle - 2, 0), middle + 2).half().numpy().tobytes())
        return digest.hexdigest()[:16]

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


class Names:
    """A name may differ from its id in letter case and slashes, lack its suffix or folders, or have more folders.

    With `exact_case` it may not differ in case: YouTube's ids, which the benchmarks use, do.
    """

    def __init__(self, ids: Sequence[str], exact_case: bool = False) -> None:
        self._ids, self._exact, self._exact_case = ids, {name: index for index, name in enumerate(ids)}, exact_case

    def exactly(self, name: str) -> int | None:
        return self._exact.get(name)

    def find(self, name: str) -> int | None:
        found = self.candidates(name)
        if len(found) > 1:
            raise UserError(f"{name!r} may be {self._ids[found[0]]} or {self._ids[found[1]]}. Write its whole path.")
        return found[0] if found else None

    def candidates(self, name: str) -> list[int]:
        if name in self._exact:
            return [self._exact[name]]
        parts, ending = self._split(name)
        by_end, by_whole = self._by_parts
        for start in range(len(parts)):  # The most shared folders win.
            found = (by_whole if start else by_end).get(parts[start:], ())
            if fitting := [index for index, own in found if ending == own or not (ending and own)]:
                return fitting
        return []

    @cached_property
    def _by_parts(self) -> tuple[_Places, _Places]:
        """The videos by each end of their paths, and by their whole paths."""
        by_end: _Places = defaultdict(list)
        by_whole: _Places = defaultdict(list)
        for index, name in enumerate(self._ids):
            parts, ending = self._split(name)
            by_whole[parts].append((index, ending))
            for start in range(len(parts)):
                by_end[parts[start:]].append((index, ending))
        return by_end, by_whole

    def _split(self, name: str) -> tuple[tuple[str, ...], str]:
        """The folders and stem, and the suffix. Spreadsheets drop a number's leading zeros."""
        name = unicodedata.normalize("NFC", name).strip().replace("\\", "/")
        ending = found[0] if (found := _SUFFIX.search(name.lower())) else ""
        name = name[: len(name) - len(ending)]
        *folders, stem = (name if self._exact_case else name.casefold()).split("/")
        stem = stem.lstrip("0") if stem.isdecimal() else stem
        return (*(folder for folder in folders if folder not in ("", ".")), stem), ending
