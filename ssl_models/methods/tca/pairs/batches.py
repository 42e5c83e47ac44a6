"""Training batches of anchors, positives and negatives: read by a worker, and then packed on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.loading.batches import Batch
from ssl_models.data.stores import Rows
from ssl_models.methods.tca.pairs.draws import PairDraws, Windows, distinct_draws
from ssl_models.video.features.packing import Packed, pack
from ssl_models.video.features.videos import BrokenVideo, Videos

_REPLACEMENT_ATTEMPTS = 200


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    """The videos of a micro-batch: the anchors, then the positives, then each pair's negatives."""

    frames: Tensor
    """(N, C) in half precision or, where the features lie on the device, (N,) rows of them."""
    lengths: Tensor
    """The number of frames of each video."""
    families: Tensor
    """For each video, a number that it shares with the videos related to it."""
    frame_counts: list[int]
    """How many frames the anchors, the positives and the negatives have in all, on the host."""


class Unpacked(NamedTuple):
    """A micro-batch of B pairs as the model takes it."""

    anchors: Packed
    positives: Packed
    negatives: Packed
    families: Tensor
    """(B,): the anchors' families."""
    negative_families: Tensor


class PairReader(Dataset[PairBatch | UserError]):
    """Makes the batch for some samples and their keys. A broken video's pair or negative gives way to another.

    Args:
        videos: The features.
        draws: Gives each sample's pair.
        pool: The videos that negatives are drawn from.
        families: Each video's family.
        negatives: How many are drawn with each pair.
        windows: Chooses each video's frames.
    """

    def __init__(
        self, videos: Videos, draws: PairDraws, pool: Rows, families: Rows, negatives: int, windows: Windows
    ) -> None:
        self.videos = videos
        self.draws = draws
        self.pool = pool
        self.families = families
        self.negatives = negatives
        self.windows = windows
        self._first_rows_on_device: Rows | None = None
        self._is_checked = np.zeros(len(videos), bool)
        self._faults: dict[int, str] = {}

    def load(self, indices: Rows, device: torch.device) -> Tensor:
        """Return those videos' features on `device`, end to end. Later batches only say which rows to take."""
        lengths = self.videos.lengths[indices]
        self._first_rows_on_device = np.zeros(len(self.videos), np.int64)
        self._first_rows_on_device[indices] = lengths.cumsum() - lengths
        features = torch.zeros(int(lengths.sum()), self.videos.width, dtype=torch.float16, device=device)
        for index in indices.tolist():
            frames = self._check(index)
            if frames is not None:
                features.narrow(0, int(self._first_rows_on_device[index]), len(frames)).copy_(frames.half())
        return features

    def __getitem__(self, request: tuple[Rows, Rows]) -> PairBatch | UserError:
        samples, keys = request
        pairs = self.draws(samples, keys)
        negatives = self.pool[distinct_draws(keys, self.negatives, len(self.pool))]
        video_keys = hash_keys(keys[:, None], np.arange(2 + self.negatives))  # The anchor, the positive, the negatives.
        broken: dict[str, str] = {}
        if not self._replace_broken(pairs, negatives, video_keys, broken):
            name, reason = next(iter(broken.items()))
            return UserError(f"{_REPLACEMENT_ATTEMPTS} videos in a row could not be used, such as {name}: {reason}.")

        videos = np.concatenate([pairs[:, 0], pairs[:, 1], negatives.ravel()])
        window_keys = np.concatenate([video_keys[:, 0], video_keys[:, 1], video_keys[:, 2:].ravel()])
        lengths, frame_numbers = self.windows(self.videos.lengths[videos], window_keys)
        return PairBatch(
            frames=self._fetch(videos, lengths, frame_numbers),
            lengths=torch.from_numpy(lengths),
            families=torch.from_numpy(self.families[videos]),
            frame_counts=[int(part.sum()) for part in np.split(lengths, [len(pairs), 2 * len(pairs)])],
            indices=samples.tolist(),
            broken=broken,
        )

    def _replace_broken(self, pairs: Rows, negatives: Rows, video_keys: Rows, broken: dict[str, str]) -> bool:
        """Draw again, in place, where a video is broken, and return whether all are usable in the end."""
        for attempt in range(_REPLACEMENT_ATTEMPTS):
            is_bad_pair = self._find_broken(pairs, broken).any(1)
            is_bad_negative = self._find_broken(negatives, broken)
            if not is_bad_pair.any() and not is_bad_negative.any():
                return True
            new_keys = hash_keys(Purpose.REPLACEMENT, video_keys, attempt)
            pairs[is_bad_pair] = self.draws(new_keys[:, 0] % len(self.draws), new_keys[:, 1])[is_bad_pair]
            negatives[is_bad_negative] = self.pool[new_keys[:, 2:] % len(self.pool)][is_bad_negative]
        return False

    def _find_broken(self, videos: Rows, broken: dict[str, str]) -> np.ndarray:
        """Return for each of `videos` whether it is broken, and add the names and reasons to `broken`."""
        for video in np.unique(videos[~self._is_checked[videos]]).tolist():
            self._check(video)
        is_broken = np.isin(videos, list(self._faults))
        for video in videos[is_broken].tolist():
            broken[self.videos.name(video)] = self._faults[video]
        return is_broken

    def _check(self, video: int) -> Tensor | None:
        """Return a video's frames, or None after remembering why it is broken."""
        self._is_checked[video] = True
        try:
            return self.videos.checked(video)
        except BrokenVideo as error:
            self._faults[video] = str(error)
            return None

    def _fetch(self, videos: Rows, lengths: Rows, frame_numbers: Rows) -> Tensor:
        """Return the batch's `frames`: the features themselves or, after `load`, their rows on the device."""
        if self._first_rows_on_device is not None:
            return torch.from_numpy(np.repeat(self._first_rows_on_device[videos], lengths) + frame_numbers)
        features = torch.empty(len(frame_numbers), self.videos.width, dtype=torch.float16)
        numbers_by_video = np.split(frame_numbers, lengths.cumsum()[:-1])
        targets = features.split(list(lengths))
        for video, numbers, target in zip(videos.tolist(), numbers_by_video, targets, strict=True):
            first = numbers.min()
            stretch = self.videos.frames(video, first, numbers.max() + 1)
            target.copy_(stretch[numbers - first] if self.windows.scattered else stretch)
        return features


def unpack(batch: PairBatch, features: Tensor | None, longest: int) -> Unpacked:
    """Split a batch on the device into the model's inputs. `features` is what `PairReader.load` gave, or None."""
    pair_count = len(batch.indices)
    video_counts = [pair_count, pair_count, len(batch.lengths) - 2 * pair_count]
    parts = []
    for frames, lengths in zip(batch.frames.split(batch.frame_counts), batch.lengths.split(video_counts), strict=True):
        if features is not None:
            frames = features[frames]
        packed = pack(frames.to(torch.get_default_dtype()), lengths, longest)
        # The number of frames varies, and one compiled graph must serve every batch.
        torch._dynamo.maybe_mark_dynamic(packed.frames, 0)
        torch._dynamo.maybe_mark_dynamic(packed.places, 0)
        parts.append(packed)
    anchors, positives, negatives = parts
    return Unpacked(anchors, positives, negatives, batch.families[:pair_count], batch.families[2 * pair_count :])
