"""A resumed run takes its traced passes from the compiler's cache, and never gets those of other code."""

import os

import pytest
import torch
import torch.nn.functional as F
from support.processes import in_processes
from torch.testing import assert_close

from ssl_models.nn.batch_norm import normalize_globally
from ssl_models.training.compiling import configure_compiler

pytestmark = [pytest.mark.compiled, pytest.mark.slow]


def use_cache(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    configure_compiler()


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


def test_a_changed_backward_pass_is_compiled_anew(tmp_path):
    in_processes(1, _change_the_backward_pass, tmp_path)
