"""Whole videos as vectors and as rows of frames, with an encoder or from the plain features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.stores import Rows
from ssl_models.evaluation.passes import evaluating
from ssl_models.nn.precision import unit_length
from ssl_models.video.features.packing import pack
from ssl_models.video.features.videos import BrokenVideo, Videos
from ssl_models.video.retrieval.encoder import Encoder

FRAMES_AT_ONCE = 4096
_VIDEOS_AT_ONCE = 512


class EmbeddedVideos(NamedTuple):
    """Several videos, each as one vector and as rows."""

    indices: Rows
    """(V,): which videos these are."""
    vectors: Tensor
    """(V, D), of unit length."""
    rows: Tensor
    """(N, D): the unit frames of one video after another."""
    lengths: Tensor
    """(V,), on the host: how many rows each video has."""

    def without_rows(self) -> "EmbeddedVideos":
        """Return these videos with the memory of their rows released."""
        return self._replace(rows=self.rows[:0].clone())


def concatenate(parts: Sequence[EmbeddedVideos]) -> EmbeddedVideos:
    """Return the videos of all `parts`, in their order."""
    return EmbeddedVideos(
        indices=np.concatenate([part.indices for part in parts]),
        vectors=torch.cat([part.vectors for part in parts]),
        rows=torch.cat([part.rows for part in parts]),
        lengths=torch.cat([part.lengths for part in parts]),
    )


@dataclass(frozen=True)
class VideoEmbedder:
    """Embeds videos on a device."""

    encoder: Encoder | None
    """None for the plain features, where a video's vector is the mean of its frames."""
    device: torch.device
    max_frames: int | None = None
    """A longer video gives this many frames, evenly spaced."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def encodes_frames(self) -> bool:
        """Whether there is an encoder, and it gives a row for each frame."""
        return self.encoder is not None and self.encoder.spec.keeps_time

    def __call__(self, frames: Sequence[Tensor], indices: Sequence[int] = ()) -> EmbeddedVideos:
        """Embed videos of (T, C) `frames` each, in one pass. `indices` are only handed on."""
        frames = [self._subsample(video) for video in frames]
        lengths = torch.tensor([len(video) for video in frames])
        all_frames = torch.cat(frames).to(self.device).to(torch.get_default_dtype())
        packed = pack(all_frames, lengths.to(self.device), int(lengths.max()))
        if self.encoder is None:
            vectors = unit_length(packed.spread(all_frames).sum(1))
            rows = unit_length(all_frames)
        else:
            with evaluating(cast(nn.Module, self.encoder)), self.autocast():
                context = self.encoder.contextualize(packed)
                vectors = self.encoder.pool(context, packed)
                rows = self.encoder.rows(context)
            if not self.encoder.spec.keeps_time:
                lengths = torch.full_like(lengths, self.encoder.spec.clusters)
        return EmbeddedVideos(np.array(indices, np.int64), vectors, rows, lengths)

    def batches(self, videos: Videos, indices: Rows, broken: BrokenFiles) -> Iterator[EmbeddedVideos]:
        """Embed stored videos, the shortest first so that little is padded. Broken ones are noted and left out."""
        by_length = indices[np.argsort(videos.lengths[indices], kind="stable")]
        batch: dict[int, Tensor] = {}
        for index in by_length.tolist():
            try:
                frames = self._subsample(videos.checked(index))
            except BrokenVideo as error:
                broken.note({videos.name(index): str(error)})
                continue
            padded_frames = (len(batch) + 1) * len(frames)
            if batch and (padded_frames > FRAMES_AT_ONCE or len(batch) == _VIDEOS_AT_ONCE):
                yield self(list(batch.values()), list(batch))
                batch = {}
            batch[index] = frames
        if batch:
            yield self(list(batch.values()), list(batch))

    def _subsample(self, frames: Tensor) -> Tensor:
        """Return the middle frame of each of `max_frames` equal parts, or all frames if there are no more."""
        if self.max_frames is None or len(frames) <= self.max_frames:
            return frames
        middles = (2 * torch.arange(self.max_frames) + 1) * len(frames) // (2 * self.max_frames)
        return frames[middles]
