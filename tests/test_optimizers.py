from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ssl_models.config.pretraining import OptimizerConfig
from ssl_models.training.optimizers import build_optimizer
from ssl_models.training.plan import Plan
from ssl_models.training.schedules import learning_rate_schedule


def take_steps(model, optimizer, steps=3):
    torch.manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 3, 5, 5, dtype=torch.float64)).square().mean().backward()
        for group in optimizer.param_groups:
            group["lr"] = 0.1
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_equals_torchs_and_decays_every_parameter(momentum):
    theirs = nn.Conv2d(3, 4, 3).double()
    ours = deepcopy(theirs).to(memory_format=torch.channels_last)
    config = OptimizerConfig(optimizer="sgd", weight_decay=0.1, momentum=momentum)
    expected = take_steps(theirs, torch.optim.SGD(theirs.parameters(), momentum=momentum, weight_decay=0.1))
    assert_close(take_steps(ours, build_optimizer(ours, config)), expected)


def test_lars_does_not_depend_on_the_memory_layout():
    plain = nn.Conv2d(3, 4, 3).double()
    last = deepcopy(plain).to(memory_format=torch.channels_last)
    assert_close(*(take_steps(model, build_optimizer(model, OptimizerConfig())) for model in (plain, last)))


@given(st.integers(1, 300), st.integers(1, 40), st.floats(0, 50))
def test_any_run_has_a_schedule_that_reaches_its_peak(steps, steps_per_epoch, warmup_epochs):
    plan = Plan(batch_size=512, accumulation_steps=1, processes=1, steps_per_epoch=steps_per_epoch, total_steps=steps)
    schedule = learning_rate_schedule(OptimizerConfig(base_learning_rate=1, warmup_epochs=warmup_epochs), plan)
    rates = [schedule(step) for step in range(steps)]
    assert max(rates) == pytest.approx(2)
    assert min(rates) >= 0.02 - 1e-12
