"""Views that grow during a run, and solo-learn's recipe."""

import signal
from dataclasses import replace

import pytest
import torch
from support.files import metrics, picture, stored_state
from support.methods import METHODS, Trainer
from support.processes import ROOT
from support.scripts import parse
from torch.testing import assert_close

from ssl_models.config.pretraining import GrowthConfig, MultiCropConfig
from ssl_models.data.own_loop import pack_images
from ssl_models.data.views import multi_crop
from ssl_models.errors import UserError
from ssl_models.nn.backbones import BackboneSpec
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.growth import Growth
from ssl_models.training.optimizers import build_optimizer

GROWING = pytest.mark.parametrize(
    "method", [x for x in METHODS if x.script in ("pretrain_clove", "pretrain_barlow_twins")], ids=lambda x: x.script
)


def test_the_sizes_follow_the_step_and_the_crops_stay(monkeypatch):
    monkeypatch.setattr(torch._dynamo.config, "automatic_dynamic_shapes", True)
    views, batch = (
        multi_crop(MultiCropConfig(local_crops=1), Preprocessing(image_size=224)),
        pack_images([picture(0)], 64, [0]),
    )
    growth, found = Growth(GrowthConfig(grow_from=96), views, BackboneSpec(name="resnet18")), []
    for step in range(9):
        growth.begin_step(step, 9)
        found.append(views(batch))
    assert [[x.shape[-1] for x in own.views] for own in found] == [
        [x, 96] for x in (224, 96, 96, 160, 160, 160, 224, 224, 224)
    ]
    assert_close(found[1].boxes, found[0].boxes)
    with pytest.raises(UserError, match="built for one"):
        Growth(GrowthConfig(grow_from=96), views, BackboneSpec(name="vit_tiny_patch16_224", image_size=224))


@GROWING
def test_a_growing_run_resumes_exactly(images, tmp_path, method):
    train, flags = Trainer(method, images), "--grow-from 16 --max-steps 6 --log-every-steps 1"
    train(tmp_path / "a", flags).succeeded()
    train(tmp_path / "b", flags, signal=[3, signal.SIGTERM])
    train(tmp_path / "b", flags).succeeded()
    assert_close(stored_state(tmp_path / "b"), stored_state(tmp_path / "a"), rtol=0, atol=0)
    train(tmp_path / "plain", "--max-steps 6 --log-every-steps 1").succeeded()
    grown, plain = (metrics(tmp_path / name, "loss") for name in ("a", "plain"))
    assert [grown[step] == plain[step] for step in (1, 2)] == [True, False]


@pytest.mark.stub
@pytest.mark.compiled
@pytest.mark.slow
@GROWING
def test_each_size_compiles_once(images, tmp_path, method):
    counts = Trainer(method, images).counts(tmp_path, "--grow-from 16 --max-steps 9", "--compile trace --steps 8")
    assert counts["syncs"] == {}
    assert [step for step, count in enumerate(counts["recompiles_by_step"]) if count and step] == [1, 3]


def test_the_published_recipe_makes_solo_learns_updates():
    """Theirs: the loss times 0.1, a learning rate of 0.3, a decay of 1e-4, and no layer above that learning rate."""
    config = parse(ROOT / "scripts/pretrain_barlow_twins.py", ["--config", "cifar10_published"]).optimizer
    for size in (1e-2, 1e2):  # With and without the clipping.
        layer = torch.nn.Linear(30, 20).double()
        optimizer, rates, wanted = build_optimizer(layer, config), config.grouping().rates, []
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
