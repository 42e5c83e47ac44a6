"""Files laid out as the papers' programs write them, built from torchvision's and torch's own modules."""

import argparse
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from support.processes import Forked
from torch import nn
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.weights.importing import find_resnet
from ssl_models.weights.pickles import read_pickled


def import_checkpoint(file, folder, *flags):
    return Forked("import_checkpoint", [file, "--output-dir", folder, *flags]).wait()


def varied(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.copy_(
                0.5 + torch.rand_like(tensor) if name.endswith(("var", "weight")) else 0.1 * torch.randn_like(tensor)
            )
    return module.eval()


def resnet(depth=18):
    network = getattr(torchvision.models, f"resnet{depth}")()
    network.fc = nn.Identity()
    return network


def projector(*first):
    return nn.Sequential(*first, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 12, bias=False))


def save(file, parts, arch="resnet50", **options):
    model = varied(nn.ModuleDict(parts))
    extras = {
        "opt": argparse.Namespace(output_dir=Path("x"), arch=arch),
        "optimizer": {"lr": np.float64(0.1), "steps": np.ones(2)},
    }
    torch.save({"epoch": 3, "model": model.state_dict(prefix="module."), **extras}, file, **options)
    return model


def clove_parts(width=512):
    def head():
        layers = {"linear1": nn.Conv2d(width, 24, 1, bias=False), "bn1": nn.BatchNorm2d(24), "relu": nn.ReLU()}
        return nn.Sequential(
            OrderedDict(**layers, linear2=nn.Conv2d(24, 16, 1, bias=False), bn2=nn.BatchNorm2d(16, affine=False))
        )

    networks = {"encoder": resnet(), "encoder_k": resnet(), "projector": head(), "projector_k": head()}
    return networks | {"self_attn": nn.MultiheadAttention(16, 8, batch_first=True)}


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
def test_clove(tmp_path, zipped):
    theirs = save(tmp_path / "x", clove_parts(), _use_new_zipfile_serialization=zipped)
    assert (
        "CLoVE authors' program, with resnet18"
        in import_checkpoint(tmp_path / "x", tmp_path / "run").succeeded().output
    )
    images, backbone = torch.randn(2, 3, 64, 64), ssl_models.load(tmp_path / "run" / "backbone")
    assert_close(backbone(images), theirs.encoder(images))

    ours = ssl_models.Clove(backbone, 512, ssl_models.CloveModelConfig(projector_width=24, embedding_size=16)).eval()
    ours.load_state_dict(load_file(tmp_path / "run" / "model.safetensors"))
    student, teacher = (
        theirs[f"projector{k}"](nn.Sequential(*list(theirs[f"encoder{k}"].children())[:-2])(images)).flatten(2).mT
        for k in ("", "_k")
    )
    wanted = theirs.self_attn(student, student, student)[0], teacher
    for found, cells in zip((ours.student_map(images), ours.teacher_map(images)), wanted, strict=True):
        assert_close(found.flatten(2).mT, nn.functional.normalize(cells, dim=2), rtol=1e-4, atol=1e-4)


def test_a_dilated_stage_must_be_named(tmp_path):
    save(tmp_path / "x", clove_parts())
    import_checkpoint(tmp_path / "x", tmp_path / "run", "--output-stride", 16).succeeded()
    assert ssl_models.load(tmp_path / "run").forward_features(torch.zeros(1, 3, 64, 64)).shape[2:] == (4, 4)
    import_checkpoint(tmp_path / "x", tmp_path / "run").refused("already holds")


@pytest.mark.slow
def test_barlow_twins_and_its_bare_backbone(tmp_path):
    parts = {
        "backbone": resnet(50),
        "projector": projector(nn.Linear(2048, 16, bias=False)),
        "bn": nn.BatchNorm1d(12, affine=False),
    }
    theirs, images = save(tmp_path / "whole", parts), torch.randn(2, 3, 64, 64)
    torch.save(theirs.backbone.state_dict(), tmp_path / "bare")
    for name, kind in {"whole": "original Barlow Twins", "bare": "bare ResNet"}.items():
        assert kind in import_checkpoint(tmp_path / name, tmp_path / f"{name}-run").succeeded().output
        assert_close(ssl_models.load(tmp_path / f"{name}-run")(images), theirs.backbone(images))
    assert_close(load_file(tmp_path / "whole-run" / "model.safetensors"), theirs.state_dict())


