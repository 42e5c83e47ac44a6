"""A backbone loads whole or is refused: none of its tensors is dropped, and none keeps random values."""

import json
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from support.weights import PIXELS, export
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.dense.tasks import parse_tasks
from ssl_models.methods.multitask.loading import describe
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.methods.multitask.start import load_start
from ssl_models.weights.delivery import export_run
from ssl_models.weights.fitting import resized_kernel
from ssl_models.weights.start import load_matching, read_starting_weights

TINY_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = BackboneSpec(name="swin_micro")
PLAIN = NetworkSpec(tasks=parse_tasks(["depth"]), image_size=(64, 64), canvas_size=64, decoder_width=8)


def bare_file(folder, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "bare.safetensors")
    return read_starting_weights(str(folder / "bare.safetensors"))


@pytest.mark.parametrize(
    ("name", "unsaid"),
    [
        ("vit_tiny_patch16_224", {"init_values": 0.3}),
        ("vit_tiny_patch16_224", {"qk_norm": True}),
        ("vit_tiny_patch16_224", {"reg_tokens": 2}),
        ("vit_tiny_patch16_224", {"reg_tokens": 4, "no_embed_class": True, "init_values": 0.3}),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}),
        ("deit3_small_patch16_224", {"init_values": 0}),
        ("eva02_tiny_patch14_224", {"init_values": 0.3}),
    ],
    ids=str,
)
def test_layers_that_only_a_timm_folders_weights_tell_of_are_built(tmp_path, name, unsaid):
    theirs = timm.create_model(name, **TINY_VIT, **unsaid).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    timm.models.save_for_hf(theirs, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": TINY_VIT}))
    images = torch.randn(1, 3, 224, 224)
    assert_close(ssl_models.load(tmp_path)(images), theirs.forward_head(theirs.forward_features(images), True))


def test_a_damaged_config_is_not_taken_for_a_missing_one(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text()[:50])
    with pytest.raises(UserError, match=r"config\.json cannot be read"):
        read_starting_weights(str(tmp_path))


@pytest.mark.parametrize("prefix", ["", "encoder."])
@pytest.mark.parametrize("spare", ["blocks.0.ls1.gamma", "register_tokens", "dist_token", "norm_pre.weight"])
def test_a_tensor_for_which_the_backbone_has_no_place_is_refused(tmp_path, spare, prefix):
    vit = create_backbone(BackboneSpec(name="test_vit"))
    weights = bare_file(tmp_path, vit.state_dict(prefix=prefix) | {prefix + spare: torch.ones(4)})
    with pytest.raises(UserError, match=f"no place for {spare}"):
        load_matching(vit, weights, PIXELS)


def test_heads_and_the_parts_of_pretraining_are_no_part_of_the_backbone(tmp_path):
    theirs = create_backbone(BackboneSpec(name="test_vit"))
    others = ["head.weight", "mask_token", "decoder_pos_embed", "decoder_norm.bias", "projector.0.bias", "queue"]
    weights = bare_file(tmp_path, theirs.state_dict() | {name: torch.ones(1, 1, 4) for name in others})
    ours = create_backbone(BackboneSpec(name="test_vit"))
    load_matching(ours, weights, PIXELS)
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("stem", "problem"), [({}, "lack conv1.0.weight"), ({"conv1.0.weight": torch.ones(16, 5, 3, 3)}, "shapes differ")]
)
def test_one_small_tensor_that_would_stay_random_is_refused(tmp_path, stem, problem):
    resnet = create_backbone(BackboneSpec(name="test_resnet"))
    tensors = resnet.state_dict()
    del tensors["conv1.0.weight"]
    with pytest.raises(UserError, match=problem):
        load_matching(resnet, bare_file(tmp_path, tensors | stem), PIXELS)


def test_a_small_stem_gets_the_trained_kernels_resized(tmp_path):
    spec = BackboneSpec(name="test_convnext")
    trained = export(tmp_path, spec).stem[0].weight
    small = create_backbone(replace(spec, small_stem=True))
    load_matching(small, read_starting_weights(str(tmp_path)), PIXELS)
    patch = torch.randn(1, 3, 3, 3)
    # Both sizes of kernel cover the same square, here of 12x12 cells.
    response = F.conv2d(F.avg_pool2d(F.interpolate(patch, scale_factor=4), 3), trained)
    assert_close(F.conv2d(patch, small.stem[0].weight), response)
    assert_close(resized_kernel(trained, 4), trained)


def test_a_swin_encoder_refuses_a_tensor_outside_its_stages(tmp_path):
    tensors = create_backbone(SWIN).state_dict() | {"absolute_pos_embed": torch.ones(1, 4, 8)}
    with pytest.raises(UserError, match="no place for absolute_pos_embed"):
        load_start(MultiTaskNetwork(SWIN, PLAIN), SWIN.name, bare_file(tmp_path, tensors), PIXELS)


def test_an_encoder_keeps_its_adapters_for_other_tasks_and_is_refused_without_them(tmp_path):
    spec = replace(PLAIN, conditional=True, adapter="mix")
    trained = MultiTaskNetwork(SWIN, spec)
    export_run(tmp_path, trained.state_dict(), describe("tit", SWIN, spec, PIXELS))
    weights = read_starting_weights(str(tmp_path))
    with pytest.raises(UserError, match="--adapter mix"):
        load_start(MultiTaskNetwork(SWIN, PLAIN), SWIN.name, weights, PIXELS)
    network = MultiTaskNetwork(SWIN, replace(spec, tasks=parse_tasks(["normals"])))
    load_start(network, SWIN.name, weights, PIXELS)
    kept = {name: tensor for name, tensor in trained.backbone.state_dict().items() if ".depth." not in name}
    assert any(".adapters_" in name for name in kept)
    assert_close({name: network.backbone.state_dict()[name] for name in kept}, kept)
