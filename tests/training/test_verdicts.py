"""What a run says of itself, and which weights it calls the best."""

import numpy as np
import pytest
import torch
from support.files import metrics, write_images
from support.methods import METHODS, Trainer
from support.videos import clips

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.dense.scores.monitor import DenseMonitor
from ssl_models.dense.scores.sums import _standard_errors
from ssl_models.dense.tasks import parse_tasks
from ssl_models.evaluation.report import percent, percent_record
from ssl_models.methods.tca.monitor import RetrievalMonitor
from ssl_models.nn.batch_norm import by_batch_statistics, is_settling
from ssl_models.pretraining.monitor import FeatureMonitor, effective_rank
from ssl_models.training.saving.best_weights import read_best
from ssl_models.training.scoring.verdicts import paired_errors
from ssl_models.video.features.videos import VideosInMemory
from ssl_models.video.relations.related import by_folders
from ssl_models.video.retrieval import scoring
from ssl_models.video.retrieval.embedding import VideoEmbedder
from ssl_models.video.retrieval.protocols import of_relations


def scores(**values):
    values = {"knn_top1": 30, "dense_match": 30} | values
    errors = {f"{name}_error": 1 for name in values if "rank" not in name}
    return {"images": 500, "effective_rank": 20, **values, **errors}


@pytest.mark.parametrize(
    ("last", "word"),
    [
        (scores(knn_top1=35), "learning"),
        (scores(dense_match=35), "learning"),
        (scores(jigsaw=90), "learning"),
        (scores(knn_top1=32, dense_match=31), "stalled"),
        (scores(knn_top1=40, dense_match=20), "stalled"),
        (scores(knn_top1=20, dense_match=60), "worse"),
        (scores(dense_match=20), "worse"),
        (scores(dense_match=60, effective_rank=3), "collapsed"),
        (scores(effective_rank=1, effective_rank_in_a_batch=1), "collapsed"),
        (scores(effective_rank=1, effective_rank_in_a_batch=9), "stalled"),
        ({"images": 500}, "collapsed"),
    ],
)
def test_verdicts_on_features(last, word):
    assert FeatureMonitor.judge(scores(jigsaw=10), last).word == word


def view_matching(hits):
    shares = torch.tensor([index in hits for index in range(150)])
    found = {"images": 150, "effective_rank": 20, **percent("view_match", shares)}
    return found, {"view_match": percent_record(torch.arange(150), shares)}


@pytest.mark.parametrize(
    ("before", "after", "word"),
    [
        (range(95), range(110), "learning"),
        (range(110), range(95), "worse"),
        (range(95), range(40, 150), "stalled"),
        (range(95), range(99), "stalled"),
        (range(95), range(95), "stalled"),
    ],
)
def test_a_change_is_judged_by_the_images_that_changed(before, after, word):
    (first, first_records), (last, last_records) = view_matching(before), view_matching(after)
    assert FeatureMonitor.judge(first, last | paired_errors(first_records, last_records)).word == word
    unpaired = FeatureMonitor.judge(first, last)
    assert (unpaired.word, "twice the standard error of its change" in unpaired.sentence) == ("stalled", True)


def test_scores_of_other_images_are_not_paired():
    records = [{"view_match": percent_record(torch.arange(4) + start, torch.ones(4))} for start in (0, 1)]
    assert paired_errors(*records) == {}


@pytest.mark.parametrize(("miou", "rmse", "word"), [(1.036, 2, "stalled"), (9, 2.1, "learning"), (1, 3, "worse")])
def test_verdicts_on_dense_tasks(miou, rmse, word):
    monitor = object.__new__(DenseMonitor)
    monitor._tasks, rest = (
        parse_tasks(["a:classes=3", "depth"]),
        {"a_mIoU_error": 0.1, "depth_RMSE_error": 0.1, "overall": 1},
    )
    first = {"a_mIoU": 1.033, "depth_RMSE": 2, "overall": 1}  # As a released checkpoint has it, without errors.
    assert monitor.judge(first, {"a_mIoU": miou, "depth_RMSE": rmse, **rest}).word == word


def test_the_jackknife_gives_the_standard_error_of_a_mean():
    angles = torch.tensor([10.0, 14, 19, 33], dtype=torch.float64)
    by_group = torch.stack([angles, torch.ones(4)], 1)
    found = _standard_errors(*parse_tasks(["normals"]), torch.cat([by_group, torch.zeros(2, 2)]))
    assert found == {"normals_mErr_error": pytest.approx(float(angles.std()) / 2)}


@pytest.mark.parametrize(("last", "word"), [(51, "stalled"), (60, "learning"), (40, "worse")])
def test_verdicts_on_retrieval(last, word):
    first = {"mAP": 50, "mAP_error": 1, "plain_mAP": 50}
    assert RetrievalMonitor(None, None, None).judge(first, first | {"mAP": last}).word == word


def test_retrievals_progress_adds_up_to_its_total(monkeypatch):
    def counting(items, total, _activity, size):
        items = list(items)
        counted.append((sum(map(size, items)), total))
        return iter(items)

    counted, videos = [], VideosInMemory("made", clips(24))
    monkeypatch.setattr(scoring, "with_progress", counting)
    monkeypatch.setattr("ssl_models.video.retrieval.embedding._VIDEOS_AT_ONCE", 5)
    protocol = of_relations(videos, by_folders(videos), np.arange(24))
    scoring.score(protocol, VideoEmbedder(None, torch.device("cpu")), "cosine", BrokenFiles(1))
    assert counted == [(24, 24)]


def test_statistics_that_have_not_settled_are_no_collapse():
    torch.manual_seed(0)
    backbone, images = create_backbone(BackboneSpec(name="efficientnet_b0")), torch.randn(16, 3, 32, 32)
    with torch.no_grad():
        backbone(images)
        before = {name: x.clone() for name, x in backbone.eval().state_dict().items()}
        assert is_settling(backbone)
        assert effective_rank(backbone(images)) < 1.5
        with by_batch_statistics(backbone):
            assert effective_rank(backbone(images)) > 8
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_best_keeps_the_start_of_a_dense_network_that_got_worse(train_dense, dense_run, tmp_path):
    train_dense(tmp_path, f"--weights {dense_run} --learning-rate 1 --max-steps 3").ended_as("worse")
    assert read_best(tmp_path).step == 0


def test_best_keeps_the_start_of_a_video_encoder_that_got_worse(train_tca, tmp_path):
    train_tca(tmp_path, "--learning-rate 3 --max-steps 4 --eval-samples 64").ended_as("worse")
    found, best = metrics(tmp_path, "eval/overall"), read_best(tmp_path)
    assert (best.step, best.overall) == (0, found[0])
    assert found[4] < found[0]


@pytest.mark.slow
def test_a_lower_loss_is_not_the_best_where_trained_features_were_ruined(images, twins_run, tmp_path):
    train = Trainer(next(x for x in METHODS if x.script == "pretrain_barlow_twins"), images)
    unseen = write_images(tmp_path / "unseen", 64, first_seed=500)
    flags = f"--weights {twins_run} --eval-data {unseen} --eval-samples 64 --max-steps 8"
    for name, ruined, step in (("kept", False, 8), ("ruined", True, 0)):
        output = train(tmp_path / name, flags, best_at=8, ruined=ruined).output
        assert ("Verdict: worse" in output, read_best(tmp_path / name).step) == (ruined, step)
