"""Weighted k-nearest-neighbour classification (Wu et al. 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 1024


class Neighbours:
    """Each query's `k` most similar rows, by cosine, of a bank that arrives in parts and is never held whole.

    Args:
        queries: (N, D).
        k: Fewer are kept while the bank is smaller.
        own: (N,) the bank index that is the query itself, and so is no neighbour; -1 for none.
    """

    def __init__(self, queries: Tensor, k: int, own: Tensor | None = None) -> None:
        self._queries, self._k = F.normalize(queries), k
        self._own = torch.full((len(queries),), -1, device=queries.device) if own is None else own.to(queries.device)
        self.similarities = queries.new_zeros(len(queries), 0)
        """(N, k), the nearest first."""
        self.indices = self.similarities.long()

    def add(self, indices: Tensor, bank: Tensor) -> None:
        """(M, D) more rows, and their (M,) indices."""
        bank, indices = F.normalize(bank.to(self._queries)), indices.to(self._queries.device)
        kept, state = [], (self._queries, self._own, self.similarities, self.indices)
        for queries, own, best, best_indices in zip(*(x.split(_QUERIES_AT_ONCE) for x in state), strict=True):
            similarity = (queries @ bank.T).masked_fill_(own[:, None] == indices, -torch.inf)
            new, at = similarity.topk(min(self._k, len(bank)))
            nearest, order = torch.cat([best, new], dim=1).sort(descending=True, stable=True)
            kept.append(
                (nearest[:, : self._k], torch.cat([best_indices, indices[at]], 1).gather(1, order[:, : self._k]))
            )
        self.similarities, self.indices = map(torch.cat, zip(*kept, strict=True))

    def vote(self, labels: Tensor, temperature: float) -> Tensor:
        """The label with the most weight, where a neighbour weighs exp(cosine / temperature). `labels` count from 0."""
        labels, classes = labels.to(self.indices.device), int(labels.max()) + 1
        weights = ((self.similarities - self.similarities[:, :1]) / temperature).exp()
        parts = zip(weights.split(_QUERIES_AT_ONCE), labels[self.indices].split(_QUERIES_AT_ONCE), strict=True)
        return torch.cat([w.new_zeros(len(w), classes).scatter_add_(1, voted, w).argmax(1) for w, voted in parts])


def knn_predict(
    queries: Tensor, bank: Tensor, labels: Tensor, k: int = 20, temperature: float = 0.07, own: Tensor | None = None
) -> Tensor:
    """`Neighbours.vote` for a bank that is at hand. It works on the queries' device, and answers on the labels'."""
    neighbours = Neighbours(queries, k, own)
    neighbours.add(torch.arange(len(bank)), bank)
    return neighbours.vote(labels, temperature).to(labels.device)
