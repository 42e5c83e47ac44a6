"""How alike videos are, as matrix products over their unpadded frames, a block at a time."""

import torch
from torch import Tensor

from ssl_models.methods.tca.retrieval.embedding import Embedded
from ssl_models.methods.tca.spec import Similarity
from ssl_models.nn.precision import unit_length

BLOCK = 2048


def similarities(queries: Embedded, database: Embedded, kind: Similarity) -> Tensor:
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
