"""A run of format 1 names no training images, so a job that starts from it holds none out of its data."""

import shutil
from contextlib import chdir

import pytest
from support import release
from support.processes import Forked

from ssl_models.core.errors import UserError
from ssl_models.training.saving.untraced_runs import refuse_untraced_runs

REFUSAL = "kept no record"
BRIEF = "--max-steps 1 --batch-size 4 --num-workers 0 --output-dir new"
ON_PATIENTS = "--weights held_out_identities/best/backbone --image-size 16 --data patients"
ON_STREETS = "--weights legend/best/backbone --image-size 32 --decoder-width 8 --tasks depth --data streets"
JOBS = {
    "train_multitask": f"{ON_STREETS} {BRIEF}",
    "train_classifier": f"{ON_PATIENTS} {BRIEF}",
    "pretrain_barlow_twins": f"{ON_PATIENTS} {BRIEF} --projector-widths 8",
    "evaluate_backbone": f"{ON_PATIENTS} --protocol knn --num-workers 0",
}


@pytest.mark.parametrize("script", JOBS)
def test_no_job_scores_on_a_hold_out_that_the_weights_may_have_learned(recorded, script):
    with chdir(recorded):
        job = Forked(script, JOBS[script].split()).wait()
    assert job.status == 1
    assert REFUSAL in job.output
    assert not (recorded / "new" / "checkpoints").exists()


def test_other_images_to_score_on_let_the_job_run(recorded):
    for diagnosis, patient in (("ill", "00"), ("well", "01")):
        (recorded / "unseen" / diagnosis).mkdir(parents=True)
        shutil.move(recorded / "patients" / diagnosis / patient, recorded / "unseen" / diagnosis)
    job = release.run(recorded, "evaluate_backbone", f"{JOBS['evaluate_backbone']} --eval-data unseen")
    assert "20 to score on" in job.output


@pytest.mark.parametrize(
    ("run", "data", "is_refused"),
    [
        ("legend", "streets", True),
        ("legend", "streets/images", True),
        ("legend", "patients", False),
        ("legend", "owner/name", False),
        ("held_out_identities", "patients", True),
        ("held_out_identities", "patients/well", False),
        ("held_out", "patients", False),
        ("linear", "patients", False),
    ],
)
def test_only_a_run_that_learned_labels_there_is_refused(recorded, run, data, is_refused):
    with chdir(recorded):
        if is_refused:
            with pytest.raises(UserError, match=REFUSAL):
                refuse_untraced_runs(data, f"{run}/checkpoints/step-2")
        else:
            refuse_untraced_runs(data, f"{run}/checkpoints/step-2")


def test_data_that_is_gone_may_have_moved_anywhere(tmp_path):
    with chdir(tmp_path), pytest.raises(UserError, match=REFUSAL):
        refuse_untraced_runs("photos", str(release.STORED / "finetune/checkpoints/step-2"))
