"""A resumed run takes its traced passes from the compiler's cache, and never gets those of other code."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from support.processes import call_apart, in_processes
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from torch.testing import assert_close

from ssl_models.nn.batch_norm import normalize_globally
from ssl_models.training.machine.compile_cache import CompileCache
from ssl_models.training.machine.compiling import keep_collectives_whole_and_in_order, set_options_for_speed


def use_cache(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    set_options_for_speed()
    keep_collectives_whole_and_in_order()


def gradient_and_hits(function, x, direction):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    x = x.clone().requires_grad_()
    torch.compile(function, fullgraph=True)(x).backward(direction)
    return x.grad, torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]


def _normalize(rank, processes, cache, hits):
    use_cache(cache / str(rank))
    torch.manual_seed(0)
    whole, direction = torch.randn(2, 4, 3, 2, 2, dtype=torch.float64)
    F.batch_norm(whole.requires_grad_(), None, None, training=True).relu().backward(direction)
    x, direction, expected = (tensor.chunk(processes)[rank] for tensor in (whole.detach(), direction, whole.grad))
    found = gradient_and_hits(lambda x: normalize_globally(x, None, None, 1e-5, processes, "relu")[0], x, direction)
    assert_close(found, (expected, hits))


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.distributed)])
def test_a_later_process_finds_the_fused_norm_in_the_cache(tmp_path, processes):
    for hits in (0, 1):
        in_processes(processes, _normalize, tmp_path, hits)


def with_slope(slope):
    class Sloped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope

    return lambda x: Sloped.apply(x)


def _change_the_backward_pass(rank, processes, cache):
    use_cache(cache)
    for slope, hits in ((2, 0), (3, 0), (2, 1)):
        assert_close(gradient_and_hits(with_slope(slope), torch.ones(2), torch.ones(2)), (slope * torch.ones(2), hits))


@pytest.mark.slow
@pytest.mark.compiled
def test_a_changed_backward_pass_is_compiled_anew(tmp_path):
    in_processes(1, _change_the_backward_pass, tmp_path)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    return tmp_path / "ssl_models" / "compiled"


def folder_of_a_job(run_folder=None, stops=False):
    """Return the folder that a job compiles into. With `stops`, it is a run that has not finished."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = default_cache_dir()
    cache = CompileCache()
    cache.open()
    if run_folder is not None:
        cache.return_to(run_folder)
        cache.reserve(run_folder) if stops else cache.end_reservation()
    cache.close()
    return cache_dir()


def _expect_folder(wanted):
    assert folder_of_a_job() == wanted


def test_no_two_running_jobs_share_a_folder(home):
    running = CompileCache()
    running.open()
    assert cache_dir() == str(home / "job-0")
    call_apart(_expect_folder, str(home / "job-1")).succeeded()
    running.close()
    call_apart(_expect_folder, str(home / "job-0")).succeeded()


def test_each_stopped_run_finds_its_own_folder_again_and_a_finished_one_hands_it_on(home, tmp_path):
    folders = {name: folder_of_a_job(tmp_path / name, stops=True) for name in "abc"}
    assert len(set(folders.values())) == 3
    assert folder_of_a_job(tmp_path / "c", stops=True) == folders["c"]
    assert folder_of_a_job(tmp_path / "b") == folders["b"]
    assert folder_of_a_job(tmp_path / "d") == folders["b"]
    os.utime(home / "job-0/reserved-for", (0, 0))
    assert folder_of_a_job() == folders["a"]


def test_a_folder_that_the_user_chose_stays_and_a_home_that_cannot_be_written_is_left_out(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    CompileCache().open()
    assert cache_dir() == str(tmp_path / "mine")
    (tmp_path / "ssl_models").touch()
    assert folder_of_a_job() == default_cache_dir()


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.distributed
def test_a_run_reserves_one_folder_for_its_machine_until_it_finishes(train_tca, home, tmp_path):
    options = {"processes": 2, "environment": {"ACCELERATE_DYNAMO_BACKEND": "eager"}}
    assert train_tca(tmp_path / "run", "--max-steps 3", signal=[2, signal.SIGTERM], **options).status == 143
    assert [file.relative_to(home).as_posix() for file in home.glob("*/reserved-for")] == ["job-0/reserved-for"]
    train_tca(tmp_path / "run", "--max-steps 3", **options).succeeded()
    assert not list(home.glob("*/reserved-for"))
