"""solo-learn's recipe for CIFAR-10."""

from dataclasses import replace

import pytest
import torch
from support.methods import METHODS, Trainer
from support.processes import ROOT
from support.scripts import parse
from torch.testing import assert_close

from ssl_models.training.optimization.optimizers import build_optimizer


def test_the_published_recipe_makes_solo_learns_updates():
    """Theirs: the loss times 0.1, a learning rate of 0.3, a decay of 1e-4, and no layer above that learning rate."""
    config = parse(ROOT / "scripts/pretrain_barlow_twins.py", ["--config", "cifar10_published"]).optimizer
    for size in (1e-2, 1e2):  # With and without the clipping.
        layer = torch.nn.Linear(30, 20).double()
        optimizer, rates, wanted = build_optimizer(layer, config), config.grouping().learning_rates, []
        for group in optimizer.param_groups:
            group["lr"] = rates[group["rate"]]
        for weight in layer.parameters():
            weight.grad = size * torch.randn_like(weight)
            direction, rate = 0.1 * weight.grad, 0.3
            if weight.ndim > 1:
                rate = min(0.3, 0.02 * weight.norm() / (direction.norm() + 1e-4 * weight.norm()))
                direction = direction + 1e-4 * weight
            wanted.append((weight - rate * direction).detach())
        optimizer.step()
        assert_close(list(layer.parameters()), wanted, rtol=0, atol=1e-8)


@pytest.mark.stub
@pytest.mark.slow
def test_the_published_recipe_has_no_host_sync(images, tmp_path):
    method = replace(next(x for x in METHODS if x.script == "pretrain_barlow_twins"), tiny="--config cifar10_published")
    assert Trainer(method, images).counts(tmp_path, "--batch-size 8 --max-steps 9", "--card h100")["syncs"] == {}
