"""No job hangs, loops or dies without a cause."""

import multiprocessing
import os
import signal
import time
from multiprocessing import resource_sharer
from multiprocessing.connection import Client

import numpy as np
import pytest
import torch
from support import release
from support.files import write_images
from support.processes import ROOT, Forked, call_apart
from support.scripts import parse

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.core.signals import Stopped, stop_request
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.sources.opening import open_source
from ssl_models.data.workers import in_parallel


def batches_with(workers, folder):
    images = open_source(str(folder), DataConfig()).splits[""]()
    requests = [(np.arange(4) + at,) * 2 for at in range(3)]
    return [x.pixels for x in load_batches(BatchReader(images, None, 64, True), requests, workers, torch.device("cpu"))]


def under_a_fork_server(folder):
    multiprocessing.set_start_method("forkserver", force=True)
    assert list(in_parallel(abs, [-1, -2], 2)) == [1, 2]
    torch.testing.assert_close(batches_with(2, folder), batches_with(0, folder))


def without_shared_memory(folder):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device (28)")

    torch.UntypedStorage._share_fd_cpu_ = full
    torch.testing.assert_close(batches_with(2, folder), batches_with(0, folder))


def interrupted_while_taking_a_batch(folder):
    def hang_up(ident):
        Client(ident[0], authkey=multiprocessing.current_process().authkey).close()
        time.sleep(0.5)
        raise KeyboardInterrupt

    resource_sharer._resource_sharer.get_connection = hang_up
    with pytest.raises(KeyboardInterrupt):
        batches_with(2, folder)


def test_a_worker_prints_no_traceback_when_its_parent_is_interrupted(tmp_path):
    assert not call_apart(interrupted_while_taking_a_batch, write_images(tmp_path, 6)).succeeded().output


def test_workers_run_whatever_pythons_start_method(tmp_path):
    call_apart(under_a_fork_server, write_images(tmp_path, 6)).succeeded()


def test_batches_arrive_without_shared_memory(tmp_path):
    assert "--shm-size" in call_apart(without_shared_memory, write_images(tmp_path, 6)).succeeded().output


@pytest.mark.parametrize(
    ("script", "flags", "name"),
    [
        ("check_data", "--data {stored}/images", "2.png"),
        ("embed_images", "--data {stored}/images --weights {stored}/clove/backbone", "2.png"),
        ("train_multitask", "--data {stored}/labelled --config {stored}/multitask/config.yaml", "001.jpg"),
        ("extract_video_features", "--data {stored}/video.mp4 --like {stored}/store", "video.mp4"),
    ],
)
def test_a_dead_worker_names_its_file(script, flags, name, tmp_path):
    flags = f"{flags.format(stored=release.STORED)} --num-workers 2" + f" --output-dir {tmp_path}" * (
        script != "check_data"
    )
    Forked(script, flags.split(), deadly=name).wait().refused("A worker process died", name)


def signalled_in_a_finalizer():
    class Doomed:
        def __del__(self):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)

    with stop_request.listening(), pytest.raises(Stopped):
        Doomed()
        time.sleep(60)


def test_a_signal_that_lands_in_a_finalizer_still_stops():
    result = call_apart(signalled_in_a_finalizer)
    assert (result.status, "Exception ignored" in result.output) == (0, True), result.output


@pytest.mark.parametrize(
    "probe",
    [
        {"signal": [2, signal.SIGTERM], "fail": [2, "Connection closed by peer"]},
        {"signal_in_evaluation": signal.SIGTERM},
    ],
    ids=["a peer crashed", "nothing was saved"],
)
def test_slurm_does_not_requeue_without_progress(train_tca, tmp_path, probe):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\necho JobState=RUNNING BatchFlag=1\n')
    (tmp_path / "scontrol").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "41"}
    result = train_tca(tmp_path / "run", "--save-every-steps 1", environment=environment, **probe)
    assert (result.status, (tmp_path / "calls").read_text(), "not requeued" in result.output) == (143, "show\n", True)


def test_the_slurm_file_asks_for_memory_and_not_for_whole_nodes():
    lines = (ROOT / "accelerate_configs/slurm.sbatch").read_text().splitlines()
    asked = {line.split()[1].partition("=")[0] for line in lines if line.startswith("#SBATCH")}
    assert asked & {"--exclusive", "--mem-per-cpu", "--cpus-per-task"} == {"--mem-per-cpu", "--cpus-per-task"}


ALIASES = "[&a0 [x, x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(40)) + "]"


@pytest.mark.parametrize("text", [f"format_version: {ALIASES}", f"tasks: {ALIASES}", "tasks: &a [*a]"])
def test_aliases_of_aliases_are_refused(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match="aliases"):
        parse(ROOT / "scripts/train_multitask.py", ["--config", str(tmp_path / "a.yaml")])


def test_so_are_those_in_a_data_sets_card(tmp_path):
    (write_images(tmp_path, 2) / "README.md").write_text(f"---\nconfigs:\n- config_name: {ALIASES}\n---\n")
    with pytest.raises(UserError, match="aliases"):
        open_source(str(tmp_path), DataConfig())
