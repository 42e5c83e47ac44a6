"""A ViT as the encoder: images of any shape, the head that sees the pixels, and the defaults for trained weights."""

import signal

import numpy as np
import pytest
import timm
import torch
from support.dense import save, write_dense
from support.files import assert_same_run
from support.processes import run
from support.rasters import write_tiff
from timm.models import save_for_hf

import ssl_models
from ssl_models.backbones.adapters import adapt
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import build, flatten
from ssl_models.dense.data.cropping import CropSpan
from ssl_models.dense.data.views import _axis
from ssl_models.methods.multitask.build import build_multitask, open_dense_data
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.multitask.loading import PreprocessWhole
from ssl_models.methods.multitask.start import EncoderStart

SMALL = {"embed_dim": 32, "depth": 6, "num_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Labelled images, and a ViT with patches of 14 pixels as timm publishes one."""
    folder = tmp_path_factory.mktemp("vits")
    write_dense(folder / "data", 6, size=(90, 60))
    vit = timm.create_model("vit_small_patch14_dinov2", num_classes=0, **SMALL)
    save_for_hf(vit, folder / "vit", model_args=SMALL, safe_serialization=True)
    return folder


def built_with(folder, **settings):
    usual = {"data": f"{folder}/data", "tasks": ["rooms:classes=3"], "weights": f"{folder}/vit"}
    data, config = open_dense_data(build(MultiTaskConfig, usual | {"output_dir": f"{folder}/run"} | settings))
    return build_multitask(config, data)


@pytest.mark.parametrize("name", ["vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3"])
def test_the_maps_of_any_shape_are_timms(name):
    vit = timm.create_model(name, img_size=224, dynamic_img_size=True, **SMALL).eval()
    images = torch.randn(2, 3, 112, 336, generator=torch.Generator().manual_seed(0))
    expected = vit.forward_intermediates(images, indices=4, norm=True, intermediates_only=True)
    maps = [level.permute(0, 3, 1, 2) for level in adapt(vit).block_maps(images, 4)]
    torch.testing.assert_close(maps, expected, atol=1e-4, rtol=1e-4)


def test_an_image_of_any_shape_is_seen_whole(folder):
    network = built_with(folder).model.eval()
    images = torch.randn(1, 3, 64, 416, requires_grad=True)
    output = network.predict(images, ["rooms"])["rooms"]
    assert output.shape == (1, 3, 64, 416)
    output[..., 0, 0].sum().backward()
    assert images.grad[..., -8:].any()  # No tile would reach so far.


def test_on_many_bands_the_detail_head_begins_as_the_regression_in_the_labels_unit(folder, tmp_path):
    for seed in range(6):
        bands = np.random.default_rng(seed).integers(1000, 3000, (32, 32, 5), np.uint16)
        write_tiff(tmp_path / f"images/{seed}.tif", bands)
        save(tmp_path / f"water/{seed}.png", np.uint8(bands[..., 3] > bands[..., 4]))
        save(tmp_path / f"depth/{seed}.png", bands[..., 4])
    built = built_with(folder, data=str(tmp_path), tasks=["water:classes=2", "depth"])
    inputs = PreprocessWhole(built.metadata.preprocessing, 32)(bands)
    outputs = built.model.eval().predict(inputs[None], ["water", "depth"])
    assert (outputs["water"][0].argmax(0).numpy() == (bands[..., 3] > bands[..., 4])).mean() > 0.98
    np.testing.assert_allclose(outputs["depth"][0, 0].detach(), bands[..., 4], atol=2)


def test_flags_choose_the_zoom_and_the_trained_blocks(folder):
    network = built_with(folder, encoder_zoom=0.875, trained_blocks=1).model
    assert [block.attn.qkv.weight.requires_grad for block in network.backbone.blocks] == [False] * 5 + [True]
    assert network._pyramid(network.backbone, torch.zeros(1, 3, 64, 96))[0].shape[1:3] == (4, 6)
    with pytest.raises(UserError, match=r"--encoder-zoom .* only applies with a ViT"):
        built_with(folder, weights=None, backbone="resnet10_narrow", encoder_zoom=2)


def test_trained_weights_get_gentle_defaults_which_the_stored_settings_repeat(folder):
    built = built_with(folder, tasks=["rooms:classes=5,dice=0"])
    settings = flatten(built.config)
    assert (settings["head"], settings["image_size"], settings["encoder_zoom"]) == ("detail", [64, 96], 1.75)
    assert settings["backbone_learning_rate"] == settings["learning_rate"] / 10
    assert [block.attn.qkv.weight.requires_grad for block in built.model.backbone.blocks] == [False] * 4 + [True] * 2
    assert [origin["name"] for origin in built.metadata.origins] == ["vit"]
    (task,) = built.model.spec.tasks
    assert (task.dice, task.class_weights) == (0, 0.5)
    again = built_with(folder, **settings)
    assert (flatten(again.config), again.model.spec) == (settings, built.model.spec)


def test_a_run_resumes_and_leaves_an_encoder_that_takes_its_stated_size(folder, tmp_path):
    flags = f"--data {folder}/data --tasks rooms:classes=3 --weights {folder}/vit --max-steps 3 --batch-size 2"
    run("train_multitask", f"{flags} --output-dir {tmp_path}/plain").succeeded()
    run("train_multitask", f"{flags} --output-dir {tmp_path}/resumed", signal=[1, signal.SIGTERM])
    assert "Resuming at step 1" in run("train_multitask", f"{flags} --output-dir {tmp_path}/resumed").succeeded().output
    assert_same_run(tmp_path / "plain", tmp_path / "resumed")

    encoder = timm.create_model(f"local-dir:{tmp_path}/plain/backbone", pretrained=True)
    assert encoder(torch.zeros(1, *encoder.pretrained_cfg["input_size"])).shape == (1, 32)
    ours = ssl_models.load(tmp_path / "plain/backbone")
    assert ours(ours.preprocess(np.zeros((60, 90, 3), np.uint8))[None]).shape == (1, 32)
    continued = built_with(folder, weights=f"{tmp_path}/plain").model
    assert torch.equal(continued.backbone.pos_embed, encoder.pos_embed)


@pytest.mark.parametrize(
    ("settings", "backbone", "weights"),
    [
        ({}, None, "facebook/dinov2-small"),
        ({"pretrained": True, "backbone": "vit_small_patch14_dinov2"}, None, "facebook/dinov2-small"),
        ({"backbone": "resnet18"}, None, "resnet18.a1_in1k"),
        ({"architecture": "pgt"}, None, "swin_tiny_patch4_window7_224.ms_in22k"),
        ({"pretrained": False}, "resnet18", None),
        ({"backbone": "resnet10_narrow"}, "resnet10_narrow", None),
    ],
)
def test_random_weights_must_be_asked_for(settings, backbone, weights, tmp_path, monkeypatch):
    def offline(location):
        raise UserError("There is no network.")

    monkeypatch.setattr("ssl_models.methods.multitask.start.read_starting_weights", offline)
    start = EncoderStart(build(MultiTaskConfig, {"data": "x", "output_dir": str(tmp_path), **settings}))
    if weights is None:
        assert (start.weights, start.backbone_name(None)) == (None, backbone)
        return
    with pytest.raises(UserError, match=f"starts from {weights} unless .* --no-pretrained"):
        start.take_weights()


@pytest.mark.parametrize("zoomed", [7, 20, 33, 40])
def test_a_centred_label_is_the_one_under_the_pixels_centre(zoomed):
    span = CropSpan(source=20, zoomed=zoomed, offset=0, length=zoomed, is_centred=True)
    expected = np.floor((np.arange(zoomed) + 0.5) * 20 / zoomed + 1e-9)
    assert np.array_equal(span.nearest(), expected)
    assert np.array_equal(_axis(torch.tensor([[*span, 0]]), zoomed, torch.tensor([False])).nearest[0], expected)
