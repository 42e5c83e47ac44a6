"""An export counts only if the real consumer gives our features."""

import json
import pickle
import pickletools
import re
import runpy
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.files import picture
from support.processes import Forked, run_python
from support.weights import PIXELS, export
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.dense.tasks import parse_tasks
from ssl_models.methods.multitask.exporting import export_network
from ssl_models.methods.multitask.loading import describe
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.weights.delivery import export_run
from ssl_models.weights.exports import writing
from ssl_models.weights.exports.checking import relative_error
from ssl_models.weights.exports.export import open_trained
from ssl_models.weights.exports.writing import write_export


def export_weights(weights, name, folder, *flags):
    return Forked("export_weights", ["--weights", weights, "--format", name, "--output-dir", folder, *flags]).wait()


def error(found, wanted):
    return float((torch.as_tensor(found) - wanted).norm() / wanted.norm())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm", "torchvision", "transformers", "onnx"])
def test_a_trained_run_gives_the_same_features_by_the_printed_snippet(resnet_run, tmp_path, name):
    folder = tmp_path / 'it\'s {a} "folder"'
    output = export_weights(resnet_run, name, folder).succeeded().output
    assert "Warn" not in output
    assert float(re.search(r"relative error is (\S+)\.", output)[1]) < 1e-5
    assert json.loads((folder / "export.json").read_text())["relative_error"] < 1e-5

    snippet = re.search(r"^import numpy.*?\n\n.*?\n\n", output, re.S | re.M)[0]
    run_python(f"{snippet}np.savez('out.npz', rgb=rgb, features=np.array(features.tolist()))", tmp_path)
    ours, found = ssl_models.load(resnet_run), np.load(tmp_path / "out.npz")
    assert ours.bn1.running_mean.abs().min() > 0
    inputs = (torch.from_numpy(found["rgb"]) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    assert error(found["features"], ours.forward_features(inputs.permute(2, 0, 1)[None]).detach()) < 1e-5


def written(tmp_path, name, spec):
    """What example.py leaves behind, after its folder has moved."""
    export(tmp_path / "run", spec)
    trained = open_trained(str(tmp_path / "run"), network=None, output_stride=None)
    write_export(trained, name, tmp_path / "out", check=False, python=None)
    names = runpy.run_path((tmp_path / "out").rename(tmp_path / "moved") / "example.py")
    features = names["features"]
    assert relative_error(trained, names["rgb"], features if name == "onnx" else features.detach().numpy()) < 1e-5
    return trained, names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backbone", "stride"),
    [
        ("torchvision", "resnet18", 16),
        ("torchvision", "resnet34", 8),
        ("torchvision", "resnet50", 8),
        ("torchvision", "resnext50_32x4d", 32),
        pytest.param("torchvision", "resnext152_32x8d", 16, marks=pytest.mark.slow),
        pytest.param("torchvision", "wide_resnet50_2", 32, marks=pytest.mark.slow),
        ("transformers", "resnet50", 32),
        pytest.param("transformers", "resnet50x2", 32, marks=pytest.mark.slow),
        ("transformers", "resnet10_narrow", 8),
        ("transformers", "test_convnext", None),
    ],
)
def test_other_forms(tmp_path, name, backbone, stride):
    _, names = written(tmp_path, name, BackboneSpec(name=backbone, output_stride=stride))
    if name == "transformers":
        assert type(names["model"]).__name__ == ("ResNetModel" if stride == 32 else "TimmWrapperModel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        (BackboneSpec(name="test_resnet", small_stem=True), (3, 3, 32, 200)),
        (BackboneSpec(name="test_vit", image_size=64), (3, 3, 64, 64)),
    ],
    ids=["any size", "one size"],
)
def test_onnx_takes_other_batches_and_names_no_path(tmp_path, spec, shape):
    trained, names = written(tmp_path, "onnx", spec)
    images = torch.randn(shape)
    assert error(names["session"].run(None, {"images": images.numpy()})[0], trained.backbone(images).detach()) < 1e-5
    assert b"site-packages" not in (tmp_path / "moved" / "model.onnx").read_bytes()


