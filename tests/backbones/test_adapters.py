"""The backbone interface, and the Eva family behind it."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError

SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 64, "patch_size": 16, "init_values": 1.0}
DINOV3 = "vit_small_patch16_dinov3"
ANY_SIZE_EVAS = {
    DINOV3: SMALL,
    "vit_small_plus_patch16_dinov3_qkvb": SMALL,
    "eva02_tiny_patch14_224": SMALL | {"dynamic_img_size": True},
    "vit_small_patch16_rope_mixed_ape_224": SMALL | {"dynamic_img_size": True},
}
FAMILIES = {
    "test_resnet": {},
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)},
    "swin_tiny_patch4_window7_224": {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 2, 2), "img_size": 64},
    "vit_tiny_patch16_224": SMALL,
    DINOV3: SMALL,
}


def create(name, **arguments):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=0, **arguments).eval()


def noise(height, width):
    return torch.randn(2, 3, height, width, generator=torch.manual_seed(1))


def assert_equals_timm(found, network, images):
    tokens = torch.cat([found.prefix, found.map.flatten(1, 2)], 1)
    assert_close(tokens, network.forward_features(images), rtol=0, atol=1e-5)
    assert_close(found.pooled, network(images), rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [(64, 64), (32, 32), (32, 128), (80, 48)])
@pytest.mark.parametrize("name", ANY_SIZE_EVAS)
def test_an_eva_equals_timms_at_any_size_that_its_patches_divide(name, size):
    network = create(name, **ANY_SIZE_EVAS[name])
    images = noise(*size)
    nothing_masked = torch.zeros(2, size[0] // 16, size[1] // 16, dtype=torch.bool)
    for mask in (None, nothing_masked):
        found = adapt(network).features(images, mask)
        assert found.map.shape == (*nothing_masked.shape, 32)
        assert_equals_timm(found, network, images)


def test_an_eva_with_the_rotations_of_one_size_takes_a_mask_there_and_refuses_other_sizes():
    network = create("eva02_tiny_patch14_224", **SMALL)
    images = noise(64, 64)
    assert_equals_timm(adapt(network).features(images, torch.zeros(2, 4, 4, dtype=torch.bool)), network, images)
    with pytest.raises(UserError, match="64x64 pixels only"):
        adapt(network).features(noise(32, 128))


def test_dinov3_sees_the_mask_token_and_nothing_of_a_masked_patch():
    backbone = adapt(create(DINOV3, **SMALL))
    images = noise(48, 96).requires_grad_()
    mask = torch.rand(2, 3, 6, generator=torch.manual_seed(2)) < 0.5
    token = nn.Parameter(torch.ones(32))
    found = backbone.features(images, mask, token)
    (found.map[..., 0].sum() + found.prefix[..., 0].sum()).backward()
    is_seen = images.grad.unflatten(3, (6, 16)).unflatten(2, (3, 16)).abs().sum((1, 3, 5)) > 0
    assert torch.equal(is_seen, ~mask)
    assert token.grad.any()


def test_the_interface_describes_dinov3():
    network = create_backbone(BackboneSpec(name="vit_narrow_patch8_dinov3", image_size=32, channels=5))
    backbone = adapt(network)
    assert (backbone.name, backbone.channels, backbone.width) == ("vit_narrow_patch8_dinov3", 5, 64)
    assert (backbone.patch_size, backbone.patch_embedding) == (8, network.patch_embed)
    assert backbone.blocks == list(network.blocks)
    assert backbone.stages == [(64, 8)] * 3
    assert {"cls_token", "reg_token"} <= set(backbone.no_decay_names)
    names = ("reg_token", "patch_embed.proj.weight", "blocks.0.gamma_1", "blocks.2.attn.qkv.weight")
    assert [backbone.layer_ids[name] for name in names] == [0, 0, 1, 3]


def test_the_interface_describes_a_module_without_any_of_timms_attributes():
    backbone = adapt(nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()))
    assert (backbone.name, backbone.channels, backbone.width) == ("Sequential", 3, None)
    assert (backbone.patch_size, backbone.patch_embedding, backbone.stages) == (None, None, [])
    assert not backbone.no_decay_names
    assert set(backbone.layer_ids.values()) == {0}
    assert backbone.features(noise(8, 8)).pooled.shape == (2, 4)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_compiles_without_a_graph_break(name):
    network = create(name, **FAMILIES[name])

    def forward(images, mask):
        found = adapt(network).features(images, mask)
        return found.pooled, found.map, found.prefix

    images = noise(32, 64)
    mask = torch.zeros(2, 2, 4, dtype=torch.bool)
    mask[:, 0, 0] = True
    expected = forward(images, mask)
    torch.compiler.reset()
    assert_close(torch.compile(forward, backend="eager", fullgraph=True)(images, mask), expected)