@pytest.mark.slow
def test_the_face_program_and_vggface2(tmp_path):
    """The two files hold the same backbone, and each is fed as its own program feeds it."""
    backbone = torchvision.models.resnet50(num_classes=8631)
    parts = {"backbone": backbone, "projector": projector(nn.Flatten(), nn.Linear(8192, 16, bias=False))}
    theirs = save(tmp_path / "faces", parts | {"bn": nn.BatchNorm1d(12, affine=False)})
    arrays = {name: x.numpy() for name, x in backbone.state_dict().items() if x.is_floating_point()}
    (tmp_path / "vgg").write_bytes(pickle.dumps(arrays, protocol=3))
    form = create_backbone(BackboneSpec(name="vggface2_resnet50")).eval()
    form.load_state_dict(backbone.state_dict(), strict=False)

    for name, kind, size in [("faces", "masked-face", 244), ("vgg", "VGGFace2", 224)]:
        assert kind in import_checkpoint(tmp_path / name, tmp_path / f"{name}-run").succeeded().output
        ours, rgb = ssl_models.load(tmp_path / f"{name}-run"), torch.randint(256, (size, size, 3), dtype=torch.uint8)
        if name == "faces":
            fed = (rgb / 255 - torch.tensor([0.5360, 0.4703, 0.4324])) / torch.tensor([0.2720, 0.2469, 0.2537])
        else:
            fed = rgb.flip(2) - torch.tensor([91.4953, 103.8827, 131.0912])
        image = torchvision.transforms.functional.to_pil_image(rgb.numpy())
        found, wanted = ours(ours.preprocess(image)[None]), form(fed.permute(2, 0, 1)[None])
        assert (found - wanted).norm() < 1e-5 * wanted.norm()
    assert torch.equal(
        load_file(tmp_path / "faces-run" / "model.safetensors")["projector.3.weight"], theirs.projector[4].weight
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet34", "resnet101", "resnet152d", "resnet50x2", "resnext101_32x8d", "resnext152_32x8d"]
)
def test_the_form_follows_from_the_shapes(name):
    with torch.device("meta"):
        tensors = create_backbone(BackboneSpec(name=name)).state_dict()
    assert find_resnet(tensors).name == name


class Trap:
    def __init__(self, call, *arguments):
        self.reduced = call, arguments

    def __reduce__(self):
        return self.reduced


def test_the_format_before_torch_1_6_gives_every_kind_of_tensor(tmp_path):
    shared = torch.arange(24.0).view(4, 6)
    tensors = {"whole": shared, "part": shared.T[1:, ::2], "count": torch.tensor(7), "none": torch.zeros(0, 2)}
    tensors |= {"half": shared.half(), "mask": shared > 3, "parameter": nn.Parameter(shared + 1)}
    content = {"model": tensors, "opt": argparse.Namespace(arch="resnet50"), "best": np.float64(1), "seen": {1}}
    torch.save(content, tmp_path / "x", _use_new_zipfile_serialization=False)
    found = read_pickled(tmp_path / "x")
    torch.testing.assert_close(found.tensors, tensors, rtol=0, atol=0)
    assert found.arguments == {"arch": "resnet50"}
    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes()[:-1])
    with pytest.raises(ssl_models.UserError, match="not a whole"):
        read_pickled(tmp_path / "x")


def test_an_early_checkpoint_that_is_cut_within_a_count_is_refused(tmp_path):
    torch.save({"none": torch.zeros(0)}, tmp_path / "x", _use_new_zipfile_serialization=False)
    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes()[:-1])
    with pytest.raises(ssl_models.UserError, match="not a whole"):
        read_pickled(tmp_path / "x")


