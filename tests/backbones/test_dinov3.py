"""timm's DINOv3, tiny and with random weights, wherever a backbone can be used."""

import runpy
from dataclasses import replace

import pytest
import timm
import torch
from support.dense import TASKS
from support.files import metrics
from support.methods import Trainer, method_named
from support.weights import export
from timm.models._hub import save_for_hf
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.methods.multitask.network.pyramid import Pyramid
from ssl_models.weights.exports.checking import relative_error
from ssl_models.weights.exports.export import open_trained
from ssl_models.weights.exports.writing import write_export

NAME = "vit_narrow_patch8_dinov3"
FORMS = {
    "vit_small_patch16_dinov3": {"patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2, "init_values": 1.0},
    "convnext_tiny.dinov3_lvd1689m": {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16], "ls_init_value": 1.0},
}


def save_timm_folder(folder, name, **more_arguments):
    """Write a tiny network as timm publishes one, and return it."""
    arguments = FORMS[name] | more_arguments
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, **arguments).eval()
    network.pretrained_cfg = network.pretrained_cfg | {"input_size": (3, 32, 32)}
    save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return network


@pytest.mark.parametrize(
    ("name", "pooling"), [*((name, "avg") for name in FORMS), ("vit_small_patch16_dinov3", "token")]
)
def test_a_timm_folder_loads_with_timms_features_at_another_size(tmp_path, name, pooling):
    theirs = save_timm_folder(tmp_path, name, global_pool=pooling)
    images = torch.randn(2, 3, 64, 96)
    ours = ssl_models.load(tmp_path)
    assert_close(ours(images), theirs(images), rtol=0, atol=1e-5)
    assert_close(adapt(ours).features(images).pooled, theirs(images), rtol=0, atol=1e-5)


def test_its_pyramid_has_timms_maps_and_covers_an_image_that_is_not_square():
    spec = BackboneSpec(name=NAME, image_size=32)
    network = create_backbone(spec)
    pyramid = Pyramid(network, spec, (32, 32), whole_patches=True)
    images = torch.randn(2, 3, 32, 96)
    maps = pyramid(network, images)
    assert [level.shape for level in maps] == [(2, 4, 12, 64)] * 3
    first_tile = network.forward_intermediates(images[..., :32], intermediates_only=True)
    assert_close([level[:, :, :4].permute(0, 3, 1, 2) for level in maps], first_tile)


@pytest.mark.parametrize("format_name", ["timm", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_gives_its_features(tmp_path, format_name):
    export(tmp_path, BackboneSpec(name=NAME, image_size=64, arguments='{"init_values": 1.0}'))
    trained = open_trained(str(tmp_path), None, None)
    write_export(trained, format_name, tmp_path / "out", check=False, python=None)
    example = runpy.run_path(tmp_path / "out" / "example.py")
    features = torch.as_tensor(example["features"]).detach().numpy()
    assert relative_error(trained, example["rgb"], features) < 1e-5


ADAPTING = "--weights {vit} --layer-decay 0.8 --drop-path 0.1"
RUNS = {
    "clove": ("pretrain_clove", f"--backbone {NAME} --local-crops 2 --projector-width 32 --embedding-size 16"),
    "barlow_twins": ("pretrain_barlow_twins", f"{ADAPTING} --trained-blocks 2 --projector-widths 32 16"),
    "vicreg": ("pretrain_vicreg", f"--backbone {NAME} --projector-widths 32 16"),
    "dinov2": ("pretrain_dinov2", f"{ADAPTING} --local-crops 2 --head-width 32 --bottleneck-width 16 --prototypes 24"),
    "distill": ("distill", f"--backbone {NAME} --teacher {{vit}}"),
    "distill_convnext": ("distill", "--weights {convnext} --teacher {convnext} --drop-path 0.1 --layer-decay 0.8"),
    "multitask": ("multi_decoder", f"{ADAPTING} --tasks {TASKS} --decoder-width 8"),
}


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_each_script_trains_it(request, tmp_path, run):
    folders = {"vit": tmp_path / "vit", "convnext": tmp_path / "convnext"}
    for folder, name in zip(folders.values(), FORMS, strict=True):
        save_timm_folder(folder, name)
    method_name, flags = RUNS[run]
    method = replace(method_named(method_name), tiny=f"--image-size 32 {flags.format(**folders)}")
    train = Trainer(method, request.getfixturevalue("images" if method.pretrains else "dense"))
    train(tmp_path / "run", "--max-steps 2").succeeded()
    losses = metrics(tmp_path / "run", "loss")
    assert list(losses) == [1, 2]
    assert torch.tensor(list(losses.values())).isfinite().all()
    assert ssl_models.load(tmp_path / "run" / "backbone")(torch.randn(1, 3, 32, 32)).isfinite().all()
