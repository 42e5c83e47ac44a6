"""What is particular to train_multitask. The promises of every run are in the shared tests."""

import re
import shutil
import signal

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from support.dense import save, write_nyud
from support.files import checkpoint_steps, metrics, stored_state
from support.processes import Forked, run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import ssl_models
from methods.multitask.test_settings import THEIRS
from ssl_models.training.saving.best_weights import read_best

SWIN = "--backbone swin_micro --output-stride None"


def test_it_learns_logs_each_task_and_shows_pictures(dense_run):
    errors = metrics(dense_run, "eval/normals_mErr")
    assert errors[24] < errors[0]
    # These labels follow from each pixel's colour, so a tiny network stays behind the regression.
    assert "No better than a per-pixel regression" in (dense_run / "train.log").read_text()
    assert list(metrics(dense_run, "eval/rooms_mIoU")) == [0, 8, 16, 24]
    losses = {name: metrics(dense_run, f"train/{name}")[3] for name in ("rooms", "depth", "normals", "edges")}
    assert metrics(dense_run, "train/loss_sum")[3] == pytest.approx(sum(losses.values()))
    assert metrics(dense_run, "loss")[3] == pytest.approx(np.dot(list(losses.values()), [1, 1, 10, 50]))
    events = EventAccumulator(str(dense_run / "tensorboard")).Reload()
    assert {tag.rpartition("/")[2] for tag in events.Tags()["images"]} == set(losses)


@pytest.mark.slow
def test_the_printed_snippet_loads_the_network_without_accelerate(dense_run):
    snippet = re.search(r"^import ssl_models.*?\n\n", (dense_run / "train.log").read_text(), re.S | re.M)[0]
    checks = "assert outputs['rooms'].shape == (1, 3, 32, 32) and not network.training\n"
    run_python(f"{snippet}{checks}import sys\nassert not {{'accelerate', 'datasets'}} & set(sys.modules)")


@pytest.mark.slow
def test_the_best_weights_are_kept_across_a_resume(train_dense, tmp_path):
    flags = "--eval-every-steps 2 --keep-last 9 --max-steps 8 --learning-rate 0.1 --warmup-epochs 0.9"
    train_dense(tmp_path, flags, signal=[6, signal.SIGTERM])
    train_dense(tmp_path, flags).succeeded()
    scores, best = metrics(tmp_path, "eval/overall"), read_best(tmp_path)
    assert 0 < best.step == max(scores, key=scores.get) < 8
    assert_close(*(load_file(tmp_path / x / "model.safetensors") for x in ("best", f"checkpoints/step-{best.step}")))


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = Forked("train_multitask", ["--output-dir", tmp_path, "--max-steps", 2, "--eval-samples", 4]).wait()
    assert "That was the built-in demo" in output.succeeded().output
    assert len(ssl_models.load(tmp_path).tasks) == 5


def test_the_authors_file_trains_on_nyud(tmp_path):
    (tmp_path / "tit.yml").write_text(THEIRS.replace("./results/", str(tmp_path)))
    write_nyud(tmp_path, 10)
    flags = f"--config {tmp_path / 'tit.yml'} --data {tmp_path} --no-pretrained --backbone swin_micro --image-size 64"
    Forked(
        "train_multitask", f"{flags} --epochs 4 --warmup-epochs 2 --log-every-steps 1 --num-workers 0".split()
    ).wait().succeeded()
    assert list(metrics(tmp_path / "tit", "learning_rate").values()) == pytest.approx(
        [1.25e-7, 1.25e-7, 5.00625e-5, 1e-4]
    )
    assert list(metrics(tmp_path / "tit", "eval/semseg_mIoU")) == [0, 4]
    refusal = Forked(
        "export_weights", ["--weights", tmp_path / "tit", "--format", "timm", "--output-dir", tmp_path / "x"]
    )
    refusal.wait().refused("TIT", "no plain backbone")


@pytest.mark.slow
def test_pretraining_feeds_it_and_a_resume_does_not_read_those_weights_again(train_dense, twins_run, tmp_path):
    start = shutil.copytree(twins_run / "backbone", tmp_path / "start")
    flags = f"--weights {start} --backbone None --output-stride None --learning-rate 1e-12 --max-steps 2"
    train_dense(tmp_path / "run", flags, signal=[1, signal.SIGTERM])
    shutil.rmtree(start)
    train_dense(tmp_path / "run", flags).succeeded()
    ours = timm.create_model(f"local-dir:{tmp_path / 'run' / 'backbone'}", pretrained=True)
    assert_close(dict(ours.named_parameters()), dict(ssl_models.load(twins_run).named_parameters()))


def test_a_multitask_run_gives_the_tasks_that_both_have(train_dense, dense_run, tmp_path):
    flags = f"--weights {dense_run} --tasks depth lines:kind=edges,source=edges --learning-rate 1e-12 --max-steps 1"
    assert "for other tasks or parts" in train_dense(tmp_path, flags).succeeded().output
    new, old = (load_file(run / "model.safetensors") for run in (tmp_path, dense_run))
    assert_close(new["heads.depth.last_conv.weight"], old["heads.depth.last_conv.weight"])


