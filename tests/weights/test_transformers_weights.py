"""Weights that transformers saved give its features."""

import json
import os

import pytest
import timm
import torch
import transformers as hf
from support.files import picture
from support.processes import Forked
from support.transformers_models import SMALL, save_transformers

import ssl_models
from ssl_models.data.views.own_loop import Preprocess
from ssl_models.evaluation.backbone import open_backbone_with_preprocessing
from ssl_models.evaluation.network_config import NetworkConfig
from ssl_models.weights.exports.export import open_trained
from ssl_models.weights.exports.writing import write_export
from ssl_models.weights.image_processors import read_preprocessing

PUBLISHED = ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
PUBLISHED += ["microsoft/swin-tiny-patch4-window7-224"]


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
    images, network = (
        torch.randn(2, 3, side, side),
        open_backbone_with_preprocessing(NetworkConfig(weights=str(location), image_size=side)),
    )
    assert error(network.backbone.eval()(images), their_features(theirs, images)) < 1e-4


@pytest.mark.parametrize("kind", SMALL)
def test_small_networks(kind, tmp_path):
    compare(save_transformers(kind, tmp_path))


@pytest.mark.slow
@pytest.mark.skipif("SSL_MODELS_TEST_HUB" not in os.environ, reason="downloads models: set SSL_MODELS_TEST_HUB=1")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_networks(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    compare(name)


def test_a_form_that_timm_lacks_is_built_by_transformers(tmp_path):
    config = save_transformers("dinov2", tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "silu"}))
    compare(tmp_path)


def test_a_run_starts_from_them_and_its_result_loads(images, tmp_path):
    flags = f"--weights {save_transformers('vit', tmp_path / 'vit')} --data {images} --output-dir {tmp_path}/run"
    flags += " --image-size 64 --projector-widths 8 --batch-size 4 --max-steps 1 --eval-samples 4"
    flags += " --backbone-learning-rate 0"
    Forked("pretrain_vicreg", flags.split()).wait().succeeded()
    inputs = torch.randn(2, 3, 64, 64)
    assert torch.equal(*(ssl_models.load(tmp_path / name)(inputs) for name in ("vit", "run")))


@pytest.mark.parametrize("kind", ["swin", "dinov2"])
def test_they_are_multitask_encoders(kind, dense, tmp_path):
    flags = f"--weights {save_transformers(kind, tmp_path / kind)} --data {dense} --output-dir {tmp_path}/run"
    flags += (
        " --image-size 32 --tasks depth:scale=0.001 --decoder-width 8 --batch-size 4 --max-steps 1 --eval-samples 4"
    )
    assert "tensors matched" in Forked("train_multitask", flags.split()).wait().succeeded().output


@pytest.mark.parametrize("kind", ["vit", "dinov2", "gated", "registers"])
def test_a_vit_goes_back_to_its_own_class_and_to_timm(kind, tmp_path):
    original, inputs = (
        save_transformers(kind, tmp_path / "original"),
        torch.randn(2, 3, 64 if kind == "vit" else 56, 64 if kind == "vit" else 56),
    )
    trained, theirs = open_trained(str(original), None, None), hf.AutoModel.from_pretrained(original)
    for name in ("transformers", "timm"):
        write_export(trained, name, tmp_path / name, check=False, python=None)
    again, report = hf.AutoModel.from_pretrained(tmp_path / "transformers", output_loading_info=True)
    assert type(again) is type(theirs)
    assert {name.partition(".")[0] for name in [*report["missing_keys"], *report["unexpected_keys"]]} <= {"pooler"}
    wanted = their_features(theirs, inputs)
    assert error(their_features(again, inputs), wanted) < 1e-4
    assert error(ssl_models.load(tmp_path / "transformers")(inputs), wanted) < 1e-4
    assert error(timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()(inputs), wanted) < 1e-4