@pytest.mark.parametrize("crop", ["whole", "centre"])
def test_transformers_processor_crops_as_we_do(tmp_path, crop):
    from transformers import AutoImageProcessor

    export(tmp_path, BackboneSpec(name="resnet18"))
    trained = open_trained(str(tmp_path), network=None, output_stride=None)
    pixels = replace(trained.metadata.preprocessing, crop_share=0.8)
    trained = replace(trained, metadata=replace(trained.metadata, preprocessing=pixels))
    write_export(trained, "transformers", tmp_path / "out", check=False, python=None, crop=crop)
    image = picture(0, 140, 100)
    theirs = AutoImageProcessor.from_pretrained(tmp_path / "out")(image, return_tensors="pt")["pixel_values"][0]
    ours = replace(ssl_models.load(tmp_path).preprocess, preprocessing=pixels)(image, crop)
    assert (theirs - ours).abs().mean() < 0.01


def test_segmentation_models_pytorch_takes_both_folders(resnet_run, tmp_path):
    import segmentation_models_pytorch as smp

    export_weights(resnet_run, "torchvision", tmp_path, "--no-check").succeeded()
    by_name = smp.Unet("resnet18", encoder_weights=None)
    by_name.encoder.load_state_dict(load_file(tmp_path / "model.safetensors"))
    through_timm = smp.Unet(f"tu-local-dir:{resnet_run / 'backbone'}", encoder_weights=True)
    images = torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        for model in (by_name, through_timm):
            assert error(model.eval().encoder(images)[-1], ssl_models.load(resnet_run).forward_features(images)) < 1e-5


def test_a_checkpoints_teacher(resnet_run, tmp_path):
    export_weights(
        resnet_run / "checkpoints/step-4", "timm", tmp_path, "--network", "teacher", "--no-check"
    ).succeeded()
    whole, found = load_file(resnet_run / "model.safetensors"), ssl_models.load(tmp_path).conv1.weight
    assert torch.equal(found, whole["teacher_backbone.conv1.weight"])
    assert not torch.equal(found, whole["backbone.conv1.weight"])
    export_weights(resnet_run / "backbone", "timm", tmp_path / "b", "--network", "teacher").refused("no teacher")


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_the_stock_stride_keeps_some_rows_and_columns_of_a_dilated_map(tmp_path, backbone):
    dilated, images = export(tmp_path, BackboneSpec(name=backbone, output_stride=8)), torch.randn(1, 3, 64, 64)
    stock = open_trained(str(tmp_path), network=None, output_stride=32).backbone
    with torch.no_grad():
        assert error(stock.forward_features(images), dilated.forward_features(images)[..., ::4, ::4]) < 1e-5


