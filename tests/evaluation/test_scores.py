"""The mathematics of the protocols, against scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, jaccard_score, pairwise_distances, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

from ssl_models.core.errors import UserError
from ssl_models.dense.scores.segmentation import count_overlap, overlap_scores, predict_classes
from ssl_models.evaluation import retrieval
from ssl_models.evaluation.knn import Neighbours
from ssl_models.evaluation.probe import fit_probe, label_ranks
from ssl_models.evaluation.retrieval import Labelled, check_pair_count, score_retrieval

CPU = torch.device("cpu")


@given(st.integers(1, 30), st.integers(1, 40))
def test_a_bank_in_parts_gives_the_neighbours_of_the_whole(k, size):
    queries, bank = torch.randn(2, 25, 4, dtype=torch.float64, generator=torch.manual_seed(k))
    found = Neighbours(queries, k)
    for indices in torch.arange(25).split(size):
        found.add(indices, bank[indices])
    assert found.indices.tolist() == pairwise_distances(queries, bank, "cosine").argsort(1)[:, :k].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("decay", [None, 0.05])
def test_the_probe_finds_scikit_learns_optimum(decay):
    pixels, digits = load_digits(return_X_y=True)  # Some pixels are always blank.
    theirs = make_pipeline(
        StandardScaler(), LogisticRegression(C=1 / (1200 * decay) if decay else 1, tol=1e-8, max_iter=5000)
    )
    theirs.fit(pixels[:1200], digits[:1200])
    features, labels = torch.tensor(pixels).float(), torch.tensor(digits)
    probe = fit_probe(features[:1200].clone(), labels[:1200], 10, (0.001, 1, 10, 1e30), CPU, decay)
    assert probe.best in (1, 2)
    assert probe.objectives[3] == torch.inf
    found = probe.logits(features[1200:], probe.best).softmax(1).numpy()
    assert abs(found - theirs.predict_proba(pixels[1200:])).max() < 0.02


def test_ties_and_nans_count_against_a_label():
    logits = torch.tensor([[3, 2, 1], [2, 3, 1], [1, 1, 0], [torch.nan, 0, 0]])
    assert label_ranks(logits, torch.zeros(4, dtype=torch.int64)).tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("tied", [False, True])
def test_retrieval_scores(metric, tied, monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 100)
    labels = torch.arange(32) % 5
    features = torch.randn(32, 6, dtype=torch.float64, generator=torch.manual_seed(0)) + torch.eye(6)[labels] * 2
    if tied:
        features = torch.eye(6).double()[features.argmax(1)]
    found = score_retrieval(Labelled(features, labels), Labelled(features, labels), metric, self_rows=torch.arange(32))

    others = ~np.eye(32, dtype=bool)
    scores = -pairwise_distances(features, metric=metric)[others].reshape(32, 31)
    same = (labels[:, None] == labels).numpy()[others].reshape(32, 31)
    assert found["identity_top1"] == pytest.approx(100 * same[range(32), scores.argmax(1)].mean())
    assert found["identity_map"] == pytest.approx(100 * np.mean(list(map(average_precision_score, same, scores))))
    assert found["identity_auc"] == pytest.approx(roc_auc_score(same.ravel(), scores.ravel()))


def test_too_many_matching_pairs_are_refused_before_any_work():
    with pytest.raises(UserError, match="--protocol knn"):
        check_pair_count(torch.arange(100_000) % 2, torch.arange(100_000) % 2)


def test_miou_leaves_out_classes_that_nobody_mentions():
    truth, predicted = torch.tensor([0, 1, 4, 7])[torch.randint(4, (2, 200), generator=torch.manual_seed(0))]
    truth[truth == 7] = 0
    found = overlap_scores(count_overlap(predicted, truth, 10))
    assert list(found["class_iou"]) == ["0", "1", "4", "7"]
    assert found["miou"] == pytest.approx(100 * jaccard_score(truth, predicted, average="macro"))


def test_many_classes_are_enlarged_in_parts():
    logits = torch.randn(40, 3, 4, generator=torch.manual_seed(0))
    whole = torch.nn.functional.interpolate(logits[None], (9, 14), mode="bilinear")[0].argmax(0)
    assert_close(predict_classes(logits, (9, 14)), whole)
