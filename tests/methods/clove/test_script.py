import io
import json

import pytest
from PIL import Image
from support.files import metrics
from support.methods import METHODS
from support.processes import Forked
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TINY = next(method.tiny for method in METHODS if method.script == "pretrain_clove")


def pretrain(folder, flags, **options):
    return Forked("pretrain_clove", [*flags.split(), "--output-dir", folder], **options).wait().succeeded()


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    output = pretrain(tmp_path, "--epochs 3").output
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["verdict"] == "learning"
    assert summary["scores"]["last"]["knn_top1"] > summary["scores"]["first"]["knn_top1"] + 5
    assert "built-in demo" in output.splitlines()[0]
    assert "--data FOLDER" in output.splitlines()[-2]
    assert str(tmp_path / "report.html") in output.splitlines()[-1]


def test_tensorboard_has_scalars_views_and_attention(images, tmp_path):
    pretrain(tmp_path, f"{TINY} --data {images} --max-steps 2")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    wanted = {"loss", "positive_distance", "negative_distance", "positive_share", "learning_rate", "teacher_momentum"}
    assert wanted <= set(events.Tags()["scalars"])
    for tag, rows in {"views": 4, "attention/global": 3, "attention/local": 3}.items():
        picture = Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string))
        assert picture.size == (8 * 130 + 2, rows * 130 + 2)


@pytest.fixture(scope="module")
def usual_losses(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    pretrain(folder, f"{TINY} --data {images} --max-steps 3 --batch-size 8")
    return metrics(folder, "loss")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--local-crops 0", "--attention normalized --attention-temperature 0.1"])
def test_an_option_changes_the_run(images, usual_losses, tmp_path, flags):
    pretrain(tmp_path, f"{TINY} --data {images} --max-steps 3 --batch-size 8 {flags}")
    assert metrics(tmp_path, "loss")[3] != usual_losses[3]


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize("backbone", ["convnext_atto", "test_efficientnet"])
def test_other_families_train_on_two_processes(images, tmp_path, backbone):
    flags = (
        f"{TINY} --data {images} --max-steps 3 --batch-size 4 --backbone {backbone} --eval-samples 4 --knn-bank-size 4"
    )
    for count in (1, 2):
        pretrain(tmp_path / str(count), flags, processes=count)
    assert metrics(tmp_path / "2", "loss") == pytest.approx(metrics(tmp_path / "1", "loss"), abs=1e-2)
