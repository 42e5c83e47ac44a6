"""A user's module that is registered with timm, and has none of the attributes that timm gives its own."""

import runpy
import sys

import pytest
import timm
import torch
from support.weights import export
from torch import nn
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.weights.exports.checking import relative_error
from ssl_models.weights.exports.export import open_trained
from ssl_models.weights.exports.writing import write_export


class WithMap(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 8, 4, stride=4)

    def forward_features(self, images):
        return self.convolution(images).relu()

    def forward(self, images):
        return self.forward_features(images).mean((2, 3))


def users_with_map(**_):
    return WithMap()


def users_plain(**_):
    """It has only a `forward`, for images of 64 pixels."""
    return nn.Sequential(nn.Conv2d(3, 4, 16, stride=16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8))


NAMES = [timm.models.register_model(function).__name__ for function in (users_with_map, users_plain)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name"), [("barlow_twins", "users_plain"), ("distill", "users_plain"), ("clove", "users_with_map")]
)
def test_it_trains_and_its_result_loads_and_embeds(images, tmp_path, method, name):
    settings = {"image_size": 64, "batch_size": 8, "max_steps": 2, "num_workers": 0, "eval_samples": 8}
    if method == "distill":
        settings |= {"teacher": "builtin:gradients", "dense_weight": 0}
    if method == "barlow_twins":
        settings |= {"projector_widths": [8]}
    ssl_models.train(method, backbone=name, data=images, output_dir=tmp_path, **settings)
    backbone = ssl_models.load(tmp_path / "backbone")
    files, rows = ssl_models.embed(tmp_path, images, num_workers=0)
    assert_close(backbone(backbone.preprocess(images / files[0])[None])[0], rows[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_example_of_its_timm_export_loads_the_trained_weights(tmp_path, name):
    export(tmp_path, BackboneSpec(name=name))
    assert "local-dir" not in (tmp_path / "backbone" / "README.md").read_text()
    trained = open_trained(str(tmp_path), None, None)
    write_export(trained, "timm", tmp_path / "out", check=True, python=None)
    found = runpy.run_path(tmp_path / "out" / "example.py")
    assert relative_error(trained, found["rgb"], found["features"].detach().numpy()) < 1e-5
    with pytest.raises(ssl_models.UserError, match="--check-with cannot check"):
        write_export(trained, "timm", tmp_path / "out", check=True, python=sys.executable)
    with pytest.raises(ssl_models.UserError, match="Use --format timm or onnx"):
        write_export(trained, "transformers", tmp_path / "other", check=False, python=None)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_exports_to_onnx_which_says_if_it_takes_one_size(tmp_path, name):
    backbone = export(tmp_path, BackboneSpec(name=name))
    write_export(open_trained(str(tmp_path), None, None), "onnx", tmp_path / "out", check=False, python=None)
    example = tmp_path / "out" / "example.py"
    found = runpy.run_path(example)
    assert_close(torch.from_numpy(found["pooled"]), backbone(torch.from_numpy(found["inputs"])))
    assert ("64x64 pixels only" in example.read_text()) == (name == "users_plain")


def test_its_name_alone_is_no_trained_weights():
    with pytest.raises(ssl_models.UserError, match="no trained weights"):
        ssl_models.load("users_plain")
