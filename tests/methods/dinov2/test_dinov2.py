"""DINOv2's losses are lightly's, and its step does not depend on how the batch is divided."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.loss.swav_loss import sinkhorn
from safetensors.torch import load_file
from support.files import metrics
from support.methods import Trainer, method_named
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.methods.dinov2 import model as dinov2
from ssl_models.methods.dinov2.config import Dinov2ModelConfig
from ssl_models.methods.dinov2.loss import koleo_loss, sinkhorn_offsets
from ssl_models.methods.dinov2.masks import draw_masks
from ssl_models.weights.exports.export import open_trained
from ssl_models.weights.files import with_prefix

IMAGES, PROTOTYPES = 6, 24


@pytest.fixture(scope="module")
def train_dino(images):
    return Trainer(method_named("pretrain_dinov2"), images)


def network(local_crops=2, **settings):
    torch.manual_seed(0)
    config = Dinov2ModelConfig(
        prototypes=PROTOTYPES, head_width=16, bottleneck_width=8, **{"targets": "centring", **settings}
    )
    backbone = create_backbone(BackboneSpec(name="vit_narrow_patch8", image_size=32))
    model = dinov2.Dinov2(backbone, 64, 2 + local_crops, config)
    model.make_teacher()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.double()


def views(local_crops=2, shares=(0.1, 0.5)):
    images = [torch.randn(2 * IMAGES, 3, 32, 32), torch.randn(local_crops * IMAGES, 3, 16, 16)]
    masks = draw_masks(torch.randint(2**62, (IMAGES,)), 4, shares)
    return dinov2.Views([x.double() for x in images if len(x)], masks)


@pytest.mark.parametrize("local_crops", [0, 3])
def test_the_losses_their_gradient_and_the_centres_are_lightlys(local_crops):
    model = network(local_crops)
    dino, ibot = DINOLoss(PROTOTYPES).double(), IBOTPatchLoss(PROTOTYPES).double()
    for _ in range(2):  # The second step uses the centres of the first.
        (large, *small), masks = batch = views(local_crops, (0.25, 0.25))
        taught = adapt(model.teacher_backbone).features(large)
        own = adapt(model.backbone).features(large, masks.hidden, model.mask_token[0])
        pooled = torch.cat([own.pooled, *(adapt(model.backbone).features(x).pooled for x in small)])
        student, teacher = (lambda x, head=y: head(x) @ head.prototypes().T for y in (model.head, model.teacher_head))
        wanted = {
            "dino_loss": dino(teacher(taught.pooled).chunk(2), student(pooled).split(IMAGES), teacher_temp=0.04),
            "ibot_loss": ibot(teacher(taught.map[masks.hidden]), student(own.map[masks.hidden]), masks.hidden, 0.04),
            "koleo_loss": sum(map(KoLeoLoss(), own.pooled.chunk(2))),
        }
        wanted["loss"] = wanted["dino_loss"] + wanted["ibot_loss"] + 0.1 * wanted["koleo_loss"]
        found, trained = model(batch), [x for x in model.parameters() if x.requires_grad]
        assert_close({name: found[name] for name in wanted}, wanted, rtol=1e-6, atol=0)
        assert_close(*(torch.autograd.grad(x["loss"], trained) for x in (found, wanted)), rtol=1e-4, atol=1e-6)
        assert_close(model.centres, torch.stack([dino.center.flatten(), ibot.center.value.flatten()]))


def test_sinkhorn_is_lightlys_in_any_blocks_and_padding_does_not_count():
    torch.manual_seed(0)
    logits, counts = torch.rand(7, 5, PROTOTYPES).double(), (torch.rand(7, 5) < 0.7).double()
    offsets = sinkhorn_offsets(lambda: zip((logits / 0.04).split(3), counts.split(3), strict=True), 1)
    kept = logits[counts > 0]
    assert_close(F.softmax(kept / 0.04 + offsets, dim=1), sinkhorn(kept, iterations=3, epsilon=0.04))


@pytest.mark.parametrize("targets", ["centring", "sinkhorn"])
def test_logits_in_blocks_change_nothing(targets, monkeypatch):
    whole, batch = network(targets=targets), views()
    in_blocks, wanted = deepcopy(whole), whole(batch)
    monkeypatch.setattr(dinov2, "MOST_LOGITS", 4 * 9 * PROTOTYPES)
    found = in_blocks(batch)
    assert_close(found, wanted)
    (found["loss"] + wanted["loss"]).backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (in_blocks, whole)))


def test_duplicates_give_koleo_a_small_finite_gradient():
    rows = F.normalize(torch.randn(3, 8)).repeat(2, 1).requires_grad_()
    loss = koleo_loss(rows)
    assert loss.isfinite()
    assert not torch.autograd.grad(loss, rows)[0].any()


@given(st.integers(0, 2**62), st.integers(1, 20), st.tuples(st.floats(0.01, 1), st.floats(0.01, 1)).map(sorted))
def test_one_view_of_each_image_is_masked_and_only_hidden_patches_count(key, side, shares):
    keys = key + torch.arange(5)
    hidden, scored, counts = masks = draw_masks(keys, side, shares)
    by_image = hidden.flatten(1).unflatten(0, (2, -1)).transpose(0, 1)
    assert by_image.any(2).sum(1).tolist() == [1] * 5
    number = by_image.sum((1, 2))
    assert shares[0] * side**2 - 0.51 <= number.min() <= number.max() <= max(shares[1] * side**2 + 0.51, 1)
    assert torch.equal(by_image.flatten(1).gather(1, scored), counts)
    assert torch.equal(counts.sum(1), number.clamp(max=scored.shape[1]))
    assert torch.equal(draw_masks(keys[3:], side, shares).scored, masks.scored[3:])


def test_masks_are_blocks_of_every_share():
    hidden = draw_masks(torch.arange(400) * 7919, 16, (0.1, 0.5)).hidden
    assert hidden.float().mean() == pytest.approx(0.15, abs=0.01)
    assert 0.4 < hidden[:400].flatten(1).any(1).float().mean() < 0.6
    assert (hidden[..., 1:] & hidden[..., :-1]).sum() / hidden.sum() > 0.75  # Scattered patches would give 0.3.


@pytest.mark.distributed
@pytest.mark.parametrize("targets", ["sinkhorn", pytest.param("centring", marks=pytest.mark.slow)])
def test_two_accumulating_processes_equal_one_whole_batch(train_dino, tmp_path, targets):
    for count in (1, 2):
        folder, flags = (
            tmp_path / str(count),
            f"--max-steps 3 --targets {targets} --gradient-accumulation-steps {count}",
        )
        train_dino(folder, flags, processes=count, float64=True, gradients=folder / "gradients").succeeded()
    assert_close(*(load_file(tmp_path / x / "gradients") for x in "12"), rtol=0, atol=1e-9)


def test_the_teacher_trails_the_student_and_is_what_users_get(train_dino, tmp_path):
    train_dino(tmp_path, "--max-steps 2 --save-every-steps 1 --teacher-momentum 0.5").succeeded()
    before, after = (load_file(tmp_path / f"checkpoints/step-{step}/model.safetensors") for step in (1, 2))
    teacher, student = with_prefix(after, "teacher_backbone."), with_prefix(after, "backbone.")
    assert_close(teacher, {x: 0.75 * before[f"teacher_backbone.{x}"] + 0.25 * student[x] for x in student})
    assert not torch.equal(teacher["norm.bias"], student["norm.bias"])
    for found in (ssl_models.load(tmp_path), ssl_models.load(tmp_path / "backbone")):
        assert_close(found.state_dict(), teacher, rtol=0, atol=0)
    assert_close(open_trained(str(tmp_path), "student", None).tensors, student, rtol=0, atol=0)
    assert metrics(tmp_path, "prototype_learning_rate") == {1: 0, 2: metrics(tmp_path, "learning_rate")[2]}
    assert metrics(tmp_path, "weight_decay") == pytest.approx({1: 0.04, 2: 0.22})
    assert metrics(tmp_path, "teacher_temperature") == pytest.approx({1: 0.04, 2: 0.07})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backbone test_resnet", ["plain ViT", "test_resnet", "distill.py"]),
        ("--image-size 36", ["--image-size is 36", "32 or 40"]),
        ("--local-crop-size 12", ["--local-crop-size is 12", "8 or 16"]),
    ],
)
def test_what_cannot_be_masked_is_refused(train_dino, tmp_path, flags, words):
    train_dino(tmp_path / "run", flags).refused(*words)
    assert not (tmp_path / "run").exists()
