"""Training batches: anchors, positives and negatives, each cut to a window of frames. All draws come from the keys."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import Rows
from ssl_models.data.loading.batches import Batch
from ssl_models.video.features.packing import Packed, pack
from ssl_models.video.features.videos import BrokenVideo, Videos
from ssl_models.video.relations.related import Relations

_ATTEMPTS = 200


class PairDraws:
    """An epoch's samples: each is an anchor, and a group to draw its positive from."""

    def __init__(self, relations: Relations) -> None:
        sizes = np.array([len(group) for group in relations.groups])
        self._members = np.concatenate(relations.groups)
        starts, sizes = np.repeat(sizes.cumsum() - sizes, sizes), np.repeat(sizes, sizes)
        self._anchors = np.unique(starts) if relations.are_pairs else np.arange(len(starts))
        self._starts, self._sizes = starts[self._anchors], sizes[self._anchors]

    def __len__(self) -> int:
        return len(self._anchors)

    def __call__(self, samples: Rows, keys: Rows) -> Rows:
        """(B, 2) videos."""
        anchors, starts, sizes = self._anchors[samples], self._starts[samples], self._sizes[samples]
        positives = starts + (anchors - starts + 1 + hash_keys(Purpose.PAIRS, keys) % (sizes - 1)) % sizes
        return self._members[np.stack([anchors, positives], 1)]


def distinct_draws(keys: Rows, count: int, among: int) -> Rows:
    """(B, count) different numbers below `among`, uniformly, by Floyd's method."""
    chosen = np.zeros((len(keys), count), np.int64)
    for column, top in enumerate(range(among - count, among)):
        draws = hash_keys(Purpose.NEGATIVES, keys, column) % (top + 1)
        chosen[:, column] = np.where((chosen[:, :column] == draws[:, None]).any(1), top, draws)
    return chosen


@dataclass(frozen=True, kw_only=True)
class Windows:
    longest: int
    scattered: bool
    """A longer video gives frames drawn with replacement, and not a stretch."""

    def __call__(self, lengths: Rows, keys: Rows) -> tuple[Rows, Rows]:
        """How many frames each video gives, and all their numbers, one video after another."""
        times, lengths = np.arange(self.longest), lengths[:, None]
        if self.scattered:
            drawn = hash_keys(Purpose.VIEWS, keys[:, None], times) % lengths
            frames = np.where(lengths > self.longest, drawn, times)
        else:
            frames = times + hash_keys(Purpose.VIEWS, keys)[:, None] % (np.maximum(lengths - self.longest, 0) + 1)
        return np.minimum(lengths[:, 0], self.longest), frames[times < lengths]


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    """The anchors, then the positives, then each pair's negatives."""

    frames: Tensor
    """(N, C) in half precision or, where the features lie on the device, (N,) rows of them."""
    lengths: Tensor
    families: Tensor
    frame_counts: list[int]
    """Of the anchors, the positives and the negatives, on the host."""


class Unpacked(NamedTuple):
    anchors: Packed
    positives: Packed
    negatives: Packed
    families: Tensor
    negative_families: Tensor


