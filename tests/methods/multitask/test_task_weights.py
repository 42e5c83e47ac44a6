"""Class weights, the Dice term and automatic task weights: their values, and the same step however it is divided."""

import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from segmentation_models_pytorch.losses import DiceLoss
from support.dense import open_for_training, save
from support.files import metrics, stored_state
from support.methods import unseen_beside
from torch.testing import assert_close

import ssl_models
from ssl_models.dense.tasks import parse_tasks
from ssl_models.methods.multitask.loss import count_pixels, dice_loss, dice_sums, task_loss
from ssl_models.methods.multitask.weighting import Famo, Uncertainty

TASKS = "--tasks rooms:classes=3,class_weights=true,dice=1 depth:scale=0.001 normals"
SWIN = "--backbone swin_micro --output-stride None --drop-path 0"
LOSSES = torch.rand(2, 12, 3, generator=torch.Generator().manual_seed(0)) + torch.tensor([0.1, 1, 30])
ALL, YES = torch.ones(3, dtype=torch.bool), torch.tensor(True)
WEIGHTINGS = pytest.mark.parametrize("weighting", ["famo", "uncertainty"])


def test_the_losses_equal_those_of_torch_and_segmentation_models():
    output, classes, weights = torch.randn(2, 4, 5, 6), torch.randint(0, 4, (2, 5, 6)), torch.rand(4)
    classes[:, 0] = 255
    label = classes[:, None].float().masked_fill(classes[:, None] == 255, torch.nan)
    ours = task_loss(*parse_tasks(["a:classes=4"]), output, label, count_pixels(label, weights), weights)
    assert_close(ours, F.cross_entropy(output, classes, weights, ignore_index=255))
    assert_close(dice_loss(dice_sums(output, label)), DiceLoss("multiclass", ignore_index=255)(output, classes))
    assert dice_loss(dice_sums(output, label * torch.nan)) == 0


def test_class_weights_are_a_power_of_the_shares(tmp_path):
    save(tmp_path / "images/a.png", np.zeros((32, 50, 3), np.uint8))
    save(tmp_path / "masks/a.png", np.tile(np.uint8([0] * 36 + [1] * 4 + [255] * 10), (32, 1)))
    flags = f"--data {tmp_path} --tasks masks:class_weights=true"
    found = open_for_training(flags)[0].class_weights
    assert found == {"masks": pytest.approx([1 / 1.2, 3 / 1.2])}


def three(scale=1):
    return parse_tasks([f"a:kind=depth,weight={scale}", "b:kind=depth", "c:kind=depth"])


def test_famo_is_the_papers_with_torchs_adam():
    ours, logits = Famo(three()), torch.zeros(3, requires_grad=True)
    adam = torch.optim.Adam([logits], 0.025, weight_decay=1e-3)
    for before, after in zip(*LOSSES, strict=True):
        shares = logits.softmax(0)
        assert_close(ours(before, ALL)[1], F.normalize(shares.detach() / before, 1, 0))
        (logits.grad,) = torch.autograd.grad(shares, logits, before.log() - after.log())
        adam.step()
        ours.update(before, after, ALL, YES)


def test_uncertainty_descends_its_loss_from_the_first_optimum():
    ours, s = Uncertainty(three()), LOSSES[0, 0].log().requires_grad_()
    adam = torch.optim.Adam([s], 0.025)
    assert not ours(LOSSES[0, 0], ALL)[1].any()
    for step, losses in enumerate(LOSSES[0]):
        loss = ((losses * (-s).exp() + s) / 2).sum()
        s.grad = torch.autograd.grad(loss, s)[0] * bool(step)
        if step:
            assert_close(ours(losses, ALL)[0], loss)
        adam.step()
        ours.update(losses, ALL)


def step(weights, before, after, present=ALL, applied=YES):
    if isinstance(weights, Famo):
        return weights.update(before, after, present, applied)
    return weights.update(before, present & applied)


