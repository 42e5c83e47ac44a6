"""Whole videos as vectors and as rows of frames, and how alike two of them are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.images import Rows
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.evaluation.passes import evaluating
from ssl_models.methods.tca.encoders import VideoEncoder
from ssl_models.methods.tca.spec import Similarity
from ssl_models.nn.precision import unit_length
from ssl_models.video.features.packing import pack
from ssl_models.video.features.videos import BrokenVideo, Videos

FRAMES_AT_ONCE = 4096
_VIDEOS_AT_ONCE = 512
BLOCK = 2048


class EmbeddedVideos(NamedTuple):
    indices: Rows
    vectors: Tensor
    """(V, D), of unit length."""
    rows: Tensor
    """(N, D): the unit frames of one video after another."""
    lengths: Tensor
    """(V,), on the host."""

    def without_rows(self) -> "EmbeddedVideos":
        return self._replace(rows=self.rows[:0].clone())


@dataclass(frozen=True)
class VideoEmbedder:
    encoder: VideoEncoder | None
    device: torch.device
    max_frames: int | None = None
    """A longer video gives this many, evenly spaced."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __call__(self, frames: Sequence[Tensor], indices: Sequence[int] = ()) -> EmbeddedVideos:
        frames = [self._thinned(x) for x in frames]
        lengths = torch.tensor([len(x) for x in frames])
        flat = torch.cat(frames).to(self.device).to(torch.get_default_dtype())
        packed = pack(flat, lengths.to(self.device), int(lengths.max()))
        if self.encoder is None:
            return EmbeddedVideos(
                np.array(indices, np.int64), unit_length(packed.spread(flat).sum(1)), unit_length(flat), lengths
            )
        with evaluating(self.encoder), self.autocast():
            context = self.encoder.contextualize(packed)
            vectors, rows = self.encoder.pool(context, packed), self.encoder.rows(context)
        lengths = lengths if self.encoder.spec.keeps_time else torch.full_like(lengths, self.encoder.spec.clusters)
        return EmbeddedVideos(np.array(indices, np.int64), vectors, rows, lengths)

    def _thinned(self, frames: Tensor) -> Tensor:
        if self.max_frames is None or len(frames) <= self.max_frames:
            return frames
        return frames[(2 * torch.arange(self.max_frames) + 1) * len(frames) // (2 * self.max_frames)]

    def batches(self, videos: Videos, indices: Rows, broken: BrokenFiles) -> Iterator[EmbeddedVideos]:
        """Videos of like length go together, so they come in another order. Broken ones are noted and left out."""
        order = indices[np.argsort(videos.lengths[indices], kind="stable")]
        waiting: dict[int, Tensor] = {}
        for index in order.tolist():
            try:
                frames = self._thinned(videos.checked(index))
            except BrokenVideo as error:
                broken.note({videos.name(index): str(error)})
                continue
            if waiting and ((len(waiting) + 1) * len(frames) > FRAMES_AT_ONCE or len(waiting) == _VIDEOS_AT_ONCE):
                yield self(list(waiting.values()), list(waiting))
                waiting = {}
            waiting[index] = frames
        if waiting:
            yield self(list(waiting.values()), list(waiting))


def joined(parts: Sequence[EmbeddedVideos]) -> EmbeddedVideos:
    indices, *tensors = zip(*parts, strict=True)
    return EmbeddedVideos(np.concatenate(indices), *map(torch.cat, tensors))


def similarities(queries: EmbeddedVideos, database: EmbeddedVideos, kind: Similarity) -> Tensor:
    """(queries, database). Chamfer is the mean, over a query's frames, of the best match in the other video."""
    if kind == "cosine":
        return unit_length(queries.vectors) @ unit_length(database.vectors).T
    device, counts = queries.rows.device, (len(queries.lengths), len(database.lengths))
    asking, stored = (torch.arange(len(x.lengths)).repeat_interleave(x.lengths).to(device) for x in (queries, database))
    forwards, is_symmetric = queries.rows.new_zeros(counts), kind == "symmetric_chamfer"
    backwards = queries.rows.new_full((counts[0], len(stored) * is_symmetric), -torch.inf)
    for own, owners in zip(queries.rows.split(BLOCK), asking.split(BLOCK), strict=True):
        best = own.new_full((counts[1], len(own)), -torch.inf)
        for start in range(0, len(stored), BLOCK):
            products = database.rows[start : start + BLOCK].to(own.dtype) @ own.T
            _keep_largest(best, stored[start : start + BLOCK], products)
            if is_symmetric:
                _keep_largest(backwards[:, start : start + BLOCK], owners, products.T)
        forwards.index_add_(0, owners, best.T)
    forwards /= queries.lengths.to(device)[:, None]
    if not is_symmetric:
        return forwards
    return (forwards + torch.zeros_like(forwards).index_add_(1, stored, backwards) / database.lengths.to(device)) / 2


def _keep_largest(best: Tensor, owners: Tensor, rows: Tensor) -> None:
    best.scatter_reduce_(0, owners[:, None].expand_as(rows), rows, "amax")
