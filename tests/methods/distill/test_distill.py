"""A student learns a frozen teacher's features, live or cached."""

import json
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.files import assert_same_run, metrics, picture, stored_state
from support.methods import Trainer, method_named
from support.processes import Forked
from support.transformers_models import save_transformers
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

import ssl_models
from ssl_models.methods.distill import loss, targets
from ssl_models.methods.distill.monitor import neighbour_matches


@pytest.fixture(scope="module")
def distill(images):
    return Trainer(method_named("distill"), images)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = save_transformers("dinov2", tmp_path_factory.mktemp("models") / "dino")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return folder


def divergence(student, teacher):
    found, wanted = (x.flatten(0, -2) / 0.07 for x in (student, teacher))
    return F.kl_div(found.log_softmax(1), wanted.softmax(1), reduction="batchmean")


def test_the_global_losses_leave_out_the_queues_unfilled_rows():
    student, others = torch.randn(4, 6).double(), torch.randn(9, 6).double() + 2
    teacher, padded, keys = others[:4], F.pad(others, (0, 0, 0, 5)), F.normalize(others).T
    wanted = divergence(F.normalize(student) @ keys, F.normalize(teacher) @ keys)
    assert_close(loss.global_relations_loss(student, teacher, padded), wanted)
    wanted = 1 - F.cosine_similarity(student, teacher - others.mean(0)).mean()
    assert_close(loss.global_features_loss(student, teacher, padded), wanted)
    assert loss.global_relations_loss(3 * teacher, teacher, padded) == pytest.approx(0, abs=1e-12)


def test_the_dense_relations_ignore_a_rotation():
    student, teacher = F.normalize(torch.randn(2, 3, 5, 6).double(), dim=-1)
    rotation = torch.linalg.qr(torch.randn(6, 6).double()).Q
    wanted = divergence(student @ student.mT, teacher @ teacher.mT)
    assert_close(loss.dense_relations_loss(2 * student @ rotation, teacher), wanted)
    assert loss.dense_relations_loss(teacher @ rotation, teacher) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_mixup_does_not_depend_on_the_micro_batches(size):
    images, shares = torch.randn(6, 3, 2, 2), torch.rand(6, 1)
    wanted = images.lerp(images[[1, 0, 3, 2, 5, 4]], shares[..., None, None])
    assert_close(torch.cat(targets.mixed(list(images.split(size)), list(shares.split(size)))), wanted)


def test_neighbour_matching_needs_no_common_space_and_is_low_by_chance():
    torch.manual_seed(0)
    teacher = torch.randn(400, 8)
    assert neighbour_matches(teacher @ torch.linalg.qr(torch.randn(12, 8)).Q.T, teacher).all()
    assert neighbour_matches(torch.randn(400, 12), teacher).float().mean() < 0.06


