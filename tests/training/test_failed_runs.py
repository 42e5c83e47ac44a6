"""A run that ends worse or collapsed delivers the best weights that it scored, and says so by its status."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file
from support import recorded_jobs
from support.files import checkpoint_steps, metrics
from support.methods import Trainer, method_named
from support.processes import Forked, call_apart
from torch.testing import assert_close

import ssl_models
from ssl_models.training.saving.best_weights import FALLBACK_FILE, read_folder_metadata

FLAGS = "--max-steps 6 --eval-every-steps 2"
PEAKS_AT_2 = {0: 50, 2: 95, 4: 80, 6: 0}


def assert_same_weights(first, second):
    assert_close(ssl_models.load(first).state_dict(), ssl_models.load(second).state_dict(), rtol=0, atol=0)


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.pretraining
def test_a_worse_run_gives_its_best_weights(train, tmp_path):
    train(tmp_path, FLAGS, knn=PEAKS_AT_2).ended_as("worse", "those of step 2", "checkpoints/step-6")
    assert_same_weights(tmp_path, tmp_path / "checkpoints/step-2")


@pytest.mark.slow
@pytest.mark.pretraining
def test_so_it_does_after_a_resume_and_when_called_again(train, tmp_path):
    run, branch = tmp_path / "run", tmp_path / "branch"
    assert train(run, FLAGS, knn=PEAKS_AT_2, signal=[5, signal.SIGTERM]).status == 143
    for _ in range(2):
        train(run, f"{FLAGS} --keep-last 9", knn=PEAKS_AT_2).ended_as("worse", "those of step 2", "checkpoints/step-6")
    assert (summary(run)["step"], summary(run)["weights_step"], checkpoint_steps(run)[-1]) == (6, 2, 6)
    for delivered in (run, run / "backbone"):
        assert_same_weights(delivered, run / "checkpoints/step-2")
    assert "| 50 | 95 |" in (run / "backbone/README.md").read_text()
    train(branch, f"{FLAGS} --resume {run}/checkpoints/step-5", knn=PEAKS_AT_2).ended_as("worse")
    assert_same_weights(branch, run)


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.pretraining
def test_every_process_leaves_with_status_3_and_slurm_does_not_requeue(train, tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\necho JobState=RUNNING BatchFlag=1\n')
    (tmp_path / "scontrol").chmod(0o755)
    options = {"environment": {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "41"}, "knn": PEAKS_AT_2}
    forked = train.start(tmp_path / "run", FLAGS, processes=2, **options)
    forked.wait().ended_as("worse", "those of step 2")
    assert [process.exitcode for process in forked.processes] == [3, 3]
    launched = train.launch(tmp_path / "launched", FLAGS, config="multi_cpu", **options).wait()
    assert (launched.status != 0, summary(tmp_path / "launched")["weights_step"]) == (True, 2)
    assert "The run ended with the verdict worse" in launched.output
    assert not (tmp_path / "calls").exists()


@pytest.mark.slow
def test_a_run_of_format_1_falls_back_to_the_weights_that_it_began_with(recorded):
    script, flags = recorded_jobs.RUNS["held_out"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(recorded)
        Forked(script, f"{flags} --output-dir held_out".split(), knn={4: 0}).wait().ended_as("collapsed", "began with")
    assert_close(
        load_file(recorded / "held_out/backbone/model.safetensors"),
        load_file(recorded / "start_resnet/model.safetensors"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("keeps_its_file", [True, False])
def test_a_dense_network_that_got_worse_gives_its_start(train_dense, dense_run, tmp_path, keeps_its_file):
    flags = f"--weights {dense_run} --learning-rate 1 --max-steps 3"
    assert train_dense(tmp_path, flags, signal=[2, signal.SIGTERM]).status == 143
    if not keeps_its_file:
        (tmp_path / "checkpoints" / FALLBACK_FILE).unlink()
    train_dense(tmp_path, flags).ended_as("worse")
    assert_same_weights(tmp_path, dense_run)


@pytest.mark.slow
def test_a_video_encoder_that_got_worse_gives_its_start(train_tca, tca_run, tmp_path):
    train_tca(tmp_path, f"--weights {tca_run} --learning-rate 3 --max-steps 4 --eval-samples 64").ended_as("worse")
    assert_same_weights(tmp_path, tca_run)


def _ruin_from_python(settings):
    result = ssl_models.train("vicreg", **settings)
    assert (result.verdict, result.weights_step) == ("collapsed", 0)


@pytest.mark.slow
def test_python_gets_the_verdict_and_the_starting_weights_of_a_run_that_collapsed(images, twins_run, tmp_path):
    settings = {"data": images, "weights": twins_run, "output_dir": tmp_path, "image_size": 32, "num_workers": 0}
    settings |= {"optimizer": "sgd", "base_learning_rate": 1, "weight_decay": 32, "warmup_epochs": 0, "momentum": 0}
    settings |= {"projector_widths": [16], "batch_size": 8, "max_steps": 1, "invariance_weight": 0}
    settings |= {"variance_weight": 0, "covariance_weight": 0}  # So the one step sets every weight to zero.
    call_apart(_ruin_from_python, settings | {"freeze_batch_norm": True}).succeeded()
    assert_same_weights(tmp_path, twins_run)


@pytest.mark.slow
def test_a_run_that_stays_collapsed_ends_early_unless_told_to_train_on(images, tmp_path):
    train = Trainer(method_named("pretrain_vicreg"), images)
    flags = "--max-steps 230 --batch-size 2 --log-every-steps 50 --eval-every-steps 105"
    assert train(tmp_path / "passing", flags, collapsed=[105], knn={0: 0}).succeeded().status == 0
    flags += " --eval-every-steps 20"
    for _ in range(2):
        train(tmp_path / "run", flags, collapsed=list(range(1, 225)), knn={0: 0}).ended_as("collapsed", "ended early")
        assert (summary(tmp_path / "run")["step"], read_folder_metadata(tmp_path / "run").step) == (220, 0)
    assert train(tmp_path / "run", f"{flags} --eval-every-steps 0").succeeded().status == 0
    assert (max(metrics(tmp_path / "run", "loss")), read_folder_metadata(tmp_path / "run").step) == (230, 230)


@pytest.mark.slow
@pytest.mark.pretraining
def test_the_change_is_tested_in_pairs_also_after_a_resume(train, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("step-12", "summary.json"))
    train(run).succeeded()
    errors = [summary(folder)["scores"]["last"]["knn_top1_paired_error"] for folder in (run, unbroken)]
    assert errors[0] == errors[1] > 0
