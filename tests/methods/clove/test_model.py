import pytest
import torch
import torch.nn.functional as F
from clove_baseline import looped_loss
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.methods.clove.config import CloveModelConfig
from ssl_models.methods.clove.loss import clove_loss
from ssl_models.methods.clove.model import CellAttention, Clove


def unit_maps(count, side):
    return F.normalize(torch.randn(count, 6, side, side, dtype=torch.float64))


@given(st.integers(0, 999), st.integers(1, 3), st.integers(0, 3), st.integers(1, 5), st.integers(1, 3))
def test_the_batched_loss_equals_a_loop_over_terms(seed, images, local_views, side, local_side):
    torch.manual_seed(seed)
    students = [unit_maps(2 * images, side), *[unit_maps(local_views * images, local_side)] * bool(local_views)]
    students = [maps.requires_grad_() for maps in students]
    teacher, boxes = unit_maps(2 * images, side), torch.rand(2 + local_views, images, 4, dtype=torch.float64)
    batched = clove_loss(students, teacher, boxes)["loss"]
    looped = looped_loss([view for maps in students for view in maps.split(images)], teacher.split(images), boxes)
    assert_close(batched, looped, rtol=0, atol=1e-6)
    assert_close(torch.autograd.grad(batched, students), torch.autograd.grad(looped, students), rtol=0, atol=1e-6)


def test_a_small_map_averages_the_negatives_that_exist():
    # A 2x2 map over the same box: each cell matches itself alone, so of three negatives two count.
    teacher = torch.eye(4).view(1, 4, 2, 2).repeat(2, 1, 1, 1)
    cell = torch.tensor([0.8, 0.4, 0.2, 0.4])
    student = torch.stack([cell.roll(shift) for shift in range(4)], dim=1).view(1, 4, 2, 2).repeat(2, 1, 1, 1)
    found = clove_loss([student], teacher, torch.tensor([0.0, 0, 1, 1]).expand(2, 1, 4))
    expected = {"positive_distance": -1.6, "negative_distance": -0.6, "positive_share": 0.25, "loss": 97.4}
    assert {name: value.item() for name, value in found.items()} == pytest.approx(expected, abs=1e-5)


def test_views_that_do_not_overlap_have_no_positives():
    boxes = torch.tensor([[[0, 0, 0.3, 0.3]], [[0.7, 0.7, 1, 1]]])
    found = clove_loss([unit_maps(2, 4)], unit_maps(2, 4), boxes)
    assert found["positive_distance"] == found["positive_share"] == 0


def test_the_loss_is_float32_under_autocast():
    inputs = [unit_maps(4, 4).float()], unit_maps(4, 4).float(), torch.rand(2, 2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        inside = clove_loss(*inputs)
    assert_close(inside, clove_loss(*inputs), rtol=0, atol=0)


def test_normalized_attention_has_cosines_over_the_temperature_as_logits():
    layer, cells = CellAttention(8, heads=2, temperature=0.2), 5 * torch.randn(1, 6, 8)
    query, key, value = (part.view(6, 2, 4).transpose(0, 1) for part in layer.qkv(cells)[0].chunk(3, dim=1))
    weights = (F.cosine_similarity(query[:, :, None], key[:, None], dim=3) / 0.2).softmax(2)
    assert_close(layer.weights(cells)[0], weights.mean(0))
    assert_close(layer(cells)[0], layer.output((weights @ value).transpose(0, 1).flatten(1)))


def test_attention_drops_out_only_in_training():
    layer, cells = CellAttention(8, heads=2, dropout=0.5), torch.randn(1, 6, 8)
    assert not torch.equal(layer(cells), layer(cells))
    assert torch.equal(layer.eval()(cells), layer(cells))


@pytest.mark.parametrize(("applied", "share"), [(True, 0.25), (False, 0)])
def test_the_teacher_follows_parameters_and_keeps_its_statistics(applied, share):
    model = Clove(create_backbone(BackboneSpec(name="test_resnet")), 96, CloveModelConfig(projector_width=8))
    before = {name: x.clone() for name, x in model.teacher_backbone.state_dict().items()}
    for tensor in model.backbone.state_dict().values():
        tensor += 1
    model.update_teacher(0.75, torch.tensor(applied))
    for name, parameter in model.teacher_backbone.named_parameters():
        assert_close(parameter, before[name] + share)
    for name, buffer in model.teacher_backbone.named_buffers():
        assert torch.equal(buffer, before[name])
