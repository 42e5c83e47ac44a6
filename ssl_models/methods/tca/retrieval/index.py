"""The search: a collection's embeddings, computed once for each encoder and kept, and the query."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ssl_models.console import with_progress
from ssl_models.data.broken import BrokenFiles
from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.extractor import Extractor
from ssl_models.methods.tca.features.store import (
    Entry,
    ShardedVideos,
    ShardWriter,
    Stored,
    newest_entries,
    next_number,
    shard_files,
)
from ssl_models.methods.tca.features.videos import BrokenVideo, Names, Videos
from ssl_models.methods.tca.retrieval.embedding import FRAMES_AT_ONCE, Embedded, Embedder, similarities
from ssl_models.methods.tca.retrieval.spans import matching_span
from ssl_models.methods.tca.spec import Similarity
from ssl_models.nn.precision import unit_length
from ssl_models.storage import cache_folder, writing_to
from ssl_models.weights.files import stable_text

log = logging.getLogger(__name__)

_FIRST_FIELDS = (
    "encoder frame_width features layers heads feedforward_width mlp identity_start output_width clusters groups "
    "expansion normalize_input dropout"
)
INDEX_FOLDER = "index"
_ROWS_AT_ONCE = 8 * FRAMES_AT_ONCE


@dataclass(frozen=True)
class Hit:
    video: str
    score: float
    video_span: tuple[float, float]
    """Seconds."""
    query_span: tuple[float, float]


class Index:
    """Holds the videos' vectors in memory. Frames stay on disk, and only a shortlist's are read.

    A VLAD's rows have no time, so its shortlist is ranked again by the plain frames.
    """

    def __init__(self, videos: Videos, embedder: Embedder) -> None:
        self._videos, self._embedder, self._plain = videos, embedder, Embedder(None, embedder.device)
        self._encodes_frames = embedder.encoder is not None and embedder.encoder.spec.keeps_time
        folder = _folder(videos, embedder)
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            self._add_missing(folder)
            if not (files := shard_files(folder)):
                raise UserError(f"None of the videos of {videos.location} can be used.")
        self._kept = ShardedVideos(str(folder), files)
        place = {entry: at for at, entry in enumerate(self._kept.entries)}
        known = [(x, place[entry]) for x in videos.without_copies() if (entry := self._entry(x)) in place]
        self._indices, self._places = np.array(known, np.int64).reshape(-1, 2).T
        self._vectors = self._kept.vectors(self._places).to(embedder.device)

    def __len__(self) -> int:
        return len(self._indices)

    def _entry(self, index: int) -> Entry:
        return Entry(self._videos.ids[index], self._videos.stamps[index])

    def _add_missing(self, folder: Path) -> None:
        videos, kept = self._videos, {found[0] for found in newest_entries(shard_files(folder)).values()}
        missing = np.array([x for x in videos.without_copies() if self._entry(x) not in kept], np.int64)
        if not len(missing):
            return
        log.info(f"Embedding {len(missing):,} video(s) once, into {folder}.")
        writer, broken = ShardWriter(folder, next_number(folder)), BrokenFiles(1, "It is left out.", "videos")
        parts = self._embedder.batches(videos, missing, broken)
        for part in with_progress(parts, len(missing), "Videos embedded", lambda part: len(part.indices)):
            rows = part.rows.split(part.lengths.tolist())
            for index, vector, own in zip(part.indices.tolist(), part.vectors.cpu(), rows, strict=True):
                writer.add(Stored(self._entry(index), own if self._encodes_frames else own[:0], torch.zeros(0), vector))
        writer.flush()
        broken.report(len(videos))

    def search(
        self, frames: Tensor, times: Tensor, top: int, shortlist: int, kind: Similarity, skipped: int | None = None
    ) -> list[Hit]:
        """For a query's features. `skipped` is the query itself, if it is one of the videos."""
        query = self._embedder([frames])
        cosines = self._vectors @ query.vectors[0].to(self._vectors.dtype)
        wanted = min((top if kind == "cosine" else max(top, shortlist)) + 1, len(cosines))
        listed = np.sort(cosines.topk(wanted).indices.cpu().numpy())
        listed = listed[self._indices[listed] != skipped]
        if not len(listed):
            return []
        query = query if self._encodes_frames else self._plain([frames])
        scores = cosines[listed] if kind == "cosine" else self._rank_again(query, listed, kind)
        hits = []
        for at in scores.argsort(descending=True, stable=True)[:top].tolist():
            index, span = int(self._indices[listed[at]]), matching_span(query.rows, self._rows(listed[at]))
            spans = _seconds(self._videos.times(index), span.video), _seconds(times, span.query)
            hits.append(Hit(self._videos.ids[index], round(float(scores[at]), 6), *spans))
        return hits

    def _rows(self, at: int) -> Tensor:
        rows = self._kept.frames(self._places[at]) if self._encodes_frames else self._videos.frames(self._indices[at])
        return unit_length(rows.to(self._embedder.device))

    def _rank_again(self, query: Embedded, listed: np.ndarray, kind: Similarity) -> Tensor:
        blocks, scores = self._videos.lengths[self._indices[listed]].cumsum() // _ROWS_AT_ONCE, []
        for part in np.split(listed, np.flatnonzero(np.diff(blocks)) + 1):
            rows = [self._rows(at) for at in part]
            stored = Embedded(part, self._vectors[part], torch.cat(rows), torch.tensor(list(map(len, rows))))
            scores.append(similarities(query, stored, kind)[0])
        return torch.cat(scores)


def _seconds(times: Tensor, frames: tuple[int, int]) -> tuple[float, float]:
    return round(float(times[frames[0]]), 2), round(float(times[frames[1]]), 2)


def _folder(videos: Videos, embedder: Embedder) -> Path:
    """Inside a store that may be written, else in the user's cache."""
    spec = embedder.encoder and stable_text(embedder.encoder.spec, "EncoderSpec", _FIRST_FIELDS)
    digest = hashlib.sha256(f"({videos.identity!r}, {spec})".encode())
    for tensor in embedder.encoder.state_dict().values() if embedder.encoder else ():
        digest.update(tensor.cpu().numpy().tobytes())
    if os.path.isdir(videos.location) and os.access(videos.location, os.W_OK):
        return Path(videos.location, INDEX_FOLDER, digest.hexdigest()[:16])
    digest.update(os.fsencode(videos.location))
    return cache_folder() / INDEX_FOLDER / digest.hexdigest()[:16]


def read_query(query: str, videos: Videos, device: torch.device) -> tuple[Tensor, Tensor, int | None]:
    """Its frames, their times, and its place if it is a stored video."""
    if (file := Path(query).expanduser()).is_file():
        if not Path(videos.location).is_dir():
            raise UserError(f"{videos.location} does not say how its features were made. Give an id as --query.")
        stored = Extractor.of_store(Path(videos.location)).extract(file, device)
        return stored.frames, stored.times, None
    # A path that leads nowhere must not pass for a stored video of the same name.
    index = Names(videos.ids).find(query)
    if index is None or query.count("/") > videos.ids[index].count("/"):
        raise UserError(f"--query is {query}, which is neither a file nor the id of a video, such as {videos.ids[0]}.")
    try:
        return videos.checked(index), videos.times(index), index
    except BrokenVideo as error:
        raise UserError(f"Cannot use {videos.name(index)}: {error}.") from None
