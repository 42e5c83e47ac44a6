"""Weights load as the network that they are, or are refused. Whatever we write, we read."""

import json
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from support.weights import PIXELS, export, used
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.dense.tasks import parse_tasks
from ssl_models.evaluation.backbone import open_backbone_with_preprocessing
from ssl_models.evaluation.network_config import NetworkConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.methods.multitask.start import load_start
from ssl_models.weights.delivery import export_run
from ssl_models.weights.exports.export import open_trained
from ssl_models.weights.exports.writing import write_export
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.start import read_starting_weights

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.manual_seed(0))


def opened(weights, **settings):
    return open_backbone_with_preprocessing(NetworkConfig(weights=str(weights), **settings))


def dense_network(name, size=64):
    spec = NetworkSpec(tasks=parse_tasks(["depth"]), image_size=(size, size), canvas_size=size, decoder_width=8)
    return MultiTaskNetwork(name if isinstance(name, BackboneSpec) else BackboneSpec(name=name), spec).eval()


@pytest.mark.parametrize(
    "arguments", [{"act_layer": "silu"}, {"global_pool": "max"}, {"channels": [8, 8, 16, 16]}], ids=str
)
def test_a_timm_folders_model_args_build_its_network_and_stay_with_the_weights(tmp_path, arguments):
    timm.models.save_for_hf(
        timm.create_model("test_resnet", drop_rate=0.1, **arguments), tmp_path / "a", safe_serialization=True
    )
    theirs = timm.create_model(f"local-dir:{tmp_path}/a", pretrained=True, num_classes=0).eval()
    network = opened(tmp_path / "a", image_size=64)
    export_run(tmp_path / "b", network.backbone.state_dict(prefix="backbone."), network.metadata)
    again = timm.create_model(f"local-dir:{tmp_path}/b/backbone", pretrained=True)
    for backbone in (network.backbone, ssl_models.load(tmp_path / "b"), again):
        assert_close(backbone.eval()(IMAGES), theirs(IMAGES))


def test_model_args_load_no_file_and_other_channels_are_refused(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"checkpoint_path": "absent.pth"}}))
    assert opened(tmp_path).metadata.backbone.arguments == ""
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"in_chans": 1}}))
    with pytest.raises(UserError, match="1 channel"):
        opened(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("resnet18", "transformers"),
        ("resnet18", "detectron2"),
        ("resnet18d", "mmdetection"),
        ("swin_micro", "torchvision"),
    ],
)
def test_our_exports_are_weights_again(tmp_path, name, kind):
    size = 224 if "swin" in name else 64
    backbone = create_backbone(spec := BackboneSpec(name=name, image_size=size if "swin" in name else None)).eval()
    metadata = ModelMetadata(method="", backbone=spec, prefix="", preprocessing=replace(PIXELS, image_size=size))
    export_run(tmp_path / "run", backbone.state_dict(), metadata)
    write_export(open_trained(str(tmp_path / "run"), None, None), kind, tmp_path / "out", False, None)
    network = opened(tmp_path / "out")
    assert network.metadata.preprocessing == metadata.preprocessing.with_crop("whole")
    for found in (network.backbone, ssl_models.load(tmp_path / "out")):
        assert_close(found.state_dict(), backbone.state_dict(), rtol=0, atol=0)


def test_a_swin_with_shrunk_windows_starts_a_dense_network_and_a_larger_swin(tmp_path):
    theirs = export(tmp_path, BackboneSpec(name="swin_micro", image_size=64))
    load_start(network := dense_network("swin_micro"), "swin_micro", read_starting_weights(str(tmp_path)), PIXELS)
    stage = theirs.layers[2]  # Its map of 4x4 is one window in both, so that their padding plays no part.
    cells = torch.randn(2, 8, 8, 16)
    assert_close(network.backbone.layers[2](cells, None, ["depth"]), stage(cells), rtol=1e-4, atol=1e-5)
    larger = opened(tmp_path, image_size=224).backbone.layers[2].blocks[0].attn.relative_position_bias_table
    assert_close(larger.view(13, 13, -1)[3:10, 3:10].flatten(0, 1), stage.blocks[0].attn.relative_position_bias_table)


def test_a_bare_file_has_the_stride_and_the_name_of_the_backbone_given(tmp_path):
    save_file(
        {k: x.contiguous() for k, x in used(BackboneSpec(name="test_resnet")).state_dict().items()},
        tmp_path / "a.safetensors",
    )
    network = opened(tmp_path / "a.safetensors", backbone="test_resnet")
    assert network.backbone.forward_features(IMAGES).shape[2:] == (2, 2)
    with pytest.raises(UserError, match="--backbone resnet10_narrow:"):
        opened(tmp_path / "a.safetensors", backbone="resnet10_narrow")


def test_hiera_is_an_encoder_and_crossvit_is_refused_by_name():
    with torch.device("meta"):
        images = torch.zeros(1, 3, 224, 224)
        network = dense_network(BackboneSpec(name="hiera_tiny_224", image_size=224), 224)
        assert [x.shape[1] for x in network._pyramid(network.backbone, images)] == [56, 28, 14, 7]
        with pytest.raises(UserError, match="crossvit_tiny_240 gives no feature map"):
            _ = adapt(create_backbone(BackboneSpec(name="crossvit_tiny_240"))).features(images).map
