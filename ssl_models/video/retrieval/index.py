"""What is computed once for each stored video and kept in the store's index, and ranking by kept embeddings."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.stores import earlier_index_name
from ssl_models.core.progress import with_progress
from ssl_models.core.storage import cache_folder, writing_to
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.stores import Rows
from ssl_models.nn.precision import unit_length
from ssl_models.video.features.shards import (
    ShardedVideos,
    ShardWriter,
    Stored,
    StoredVideo,
    newest_entries,
    next_number,
    read_shards,
)
from ssl_models.video.features.store import INDEX_FOLDER
from ssl_models.video.features.videos import Videos
from ssl_models.video.retrieval.config import Similarity
from ssl_models.video.retrieval.embedding import FRAMES_AT_ONCE, EmbeddedVideos, VideoEmbedder
from ssl_models.video.retrieval.similarity import similarities

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8 * FRAMES_AT_ONCE

IndexedVideo = tuple[int, Tensor, Tensor | None]
"""A video's index, and the rows and the vector to keep for it."""


def compute_once_per_video(
    folder: Path, videos: Videos, activity: str, make: Callable[[Rows, BrokenFiles], Iterator[IndexedVideo]]
) -> tuple[ShardedVideos, Rows, Rows]:
    """Compute something once for each video that is no altered copy, and keep it in `folder`.

    Args:
        folder: Holds the results as shards. A lock keeps two commands from computing the same ones.
        videos: The collection.
        activity: What messages call the work, such as "Embedding".
        make: Yields the results for the videos that are new or have changed, and notes the broken ones.

    Returns:
        All that the folder holds; the rising indices of the usable `videos`; and the index of each in the former.
    """
    entries = {
        index: StoredVideo(videos.ids[index], videos.stamps[index]) for index in videos.without_copies().tolist()
    }
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        shards = read_shards(folder)
        cached_entries = set(newest_entries(shard.entries for shard in shards).values())
        missing = np.array([index for index, entry in entries.items() if entry not in cached_entries], np.int64)
        if len(missing):
            log.info(f"{activity} {len(missing):,} video(s) once, into {folder}.")
            writer = ShardWriter(folder, next_number(folder))
            broken = BrokenFiles(1, "It is left out.", "videos")
            for index, rows, vector in with_progress(make(missing, broken), len(missing), f"{activity} videos"):
                writer.add(Stored(entries[index], rows, times=torch.zeros(0), vector=vector))
            writer.flush()
            broken.report(len(videos))
            shards = read_shards(folder)
    if not shards:
        raise UserError(f"None of the videos of {videos.location} can be used.")

    cache = ShardedVideos(str(folder), shards)
    cache_index_of = {entry: cache_index for cache_index, entry in enumerate(cache.entries)}
    usable = [(index, cache_index_of[entry]) for index, entry in entries.items() if entry in cache_index_of]
    indices, cache_indices = np.array(usable, np.int64).reshape(-1, 2).T
    return cache, indices, cache_indices


def index_folder(videos: Videos, embedder: VideoEmbedder) -> Path:
    """Return the folder for what `embedder` makes of `videos`: in a store that may be written, else in the cache."""
    if os.path.isdir(videos.location) and os.access(videos.location, os.W_OK):
        parent = Path(videos.location) / INDEX_FOLDER
        location = ""  # So the index moves with its store.
    else:
        parent = cache_folder() / INDEX_FOLDER
        location = videos.location
    spec = None
    weights = []
    if embedder.encoder is not None:
        spec = asdict(embedder.encoder.spec)
        weights = [tensor.cpu().numpy().tobytes() for tensor in embedder.encoder.state_dict().values()]

    of_earlier_release = parent / earlier_index_name(videos.identity, spec, weights, os.fsencode(location))
    if of_earlier_release.is_dir():
        return of_earlier_release
    parts = {"features": videos.identity, "encoder": spec, "location": location}
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
    for content in weights:
        digest.update(content)
    return parent / digest.hexdigest()[:16]


class EmbeddingIndex:
    """Ranks a collection by its vectors, and then a shortlist again by its frames.

    The vectors lie in memory. Frames stay on disk, and only a shortlist's are read. A VLAD's rows have no time, so its
    shortlist is ranked again by the plain frames.
    """

    def __init__(self, videos: Videos, embedder: VideoEmbedder) -> None:
        self._videos = videos
        self._embedder = embedder
        self._cache, self.indices, self._cache_indices = compute_once_per_video(
            index_folder(videos, embedder), videos, "Embedding", self._embed
        )
        self._vectors = self._cache.vectors(self._cache_indices).to(embedder.device)

    def __len__(self) -> int:
        return len(self.indices)

    def frames(self, index: int) -> Tensor:
        """Return the frames of one of `indices`: the encoder's if they keep their time, or else the plain ones."""
        if not self._embedder.encodes_frames:
            return self._videos.frames(index)
        return self._cache.frames(self._cache_indices[self.indices.searchsorted(index)])

    def rank(
        self, frames: Tensor, top: int, shortlist: int, kind: Similarity, skipped: int | None = None
    ) -> dict[int, float]:
        """Return the indices of the `top` videos for a query's (T, C) features, the best first, with similarities.

        `skipped` is the query itself, if it is one of the videos.
        """
        query = self._embedder([frames])
        cosines = self._vectors @ query.vectors[0].to(self._vectors.dtype)
        count = top if kind == "cosine" else max(top, shortlist)
        count_with_skipped = min(count + 1, len(cosines))
        positions = np.sort(cosines.topk(count_with_skipped).indices.cpu().numpy())
        positions = positions[self.indices[positions] != skipped]
        if not len(positions):
            return {}
        if not self._embedder.encodes_frames:
            query = VideoEmbedder(None, self._embedder.device)([frames])
        scores = cosines[positions] if kind == "cosine" else self._compare_frames(query, positions, kind)
        best = scores.argsort(descending=True, stable=True)[:top].tolist()
        return {int(self.indices[positions[candidate]]): float(scores[candidate]) for candidate in best}

    def _embed(self, missing: Rows, broken: BrokenFiles) -> Iterator[IndexedVideo]:
        for batch in self._embedder.batches(self._videos, missing, broken):
            rows_by_video = batch.rows.split(batch.lengths.tolist())
            for index, vector, rows in zip(batch.indices.tolist(), batch.vectors.cpu(), rows_by_video, strict=True):
                yield index, rows if self._embedder.encodes_frames else rows[:0], vector

    def _compare_frames(self, query: EmbeddedVideos, positions: np.ndarray, kind: Similarity) -> Tensor:
        """Return the query's similarity with each of `indices[positions]`, reading a block of videos at a time."""
        block_of_video = self._videos.lengths[self.indices[positions]].cumsum() // _ROWS_AT_ONCE
        scores = []
        for block in np.split(positions, np.flatnonzero(np.diff(block_of_video)) + 1):
            rows = [unit_length(self.frames(index).to(self._embedder.device)) for index in self.indices[block]]
            lengths = torch.tensor([len(video) for video in rows])
            candidates = EmbeddedVideos(block, self._vectors[block], torch.cat(rows), lengths)
            scores.append(similarities(query, candidates, kind)[0])
        return torch.cat(scores)
