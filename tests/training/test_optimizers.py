from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.files import metrics, stored_state
from support.processes import ROOT
from support.scripts import parse
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.migrations.settings import upgrade
from ssl_models.core.settings.optimizer import CosineOptimizerConfig
from ssl_models.dense.tasks import parse_tasks
from ssl_models.methods.multitask.build import network_spec
from ssl_models.methods.multitask.model import MultiTask
from ssl_models.methods.multitask.start import is_shared_encoder
from ssl_models.training.optimization.optimizers import build_optimizer
from ssl_models.training.optimization.schedules import (
    cosine_from_zero,
    epoch_cosine,
    late_cosine,
    polynomial,
    warmup_cosine,
)
from ssl_models.training.plan import Plan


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
    config = CosineOptimizerConfig(optimizer="sgd", weight_decay=0.1, momentum=momentum)
    expected = take_steps(theirs, torch.optim.SGD(theirs.parameters(), momentum=momentum, weight_decay=0.1))
    assert_close(take_steps(ours, build_optimizer(ours, config)), expected)


@pytest.mark.parametrize("optimizer", ["lars", "muon"])
def test_a_step_does_not_depend_on_the_memory_layout(optimizer):
    plain = nn.Conv2d(3, 4, 3).double()
    last = deepcopy(plain).to(memory_format=torch.channels_last)
    config = CosineOptimizerConfig(optimizer=optimizer)
    assert_close(*(take_steps(model, build_optimizer(model, config)) for model in (plain, last)))


@given(st.integers(1, 300), st.integers(1, 40), st.floats(0, 50))
def test_any_run_has_a_schedule_that_reaches_its_peak(steps, steps_per_epoch, warmup_epochs):
    plan = Plan(batch_size=512, accumulation_steps=1, processes=1, steps_per_epoch=steps_per_epoch, total_steps=steps)
    schedule = warmup_cosine(CosineOptimizerConfig(base_learning_rate=1, warmup_epochs=warmup_epochs), plan)
    rates = [schedule(step)["learning_rate"] for step in range(steps)]
    assert max(rates) == pytest.approx(2)
    assert min(rates) >= 0.02 - 1e-12


@pytest.mark.parametrize(
    "formula", [warmup_cosine, cosine_from_zero, epoch_cosine, late_cosine, partial(polynomial, decay_steps=None)]
)
def test_a_warm_up_as_long_as_the_run_is_cut_to_a_tenth(formula):
    plan = Plan(batch_size=256, accumulation_steps=1, processes=1, steps_per_epoch=5, total_steps=100)
    rates = {}
    for epochs in (2, 20, 99):
        schedule = formula(CosineOptimizerConfig(warmup_epochs=epochs), plan)
        rates[epochs] = [schedule(step) for step in range(100)]
    assert rates[20] == rates[99] == rates[2]


def test_a_stopped_run_of_format_1_keeps_a_warm_up_that_fills_it():
    plan = Plan(batch_size=256, accumulation_steps=1, processes=1, steps_per_epoch=5, total_steps=100)
    cuts = {method: upgrade(method, {"warmup_epochs": 40})["cuts_long_warmup"] for method in ("Barlow Twins", "CLoVE")}
    config = CosineOptimizerConfig(base_learning_rate=1, warmup_epochs=40)
    assert cosine_from_zero(replace(config, cuts_long_warmup=cuts["Barlow Twins"]), plan)(50) == {"learning_rate": 0.25}
    assert cuts["CLoVE"]


def settings_by_parameter(model, config, *in_backbone):
    """(learning rate at the peak, weight decay) for each name."""
    names, peaks = {x: name for name, x in model.named_parameters()}, config.grouping().learning_rates
    groups = build_optimizer(model, config, *in_backbone).param_groups
    return {names[x]: (peaks[g["rate"]] * g["rate_share"], g["weight_decay"]) for g in groups for x in g["params"]}


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_adamws_groups_equal_timms_layer_wise_decay(name):
    model = nn.ModuleDict({"backbone": timm.create_model(name, num_classes=0), "head": nn.Linear(2, 2)})
    config = CosineOptimizerConfig(optimizer="adamw", backbone_learning_rate=1e-5, layer_decay=0.5)
    names, spared = {x: key for key, x in model.named_parameters()}, getattr(model.backbone, "no_weight_decay", set)()
    theirs = param_groups_layer_decay(model.backbone, 0.04, spared, layer_decay=0.5)
    wanted = {names[x]: (1e-5 * group["lr_scale"], group["weight_decay"]) for group in theirs for x in group["params"]}
    assert len(theirs) > 6
    assert settings_by_parameter(model, config) == wanted | {"head.weight": (5e-4, 0.04), "head.bias": (5e-4, 0)}


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_adam_equals_torchs(name, kind):
    theirs = nn.Conv2d(3, 4, 3, bias=False).double()
    ours, config = deepcopy(theirs), CosineOptimizerConfig(optimizer=name, weight_decay=0.1, momentum=0.5)
    expected = take_steps(theirs, kind(theirs.parameters(), betas=(0.5, 0.999), weight_decay=0.1))
    assert_close(take_steps(ours, build_optimizer(ours, config)), expected)


