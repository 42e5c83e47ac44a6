"""How alike two embedded videos are: the cosine of their vectors, or the Chamfer similarity of their frames."""

import torch
from torch import Tensor

from ssl_models.nn.precision import unit_length
from ssl_models.video.retrieval.config import Similarity
from ssl_models.video.retrieval.embedding import EmbeddedVideos

BLOCK = 2048
"""So many rows of each side are multiplied at once, which bounds the memory."""


def similarities(queries: EmbeddedVideos, database: EmbeddedVideos, kind: Similarity) -> Tensor:
    """Return the (queries, database) similarities of that kind."""
    if kind == "cosine":
        return unit_length(queries.vectors) @ unit_length(database.vectors).T
    return _chamfer(queries, database, is_symmetric=kind == "symmetric_chamfer")


def _chamfer(queries: EmbeddedVideos, database: EmbeddedVideos, is_symmetric: bool) -> Tensor:
    """Return the mean, over a query's frames, of the best match in the other video.

    The symmetric form is the mean of that and of the same from the other side.
    """
    device = queries.rows.device
    query_count = len(queries.lengths)
    video_count = len(database.lengths)
    query_of_row = torch.arange(query_count).repeat_interleave(queries.lengths).to(device)
    video_of_row = torch.arange(video_count).repeat_interleave(database.lengths).to(device)

    forwards = queries.rows.new_zeros((query_count, video_count))
    best_in_query = queries.rows.new_full((query_count, len(video_of_row) if is_symmetric else 0), -torch.inf)
    for query_rows, owners in zip(queries.rows.split(BLOCK), query_of_row.split(BLOCK), strict=True):
        best_in_video = query_rows.new_full((video_count, len(query_rows)), -torch.inf)
        for start in range(0, len(video_of_row), BLOCK):
            block = slice(start, start + BLOCK)
            cosines = database.rows[block].to(query_rows.dtype) @ query_rows.T
            _keep_largest(best_in_video, video_of_row[block], cosines)
            if is_symmetric:
                _keep_largest(best_in_query[:, block], owners, cosines.T)
        forwards.index_add_(0, owners, best_in_video.T)
    forwards /= queries.lengths.to(device)[:, None]
    if not is_symmetric:
        return forwards
    backwards = torch.zeros_like(forwards).index_add_(1, video_of_row, best_in_query) / database.lengths.to(device)
    return (forwards + backwards) / 2


def _keep_largest(best: Tensor, owners: Tensor, rows: Tensor) -> None:
    """Raise `best[owners[i]]` to `rows[i]` wherever that is larger, in place."""
    best.scatter_reduce_(0, owners[:, None].expand_as(rows), rows, "amax")
