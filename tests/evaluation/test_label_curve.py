"""evaluate_backbone.py --labels-per-class."""

import pytest
import torch
from PIL import Image
from support.methods import unseen_beside

import ssl_models
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.protocols.label_curve import mean_and_error


def test_the_error_has_a_part_from_the_draws_and_one_from_the_images():
    by_draws = torch.tensor([[0.0] * 4, [100.0] * 4])
    assert mean_and_error(by_draws) == pytest.approx((50, 50))
    assert mean_and_error(by_draws.view(4, 2).T) == pytest.approx((50, 25))


@pytest.mark.parametrize(("protocol", "score"), [("knn", "knn_top1"), ("quick_probe", "probe_top1")])
def test_a_curve_is_the_protocols_score_over_draws(twins_run, images, tmp_path, monkeypatch, protocol, score):
    settings = {"eval_data": unseen_beside(images), "protocol": protocol, "num_workers": 0}
    alone = [
        ssl_models.evaluate(twins_run, images, label_percent=12.5, seed=seed, **settings)[score] for seed in (0, 1)
    ]

    embedded = []
    features = Embedder.features
    monkeypatch.setattr(Embedder, "features", lambda self, batch: embedded.append(len(batch)) or features(self, batch))
    plot = tmp_path / "plot.png"
    networks = [twins_run, twins_run / "backbone"]
    first, second = ssl_models.evaluate(networks, images, labels_per_class=[1, 4], draws=2, plot=plot, **settings)[
        "networks"
    ]

    assert first["labels_per_class"][1]["top1"] == pytest.approx(sum(alone) / 2)
    assert [(point["difference"], point["difference_error"]) for point in second["labels_per_class"]] == [(0, 0)] * 2
    assert sum(embedded) <= 2 * (20 + 16)
    assert Image.open(plot).format == "PNG"


def test_the_plot_replaces_only_an_earlier_plot(twins_run, images, tmp_path):
    settings = {"eval_data": unseen_beside(images), "labels_per_class": [1], "plot": tmp_path / "plot.png"}
    for _ in range(2):
        ssl_models.evaluate(twins_run, images, **settings)
    Image.new("RGB", (4, 4)).save(tmp_path / "plot.png")
    with pytest.raises(ssl_models.UserError, match="is no report of ssl_models"):
        ssl_models.evaluate(twins_run, images, **settings)
