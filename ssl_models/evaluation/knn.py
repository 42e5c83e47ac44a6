"""Weighted k-nearest-neighbour classification (Wu et al. 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERIES_AT_ONCE = 1024
_NOT_IN_BANK = -1


class Neighbours:
    """Each query's `k` most similar rows, by cosine, of a bank that arrives in parts and is never held whole.

    Args:
        queries: (N, D) features.
        k: How many neighbours to keep. There are fewer while the bank is smaller.
        self_indices: (N,) the bank index that is the query itself, and so is no neighbour; -1 for none.
    """

    def __init__(self, queries: Tensor, k: int, self_indices: Tensor | None = None) -> None:
        if self_indices is None:
            self_indices = torch.full((len(queries),), _NOT_IN_BANK, device=queries.device)
        self._queries = F.normalize(queries)
        self._k = k
        self._self_indices = self_indices.to(queries.device)
        self.similarities = queries.new_zeros(len(queries), 0)
        """(N, k) cosines, the nearest neighbour first."""
        self.indices = self.similarities.long()
        """(N, k) the bank index of each neighbour."""

    def add(self, indices: Tensor, bank: Tensor) -> None:
        """Update the neighbours with (M, D) more rows of the `bank`, whose (M,) `indices` are given."""
        bank = F.normalize(bank.to(self._queries))
        indices = indices.to(self._queries.device)
        blocks = zip(
            self._queries.split(_QUERIES_AT_ONCE),
            self._self_indices.split(_QUERIES_AT_ONCE),
            self.similarities.split(_QUERIES_AT_ONCE),
            self.indices.split(_QUERIES_AT_ONCE),
            strict=True,
        )
        nearest_similarities = []
        nearest_indices = []
        for queries, self_indices, old_similarities, old_indices in blocks:
            cosines = (queries @ bank.T).masked_fill_(self_indices[:, None] == indices, -torch.inf)
            new_similarities, columns = cosines.topk(min(self._k, len(bank)))
            candidate_similarities = torch.cat([old_similarities, new_similarities], dim=1)
            candidate_indices = torch.cat([old_indices, indices[columns]], dim=1)
            similarities, order = candidate_similarities.sort(descending=True, stable=True)
            nearest_similarities.append(similarities[:, : self._k])
            nearest_indices.append(candidate_indices.gather(1, order[:, : self._k]))
        self.similarities = torch.cat(nearest_similarities)
        self.indices = torch.cat(nearest_indices)

    def vote(self, labels: Tensor, temperature: float) -> Tensor:
        """Return each query's label with the most weight, where a neighbour weighs exp(cosine / temperature).

        `labels` are those of the whole bank, and count from 0.
        """
        class_count = int(labels.max()) + 1
        neighbour_labels = labels.to(self.indices.device)[self.indices]
        # Subtracting the highest cosine changes no winner, and keeps the exponential from overflowing.
        weights = ((self.similarities - self.similarities[:, :1]) / temperature).exp()
        blocks = zip(weights.split(_QUERIES_AT_ONCE), neighbour_labels.split(_QUERIES_AT_ONCE), strict=True)
        winners = []
        for block_weights, block_labels in blocks:
            votes = block_weights.new_zeros(len(block_weights), class_count)
            votes.scatter_add_(1, block_labels, block_weights)
            winners.append(votes.argmax(1))
        return torch.cat(winners)


def knn_predict(
    queries: Tensor,
    bank: Tensor,
    labels: Tensor,
    k: int = 20,
    temperature: float = 0.07,
    self_indices: Tensor | None = None,
) -> Tensor:
    """Return the (N,) labels that the nearest rows of a whole bank vote for, on the device of `labels`.

    Args:
        queries: (N, D) features. The work is done on their device.
        bank: (M, D) features.
        labels: (M,) the bank's labels, which count from 0.
        k: How many neighbours vote.
        temperature: A neighbour weighs exp(cosine / temperature).
        self_indices: (N,) the bank row that is the query itself, and so has no vote; -1 for none.
    """
    neighbours = Neighbours(queries, k, self_indices)
    neighbours.add(torch.arange(len(bank)), bank)
    return neighbours.vote(labels, temperature).to(labels.device)
