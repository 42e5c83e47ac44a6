import math

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from ssl_models.evaluation.knn import knn_predict
from ssl_models.pretraining.measures import dense_matches, effective_rank


def test_knn_agrees_with_scikit_learn():
    torch.manual_seed(0)
    bank, labels, queries = torch.randn(300, 8).double(), torch.randint(5, (300,)), torch.randn(600, 8).double()
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: math.e ** ((1 - distance) / 0.07))
    theirs.fit(bank.numpy(), labels.numpy())
    assert knn_predict(queries, bank, labels).tolist() == theirs.predict(queries.numpy()).tolist()
    assert knn_predict(bank, bank, labels, self_indices=torch.arange(300)).tolist() == theirs.predict(None).tolist()


@pytest.mark.parametrize(("features", "rank"), [(torch.ones(9, 5), 1), (torch.zeros(9, 5), 1), (torch.eye(9)[:4], 4)])
def test_effective_rank(features, rank):
    assert effective_rank(features) == pytest.approx(rank)


def test_dense_matching_follows_the_boxes():
    maps = torch.eye(16).view(1, 16, 4, 4).expand(3, -1, -1, -1)
    first = torch.tensor([0, 0, 0.4, 0.4]).expand(3, 4)
    second = torch.tensor([[0.4, 0, 0, 0.4], [0, 0, 0.4, 0.4], [0.6, 0.6, 1, 1]])  # mirrored, the same, elsewhere
    found = dense_matches(maps, maps.flip(3), torch.stack([first, second]))
    torch.testing.assert_close(found, torch.tensor([1, 0, torch.nan]), equal_nan=True)
