"""The vision networks that transformers itself builds: they give its features, train, and go back into their models."""

import json
import os

import pytest
import torch
import transformers as hf
from support.files import picture
from support.processes import Forked
from support.transformers_models import TOWERS, save_transformers
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones import transformers_network
from ssl_models.backbones.adapters import adapt

VITS = ["clip", "siglip", "dinov3", "mae"]


def error(found, wanted):
    return float((found.detach() - wanted).norm() / wanted.norm())


def whole_model(location):
    return getattr(hf, hf.AutoConfig.from_pretrained(location).architectures[0]).from_pretrained(location)


@torch.no_grad()
def their_features(location, images):
    model = whole_model(location).eval()
    match model.config.model_type:
        case "clip" | "siglip":
            return model.vision_model(images, interpolate_pos_encoding=True).pooler_output
        case "detr":
            maps = model.model.backbone(images, torch.ones_like(images[:, 0]))
            return maps[-1][0].mean((2, 3))
        case "vit_mae":
            return hf.ViTMAEModel.from_pretrained(location, mask_ratio=0.0)(images, interpolate_pos_encoding=True)[0][
                :, 0
            ]
        case "dinov3_vit":
            return model(images).pooler_output
        case "deit":
            return model.deit(images, interpolate_pos_encoding=True)[0][:, 0]
    return model.base_model(images).pooler_output


def compare(location):
    """The raw image has the processor's size, since two libraries' resizing differs by more than 1e-4."""
    ours = ssl_models.load(location)
    side = ours.preprocess.preprocessing.image_size
    image = picture(0, side, side)
    inputs = hf.AutoImageProcessor.from_pretrained(location)(image, return_tensors="pt").pixel_values
    assert error(ours(ours.preprocess(image)[None]), their_features(location, inputs)) < 1e-4
    other_size = torch.randn(2, 3, 64, 64)
    assert error(ours(other_size), their_features(location, other_size)) < 1e-4


@pytest.mark.parametrize("kind", TOWERS)
def test_features_equal_transformers_from_a_raw_image(kind, tmp_path):
    compare(save_transformers(kind, tmp_path))


@pytest.mark.slow
@pytest.mark.skipif("SSL_MODELS_TEST_HUB" not in os.environ, reason="downloads models: set SSL_MODELS_TEST_HUB=1")
@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "facebook/detr-resnet-50"])
def test_published_models(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    compare(name)


@pytest.mark.parametrize("kind", VITS)
def test_a_vits_map_is_in_the_images_order_and_masked_patches_are_unseen(kind, tmp_path):
    vit = adapt(ssl_models.load(save_transformers(kind, tmp_path)))
    images = torch.randn(1, 3, 32, 48)
    changed = images.clone()
    changed[..., 8:16, 32:40] *= -5
    assert (vit.features(images).map - vit.features(changed).map).norm(dim=3).argmax() == 1 * 6 + 4
    mask = torch.arange(24).view(1, 4, 6) == 10
    token = torch.randn(24)
    assert_close(vit.features(images, mask, token).map, vit.features(changed, mask, token).map)
    assert not torch.equal(vit.features(images, mask, token).map, vit.features(images, mask, -token).map)


METHODS = {
    "pretrain_barlow_twins": "--weights {} --projector-widths 16",
    "distill": "--teacher {} --backbone test_resnet",
    "train_classifier": "--weights {}",
    "pretrain_clove": "--weights {} --projector-width 16 --local-crops 1",
    "pretrain_dinov2": "--weights {} --head-width 16 --local-crops 1",
}
QUICK = [("siglip", "pretrain_dinov2"), ("convnextv2", "train_classifier")]
RUNS = [(kind, script) for kind in TOWERS for script in list(METHODS)[: 5 if kind in VITS else 3]]


def train(script, weights, data, folder, **options):
    flags = METHODS[script].format(weights) + " --image-size 32 --max-steps 2 --batch-size 8 --num-workers 0"
    return Forked(script, [*flags.split(), "--data", data, "--output-dir", folder], **options).wait().succeeded()


@pytest.mark.parametrize(
    ("kind", "script"), [x if x in QUICK else pytest.param(*x, marks=pytest.mark.slow) for x in RUNS]
)
def test_each_takes_two_steps(kind, script, images, tmp_path):
    train(script, save_transformers(kind, tmp_path / "start"), images, tmp_path / "run")
    trained = ssl_models.load(tmp_path / "run" / "checkpoints" / "step-2")
    assert trained(torch.randn(1, 3, 32, 32)).isfinite().all()
    if script != "distill":
        after = getattr(trained, "backbone", trained).state_dict()
        before = ssl_models.load(tmp_path / "start").state_dict()
        assert any(not torch.equal(after[name], before[name]) for name in before if "weight" in name)


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize("kind", ["dinov3", "siglip"])
def test_no_unused_weight_stops_two_processes(kind, images, tmp_path):
    train("pretrain_clove", save_transformers(kind, tmp_path / "start"), images, tmp_path / "run", processes=2)


def export(weights, folder, *flags, name="transformers"):
    return Forked("export_weights", ["--weights", weights, "--format", name, "--output-dir", folder, *flags]).wait()


@pytest.mark.slow
@pytest.mark.parametrize("kind", TOWERS)
def test_an_export_replaces_the_original(kind, images, tmp_path):
    original = save_transformers(kind, tmp_path / "original")
    train("pretrain_barlow_twins", original, images, tmp_path / "run")
    trained = tmp_path / "run" / "checkpoints" / "step-2"
    assert "Checked in" in export(trained, tmp_path / "new", "--into", original).succeeded().output
    inputs = torch.randn(2, 3, 32, 32)
    assert error(ssl_models.load(trained)(inputs), their_features(tmp_path / "new", inputs)) < 1e-4
    assert error(ssl_models.load(tmp_path / "new")(inputs), their_features(tmp_path / "new", inputs)) < 1e-4

    before, after = (whole_model(tmp_path / name).state_dict() for name in ("original", "new"))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert not any(part in name for name in changed for part in ("text", "decoder", "classifier"))


@pytest.mark.slow
def test_an_export_keeps_a_tokenizer_that_cannot_be_loaded_here(tmp_path):
    original = save_transformers("siglip", tmp_path / "original")
    (original / "spiece.model").write_bytes(b"pieces")
    export(original, tmp_path / "new", "--into", original).succeeded()
    assert (tmp_path / "new" / "spiece.model").read_bytes() == b"pieces"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("clip", "transformers"), ("mae", "transformers"), ("siglip", "onnx")])
def test_a_tower_is_exported_alone(kind, name, tmp_path):
    start = save_transformers(kind, tmp_path / "start")
    assert "Checked in" in export(start, tmp_path / "new", name=name).succeeded().output
    export(start, tmp_path / "other", "--into", save_transformers("dinov3", tmp_path / "dinov3")).refused(
        "did not come"
    )


def test_without_transformers_the_message_says_what_to_install(tmp_path, monkeypatch):
    save_transformers("clip", tmp_path)
    monkeypatch.setattr(transformers_network, "find_spec", lambda _: None)
    with pytest.raises(ssl_models.UserError, match="pip install transformers"):
        ssl_models.load(tmp_path)


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    config = save_transformers("clip", tmp_path) / "config.json"
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own_code))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ssl_models.UserError, match="load the model yourself"):
        ssl_models.load(tmp_path)
    assert not (tmp_path / "ran").exists()
