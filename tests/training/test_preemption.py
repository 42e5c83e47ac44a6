"""Signals and failures under Accelerate's two real launchers."""

import os
import signal

import psutil
import pytest
import torch
from support.files import assert_same_run, checkpoint_steps, metrics
from support.gpu import call_on_stub
from support.methods import Trainer, method_named
from support.processes import wait_until

from ssl_models.training.saving import rescue
from ssl_models.training.saving.checkpoints import Snapshot

ENDLESS = "--max-steps 9999 --num-workers 1"


def running(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_running(process)]


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize("config", [pytest.param("cpu", marks=pytest.mark.slow), "multi_cpu"])
@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg), (signal.SIGUSR1, os.kill)],
    ids=["TERM to the launcher", "INT to the group", "USR1 to the launcher"],
)
def test_a_signal_saves_and_leaves_no_process(train, tmp_path, config, number, send):
    launched = train.launch(tmp_path / "run", ENDLESS, config=config, announce=tmp_path / "training")
    try:
        wait_until((tmp_path / "training").exists)
        family = psutil.Process(launched.launcher.pid).children(recursive=True)
        assert len(family) >= (2 if config == "cpu" else 4)
        send(launched.launcher.pid, number)
        wait_until(lambda: not running(family), 25)
    except BaseException:
        os.killpg(launched.launcher.pid, signal.SIGKILL)
        raise
    result = launched.wait()
    assert result.status != 0
    step = checkpoint_steps(tmp_path / "run")[-1]
    assert f"checkpoints/step-{step}." in result.output
    assert "Run the same command again" in result.output


@pytest.mark.parametrize(
    ("backend", "saved"),
    [("no", [1]), pytest.param("inductor", [], marks=pytest.mark.slow)],
    ids=["eager", "compiling"],
)
def test_a_signal_waits_for_a_step_but_not_for_the_compiler(train, tmp_path, backend, saved):
    result = train(tmp_path, environment={"ACCELERATE_DYNAMO_BACKEND": backend}, signal_early=[1, signal.SIGTERM])
    assert (result.status, checkpoint_steps(tmp_path)) == (143, saved), result.output


def signal_and_kill(train, folder, flags, step, place, **options):
    """Signal a run that hangs in `place` at `step`, and kill it once it says that it has saved, as a launcher would."""
    started = train.start(folder / "run", flags, stuck=[step, place], stuck_mark=folder / "stuck", **options)
    try:
        wait_until((folder / "stuck").exists)
        for process in started.processes:
            process.terminate()
        wait_until(lambda: "the last finished step" in (folder / "run/train.log").read_text(), 20)
    finally:
        for process in started.processes:
            process.kill()
    assert started.wait().status == -signal.SIGKILL


def test_a_step_that_outlasts_the_launchers_patience_costs_only_itself(train, unbroken, tmp_path):
    signal_and_kill(train, tmp_path, "", 6, "backward")
    assert "Resuming at step 5" in train(tmp_path / "run").succeeded().output
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_a_long_validation_is_repeated_and_its_step_is_kept(images, tmp_path):
    train, flags = Trainer(method_named("pretrain_barlow_twins"), images), ""
    train(tmp_path / "whole", flags).succeeded()
    signal_and_kill(train, tmp_path, flags, 8, "validation")
    assert "Resuming at step 8" in train(tmp_path / "run", flags).succeeded().output
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    for key in ("val_loss", "epoch_loss"):
        assert metrics(tmp_path / "run", key) == metrics(tmp_path / "whole", key) != {}


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize("flags", ["", "--gradient-compression powersgd"])
def test_the_main_process_saves_without_the_others(train, tmp_path, flags):
    signal_and_kill(train, tmp_path, flags, 6, "backward", processes=2)
    assert "Resuming at step 5" in train(tmp_path / "run", flags, processes=2).succeeded().output
    if not flags:
        train(tmp_path / "whole", processes=2).succeeded()
        assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "calls"), [(signal.SIGINT, ""), (signal.SIGTERM, "show\nrequeue\n")])