@pytest.mark.distributed
def test_two_accumulating_processes_with_odd_micro_batches_equal_one_whole_batch(distill, teacher, tmp_path):
    flags = f"--teacher {teacher} --backbone vit_narrow_patch8 --output-stride None --global-loss relations"
    for count in (1, 2):
        folder = tmp_path / str(count)
        own = f"{flags} --batch-size 12 --queue-size 16 --max-steps 3 --gradient-accumulation-steps {count}"
        distill(folder, own, processes=count, float64=True, gradients=folder / "gradients").succeeded()
    assert_close(*(load_file(tmp_path / x / "gradients") for x in "12"), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_cached_teacher_runs_once_is_scored_truly_and_is_named_but_not_stored(distill, teacher, images, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "dino")
    flags, run = f"--teacher {own} --cache-teacher --max-steps 4", tmp_path / "run"
    distill(tmp_path / "whole", flags).succeeded()
    assert distill(run, flags, signal=[2, signal.SIGTERM]).output.count("training images, once") == 1
    tensors = load_file(own / "model.safetensors")
    save_file({name: x + 1 for name, x in tensors.items()}, own / "model.safetensors")
    distill(run, flags).refused("teacher_digest")
    save_file(tensors, own / "model.safetensors")
    output = distill(run, flags).succeeded().output
    assert "The teacher embeds" not in output
    assert "the teacher's k-NN accuracy is" in output.partition("Trained:")[2]
    assert_same_run(run, tmp_path / "whole")

    keys = {name.partition(".")[0] for name in load_file(run / "checkpoints/step-4/model.safetensors")}
    assert keys == {"backbone", "global_head", "queue"}
    queue = load_file(run / "model.safetensors")["queue"]
    cached = load_file(run / "teacher_features/training.safetensors")["features"]
    assert (queue[:, None] == cached).all(2).sum(1).tolist() == [1] * 32
    assert len(set(metrics(run, "eval/teacher_knn_top1").values())) == 1

    export = f"--weights {run} --format timm --no-check --output-dir {tmp_path}/export"
    Forked("export_weights", export.split()).wait().succeeded()
    wanted = [{"role": "teacher", "name": "dino", "library": "transformers", "licence": "apache-2.0"}]
    assert json.loads((tmp_path / "export/export.json").read_text())["origins"] == wanted
    assert json.dumps(wanted) in (run / "backbone/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("failures", [1, 2], ids=["one pass", "both passes"])
def test_a_read_error_that_passes_leaves_no_zeros_as_a_target(distill, tmp_path, failures):
    flags = "--cache-teacher --max-steps 8 --queue-size 64 --holdout-share 0"
    distill(tmp_path / "sound", flags).succeeded()
    distill(tmp_path / "flaky", flags, teacher_fails_to_read=failures).succeeded()
    sound, flaky = (stored_state(tmp_path / name) for name in ("sound", "flaky"))
    assert flaky["queue"].any(1).all()
    assert_close(flaky["queue"], sound["queue"])


@pytest.mark.slow
def test_the_zeros_of_a_stored_cache_are_replaced_at_a_resume(distill, tmp_path):
    file = tmp_path / "teacher_features/training.safetensors"
    flags = "--cache-teacher --holdout-share 0"  # So the passes that fail are those over the training images.
    assert distill(tmp_path, flags, teacher_fails_to_read=2, signal=[1, signal.SIGTERM]).status == 143
    assert not load_file(file)["features"].any(1).all()
    distill(tmp_path, flags).succeeded()
    assert load_file(file)["features"].any(1).all()


def test_the_cached_rows_are_the_teachers_features_of_those_images(teacher, tmp_path):
    for index in range(8):
        picture(index, 56, 56).save(tmp_path / f"{index}.png")
    settings = {"backbone": "test_resnet", "image_size": 32, "max_steps": 1, "batch_size": 4, "num_workers": 0}
    settings |= {"teacher": teacher, "cache_teacher": True, "mixed_precision": "no", "output_dir": tmp_path / ".run"}
    assert ssl_models.train("distill", data=tmp_path, **settings).scores["last"]["images"] == 8
    pixels = torch.stack([to_tensor(picture(index, 56, 56)) for index in range(8)])
    network = ssl_models.load(teacher)
    mean, std = (torch.tensor(network.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    cached = load_file(tmp_path / ".run/teacher_features/training.safetensors")["features"]
    assert_close(cached, network((pixels - mean) / std), rtol=0, atol=1e-4)


def test_both_networks_get_the_same_view_at_their_own_sizes(teacher, images, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(targets, "mixed", lambda views, _: seen.extend(views) or views)
    settings = {"backbone": "test_resnet", "image_size": 32, "max_steps": 1, "batch_size": 16, "num_workers": 0}
    ssl_models.train("distill", data=images, teacher=teacher, mixed_precision="no", output_dir=tmp_path, **settings)
    assert [view.shape[-1] for view in seen] == [32, 56]
    coarse = [F.adaptive_avg_pool2d(view, 4).flatten(2) for view in seen]
    assert F.cosine_similarity(*((x - x.mean(2, keepdim=True)).flatten(1) for x in coarse)).min() > 0.98


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--teacher resnet81", ["teacher cannot be used", "--teacher is 'resnet81'"]),
        ("--teacher nobody/nothing", ["teacher cannot be used", "could not be fetched"]),
        ("--teacher {tmp}/plain.safetensors", ["teacher cannot be used", "which network"]),
        ("--teacher {teacher} --teacher-image-size 60", ["--teacher-image-size is 60", "56 or 64"]),
        ("--cache-teacher --mixup", ["--mixup", "--no-cache-teacher"]),
    ],
)
def test_a_wrong_teacher_is_refused_before_anything_is_written(distill, teacher, tmp_path, flags, words):
    save_file({"x": torch.zeros(1)}, tmp_path / "plain.safetensors")
    distill(tmp_path / "run", flags.format(tmp=tmp_path, teacher=teacher)).refused(*words)
    assert not (tmp_path / "run").exists()
