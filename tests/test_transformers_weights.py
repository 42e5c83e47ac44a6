"""Weights that transformers saved give its features."""

import json
import os

import pytest
import torch
import transformers as hf
from support.files import picture
from support.processes import Forked

import ssl_models
from ssl_models.evaluation.config import NetworkConfig
from ssl_models.evaluation.embedder import open_network

VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
DINO = {**VIT, "image_size": 96}
CROP = {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}
SMALL = {
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**VIT, intermediate_size=48, image_size=64)),
        hf.ViTImageProcessor(size={"height": 64, "width": 64}),
    ),
    "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**DINO)), hf.BitImageProcessor(**CROP)),
    "gated": lambda: (hf.Dinov2Model(hf.Dinov2Config(**DINO, use_swiglu_ffn=True)), hf.BitImageProcessor(**CROP)),
    "registers": lambda: (
        hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**DINO, num_register_tokens=2)),
        hf.BitImageProcessor(**CROP),
    ),
    "swin": lambda: (
        hf.SwinForImageClassification(hf.SwinConfig(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 2, 2, 4])),
        hf.ViTImageProcessor(),
    ),
    "resnet": lambda: (
        hf.ResNetModel(hf.ResNetConfig(depths=[1, 1, 2, 1], hidden_sizes=[32, 32, 64, 64])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875),
    ),
    "convnext": lambda: (
        hf.ConvNextModel(hf.ConvNextConfig(depths=[1, 1, 2, 1], hidden_sizes=[8, 8, 16, 16])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875),
    ),
}
PUBLISHED = ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
PUBLISHED += ["microsoft/swin-tiny-patch4-window7-224"]


def saved(kind, folder):
    torch.manual_seed(0)
    model, processor = SMALL[kind]()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return folder


def error(found, wanted):
    return float((found.detach() - wanted).norm() / wanted.norm())


@torch.no_grad()
def their_features(model, images):
    if "vit" in model.config.model_type or "dinov2" in model.config.model_type:
        return model(images, **{"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {})[0][:, 0]
    return model(images).pooler_output.flatten(1)


def compare(location):
    image, theirs, ours = picture(0, 128, 64), hf.AutoModel.from_pretrained(location), ssl_models.load(location)
    inputs = hf.AutoImageProcessor.from_pretrained(location)(image, return_tensors="pt").pixel_values
    assert error(ours.preprocess(image)[None], inputs) < 0.03
    assert error(ours(inputs), their_features(theirs, inputs)) < 1e-4
    side = 224 if theirs.config.model_type == "swin" else 112
    images, network = torch.randn(2, 3, side, side), open_network(NetworkConfig(weights=str(location), image_size=side))
    assert error(network.backbone.eval()(images), their_features(theirs, images)) < 1e-4


@pytest.mark.parametrize("kind", SMALL)
def test_small_networks(kind, tmp_path):
    compare(saved(kind, tmp_path))


@pytest.mark.skipif("SSL_MODELS_TEST_HUB" not in os.environ, reason="downloads models: set SSL_MODELS_TEST_HUB=1")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_networks(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    compare(name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"model_type": "clip"}, "transformers' clip"), ({"hidden_act": "silu"}, "hidden_act is silu")],
)
def test_another_network_is_refused_by_name(tmp_path, change, cause):
    config = saved("dinov2", tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ssl_models.UserError, match=cause):
        ssl_models.load(tmp_path)


def test_a_run_starts_from_them_and_its_result_loads(images, tmp_path):
    flags = f"--weights {saved('vit', tmp_path / 'vit')} --data {images} --output-dir {tmp_path}/run --image-size 64"
    flags += " --projector-widths 8 --batch-size 4 --max-steps 1 --eval-samples 4 --backbone-learning-rate 0"
    Forked("pretrain_vicreg", flags.split()).wait().succeeded()
    inputs = torch.randn(2, 3, 64, 64)
    assert torch.equal(*(ssl_models.load(tmp_path / name)(inputs) for name in ("vit", "run")))


@pytest.mark.parametrize("kind", ["swin", "dinov2"])
def test_they_are_multitask_encoders(kind, dense, tmp_path):
    flags = f"--weights {saved(kind, tmp_path / kind)} --data {dense} --output-dir {tmp_path}/run --image-size 32"
    flags += " --tasks depth:scale=0.001 --decoder-width 8 --batch-size 4 --max-steps 1 --eval-samples 4"
    assert "tensors matched" in Forked("train_multitask", flags.split()).wait().succeeded().output