@pytest.mark.parametrize("method", ["clove", "barlow_twins", "vicreg"])
def test_a_recipes_rates_for_lars_do_not_reach_adamw(method, tmp_path):
    script, recipe = ROOT / "scripts" / f"pretrain_{method}.py", tmp_path / "recipe.yaml"
    recipe.write_text("base_learning_rate: 3\nweight_decay: 1e-7\nlars_trust: 0.002\n")
    adamw = parse(script, ["--config", str(recipe), "--optimizer", "adamw"]).optimizer.grouping()
    assert (adamw.learning_rates, adamw.weight_decay) == ({"learning_rate": 5e-4}, 0.04)
    recipe.write_text("base_learning_rate: 3\n")
    assert parse(script, ["--config", str(recipe), "--optimizer", "sgd"]).optimizer.base_learning_rate == 3


@pytest.mark.pretraining
def test_a_vit_trains_with_adamw_layer_decay_and_stochastic_depth_and_resumes(train, tmp_path):
    flags = (
        "--backbone test_vit --output-stride None --optimizer adamw --backbone-learning-rate 0.01 --layer-decay 0.1 "
    )
    flags += "--drop-path 0.2 --max-steps 4 --warmup-epochs 0 --save-every-steps 1 --keep-last 9"
    train(tmp_path / "run", flags).succeeded()
    before, after = (stored_state(tmp_path / "run", step) for step in (1, 2))
    moved = [(after[key] - before[key]).abs().max() for key in (f"backbone.blocks.{n}.mlp.fc1.weight" for n in (4, 5))]
    rate = metrics(tmp_path / "run", "backbone_learning_rate")[2]
    assert moved == pytest.approx([rate / 10, rate], rel=0.1)  # Adam's largest move is its learning rate.
    train(tmp_path / "resumed", f"{flags} --resume {tmp_path}/run/checkpoints/step-2").succeeded()
    assert_close(stored_state(tmp_path / "resumed"), stored_state(tmp_path / "run"), rtol=0, atol=0)
    assert ssl_models.load(tmp_path / "run")(torch.zeros(1, 3, 32, 32)).shape == (1, 64)


@pytest.mark.on_images
def test_a_backbone_learning_rate_of_0_freezes_trained_weights_with_their_statistics(train, unbroken, tmp_path):
    flags = "--backbone-learning-rate 0 --max-steps 3 --save-every-steps 1"
    result = train(tmp_path, flags)
    if train.method.variant in ("pgt", "tit"):
        result.refused("prompts or adapters")
        return
    result.refused("--backbone-learning-rate 0", "Give --weights")
    train(tmp_path, f"{flags} --weights {unbroken}").succeeded()
    before, after = (stored_state(tmp_path, step) for step in (1, 3))
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed & {"projector", "heads", "head", "global_head", "classifier"}
    assert not changed & {"backbone", "teacher_backbone", "optimizer/backbone"}


def test_layer_decay_in_a_multitask_swin_spares_its_adapters():
    flags = "--architecture tit --backbone swin_micro --learning-rate 1 --backbone-learning-rate 0.1 --layer-decay 0.5"
    config = parse(ROOT / "scripts" / "train_multitask.py", flags.split())
    spec = network_spec(config, BackboneSpec(name="swin_micro"), parse_tasks(["depth"]), (32, 32))[0]
    found = settings_by_parameter(MultiTask(BackboneSpec(name="swin_micro"), spec), config.optimizer, is_shared_encoder)
    rates = {name: rate for name, (rate, _) in found.items()}
    assert {rate for name, rate in rates.items() if ".adapters_" in name or name.startswith("heads.")} == {1}
    assert rates["backbone.layers.3.blocks.0.norm1.weight"] == 0.1
    assert rates["backbone.patch_embed.proj.weight"] == 0.1 / 2**5  # It has five blocks.


@pytest.mark.pretraining
@pytest.mark.not_for("pretrain_dinov2", because="a ViT has no BatchNorm")
def test_frozen_statistics_stay_while_the_backbone_learns(train, twins_run, tmp_path):
    train(tmp_path, f"--weights {twins_run} --freeze-batch-norm --max-steps 3").succeeded()
    before, after = (load_file(run / "backbone/model.safetensors") for run in (twins_run, tmp_path))
    moved = {name.rpartition(".")[2] for name in before if not before[name].equal(after[name])}
    assert moved == {"weight", "bias"}
