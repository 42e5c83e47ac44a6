"""Scoring an embedder on a retrieval task, in bounded memory. The processes share the database."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.distributed import gather_rows, process_count, process_index
from ssl_models.core.progress import with_progress
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.stores import Rows
from ssl_models.training.scoring.verdicts import Records
from ssl_models.video.retrieval.config import Similarity
from ssl_models.video.retrieval.embedding import EmbeddedVideos, VideoEmbedder, concatenate
from ssl_models.video.retrieval.measures import MeanAveragePrecision, MicroAveragePrecision
from ssl_models.video.retrieval.protocols import Protocol
from ssl_models.video.retrieval.similarity import similarities

SCORES_AT_ONCE = 1 << 25
_QUERY_ROWS_AT_ONCE = 1 << 17
_QUERIES_AT_ONCE = 4096
_NO_VIDEOS = np.zeros(0, np.int64)


def score(
    protocol: Protocol, embedder: VideoEmbedder, kind: Similarity, broken: BrokenFiles, micro: bool = False
) -> dict[str, float]:
    """Return the mAPs in percent, with `micro` the micro-APs too, and counts. All processes must call it.

    Where the similarities are not finite, the result holds only the number of "videos".
    """
    return score_each_query(protocol, embedder, kind, broken, micro)[0]


def score_each_query(
    protocol: Protocol, embedder: VideoEmbedder, kind: Similarity, broken: BrokenFiles, micro: bool = False
) -> tuple[dict[str, float], Records]:
    """Return what `score` does, and the queries' precisions that each mAP is the mean of."""
    mean_ap = MeanAveragePrecision(protocol)
    measures: list[MeanAveragePrecision | MicroAveragePrecision] = [mean_ap]
    if micro:
        measures.append(MicroAveragePrecision(protocol))
    database_share = protocol.database[process_index() :: process_count()]

    def embed_share() -> Iterator[EmbeddedVideos]:
        batches = embedder.batches(protocol.videos, database_share, broken)
        return with_progress(batches, len(database_share), "Videos embedded", lambda batch: len(batch.indices))

    # Vectors fit into memory. Frames may not, so they are embedded again for each block of queries.
    vectors = [batch.without_rows() for batch in embed_share()] if kind == "cosine" else None
    usable = _NO_VIDEOS
    for queries in _query_blocks(protocol, embedder, kind, broken):
        usable, scores = _score_whole_database(queries, embed_share() if vectors is None else vectors, kind)
        if not scores.isfinite().all():
            return {"videos": len(usable)}, {}
        unusable = np.setdiff1d(protocol.database, usable)
        for row in range(process_index(), len(scores), process_count()):
            for measure in measures:
                measure.add(int(queries.indices[row]), scores[row].numpy(), usable, unusable)
    broken.report(len(protocol.videos))

    results: dict[str, float] = {}
    for measure in measures:
        results |= measure.means()
    return results | {"videos": len(usable), "absent": protocol.absent}, mean_ap.records()


def _query_blocks(
    protocol: Protocol, embedder: VideoEmbedder, kind: Similarity, broken: BrokenFiles
) -> Iterator[EmbeddedVideos]:
    """Yield the embedded queries, in blocks whose rows and scores fit into memory."""
    block_size = max(1, min(SCORES_AT_ONCE // len(protocol.database), _QUERIES_AT_ONCE))
    for start in range(0, len(protocol.queries), block_size):
        pending: list[EmbeddedVideos] = []
        for batch in embedder.batches(protocol.videos, protocol.queries[start : start + block_size], broken):
            pending.append(batch.without_rows() if kind == "cosine" else batch)
            if sum(len(part.rows) for part in pending) >= _QUERY_ROWS_AT_ONCE:
                yield concatenate(pending)
                pending = []
        if pending:
            yield concatenate(pending)


def _score_whole_database(
    queries: EmbeddedVideos, share: Iterable[EmbeddedVideos], kind: Similarity
) -> tuple[Rows, Tensor]:
    """Return the usable videos of all processes' shares, rising, and the (queries, videos) similarities."""
    # The empty first parts serve a process whose share has no usable video.
    share_indices = [_NO_VIDEOS]
    share_scores = [torch.zeros(0, len(queries.indices), dtype=torch.float32)]
    for batch in share:
        share_indices.append(batch.indices)
        share_scores.append(similarities(queries, batch, kind).T.float().cpu())
    indices = torch.cat(gather_rows(torch.from_numpy(np.concatenate(share_indices))))
    scores = torch.cat(gather_rows(torch.cat(share_scores)))
    order = indices.argsort()
    return indices[order].numpy(), scores[order].T.contiguous()
