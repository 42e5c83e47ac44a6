"""Weighted k-nearest-neighbour classification (Wu et al. 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 256


def knn_predict(
    queries: Tensor, bank: Tensor, labels: Tensor, k: int = 20, temperature: float = 0.07, own: Tensor | None = None
) -> Tensor:
    """The label that each query's k most similar bank rows vote for, with weights exp(cosine / temperature).

    Args:
        queries: (N, D).
        bank: (M, D).
        labels: (M,) from 0.
        k: Fewer are used if the bank is smaller.
        temperature: Lower values trust the nearest neighbours more.
        own: (N,) the bank row that is the query itself, and so may not vote; -1 for none.
    """
    bank, classes, predictions = F.normalize(bank), int(labels.max()) + 1, []
    rows = torch.arange(len(bank), device=bank.device)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        similarity = F.normalize(queries[start : start + _QUERIES_AT_ONCE]) @ bank.T
        if own is not None:
            similarity.masked_fill_(own[start : start + _QUERIES_AT_ONCE, None] == rows, -torch.inf)
        nearest, index = similarity.topk(min(k, len(bank)))
        votes = nearest.new_zeros(len(nearest), classes).scatter_add_(
            1, labels[index], ((nearest - 1) / temperature).exp()
        )
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)
