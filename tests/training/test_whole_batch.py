"""Replaying micro-batches with cached gradients equals keeping all their graphs."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.testing import assert_close

from ssl_models.core.randomness import hash_keys
from ssl_models.core.settings.training import RunConfig
from ssl_models.methods.barlow_twins.config import BarlowTwinsModelConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.training.updates.updater import Updater


@pytest.mark.parametrize("count", [2, 4])
def test_with_dropout_and_batch_norm(count):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.5), nn.Tanh())
    model = BarlowTwins(backbone, 7, BarlowTwinsModelConfig(projector_widths=(9, 20))).double()
    plain, parts = deepcopy(model), torch.randn(count, 8, 5).double()
    updater = Updater(Accelerator(cpu=True), model, torch.optim.SGD(model.parameters()), RunConfig(), count)
    torch.manual_seed(7)
    updater.backward_whole([partial(tuple, [part.clone()]) for part in parts])

    features = []
    for index, part in enumerate(parts):
        torch.manual_seed(hash_keys(7, index)[0])
        features.append(plain.embed(part))
    plain.loss(torch.cat(features))["loss"].backward()
    assert_close(*([x.grad for x in network.parameters()] for network in (model, plain)), rtol=0, atol=1e-12)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)
    assert (backbone[1].num_batches_tracked, model.projector[1].num_batches_tracked) == (2 * count, 2)


@pytest.mark.compiled
@pytest.mark.slow
def test_inductor_replays_the_same_dropout():
    """Its draws differ from eager ones, so each replay is compared with the first pass."""
    model = BarlowTwins(
        nn.Sequential(nn.Linear(5, 64), nn.Dropout(0.5)), 64, BarlowTwinsModelConfig(projector_widths=(9,))
    )
    updater = Updater(Accelerator(cpu=True), model, torch.optim.SGD(model.parameters()), RunConfig(), 3)
    compiled, seen = torch.compile(updater.prepared), []
    updater.prepared = lambda *inputs, **options: seen.append(compiled(*inputs, **options)) or seen[-1]
    updater.backward_whole([lambda: (torch.ones(8, 5),)] * 3)
    second, third, first, _, *replayed = seen
    assert_close(replayed, [second, third], rtol=0, atol=0)
    assert not torch.equal(first, second)
