import subprocess
import sys
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from support.weights import PIXELS, export, used
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.settings.fields import build
from ssl_models.methods.clove import Clove, set_up_clove
from ssl_models.methods.clove.config import CloveConfig
from ssl_models.weights.delivery import export_run


def start(**settings):
    setup = set_up_clove(build(CloveConfig, {"image_size": 64, "projector_width": 8, **settings}))
    model = Clove(setup.backbone, setup.width, setup.config.model)
    setup.load_weights(model, heads=["projector", "predictor"])
    model.reset_teacher()
    return model, setup.metadata, setup.config


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        BackboneSpec(name="resnet18", output_stride=32),
        BackboneSpec(name="resnet18d", output_stride=8),
        BackboneSpec(name="resnet10_narrow", output_stride=8),
        BackboneSpec(name="convnext_atto", output_stride=16),
        BackboneSpec(name="resnet18", small_stem=True, output_stride=8),
    ],
    ids=str,
)
def test_an_export_gives_the_trained_features(tmp_path, spec):
    backbone, images = export(tmp_path, spec), torch.randn(2, 3, 64, 64)
    loaded = [ssl_models.load(path) for path in (tmp_path, str(tmp_path / "backbone"), tmp_path / "model.safetensors")]
    if spec.opens_in_timm:
        loaded.append(timm.create_model(f"local-dir:{tmp_path / 'backbone'}", pretrained=True).eval())
    else:
        assert "only `ssl_models.load`" in (tmp_path / "backbone" / "README.md").read_text()
        with pytest.raises(RuntimeError, match="Unknown model"):
            timm.create_model(f"local-dir:{tmp_path / 'backbone'}", pretrained=True)
    for model in loaded:
        assert_close(model(images), backbone(images), rtol=1e-4, atol=1e-4)
        assert_close(model.forward_features(images), backbone.forward_features(images), rtol=1e-3, atol=1e-3)
        data = timm.data.resolve_model_data_config(model)
        assert (tuple(data["mean"]), tuple(data["input_size"])) == (PIXELS.mean, (3, 64, 64))


@pytest.mark.slow
def test_loading_imports_neither_accelerate_nor_datasets(tmp_path):
    export(tmp_path, BackboneSpec(name="test_resnet"))
    program = (
        "import sys, ssl_models; ssl_models.load(sys.argv[1]); print({'accelerate', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "set()\n"


def test_files_that_cannot_be_loaded(tmp_path):
    save_file({"x": torch.zeros(1)}, tmp_path / "foreign.safetensors")
    save_file({}, tmp_path / "future.safetensors", {"ssl_models": "{}", "format_version": "99"})
    torch.save({}, tmp_path / "pickle.pth")
    (tmp_path / "run" / "checkpoints" / "step-5").mkdir(parents=True)
    for name, message in {
        "absent": "does not exist",
        "foreign.safetensors": "does not say which network",
        "future.safetensors": "Upgrade",
        "pickle.pth": "never opened",
        "run": "not finished.*step-5",
    }.items():
        with pytest.raises(ssl_models.UserError, match=message):
            ssl_models.load(tmp_path / name)


def test_starting_from_a_run_takes_its_form_and_fills_the_teacher(tmp_path):
    spec = BackboneSpec(name="test_resnet", small_stem=True, output_stride=8)
    first, metadata, _ = start(backbone=spec.name, small_stem=True)
    for parameter in first.parameters():
        parameter.data += torch.randn_like(parameter)
    export_run(tmp_path, first.state_dict(), replace(metadata, preprocessing=PIXELS))
    model, metadata, _ = start(weights=str(tmp_path))
    assert (metadata.backbone, metadata.preprocessing) == (spec, PIXELS.with_crop("whole"))
    for name in ("backbone", "projector", "predictor", "teacher_backbone", "teacher_projector"):
        assert_close(getattr(model, name).state_dict(), getattr(first, name.removeprefix("teacher_")).state_dict())


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.encoder."])
def test_wrapper_prefixes_classifiers_and_teachers_do_not_matter(tmp_path, prefix):
    student, teacher = (used(BackboneSpec(name="test_resnet")) for _ in range(2))
    tensors = student.state_dict(prefix=prefix) | teacher.state_dict(prefix="module.encoder_k.")
    save_file(
        {f"{prefix}fc.weight": torch.ones(9999, 96)} | {n: x.contiguous() for n, x in tensors.items()}, tmp_path / "w"
    )
    model, _, _ = start(weights=str(tmp_path / "w"), backbone="test_resnet", mean=(0.5,), std=(0.5,))
    assert_close(list(model.backbone.parameters()), list(student.parameters()))


@pytest.mark.parametrize("other", ["resnet34", "test_convnext"])
def test_weights_of_another_network_are_an_error(tmp_path, other):
    save_file(create_backbone(BackboneSpec(name=other)).state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(ssl_models.UserError, match="does not fit --backbone resnet18"):
        start(weights=str(tmp_path / "w.safetensors"))