@pytest.mark.parametrize("kind", ["zip", "before torch 1.6", "plain pickle"])
@pytest.mark.parametrize("call", [os.mkdir, eval, np.save], ids=lambda call: call.__name__)
def test_a_pickle_that_calls_anything_else_is_refused_and_nothing_runs(tmp_path, kind, call):
    mark = str(tmp_path / "ran.npy")
    arguments = {os.mkdir: (mark,), eval: (f"open({mark!r}, 'w')",), np.save: (mark, 1)}[call]
    content = {"opt": argparse.Namespace(hidden=Trap(call, *arguments))}
    if kind == "plain pickle":
        (tmp_path / "x").write_bytes(pickle.dumps(Trap(call, *arguments)))
    else:
        torch.save(content, tmp_path / "x", _use_new_zipfile_serialization=kind == "zip")
    import_checkpoint(tmp_path / "x", tmp_path / "run").refused(call.__name__, "nothing in it was run")
    assert os.listdir(tmp_path) == ["x"]


@pytest.mark.slow
def test_files_that_are_not_whole_or_not_known(tmp_path):
    whole = nn.ModuleDict(clove_parts()).state_dict()
    contents = {
        "teacher_backbone.conv1.weight is missing": {
            name: x for name, x in whole.items() if name != "encoder_k.conv1.weight"
        },
        "no whole ResNet": {name: x for name, x in whole.items() if "layer4.1" not in name},
        "such as teacher_backbone.layer1.0.se.fc.weight": whole | {"encoder_k.layer1.0.se.fc.weight": torch.ones(1)},
        "such as projector.linear1.bias": whole | {"projector.linear1.bias": torch.ones(24)},
        "its backbone is no whole": whole | {"encoder.layer1.0.se.fc.weight": torch.ones(1)},
        "not finite": whole | {"encoder.bn1.bias": torch.full((64,), torch.nan)},
        "Its keys begin with weight, bias": nn.Linear(1, 1).state_dict(),
        "no named tensors": [1, 2],
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "x")
        import_checkpoint(tmp_path / "x", tmp_path / "run").refused(message)
    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes()[:200])
    import_checkpoint(tmp_path / "x", tmp_path / "run").refused("not a whole PyTorch checkpoint")
    save_file({"a": torch.ones(1)}, tmp_path / "x")
    import_checkpoint(tmp_path / "x", tmp_path / "run").refused("needs no import")
    import_checkpoint(tmp_path / "absent", tmp_path / "run").refused("No such file")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "flags"), [("resnet50_16s", []), (None, ["--output-stride", 16])])
def test_cloves_resnet50_16s_dilates_every_block_of_its_last_stage(tmp_path, arch, flags):
    encoder = resnet(50)
    for block in encoder.layer4:
        block.conv2.stride, block.conv2.dilation, block.conv2.padding = (1, 1), (2, 2), (2, 2)
    encoder.layer4[0].downsample[0].stride = (1, 1)
    theirs = save(tmp_path / "x", clove_parts(2048) | {"encoder": encoder, "encoder_k": encoder}, arch)
    import_checkpoint(tmp_path / "x", tmp_path / "run", *flags).succeeded()
    images = torch.randn(1, 3, 64, 64)
    assert_close(ssl_models.load(tmp_path / "run")(images), theirs.encoder(images))


def test_cloves_d_resnets_have_a_nested_stem(tmp_path):
    encoder = create_backbone(BackboneSpec(name="resnet18d"))
    encoder.conv1 = nn.Sequential(*(nn.Sequential(*encoder.conv1[at : at + 3]) for at in (0, 3)), encoder.conv1[6])
    assert {"conv1.0.0.weight", "conv1.0.1.bias", "conv1.1.0.weight", "conv1.2.weight"} < set(encoder.state_dict())
    theirs = save(tmp_path / "x", clove_parts() | {"encoder": encoder, "encoder_k": encoder})
    import_checkpoint(tmp_path / "x", tmp_path / "run").succeeded()
    images = torch.randn(1, 3, 64, 64)
    assert_close(ssl_models.load(tmp_path / "run")(images), theirs.encoder(images))
