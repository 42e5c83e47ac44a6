"""The search: a collection's embeddings, computed once for each encoder and kept, and the query."""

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

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError
from ssl_models.core.migrations.stores import earlier_index_name
from ssl_models.core.storage import cache_folder, writing_to
from ssl_models.data.images import Rows
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.methods.tca.spec import Similarity
from ssl_models.nn.precision import unit_length
from ssl_models.video.extraction.extractor import Extractor
from ssl_models.video.features.store import (
    INDEX_FOLDER,
    ShardedVideos,
    ShardWriter,
    Stored,
    StoredVideo,
    newest_entries,
    next_number,
    read_shards,
)
from ssl_models.video.features.videos import BrokenVideo, Videos
from ssl_models.video.retrieval.embedding import FRAMES_AT_ONCE, EmbeddedVideos, VideoEmbedder, similarities

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8 * FRAMES_AT_ONCE


Made = tuple[int, Tensor, Tensor | None]
"""A video's index, and the rows and vector to keep for it."""


def kept_for_each(
    folder: Path, videos: Videos, activity: str, make: Callable[[Rows, BrokenFiles], Iterator[Made]]
) -> tuple[ShardedVideos, Rows, Rows]:
    """What `make` gives for each video, made once and kept in `folder`; the usable videos; and their places in it."""
    entries = {
        index: StoredVideo(videos.ids[index], videos.stamps[index]) for index in videos.without_copies().tolist()
    }
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        shards = read_shards(folder)
        kept = {entry for entry, *_ in newest_entries(shard.entries for shard in shards).values()}
        if len(missing := np.array([index for index, entry in entries.items() if entry not in kept], np.int64)):
            log.info(f"{activity} {len(missing):,} video(s) once, into {folder}.")
            writer, broken = ShardWriter(folder, next_number(folder)), BrokenFiles(1, "It is left out.", "videos")
            for index, rows, vector in with_progress(make(missing, broken), len(missing), f"{activity} videos"):
                writer.add(Stored(entries[index], rows, torch.zeros(0), vector))
            writer.flush()
            broken.report(len(videos))
            shards = read_shards(folder)
    if not shards:
        raise UserError(f"None of the videos of {videos.location} can be used.")
    found = ShardedVideos(str(folder), shards)
    place = {entry: at for at, entry in enumerate(found.entries)}
    known = [(index, place[entry]) for index, entry in entries.items() if entry in place]
    indices, places = np.array(known, np.int64).reshape(-1, 2).T
    return found, indices, places


class EmbeddingIndex:
    """Holds the videos' vectors in memory. Frames stay on disk, and only a shortlist's are read.

    A VLAD's rows have no time, so its shortlist is ranked again by the plain frames.
    """

    def __init__(self, videos: Videos, embedder: VideoEmbedder) -> None:
        self._videos, self._embedder, self._plain = videos, embedder, VideoEmbedder(None, embedder.device)
        self._encodes_frames = embedder.encoder is not None and embedder.encoder.spec.keeps_time
        self._kept, self.indices, self._places = kept_for_each(
            index_folder(videos, embedder), videos, "Embedding", self._embed
        )
        self._vectors = self._kept.vectors(self._places).to(embedder.device)

    def __len__(self) -> int:
        return len(self.indices)

    def _embed(self, missing: Rows, broken: BrokenFiles) -> Iterator[Made]:
        for part in self._embedder.batches(self._videos, missing, broken):
            rows = part.rows.split(part.lengths.tolist())
            for index, vector, own in zip(part.indices.tolist(), part.vectors.cpu(), rows, strict=True):
                yield index, own if self._encodes_frames else own[:0], vector

    def frames(self, index: int) -> Tensor:
        """Of one of `indices`: the encoder's, if they keep their time, or else the plain ones."""
        if not self._encodes_frames:
            return self._videos.frames(index)
        return self._kept.frames(self._places[self.indices.searchsorted(index)])

    def rank(
        self, frames: Tensor, top: int, shortlist: int, kind: Similarity, skipped: int | None = None
    ) -> dict[int, float]:
        """Return the best videos for a query's features, with their similarities, the best first.

        `skipped` is the query itself, if it is one of the videos.
        """
        query = self._embedder([frames])
        cosines = self._vectors @ query.vectors[0].to(self._vectors.dtype)
        wanted = min((top if kind == "cosine" else max(top, shortlist)) + 1, len(cosines))
        listed = np.sort(cosines.topk(wanted).indices.cpu().numpy())
        listed = listed[self.indices[listed] != skipped]
        if not len(listed):
            return {}
        query = query if self._encodes_frames else self._plain([frames])
        scores = cosines[listed] if kind == "cosine" else self._rank_again(query, listed, kind)
        best = scores.argsort(descending=True, stable=True)[:top].tolist()
        return {int(self.indices[listed[at]]): float(scores[at]) for at in best}

    def _rows(self, at: int) -> Tensor:
        return unit_length(self.frames(self.indices[at]).to(self._embedder.device))

    def _rank_again(self, query: EmbeddedVideos, listed: np.ndarray, kind: Similarity) -> Tensor:
        blocks, scores = self._videos.lengths[self.indices[listed]].cumsum() // _ROWS_AT_ONCE, []
        for part in np.split(listed, np.flatnonzero(np.diff(blocks)) + 1):
            rows = [self._rows(at) for at in part]
            stored = EmbeddedVideos(part, self._vectors[part], torch.cat(rows), torch.tensor(list(map(len, rows))))
            scores.append(similarities(query, stored, kind)[0])
        return torch.cat(scores)


def index_folder(videos: Videos, embedder: VideoEmbedder) -> Path:
    """Inside a store that may be written, else in the user's cache."""
    is_inside = os.path.isdir(videos.location) and os.access(videos.location, os.W_OK)
    parent = (Path(videos.location) if is_inside else cache_folder()) / INDEX_FOLDER
    location = "" if is_inside else videos.location
    encoder = embedder.encoder
    spec = asdict(encoder.spec) if encoder else None
    tensors = [tensor.cpu().numpy().tobytes() for tensor in encoder.state_dict().values()] if encoder else []

    earlier = parent / earlier_index_name(videos.identity, spec, tensors, os.fsencode(location))
    if earlier.is_dir():
        return earlier
    parts = {"features": videos.identity, "encoder": spec, "location": location}
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
    for content in tensors:
        digest.update(content)
    return parent / digest.hexdigest()[:16]


def stored_query(query: str, videos: Videos) -> int | None:
    """Its place if it is exactly the id of a stored video, and None for a file that can be searched for."""
    if Path(query).expanduser().is_file():
        if not Path(videos.location).is_dir():
            raise UserError(f"{videos.location} does not say how its features were made. Give an id as --query.")
        return None
    index = videos.names.exactly(query)
    if index is None:
        alike = videos.names.candidates(query) or [0]
        raise UserError(
            f"--query is {query}, which is neither a file nor the id of a video, such as {videos.ids[alike[0]]}."
        )
    try:
        videos.checked(index)
    except BrokenVideo as error:
        raise UserError(f"Cannot use {videos.name(index)}: {error}.") from None
    return index


def read_query(query: str, videos: Videos, device: torch.device) -> Tensor:
    """Its frames, as the store would hold them."""
    index = stored_query(query, videos)
    if index is not None:
        return videos.frames(index)
    return Extractor.of_store(Path(videos.location)).extract(Path(query).expanduser(), device).frames