@pytest.fixture(scope="module")
def swin_run(train_dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swin")
    train_dense(
        folder, f"{SWIN} --image-size 256 --batch-size 2 --max-steps 3 --eval-samples 1 --learning-rate 0.03"
    ).succeeded()
    return folder


def test_a_plain_swin_encoder_opens_in_timm(swin_run):
    theirs = timm.create_model(f"local-dir:{swin_run / 'backbone'}", pretrained=True, img_size=448).eval()
    images = torch.randn(1, 3, 448, 448)
    maps = [x.permute(0, 2, 3, 1) for x in theirs.forward_intermediates(images, intermediates_only=True)]
    assert_close(maps, ssl_models.load(swin_run).backbone(images, []), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_plain_swin_encoder_is_the_same_in_torchvision_at_a_size_that_pads(swin_run, tmp_path):
    flags = ["--weights", swin_run, "--format", "torchvision", "--output-dir", tmp_path]
    assert "Checked in torchvision" in Forked("export_weights", flags).wait().succeeded().output
    exec((tmp_path / "example.py").read_text(), names := {"__file__": tmp_path / "example.py"})
    images = torch.randn(1, 3, 256, 288)
    assert_close(
        names["model"].features(images), ssl_models.load(swin_run).backbone(images, [])[-1], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "kind"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)]
)
@pytest.mark.slow
def test_each_optimizer_with_clipping_is_torchs(train_dense, tmp_path, name, kind):
    flags = f"{SWIN} --optimizer {name} --max-gradient-norm 0.5 --weight-decay 0.1 --max-steps 2 --learning-rate 1e-30"
    start, run = tmp_path / "start", tmp_path / "run"
    train_dense(start, f"{flags} --max-steps 1", float64=True).succeeded()
    train_dense(run, f"{flags} --learning-rate 0.01", float64=True, gradients=tmp_path / "gradients").succeeded()
    names = [name for name, _ in ssl_models.load(run).named_parameters()]
    first, last = (torch.cat([stored_state(own)[name].flatten() for name in names]) for own in (start, run))
    optimizer = kind([first], weight_decay=0.1, **({"momentum": 0.9} if name == "sgd" else {}))
    for step, gradient in sorted(load_file(tmp_path / "gradients").items()):
        assert metrics(run, "gradient_norm")[int(step)] > 1 > gradient.norm().item() == pytest.approx(0.5)
        first.grad, optimizer.param_groups[0]["lr"] = gradient, metrics(run, "learning_rate")[int(step)]
        optimizer.step()
    assert_close(first, last, rtol=0, atol=1e-9)


def test_a_huge_rate_leaves_only_finite_files(train_dense, tmp_path):
    flags = "--learning-rate 1e6 --save-every-steps 1 --keep-last 99 --max-steps 40 --max-nonfinite-steps 2"
    train_dense(tmp_path, flags).refused("step", "finite", "Lower --learning-rate")
    assert checkpoint_steps(tmp_path)
    assert all(x.isfinite().all() for file in tmp_path.rglob("*.safetensors") for x in load_file(file).values())


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize(
    ("flags", "label", "words"),
    [
        ("", np.full((43, 37), 7, np.uint8), ["holds 7"]),
        (f"{SWIN} --architecture pgt", np.zeros((37, 43), np.uint8), ["43x37", "not the shape", "001.jpg"]),
        (f"{SWIN} --architecture tit", np.full((43, 37, 3), [0, 1, 2], np.uint8), ["in colour"]),
    ],
    ids=["multi_decoder", "pgt", "tit"],
)
def test_a_wrong_label_that_one_process_meets_stops_all_with_its_name(train_dense, tmp_path, flags, label, words):
    data = shutil.copytree(train_dense.data, tmp_path / "data")
    save(data / "rooms" / "dog" / "001.png", label)
    flags += f" --data {data} --holdout-share 0"  # An evaluation would read the label first, for its trivial guesses.
    result = train_dense(tmp_path / "run", flags, processes=2)
    result.refused("rooms/dog/001.png", *words)
    assert ("Hardware:" in result.output) == ("not the shape" not in words)  # Sizes are compared first.


@pytest.mark.slow
@pytest.mark.distributed
def test_a_task_without_labels_on_one_process_and_a_nan_in_a_depth_map(train_dense, tmp_path):
    data = train_dense.method.write_data(tmp_path / "data", 2)
    (data / "depth" / "cat" / "000.png").unlink()
    save(data / "depth" / "cat" / "000.npy", np.where(np.eye(44, 36), np.nan, 900))
    save(data / "rooms" / "cat" / "000.png", np.full((44, 36), 255, np.uint8))
    for count in (1, 2):
        train_dense(
            tmp_path / str(count), f"--data {data} --batch-size 2 --max-steps 2", processes=count, float64=True
        ).succeeded()
    assert metrics(tmp_path / "2", "skipped_steps") == {}
    assert_close(stored_state(tmp_path / "2"), stored_state(tmp_path / "1"), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_wandb_gets_the_values_and_pictures(train_dense, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(tmp_path)}
    train_dense(tmp_path / "run", "--wandb-project rooms --max-steps 2", environment=offline).succeeded()
    (record,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"train/depth", b"eval/rooms_mIoU", b"multi_decoder"))
    assert len(list(record.parent.rglob("*.png"))) == 8
    train_dense(tmp_path / "run", "--wandb-project rooms --max-steps 3 --extend", environment=offline).succeeded()
    assert [file.name for file in (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")] == [record.name] * 2
