"""Values computed with the CLoVE authors' program; golden/clove.json explains each case."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.golden import golden_weight, noise
from support.processes import ROOT
from torch import nn
from torch.testing import assert_close

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.settings.optimizer import CosineOptimizerConfig
from ssl_models.methods.clove.config import CloveModelConfig
from ssl_models.methods.clove.loss import clove_loss
from ssl_models.methods.clove.model import Clove
from ssl_models.training.optimization.optimizers import build_optimizer
from ssl_models.training.optimization.schedules import Cosine, warmup_cosine
from ssl_models.training.plan import Plan

CASES = json.loads((ROOT / "tests/golden" / "clove.json").read_text())
TENSORS = load_file(ROOT / "tests/golden" / "clove.safetensors")
AUTHORS_NAMES = {
    "teacher_backbone.": "encoder_k.",
    "teacher_projector.": "projector_k.",
    "backbone.": "encoder.",
    "predictor.qkv.": "self_attn.in_proj_",
    "predictor.output.": "self_attn.out_proj.",
}


def authors_name(name):
    return next((new + name.removeprefix(old) for old, new in AUTHORS_NAMES.items() if name.startswith(old)), name)


def test_loss_and_its_gradients():
    atol = CASES["loss"]["atol"]
    students = [TENSORS[f"loss.student_{kind}"].clone().requires_grad_() for kind in ("global", "local")]
    inputs = students, TENSORS["loss.teacher_global"], TENSORS["loss.boxes"]
    loss = clove_loss(*inputs)["loss"]
    loss.backward()
    assert_close(loss, TENSORS["loss.value"], rtol=0, atol=atol["value"])
    assert_close(students[0].grad, TENSORS["loss.grad_global"], rtol=0, atol=atol["grad"])
    assert_close(students[1].grad, TENSORS["loss.grad_local"], rtol=0, atol=atol["grad"])
    without_margin = clove_loss(*inputs, margin=0)["loss"]
    assert_close(without_margin, TENSORS["loss.value_margin_0"], rtol=0, atol=atol["value_margin_0"])


def test_lars():
    case = CASES["lars"]
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3, bias=False)).double()
    model.load_state_dict({name: TENSORS[f"lars.start.{name}"] for name in model.state_dict()})
    config = CosineOptimizerConfig(
        weight_decay=case["weight_decay"], momentum=case["momentum"], lars_trust=case["trust"]
    )
    optimizer = build_optimizer(model, config)
    for step, rate in enumerate(case["lr_per_step"]):
        for name, parameter in model.named_parameters():
            parameter.grad = TENSORS[f"lars.grad{step}.{name}"].clone()
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        for name, parameter in model.named_parameters():
            assert_close(parameter.data, TENSORS[f"lars.after{step}.{name}"], rtol=0, atol=case["atol"])


def test_schedules():
    case = CASES["schedules"]
    steps = case["epochs"] * case["batches_per_epoch"]
    plan = Plan(batch_size=2048, accumulation_steps=2, processes=4, steps_per_epoch=4, total_steps=steps)
    rate = warmup_cosine(CosineOptimizerConfig(base_learning_rate=1, warmup_epochs=case["warmup_epochs"]), plan)
    momentum = Cosine(peak=case["teacher_momentum_start"], end=1, total_steps=steps)
    assert [rate(step)["learning_rate"] for step in range(steps)] == pytest.approx(case["lr"], rel=0, abs=case["atol"])
    assert [momentum(step) for step in range(steps)] == pytest.approx(case["teacher_momentum"], rel=0, abs=case["atol"])


@pytest.mark.slow
def test_whole_resnet50_model():
    case = CASES["model"]
    model = Clove(create_backbone(BackboneSpec(name="resnet50")), 2048, CloveModelConfig())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(golden_weight(authors_name(name), tensor.shape))
    model.double().update_teacher(0.9)
    sizes = [224] * 2 + [96] * 6
    views = [torch.from_numpy(noise(f"view{i}", (2, 3, s, s))).float().double() for i, s in enumerate(sizes)]
    groups = [torch.cat(views[:2]), torch.cat(views[2:])]

    with torch.no_grad():
        found = {
            "student_global": model.student_map(groups[0])[:, ::32],
            "student_local": model.student_map(groups[1])[:, ::32],
            "teacher_global": model.teacher_map(groups[0])[:, ::32],
            "attention_global_first": model.attention(groups[0])[0],
        }
    found["loss"] = model(groups, TENSORS["model.boxes"])["loss"]
    found["loss"].backward()
    for name, value in found.items():
        assert_close(value, TENSORS[f"model.{name}"].double(), rtol=0, atol=case["atol"])
    trained = {authors_name(name): x for name, x in model.named_parameters() if x.requires_grad}
    assert sum(x.numel() for x in trained.values()) == case["trainable_parameters"]
    for name, norm in case["gradient_norms"].items():
        assert trained[name].grad.norm().item() == pytest.approx(norm, rel=case["gradient_rtol"])
