"""Muon by itself. It is CLoVE's default, so the tests of resuming, processes and the GPU run it too."""

from copy import deepcopy

import pytest
import timm
import torch
from support.files import metrics, stored_state
from support.methods import quick_on_every_method
from support.processes import ROOT
from support.scripts import parse
from timm.optim.muon import zeropower_via_newtonschulz
from torch import nn
from torch.testing import assert_close

from ssl_models.core.errors import UserError
from ssl_models.core.settings.optimizer import CosineOptimizerConfig
from ssl_models.training.optimization.muon import Muon, orthogonalize
from ssl_models.training.optimization.optimizers import build_optimizer


def timms(matrices):
    return zeropower_via_newtonschulz(matrices, 3, [(3.4445, -4.775, 2.0315)], dtype=torch.float64)


@pytest.mark.parametrize("shape", [(3, 8, 72), (2, 40, 6), (1, 16, 16), (1, 2, 2)])
def test_the_orthogonalisation_is_timms(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape, dtype=torch.float64) * torch.logspace(-3, 3, shape[0])[:, None, None]
    assert_close(orthogonalize(matrices), timms(matrices), rtol=0, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("decay", "error"), [(0, 0.05), (1, 0.05), (8, 0.25)])
def test_half_precision_stays_near_also_for_a_gradient_of_nearly_one_direction(dtype, decay, error):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(1, 32, 288), full_matrices=False)
    matrices = 1e-6 * left * torch.arange(1.0, 33) ** -decay @ right
    exact = timms(matrices)
    assert (orthogonalize(matrices, dtype) - exact).norm() < error * exact.norm()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 9, 1)).double()


def set_gradients(model, seed):
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape))


def test_steps_follow_the_formulas_one_weight_at_a_time():
    ours = network().to(memory_format=torch.channels_last)
    plain = network()
    muon = Muon(ours.parameters(), lr=0.1, adam_share=0.2, weight_decay=0.03)
    adamw = torch.optim.AdamW([layer.bias for layer in plain], lr=0.02, weight_decay=0.03)
    velocities = [torch.zeros_like(layer.weight) for layer in plain]
    radii = [layer.weight.norm().item() for layer in plain]
    for step in range(4):
        set_gradients(ours, step)
        set_gradients(plain, step)
        muon.step()
        adamw.step()
        for layer, velocity, radius in zip(plain, velocities, radii, strict=True):
            weight = layer.weight.data
            velocity.mul_(0.9).add_(layer.weight.grad)
            direction = timms((layer.weight.grad + 0.9 * velocity).flatten(1)).reshape(weight.shape)
            weight.mul_(1 - 0.1 * 0.03).sub_(0.1 * radius * direction / direction.norm())
            weight.mul_(min(radius / weight.norm().item(), 1))
    assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-7)


def test_a_skipped_step_changes_no_weight_and_no_state():
    model = network().float()
    muon = Muon(model.parameters(), lr=0.3, adam_share=0.2, weight_decay=0.1)
    for step in range(3):
        set_gradients(model, step)
        muon.step()
    before = deepcopy([model.state_dict(), muon.state_dict()["state"]])
    for weight in model.parameters():
        weight.grad.fill_(torch.nan)
    muon.found_inf = torch.ones(())
    muon.step()
    assert_close([model.state_dict(), muon.state_dict()["state"]], before, rtol=0, atol=0)


def test_a_weight_of_zeros_moves_and_none_grows_without_bound():
    model = nn.Sequential(nn.Linear(10, 10, bias=False), nn.Linear(10, 10, bias=False), nn.Linear(10, 10, bias=False))
    nn.init.zeros_(model[0].weight)
    first = deepcopy(model)
    muon = Muon(model.parameters(), lr=0.1, adam_share=0.2)
    for _ in range(100):
        set_gradients(model, 0)
        model[2].weight.grad.zero_()
        muon.step()
    assert model[0].weight.norm().item() == pytest.approx(0.1)
    assert model[1].weight.norm().item() == pytest.approx(first[1].weight.norm().item())
    assert_close(model[2].weight, first[2].weight)


def test_a_vits_tokens_positions_and_norms_are_left_to_adamw():
    model = nn.ModuleDict({"backbone": timm.create_model("test_vit", num_classes=0)})
    muon = build_optimizer(model, CosineOptimizerConfig(optimizer="muon"))
    set_gradients(model, 0)
    muon.step()
    matrices = {name for name, weight in model.backbone.named_parameters() if "velocity" in muon.state[weight]}
    assert matrices == {name for name, x in model.backbone.named_parameters() if x.ndim > 1 and "weight" in name}


@pytest.mark.parametrize(
    ("flags", "optimizer", "rate"),
    [
        ("", "muon", 0.05),
        ("--config fast_cpu --base-learning-rate 0.03", "muon", 0.03),
        ("--base-learning-rate 0.2", "lars", 0.2),
        ("--base-learning-rate 0.002", "adamw", 0.002),
        ("--lars-trust 0.002", "lars", 4),
        ("--config imagenet_200ep", "lars", 1),
        ("--config imagenet_200ep --optimizer muon", "muon", 0.05),
        ("--config fast_cpu --optimizer lars", "lars", 4),
    ],
)
def test_muon_is_the_default_and_takes_no_rate_that_is_meant_for_another(flags, optimizer, rate):
    config = parse(ROOT / "scripts/pretrain_clove.py", ["--data", "photos", *flags.split()]).optimizer.resolved()
    assert (config.optimizer, config.base_learning_rate) == (optimizer, rate)


def test_a_rate_that_suits_several_optimizers_needs_one_named():
    with pytest.raises(UserError, match="Add --optimizer muon, lars or adamw"):
        parse(ROOT / "scripts/pretrain_clove.py", ["--data", "x", "--base-learning-rate", "0.1"]).optimizer.resolved()


@pytest.mark.parametrize(("script", "recipe"), [("train_multitask", "nyud_pgt"), ("train_tca", "vcdb_paper")])
def test_a_recipes_rate_for_adam_does_not_reach_muon(script, recipe):
    flags = ["--data", "x", "--config", recipe]
    assert parse(ROOT / f"scripts/{script}.py", flags).optimizer.learning_rate is not None
    assert parse(ROOT / f"scripts/{script}.py", [*flags, "--optimizer", "muon"]).optimizer.learning_rate is None


@quick_on_every_method
def test_every_script_trains_with_muon_and_resumes_exactly(train, tmp_path):
    flags = f"--optimizer muon --max-steps 3 --save-every-steps 1 {train.method.dropout}"
    train(tmp_path / "run", flags).succeeded()
    train(tmp_path / "resumed", f"{flags} --resume {tmp_path}/run/checkpoints/step-1").succeeded()
    state = stored_state(tmp_path / "run")
    assert any(name.endswith("/radius") for name in state)
    assert "skipped_steps" not in (tmp_path / "run/metrics.jsonl").read_text()
    assert list(metrics(tmp_path / "run", "loss")) == [1, 2, 3]
    assert_close(stored_state(tmp_path / "resumed"), state, rtol=0, atol=0)
