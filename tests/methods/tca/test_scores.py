"""No score of an encoder comes from the videos that it was trained on."""

import json

import pytest
from support.files import metrics
from support.processes import Forked
from support.videos import clips, write_hdf5, write_store

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.tca.config import RECIPES, TcaConfig
from ssl_models.methods.tca.pairs.training_data import open_pair_data


def opened(flags):
    return open_pair_data(parse_config(TcaConfig, flags.split(), RECIPES, ""))


def scored(data):
    return [data.evaluation.videos.ids[index] for index in data.evaluation.database]


def test_a_small_store_holds_out_enough_for_a_score_or_has_none(store, tmp_path):
    data, config = opened(f"--data {store}")
    assert (len(data.evaluation.queries), len(data.train)) == (20, 44)
    assert not set(data.evaluation.database // 4) & set(data.train // 4)
    assert scored(opened(f"--data {store} --holdout-share {config.data.holdout_share}")[0]) == scored(data)
    for flags in (f"--data {store} --holdout-share 0.1", f"--data {write_store(tmp_path, clips(24))}"):
        data, _ = opened(flags)
        assert (data.evaluation, len(data.train)) == (None, len(data.reader.videos))


def test_the_videos_of_eval_pairs_are_not_trained_on(store, tmp_path):
    (tmp_path / "pairs.csv").write_text("v000,v001\nv004,v005\n")
    flags = f"--data {store} --eval-pairs {tmp_path}/pairs.csv"
    data, _ = opened(flags)
    assert (data.evaluation.database.tolist(), data.train.tolist()) == ([*range(8)], [*range(8, 64)])
    data, _ = opened(f"{flags} --no-hold-out-eval")
    assert (data.evaluation, len(data.train)) == (None, 64)
    with pytest.raises(UserError, match="none is left to train on"):
        opened(f"--data {store} --eval-data {store}")


def test_copies_of_training_videos_are_left_out_of_eval_data(store, tmp_path):
    renamed = {f"again/{number}": frames for number, frames in enumerate(clips(8).values())}
    data, _ = opened(f"--data {store} --eval-data {write_hdf5(tmp_path / 'some.h5', renamed | clips(8, 1))}")
    assert scored(data) == list(clips(8, 1))
    with pytest.raises(UserError, match="8 are training videos"):
        opened(f"--data {store} --eval-data {write_hdf5(tmp_path / 'all.h5', renamed)}")


def test_a_runs_change_is_judged_on_the_same_queries(tca_run):
    last = json.loads((tca_run / "summary.json").read_text())["scores"]["last"]
    assert 0 < last["mAP_paired_error"] < last["mAP_error"]


def test_evaluate_retrieval_leaves_out_what_the_run_was_trained_on(tca_run, store, tmp_path):
    flags = ["--data", store, "--weights", tca_run / "checkpoints/step-12", "--json", tmp_path / "a.json"]
    Forked("evaluate_retrieval", flags).wait().succeeded()
    found = json.loads((tmp_path / "a.json").read_text())
    assert (found["videos"], found["training_videos_left_out"]) == (20, 44)
    assert [found[name] for name in ("mAP", "plain_mAP")] == [
        metrics(tca_run, f"eval/{name}")[12] for name in ("mAP", "plain_mAP")
    ]


@pytest.mark.slow
def test_a_run_without_other_videos_has_no_score_and_no_best(train_tca, store, tmp_path):
    train_tca(tmp_path, "--holdout-share 0").succeeded()
    assert (metrics(tmp_path, "eval/mAP"), (tmp_path / "best").exists()) == ({}, False)
    Forked("evaluate_retrieval", ["--data", store, "--weights", tmp_path]).wait().refused("trained on 64")