def test_the_real_launcher_kills_a_run_that_has_saved_and_requeued(train, tmp_path, number, calls):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\necho JobState=RUNNING BatchFlag=1\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "calls").touch()
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "41"}
    probe = {"stuck": [3, "backward"], "stuck_mark": tmp_path / "stuck"}
    launched = train.launch(tmp_path / "run", config="cpu", environment=environment, **probe)
    try:
        wait_until((tmp_path / "stuck").exists)
    finally:
        os.killpg(launched.launcher.pid, number)
    assert "Run the same command again" in launched.wait().output
    assert (checkpoint_steps(tmp_path / "run"), (tmp_path / "calls").read_text()) == ([2], calls)


def test_a_failure_while_reading_keeps_the_last_finished_step(train, tmp_path):
    train(tmp_path, unreadable_at=4).refused("The disk has gone")
    assert checkpoint_steps(tmp_path) == [3]


def snapshot_of(weights):
    return Snapshot(step=1, model={"weights": weights}, optimizer={}, state={}, first_records={})


def _rescue_beside_a_step():
    def save(snapshot):
        saved.append((snapshot.model["weights"].tolist(), torch.cuda.current_stream() != torch.cuda.default_stream()))

    saved, weights = [], torch.ones(2, device="cuda")
    rescuing = rescue.Rescue(weights.device, save)
    rescuing.offer(lambda: snapshot_of(weights), is_slow=False)
    assert (rescuing.save_now(), saved) == (True, [([1, 1], True)])
    rescuing.close()


@pytest.mark.stub
def test_a_gpus_state_is_read_on_another_stream_than_the_steps():
    call_on_stub(_rescue_beside_a_step).succeeded()


def test_a_device_that_one_thread_alone_may_use_is_copied_after_slow_steps(monkeypatch):
    monkeypatch.setattr(rescue, "is_thread_safe", lambda _: False)
    saved, weights = [], torch.ones(2)
    rescuing = rescue.Rescue(weights.device, saved.append)
    for is_slow in (False, True):
        rescuing.offer(lambda: snapshot_of(weights), is_slow)
        weights.add_(1)
        rescuing.save_now()
    rescuing.close()
    assert [snapshot.model["weights"].tolist() for snapshot in saved] == [[2, 2]]


def test_a_stop_that_cannot_save_says_so(train, tmp_path):
    result = train(tmp_path, signal=[2, signal.SIGTERM], fail=[2, "Connection closed by peer"])
    assert result.status == 143
    assert "could not be saved: Connection closed by peer" in result.output


@pytest.mark.slow
@pytest.mark.distributed
def test_one_failing_process_ends_them_all(train, tmp_path):
    launched = train.launch(
        tmp_path / "run", ENDLESS, config="multi_cpu", announce=tmp_path / "training", fail=[6, "a fault"]
    )
    wait_until((tmp_path / "training").exists)
    family = psutil.Process(launched.launcher.pid).children(recursive=True)
    wait_until(lambda: not running(family), 25)
    result = launched.wait()
    assert result.status != 0
    assert "RuntimeError: a fault" in result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "shown", "array", "requeued"),
    [
        (signal.SIGTERM, "JobState=RUNNING BatchFlag=1", {}, "41"),
        (
            signal.SIGUSR1,
            "JobState=RUNNING BatchFlag=1",
            {"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "3"},
            "41_3",
        ),
        (signal.SIGINT, "JobState=RUNNING BatchFlag=1", {}, None),
        (signal.SIGTERM, "JobState=COMPLETING BatchFlag=1", {}, None),
        (signal.SIGTERM, "JobState=RUNNING BatchFlag=0", {}, None),
    ],
    ids=["warned", "array", "ctrl-c", "cancelled", "interactive"],
)
def test_a_slurm_job_requeues_itself_after_saving(train, tmp_path, number, shown, array, requeued):
    record = f'echo "$2 $(ls "{tmp_path}/run/checkpoints" | grep step)" >> "{tmp_path}/requeued"'
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\nif [ "$1" = requeue ]; then {record}; else echo "{shown}"; fi\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "requeued").touch()
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "41", **array}
    assert train(tmp_path / "run", environment=environment, signal=[2, number]).status == 128 + number
    assert (tmp_path / "requeued").read_text() == (f"{requeued} step-2\n" if requeued else "")
