"""One way to a backbone's features, and one way to freeze it."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.features import prepare_for_pooled_training
from ssl_models.core.errors import UserError
from ssl_models.nn.frozen import freeze

SMALL = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 64}
VITS = {
    "vit_tiny_patch16_224": (SMALL, 1),
    "vit_small_patch14_reg4_dinov2": ({**SMALL, "patch_size": 16, "init_values": 1.0}, 5),
    "vit_base_patch16_siglip_gap_224": (SMALL, 0),
}
SWIN = {"embed_dim": 8, "depths": (2, 2, 2, 2), "num_heads": (1, 1, 2, 2), "img_size": 64}


def create(name, **arguments):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=0, **arguments).eval()


def noise(height, width):
    return torch.randn(2, 3, height, width, generator=torch.manual_seed(1))


@pytest.mark.parametrize("size", [(64, 64), (32, 96)])
@pytest.mark.parametrize("name", VITS)
def test_a_vit_at_any_size_equals_timms_dynamic_one(name, size):
    (arguments, prefixes), images = VITS[name], noise(*size)
    theirs, found = create(name, **arguments, dynamic_img_size=True), adapt(create(name, **arguments)).features(images)
    assert (found.map.shape, found.prefix.shape) == ((2, size[0] // 16, size[1] // 16, 16), (2, prefixes, 16))
    assert_close(torch.cat([found.prefix, found.map.flatten(1, 2)], 1), theirs.forward_features(images))
    assert_close(found.pooled, theirs(images))


def test_a_swin_at_any_size_equals_timms_and_keeps_its_features_at_its_own():
    ours, theirs = (create("swin_tiny_patch4_window7_224", **SWIN, strict_img_size=x) for x in (True, False))
    before = ours(noise(64, 64))
    assert_close(adapt(ours).features(noise(96, 160)).map, theirs.forward_features(noise(96, 160)))
    assert_close(adapt(ours).features(noise(64, 64)).pooled, before)


@pytest.mark.parametrize(
    ("name", "arguments", "grid"),
    [
        ("test_resnet", {}, (2, 4)),
        ("swin_tiny_patch4_window7_224", SWIN, (2, 3)),
        ("vit_tiny_patch16_224", SMALL, (4, 6)),
    ],
)
def test_any_backbone_takes_an_odd_size_and_sees_nothing_under_a_mask(name, arguments, grid):
    backbone = create(name, **arguments)
    found = adapt(backbone).features(noise(61, 100))
    assert (found.map.shape[:3], found.prefix.shape[::2]) == ((2, *grid), found.pooled.shape)
    images, changed = noise(64, 64), noise(64, 64)
    changed[..., :32] = 5
    mask = torch.zeros(adapt(backbone).features(images).map.shape[:3], dtype=torch.bool)
    assert_close(adapt(backbone).features(images, mask).map, adapt(backbone).features(images).map)
    mask[..., : mask.shape[2] // 2] = True
    assert_close(adapt(backbone).features(changed, mask).map, adapt(backbone).features(images, mask).map)
    assert not torch.allclose(adapt(backbone).features(images, mask).map, adapt(backbone).features(images).map)


def test_a_vits_mask_token_learns():
    vit = create("vit_tiny_patch16_224", **SMALL)
    token = nn.Parameter(torch.zeros(16))
    adapt(vit).features(noise(64, 64), torch.eye(4, dtype=torch.bool).expand(2, -1, -1), token).map[
        ..., 0
    ].sum().backward()
    assert token.grad.any()


@pytest.mark.parametrize("stored", [True, False])
def test_a_frozen_module_stays_in_eval_mode_and_may_stay_out_of_checkpoints(stored):
    teacher = freeze(nn.Sequential(nn.BatchNorm1d(2)), stored)
    model = copy.deepcopy(nn.ModuleDict({"teacher": teacher, "teacher_head": nn.Linear(2, 2)})).train()
    assert [part.training for part in model.modules()] == [True, False, False, True]
    assert not any(x.requires_grad for x in model.teacher.parameters())
    state = model.state_dict()
    assert (len(state), len(model.teacher.state_dict())) == (7 if stored else 2, 5)
    model.load_state_dict({name: x + 1 for name, x in state.items()})
    assert model.teacher[0].weight.tolist() == [1 + stored] * 2


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "eva02_tiny_patch14_224"])
def test_a_size_at_which_a_vit_would_miss_the_last_rows_is_refused(name):
    with pytest.raises(UserError, match=r"--image-size is 64.*Use 56 or 70"):
        prepare_for_pooled_training(create(name, **SMALL), 64)


def test_a_vit_takes_the_size_that_it_was_published_for():
    siglip = create("vit_so400m_patch14_siglip_gap_384", **SMALL | {"img_size": 384})
    assert prepare_for_pooled_training(siglip, 384) == 16