def test_load_also_takes_a_folder_that_timm_saved(tmp_path):
    theirs, inputs = timm.create_model("test_resnet").eval(), torch.randn(2, 3, 64, 64)
    timm.models._hub.save_for_hf(theirs, tmp_path, safe_serialization=True)
    assert torch.equal(ssl_models.load(tmp_path)(inputs), theirs.forward_head(theirs.forward_features(inputs), True))


def test_several_weights_are_compared_as_each_would_be_scored(images, twins_run, tmp_path):
    dino, data = save_transformers("dinov2", tmp_path / "dino"), f"--data {images} --holdout-share 0.4 --num-workers 0"
    flags = f"--weights {twins_run} {dino} {data} --json {tmp_path}/scores.json"
    assert "images/s" in Forked("evaluate_backbone", flags.split()).wait().succeeded().output
    rows = json.loads((tmp_path / "scores.json").read_text())["networks"]
    alone = ssl_models.evaluate(dino, images, holdout_share=0.4, num_workers=0)
    assert (
        rows[1].items() >= {name: x for name, x in alone.items() if name not in ("format_version", "protocol")}.items()
    )
    assert [row["parameters"] for row in rows] == [
        sum(x.numel() for x in ssl_models.load(path).parameters()) for path in (twins_run, dino)
    ]
    assert min(row["images_per_second"] for row in rows) > 0
    with pytest.raises(ssl_models.UserError, match="resnet81"):
        ssl_models.evaluate([dino, "resnet81"], tmp_path / "no data is read")


@pytest.mark.parametrize("kind", ["vit", "gated", "swin"])
def test_shards_with_the_names_of_transformers_own_modules(kind, tmp_path):
    whole = save_transformers(kind, tmp_path / "whole")
    hf.AutoModel.from_pretrained(whole).save_pretrained(tmp_path, max_shard_size="20KB", save_original_format=False)
    hf.AutoImageProcessor.from_pretrained(whole).save_pretrained(tmp_path)
    torch.testing.assert_close(ssl_models.load(tmp_path).state_dict(), ssl_models.load(whole).state_dict())
    min(tmp_path.glob("model-*.safetensors")).unlink()
    with pytest.raises(ssl_models.UserError, match="shard model-00001"):
        ssl_models.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": 56, "do_rescale": False, "image_mean": [127.5] * 3, "image_std": [127.5] * 3}),
        ("ViT", {"size": [56, 56], "rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0}),
        ("ViT", {"size": 56, "do_normalize": False, "do_rescale": False}),
        ("ViT", {"size": 56, "do_normalize": False, "image_mean": None}),
        ("ViT", {"size": 64, "do_center_crop": True, "crop_size": 56}),
        ("Bit", {"size": 56, "crop_size": 56}),
        ("Bit", {"size": {"height": 64, "width": 64}, "crop_size": [56, 56]}),
        ("CLIP", {"size": 56, "crop_size": 56}),
        ("DeiT", {"size": 64, "crop_size": 56}),
        ("Beit", {"size": 56}),
        ("ConvNext", {"size": 56}),
        ("ConvNext", {"size": 384}),
    ],
    ids=str,
)
def test_images_are_prepared_as_the_image_processor_prepares_them(tmp_path, family, settings):
    stored = {"image_processor_type": f"{family}ImageProcessor", **settings}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored))
    image = picture(0, 128, 64)
    theirs = hf.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt").pixel_values[0]
    ours = Preprocess(read_preprocessing(tmp_path, {"model_type": "vit"}))(image)
    assert error(ours, theirs.float()) < 0.03


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "has no preprocessor_config.json"),
        ({"size": {"height": 64, "width": 32}}, "64x32"),
        ({"size": 32, "do_center_crop": True, "crop_size": 40}, "pads"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"image_processor_type": "UnknownImageProcessor"}, "not whole"),
    ],
    ids=str,
)
def test_preprocessing_that_is_unknown_or_cannot_be_followed_is_refused(tmp_path, settings, cause):
    if settings:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(ssl_models.UserError, match=cause):
        read_preprocessing(tmp_path, {"model_type": "vit"})