@pytest.mark.parametrize("kind", [Famo, Uncertainty])
def test_a_loss_times_1000_leaves_the_direction_and_an_absent_task_or_skipped_step_the_state(kind):
    plain, scaled = kind(three()), kind(three(1000))
    for before, after in zip(*LOSSES, strict=True):
        step(plain, before, after)
        step(scaled, before, after)
        assert_close(*(F.normalize(x(after, ALL)[1], dim=0) for x in (plain, scaled)), rtol=1e-3, atol=1e-6)
    state = {name: x.clone() for name, x in plain.state_dict().items()}
    step(plain, before * torch.nan, after, applied=~YES)
    assert_close(plain.state_dict(), state, rtol=0, atol=0)
    present = torch.tensor([False, True, True])
    assert plain(before * present, present)[1][0] == 0
    step(plain, before * present, after * present, present)
    for name, now in plain.state_dict().items():
        assert (now != state[name]).view(-1, 3).all(0).tolist() == present.tolist()


@pytest.fixture(scope="module")
def flags(train_dense, tmp_path_factory):
    """Depth has one label, so most steps lack it."""
    data = train_dense.method.write_data(tmp_path_factory.mktemp("data"), 12)
    for file in sorted(data.glob("depth/*/*"))[1:]:
        file.unlink()
    scoring = f"--eval-data {unseen_beside(train_dense.data)} --eval-samples 1"
    return f"--data {data} {TASKS} --batch-size 4 --max-steps 7 --log-every-steps 1 {scoring}"


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize("weighting", ["famo", "uncertainty", "fixed"])
def test_two_processes_equal_one(train_dense, flags, tmp_path, weighting):
    """BatchNorm sees each micro-batch apart, so both runs have two."""
    flags = f"{flags} {SWIN} --task-weighting {weighting} --gradient-accumulation-steps 2"
    for count in (1, 2):
        train_dense(tmp_path / str(count), flags, processes=count, float64=True).succeeded()
    assert_close(stored_state(tmp_path / "2"), stored_state(tmp_path / "1"), rtol=0, atol=1e-8)


@pytest.mark.slow
@WEIGHTINGS
def test_a_resumed_run_equals_an_unbroken_one(train_dense, flags, tmp_path, weighting):
    flags = f"{flags} --task-weighting {weighting} --drop-path 0.3"
    train_dense(tmp_path / "a", flags).succeeded()
    train_dense(tmp_path / "b", flags, signal=[4, signal.SIGTERM])
    train_dense(tmp_path / "b", flags).succeeded()
    assert_close(stored_state(tmp_path / "b"), stored_state(tmp_path / "a"), rtol=0, atol=0)
    weights = list(metrics(tmp_path / "a", "task_weight/depth").values())
    assert 0 < np.count_nonzero(weights) <= 3
    assert (
        load_file(tmp_path / "a/model.safetensors").keys() == ssl_models.load(tmp_path / "a/best").state_dict().keys()
    )


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 2])
def test_famos_second_pass_repeats_the_first_and_moves_no_statistics(train_dense, flags, tmp_path, parts):
    flags = f"{flags} --drop-path 0.5 --learning-rate 1e-30 --max-steps 3 --gradient-accumulation-steps {parts}"
    for weighting in ("famo", "fixed"):
        train_dense(tmp_path / weighting, f"{flags} --task-weighting {weighting}", float64=True).succeeded()
    famo, fixed = (stored_state(tmp_path / name) for name in ("famo", "fixed"))
    assert famo["weighting.steps"].max() == 3
    assert not famo["weighting.values"].any()
    assert_close(*({name: x[name] for name in fixed if "running" in name} for x in (famo, fixed)))


@pytest.mark.slow
@pytest.mark.stub
@pytest.mark.parametrize(
    ("weighting", "parts", "options"),
    [
        ("famo", 2, "--card t4"),
        pytest.param("uncertainty", 1, "--card t4", marks=pytest.mark.slow),
        pytest.param("famo", 2, "--compile trace", marks=[pytest.mark.slow, pytest.mark.compiled]),
        pytest.param("famo", 1, "--compile reduce-overhead --steps 6", marks=[pytest.mark.slow, pytest.mark.compiled]),
    ],
)
def test_a_step_has_no_host_sync_or_recompile(train_dense, tmp_path, weighting, parts, options):
    counts = train_dense.counts(
        tmp_path, f"{TASKS} --task-weighting {weighting} --gradient-accumulation-steps {parts}", options
    )
    assert counts["syncs"] == {}
    assert not any(counts.get("recompiles_by_step", [0])[1:])


def test_settings_that_would_do_nothing_are_refused(train_dense, tmp_path):
    train_dense(tmp_path, "--tasks depth:priority=2 normals").refused("priority needs --task-weighting")
    train_dense(tmp_path, "--tasks depth --task-weighting famo").refused("only one")
