"""Signals and failures under Accelerate's two real launchers."""

import os
import signal

import psutil
import pytest
from support.files import checkpoint_steps
from support.processes import wait_until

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
    (step,) = checkpoint_steps(tmp_path / "run")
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
    record = f'echo "$2 $(ls "{tmp_path}/run/checkpoints")" >> "{tmp_path}/requeued"'
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\nif [ "$1" = requeue ]; then {record}; else echo "{shown}"; fi\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "requeued").touch()
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "41", **array}
    assert train(tmp_path / "run", environment=environment, signal=[2, number]).status == 128 + number
    assert (tmp_path / "requeued").read_text() == (f"{requeued} step-2\n" if requeued else "")
