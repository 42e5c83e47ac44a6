"""The search: a collection's embeddings, computed once for each encoder and kept, and the query."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ssl_models.console import with_progress
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.images import Rows
from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.extractor import Extractor
from ssl_models.methods.tca.features.store import (
    INDEX_FOLDER,
    Entry,
    ShardedVideos,
    ShardWriter,
    Stored,
    newest_entries,
    next_number,
    shard_files,
)
from ssl_models.methods.tca.features.videos import BrokenVideo, Videos
from ssl_models.methods.tca.retrieval.embedding import FRAMES_AT_ONCE, Embedded, Embedder, similarities
from ssl_models.methods.tca.retrieval.spans import matching_span
from ssl_models.methods.tca.spec import Similarity
from ssl_models.nn.precision import unit_length
from ssl_models.storage import cache_folder, writing_to

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8 * FRAMES_AT_ONCE


@dataclass(frozen=True)
class Hit:
    video: str
    score: float
    video_span: tuple[float, float]
    """Seconds."""
    query_span: tuple[float, float]


Made = tuple[int, Tensor, Tensor | None]
"""A video's index, and the rows and vector to keep for it."""


def kept_for_each(
    folder: Path, videos: Videos, activity: str, make: Callable[[Rows, BrokenFiles], Iterator[Made]]
) -> tuple[ShardedVideos, Rows, Rows]:
    """What `make` gives for each video, made once and kept in `folder`; the usable videos; and their places in it."""
    entries = {index: Entry(videos.ids[index], videos.stamps[index]) for index in videos.without_copies().tolist()}
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        kept = {found[0] for found in newest_entries(shard_files(folder)).values()}
        if len(missing := np.array([index for index, entry in entries.items() if entry not in kept], np.int64)):
            log.info(f"{activity} {len(missing):,} video(s) once, into {folder}.")
            writer, broken = ShardWriter(folder, next_number(folder)), BrokenFiles(1, "It is left out.", "videos")
            for index, rows, vector in with_progress(make(missing, broken), len(missing), f"{activity} videos"):
                writer.add(Stored(entries[index], rows, torch.zeros(0), vector))
            writer.flush()
            broken.report(len(videos))
        if not (files := shard_files(folder)):
            raise UserError(f"None of the videos of {videos.location} can be used.")
    found = ShardedVideos(str(folder), files)
    place = {entry: at for at, entry in enumerate(found.entries)}
    known = [(index, place[entry]) for index, entry in entries.items() if entry in place]
    indices, places = np.array(known, np.int64).reshape(-1, 2).T
    return found, indices, places


class Index:
    """Holds the videos' vectors in memory. Frames stay on disk, and only a shortlist's are read.

    A VLAD's rows have no time, so its shortlist is ranked again by the plain frames.
    """

    def __init__(self, videos: Videos, embedder: Embedder) -> None:
        self._videos, self._embedder, self._plain = videos, embedder, Embedder(None, embedder.device)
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

    def search(
        self, frames: Tensor, times: Tensor, top: int, shortlist: int, kind: Similarity, skipped: int | None = None
    ) -> list[Hit]:
        """For a query's features. `skipped` is the query itself, if it is one of the videos."""
        query = self._embedder([frames])
        cosines = self._vectors @ query.vectors[0].to(self._vectors.dtype)
        wanted = min((top if kind == "cosine" else max(top, shortlist)) + 1, len(cosines))
        listed = np.sort(cosines.topk(wanted).indices.cpu().numpy())
        listed = listed[self.indices[listed] != skipped]
        if not len(listed):
            return []
        query = query if self._encodes_frames else self._plain([frames])
        scores = cosines[listed] if kind == "cosine" else self._rank_again(query, listed, kind)
        hits = []
        for at in scores.argsort(descending=True, stable=True)[:top].tolist():
            index, span = int(self.indices[listed[at]]), matching_span(query.rows, self._rows(listed[at]))
            spans = _seconds(self._videos.times(index), span.video), _seconds(times, span.query)
            hits.append(Hit(self._videos.ids[index], round(float(scores[at]), 6), *spans))
        return hits

    def _rows(self, at: int) -> Tensor:
        return unit_length(self.frames(self.indices[at]).to(self._embedder.device))

    def _rank_again(self, query: Embedded, listed: np.ndarray, kind: Similarity) -> Tensor:
        blocks, scores = self._videos.lengths[self.indices[listed]].cumsum() // _ROWS_AT_ONCE, []
        for part in np.split(listed, np.flatnonzero(np.diff(blocks)) + 1):
            rows = [self._rows(at) for at in part]
            stored = Embedded(part, self._vectors[part], torch.cat(rows), torch.tensor(list(map(len, rows))))
            scores.append(similarities(query, stored, kind)[0])
        return torch.cat(scores)


def _seconds(times: Tensor, frames: tuple[int, int]) -> tuple[float, float]:
    return round(float(times[frames[0]]), 2), round(float(times[frames[1]]), 2)


def index_folder(videos: Videos, embedder: Embedder) -> Path:
    """Inside a store that may be written, else in the user's cache."""
    spec = embedder.encoder and json.dumps(asdict(embedder.encoder.spec), sort_keys=True)
    digest = hashlib.sha256(f"({videos.identity!r}, {spec})".encode())
    for tensor in embedder.encoder.state_dict().values() if embedder.encoder else ():
        digest.update(tensor.cpu().numpy().tobytes())
    if os.path.isdir(videos.location) and os.access(videos.location, os.W_OK):
        return Path(videos.location, INDEX_FOLDER, digest.hexdigest()[:16])
    digest.update(os.fsencode(videos.location))
    return cache_folder() / INDEX_FOLDER / digest.hexdigest()[:16]


def stored_query(query: str, videos: Videos) -> int | None:
    """Its place if it is a stored video, and None for a file that can be searched for."""
    if Path(query).expanduser().is_file():
        if not Path(videos.location).is_dir():
            raise UserError(f"{videos.location} does not say how its features were made. Give an id as --query.")
        return None
    # A path that leads nowhere must not pass for a stored video of the same name.
    index = videos.names.find(query)
    if index is None or query.count("/") > videos.ids[index].count("/"):
        raise UserError(f"--query is {query}, which is neither a file nor the id of a video, such as {videos.ids[0]}.")
    try:
        videos.checked(index)
    except BrokenVideo as error:
        raise UserError(f"Cannot use {videos.name(index)}: {error}.") from None
    return index


def read_query(query: str, videos: Videos, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its frames and their times, as the store would hold them."""
    if (index := stored_query(query, videos)) is not None:
        return videos.frames(index), videos.times(index)
    stored = Extractor.of_store(Path(videos.location)).extract(Path(query).expanduser(), device)
    return stored.frames, stored.times