class PairReader(Dataset[PairBatch | UserError]):
    """A broken video's pair or negative gives way to another.

    With `first_rows`, each video's place among the features on the device, it reads nothing.
    """

    def __init__(
        self, videos: Videos, draws: PairDraws, pool: Rows, families: Rows, negatives: int, windows: Windows
    ) -> None:
        self.videos, self.draws, self.pool, self.families = videos, draws, pool, families
        self.negatives, self.windows = negatives, windows
        self.first_rows: Rows | None = None
        self._is_checked, self._faults = np.zeros(len(videos), bool), dict[int, str]()

    def load(self, indices: Rows, device: torch.device) -> Tensor:
        """Copy those videos' features to `device`. Later batches only say which rows to take."""
        lengths = self.videos.lengths[indices]
        self.first_rows = np.zeros(len(self.videos), np.int64)
        self.first_rows[indices] = lengths.cumsum() - lengths
        features = torch.zeros(int(lengths.sum()), self.videos.width, dtype=torch.float16, device=device)
        for index in indices.tolist():
            if (frames := self._check(index)) is not None:
                features.narrow(0, int(self.first_rows[index]), len(frames)).copy_(frames.half())
        return features

    def __getitem__(self, request: tuple[Rows, Rows]) -> PairBatch | UserError:
        samples, keys = request
        pairs, broken = self.draws(samples, keys), dict[str, str]()
        others = self.pool[distinct_draws(keys, self.negatives, len(self.pool))]
        slots = hash_keys(keys[:, None], np.arange(2 + self.negatives))
        for attempt in range(_ATTEMPTS):
            bad_pairs, bad_others = self._broken(pairs, broken).any(1), self._broken(others, broken)
            if not (bad_pairs.any() or bad_others.any()):
                break
            spare = hash_keys(Purpose.REPLACEMENT, slots, attempt)
            pairs[bad_pairs] = self.draws(spare[:, 0] % len(self.draws), spare[:, 1])[bad_pairs]
            others[bad_others] = self.pool[spare[:, 2:] % len(self.pool)][bad_others]
        else:
            name, reason = next(iter(broken.items()))
            return UserError(f"{_ATTEMPTS} videos in a row could not be used, such as {name}: {reason}.")
        videos = np.concatenate([*pairs.T, others.ravel()])
        lengths, frames = self.windows(
            self.videos.lengths[videos], np.concatenate([*slots.T[:2], slots[:, 2:].ravel()])
        )
        return PairBatch(
            frames=self._fetch(videos, lengths, frames),
            lengths=torch.from_numpy(lengths),
            families=torch.from_numpy(self.families[videos]),
            frame_counts=[int(part.sum()) for part in np.split(lengths, [len(keys), 2 * len(keys)])],
            indices=samples.tolist(),
            broken=broken,
        )

    def _fetch(self, videos: Rows, lengths: Rows, frames: Rows) -> Tensor:
        if self.first_rows is not None:
            return torch.from_numpy(np.repeat(self.first_rows[videos], lengths) + frames)
        fetched = torch.empty(len(frames), self.videos.width, dtype=torch.float16)
        parts = zip(videos.tolist(), np.split(frames, lengths.cumsum()[:-1]), fetched.split(list(lengths)), strict=True)
        for video, own, target in parts:
            stretch = self.videos.frames(video, own.min(), own.max() + 1)
            target.copy_(stretch[own - own.min()] if self.windows.scattered else stretch)
        return fetched

    def _check(self, video: int) -> Tensor | None:
        self._is_checked[video] = True
        try:
            return self.videos.checked(video)
        except BrokenVideo as error:
            self._faults[video] = str(error)
            return None

    def _broken(self, videos: Rows, met: dict[str, str]) -> np.ndarray:
        for video in np.unique(videos[~self._is_checked[videos]]).tolist():
            self._check(video)
        bad = np.isin(videos, list(self._faults))
        met |= {self.videos.name(video): self._faults[video] for video in videos[bad].tolist()}
        return bad


def unpack(batch: PairBatch, features: Tensor | None, longest: int) -> Unpacked:
    """On the device. The number of frames is marked as varying, so that one compiled graph serves every batch."""
    pairs = len(batch.indices)
    sizes = [pairs, pairs, len(batch.lengths) - 2 * pairs]
    parts = []
    for frames, lengths in zip(batch.frames.split(batch.frame_counts), batch.lengths.split(sizes), strict=True):
        packed = pack(
            (frames if features is None else features[frames]).to(torch.get_default_dtype()), lengths, longest
        )
        for varying in (packed.frames, packed.places):
            torch._dynamo.maybe_mark_dynamic(varying, 0)
        parts.append(packed)
    return Unpacked(parts[0], parts[1], parts[2], batch.families[:pairs], batch.families[2 * pairs :])