@pytest.mark.parametrize(
    ("name", "spec", "reason"),
    [
        ("timm", BackboneSpec(name="test_resnet", small_stem=True), "no arguments for its stem.*--format onnx"),
        ("transformers", BackboneSpec(name="resnet18", small_stem=True), "no arguments for its stem"),
        ("torchvision", BackboneSpec(name="resnet18", small_stem=True), "3x3 stem"),
        ("torchvision", BackboneSpec(name="resnet18d"), "one 7x7 stem"),
        ("torchvision", BackboneSpec(name="test_convnext"), "standard ResNets.*--format timm"),
        ("detectron2", BackboneSpec(name="resnet18d", output_stride=16), "deep stem"),
        ("detectron2", BackboneSpec(name="resnet18", output_stride=16), "--output-stride 32"),
        ("mmdetection", BackboneSpec(name="resnet18", output_stride=8), "--output-stride 32"),
    ],
)
def test_what_a_consumer_cannot_express_is_refused(tmp_path, name, spec, reason):
    export(tmp_path, spec)
    with pytest.raises(ssl_models.UserError, match=reason):
        write_export(open_trained(str(tmp_path), None, None), name, tmp_path / "out", check=False, python=None)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_export_that_gives_other_features_is_not_written(resnet_run, tmp_path, monkeypatch):
    def with_swapped_colours(trained):
        right = writing.to_torchvision(trained)
        return replace(right, code=right.code.replace("from_numpy(rgb)", "from_numpy(rgb).flip(2)"))

    monkeypatch.setitem(writing.FORMATS, "torchvision", with_swapped_colours)
    with pytest.raises(ssl_models.UserError, match="other features than ours"):
        write_export(
            open_trained(str(resnet_run), None, None), "torchvision", tmp_path / "out", check=True, python=None
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(bool(find_spec("detectron2")), reason="tests/detection_check.py covers an installed Detectron2")
def test_detectron2s_files_as_its_real_check_found_them_right(resnet_run, tmp_path):
    assert (
        "Not checked, as detectron2 is not installed"
        in export_weights(resnet_run, "detectron2", tmp_path).succeeded().output
    )
    content = (tmp_path / "model.pkl").read_bytes()
    assert not any(
        "core" in str(argument) for opcode, argument, _ in pickletools.genops(content) if "UNICODE" in opcode.name
    )

    class OnlyArrays(pickle.Unpickler):
        def find_class(self, module, name):
            return {("numpy", "ndarray"): np.ndarray, ("builtins", "bytearray"): bytearray}[module, name]

    with (tmp_path / "model.pkl").open("rb") as file:
        stored = OnlyArrays(file).load()
    assert (stored["matching_heuristics"], "__author__" in stored, len(stored["model"])) == (True, True, 100)
    ours = ssl_models.load(resnet_run)
    assert_close(
        torch.from_numpy(stored["model"]["res3.0.shortcut.norm.running_var"]), ours.layer2[0].downsample[1].running_var
    )
    config = yaml.safe_load((tmp_path / "detectron2.yaml").read_text())
    assert config["MODEL"]["RESNETS"].items() >= {"STRIDE_IN_1X1": False, "DEPTH": 18, "RES2_OUT_CHANNELS": 64}.items()
    assert (config["INPUT"]["FORMAT"], config["MODEL"]["PIXEL_STD"]) == ("RGB", [58.395, 57.12, 57.375])
    export_weights(resnet_run, "detectron2", tmp_path / "b", "--check-with", sys.executable).refused(
        "does not have detectron2"
    )


def test_mmdetections_files_as_its_real_check_found_them_right(resnet_run, tmp_path):
    export_weights(resnet_run, "mmdetection", tmp_path, "--no-check").succeeded()
    assert_close(
        torch.load(tmp_path / "model.pth", weights_only=True)["state_dict"], ssl_models.load(resnet_run).state_dict()
    )
    model = runpy.run_path(tmp_path / "mmdetection.py")["model"]
    assert (model["backbone"]["style"], model["neck"]["in_channels"]) == ("pytorch", [64, 128, 256, 512])
    assert model["data_preprocessor"].items() >= {"mean": [123.675, 116.28, 103.53], "bgr_to_rgb": True}.items()


def test_only_the_same_export_may_overwrite_a_folder(resnet_run, tmp_path):
    folder = shutil.copytree(resnet_run / "backbone", tmp_path / "backbone")
    export_weights(folder, "torchvision", folder, "--no-check").refused("already holds")
    for _ in range(2):
        export_weights(folder, "torchvision", tmp_path / "out", "--no-check").succeeded()
    export_weights(resnet_run, "torchvision", tmp_path / "out", "--network", "teacher").refused("another export")


def write_dense_network(folder, tile_size):
    backbone = BackboneSpec(name="test_resnet")
    spec = NetworkSpec(tasks=parse_tasks(["depth"]), image_size=(64, 64), canvas_size=64, decoder_width=8)
    metadata = replace(describe("multi_decoder", backbone, spec, PIXELS), settings={"tile_size": tile_size})
    export_run(folder, MultiTaskNetwork(backbone, spec).state_dict(), metadata)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile_size", "advice", "wrong"),
    [(None, "exceeds 64 pixels", "tiles"), (64, "full resolution", "shrink")],
    ids=["whole images", "tiles"],
)
def test_a_whole_network_is_stored_with_the_scale_that_it_was_trained_at(tmp_path, tile_size, advice, wrong):
    write_dense_network(tmp_path / "run", tile_size)
    export_network(str(tmp_path / "run"), tmp_path / "out", None, check=False, python=None)
    notes = " ".join(json.loads((tmp_path / "out" / "export.json").read_text())["notes"])
    for text in (notes, (tmp_path / "out" / "example.py").read_text()):
        assert advice in text
        assert wrong not in text.lower()


@pytest.mark.parametrize(("tile_size", "shape"), [(None, (3, 32, 64)), (64, (3, 100, 200))])
def test_preprocess_shrinks_a_scene_only_if_training_did(tmp_path, tile_size, shape):
    write_dense_network(tmp_path, tile_size)
    assert ssl_models.load(tmp_path).preprocess(picture(0, 200, 100)).shape == shape


def test_the_export_of_a_backbone_tells_of_its_tiles(tmp_path):
    write_dense_network(tmp_path, tile_size=64)
    write_export(open_trained(str(tmp_path), None, None), "timm", tmp_path / "out", check=False, python=None)
    for name in ("README.md", "example.py", "export.json"):
        assert "tiles of 64x64" in (tmp_path / "out" / name).read_text()
