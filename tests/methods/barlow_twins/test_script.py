import json
import pickle
import re
import shutil
import signal

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from support.files import assert_same_run, metrics, stored_state, write_images
from support.methods import METHODS
from support.processes import Forked
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_config
from ssl_models.methods.barlow_twins.build import set_up_barlow_twins
from ssl_models.methods.barlow_twins.config import RECIPES, BarlowTwinsConfig

TINY = next(method.tiny for method in METHODS if method.script == "pretrain_barlow_twins")
TWO = pytest.param(2, marks=pytest.mark.distributed)


def pretrain(folder, flags, **options):
    return Forked("pretrain_barlow_twins", [*flags.split(), "--output-dir", folder], **options).wait()


def parse(line):
    return parse_config(BarlowTwinsConfig, line.split(), RECIPES, "")


def gradients(folder, flags, **options):
    pretrain(folder, flags, float64=True, gradients=folder / "gradients", **options).succeeded()
    return load_file(folder / "gradients")


@pytest.fixture(scope="module")
def usual(images):
    return f"{TINY} --data {images} --max-steps 3 --batch-size 8 --eval-samples 8"


@pytest.fixture(scope="module")
def trained(usual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    pretrain(folder, usual).succeeded()
    return folder


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Eight identities of four images to train on, and five others of three."""
    folder = tmp_path_factory.mktemp("people")
    write_images(folder / "train", 32, classes="abcdefgh")
    write_images(folder / "val", 15, classes="vwxyz", first_seed=100)
    return folder


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    output = pretrain(tmp_path, "--epochs 4").succeeded().output
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["verdict"] == "learning"
    assert summary["scores"]["last"]["knn_top1"] > summary["scores"]["first"]["knn_top1"] + 5
    assert re.search(r"Untrained: k-NN.*invariance loss \d.*redundancy loss \d.*\nTrained: k-NN", output)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, TWO])
@pytest.mark.parametrize("frozen", ["--freeze-batch-norm", "--backbone-learning-rate 0"])
def test_four_batches_of_8_equal_one_of_32(usual, trained, tmp_path, frozen, processes):
    flags = f"{usual} --batch-size 32 --weights {trained} {frozen}"
    whole = gradients(tmp_path / "whole", flags)
    parts = gradients(tmp_path / "parts", f"{flags} --gradient-accumulation-steps 4", processes=processes)
    assert (whole["1"].abs() > 1e-6).float().mean() > 0.3
    assert_close(parts, whole, rtol=0, atol=1e-10)
    assert_close(stored_state(tmp_path / "parts"), stored_state(tmp_path / "whole"), rtol=0, atol=1e-10)


def test_a_frozen_backbone_keeps_every_number_and_the_projector_learns(usual, trained, tmp_path):
    pretrain(tmp_path, f"{usual} --weights {trained} --backbone-learning-rate 0 --eval-every-steps 1").succeeded()
    before, after = (load_file(folder / "model.safetensors") for folder in (trained, tmp_path))
    assert all(
        torch.equal(before[name], after[name]) == name.startswith("backbone.") for name in before if name[:3] != "bn."
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ("--bias-learning-rate 0", {"backbone.conv1.0.weight", "projector.0.weight"}),
        ("--base-learning-rate 0", {"backbone.bn1.bias"}),
        ("--base-learning-rate 0 --backbone-learning-rate 1", {"backbone.conv1.0.weight", "backbone.bn1.bias"}),
    ],
)
def test_each_rate_moves_its_own_parameters(usual, trained, tmp_path, flags, moved):
    pretrain(tmp_path, f"{usual} --weights {trained} --optimizer lars {flags}").succeeded()
    before, after = (load_file(folder / "model.safetensors") for folder in (trained, tmp_path))
    watched = ("backbone.conv1.0.weight", "backbone.bn1.bias", "projector.0.weight")
    assert {name for name in watched if not torch.equal(before[name], after[name])} == moved


@pytest.mark.slow
def test_pairs_validation_and_the_best_weights_survive_stops(people, tmp_path):
    flags = f"{TINY} --data {people} --pairs disjoint --batch-size 8 --epochs 6 --log-every-steps 1"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert "identity top-1" in pretrain(whole, f"{flags} --save-every-steps 6", best_at=6).succeeded().output
    losses = metrics(whole, "loss")
    assert list(metrics(whole, "val_loss")) == [2, 4, 6, 8, 10, 12]
    assert metrics(whole, "epoch_loss")[4] == pytest.approx((losses[3] + losses[4]) / 2)

    for step, number in [(5, signal.SIGTERM), (7, signal.SIGKILL), (7, signal.SIGTERM)]:
        assert pretrain(parts, flags, best_at=6, signal=[step, number]).status != 0
    assert "at step 6, is kept in" in pretrain(parts, flags).succeeded().output
    assert_same_run(parts, whole)
    assert all(metrics(parts, key) == metrics(whole, key) for key in ("val_loss", "epoch_loss"))
    wanted = ssl_models.load(whole / "checkpoints" / "step-6").state_dict()
    assert_close(ssl_models.load(parts / "best").state_dict(), wanted, rtol=0, atol=0)


def test_validation_changes_no_weight_and_uses_the_same_pairs(people, tmp_path):
    flags = f"{TINY} --data {people} --pairs one_per_identity --batch-size 4 --epochs 2"
    pretrain(tmp_path / "with", flags).succeeded()
    pretrain(tmp_path / "without", f"{flags} --validate-every-epochs 0").succeeded()
    assert_same_run(tmp_path / "with", tmp_path / "without")
    assert not (tmp_path / "without" / "best").exists()
    assert metrics(tmp_path / "with", "val_invariance_loss")[4] == metrics(tmp_path / "with", "eval/invariance_loss")[4]


@pytest.mark.slow
@pytest.mark.distributed
def test_pairs_with_a_broken_file_are_the_same_on_two_processes(people, tmp_path):
    data = shutil.copytree(people, tmp_path / "data")
    for name in ("train/a/000.jpg", "val/v/000.jpg"):
        (data / name).write_bytes(b"")
    flags = (
        f"{TINY} --data {data} --pairs disjoint --no-augment --batch-size 8 --epochs 2 --gradient-accumulation-steps 2"
    )
    two = gradients(tmp_path / "two", f"{flags} --eval-batch-size 2", processes=2)
    assert_close(two, gradients(tmp_path / "one", flags), rtol=0, atol=1e-9)
    for key in ("val_loss", "eval/identity_top1"):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(tmp_path / "one", key))


def test_identities_come_from_a_column_and_are_held_out_whole(images, tmp_path):
    import datasets

    files = [file.read_bytes() for file in sorted(images.rglob("*.jpg"))]
    datasets.Dataset.from_dict({"image": files, "who": [at // 8 for at in range(64)]}).to_parquet(
        tmp_path / "a.parquet"
    )
    flags = f"{TINY} --data {tmp_path / 'a.parquet'} --pairs disjoint --max-steps 1 --holdout-share 0.4"
    pretrain(tmp_path / "run", flags).refused("2 identities", "--label-column")
    output = pretrain(tmp_path / "run", f"{flags} --label-column who").succeeded().output
    assert re.search(r"40 images in 5 identities.*24 held out.*\nAn epoch has 20 pairs", output)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, TWO])
def test_a_vit_trains_opens_in_timm_and_starts_a_run_at_another_size(images, tmp_path, processes):
    flags = f"--data {images} --projector-widths 16 --max-steps 2 --batch-size 8 --gradient-accumulation-steps 2"
    pretrain(tmp_path / "a", f"{flags} --backbone test_vit --image-size 32", processes=processes).succeeded()
    theirs, batch = timm.create_model(f"local-dir:{tmp_path}/a/backbone", pretrained=True), torch.randn(2, 3, 32, 32)
    assert_close(theirs.eval()(batch), ssl_models.load(tmp_path / "a")(batch))
    assert (
        "Warning" not in pretrain(tmp_path / "b", f"{flags} --weights {tmp_path}/a --image-size 48").succeeded().output
    )


@pytest.mark.slow
def test_vggface2s_file_gets_its_own_form_and_colour_order(people, tmp_path):
    theirs = create_backbone(BackboneSpec(name="vggface2_resnet50")).eval()
    arrays = {name: x.numpy() for name, x in theirs.state_dict().items() if "num_batches" not in name}
    file = tmp_path / "resnet50_ft_weight.pkl"
    file.write_bytes(pickle.dumps(arrays | {"fc.weight": np.zeros((8631, 2048), np.float16)}, protocol=4))
    flags = f"--config masked_faces --data {people} --weights {file} --projector-widths 8"
    rgb = 255 * torch.rand(1, 3, 244, 244)

    def features(flags):
        setup = set_up_barlow_twins(parse(flags))
        setup.load_weights(torch.nn.Module())
        mean, std = (torch.tensor(x).view(3, 1, 1) for x in (setup.preprocessing.mean, setup.preprocessing.std))
        assert setup.width == 8192
        return setup.backbone.eval()((rgb / 255 - mean) / std)

    bgr = theirs(rgb.flip(1) - torch.tensor([91.4953, 103.8827, 131.0912]).view(3, 1, 1))
    mean, std = torch.tensor([[0.5360, 0.4703, 0.4324], [0.2720, 0.2469, 0.2537]]).view(2, 3, 1, 1)
    standardised = theirs((rgb / 255 - mean) / std)
    assert_close(features(flags), standardised)
    assert_close(features(f"{flags} --preprocessing vggface2"), bgr, rtol=1e-4, atol=1e-3)
    with pytest.raises(UserError, match="wrong features in resnet50"):
        features(f"{flags} --backbone resnet50")

    short = "--batch-size 2 --max-steps 1 --eval-samples 2 --backbone-learning-rate 0 --validate-every-epochs 0"
    pretrain(tmp_path / "run", f"{flags} --preprocessing vggface2 {short}").succeeded()
    assert_close(features(f"{flags} --weights {tmp_path}/run --preprocessing None"), bgr, rtol=1e-4, atol=1e-3)
    assert_close(features(f"{flags} --weights {tmp_path}/run"), standardised)
    assert json.loads((tmp_path / "run/backbone/config.json").read_text())["num_features"] == 8192


@pytest.mark.parametrize(
    "written", ["2048-4096-8192", "[2048, 4096, 8192]", "2048, 4096, 8192", "\n- 2048\n- 4096\n- 8192"]
)
def test_widths_as_people_write_them(tmp_path, written):
    (tmp_path / "a.yaml").write_text(f"projector_widths: {written}")
    assert parse(f"--config {tmp_path / 'a.yaml'}").model.projector_widths == (2048, 4096, 8192)


def test_no_augment_displaces_a_recipes_augmentation():
    assert not parse("--config omniglot_cpu --data x --no-augment").views.augment


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--no-augment", ["--pairs"]),
        ("--pairs disjoint --no-augment --flip-probability 0", ["--flip-probability", "--no-augment"]),
        ("--pairs one_per_identity", ["--batch-size", "2 pairs"]),
        ("--pairs disjoint --streaming", ["--streaming"]),
        ("--backbone test_convnext --freeze-batch-norm", ["no BatchNorm"]),
        ("--projector-widths 0", ["--projector-widths"]),
        ("--backbone vggface2_resnet50", ["--image-size is 32"]),
    ],
)
def test_mistakes(usual, tmp_path, flags, words):
    pretrain(tmp_path, f"{usual} {flags}").refused(*words)
