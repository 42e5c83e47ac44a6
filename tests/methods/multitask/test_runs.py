"""What a multi-task run settles from its data, and keeps: the unit of depths, its classes and its training images."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from support.dense import labels_of, put, save, write_dense
from support.files import metrics, picture
from support.processes import Forked

import ssl_models
from ssl_models.core.settings.fields import build
from ssl_models.dense.classes.legend import Legend, LegendEntry
from ssl_models.methods.multitask.build import open_dense_data
from ssl_models.methods.multitask.config import MultiTaskConfig
from ssl_models.methods.multitask.resuming import _change_of_classes

SHORT = "--max-steps 4 --batch-size 2 --save-every-steps 2"
STOP = {"signal": [2, signal.SIGTERM]}


def write_depths(folder, metre):
    """Depths of 0.5 to 3 metres, in a unit of which a metre has that many."""
    for number in range(8):
        image = picture(number, 32, 32)
        save(folder / f"images/{number}.png", image)
        save(folder / f"depth/{number}.npy", np.float32(labels_of(image)["depth"] / 1000 * metre))
    return folder


@pytest.mark.parametrize(
    ("metre", "tasks", "unit"),
    [(1, "depth", 1), (1000, "depth", 1000), (0.001, "depth", 0.001), (1000, "depth:scale=0.001", 1)],
)
def test_the_unit_of_depths_follows_from_the_labels(tmp_path, metre, tasks, unit):
    settings = {"data": str(write_depths(tmp_path / "data", metre)), "tasks": [tasks], "output_dir": str(tmp_path)}
    data, _ = open_dense_data(build(MultiTaskConfig, settings | {"pretrained": False}))
    assert data.train.tasks[0].unit == pytest.approx(unit)


@pytest.mark.slow
def test_depths_in_millimetres_train_as_those_in_metres_and_are_given_in_millimetres(train_dense, tmp_path):
    flags = f"--tasks depth {SHORT} --holdout-share 0.25"
    for name, metre in (("m", 1), ("mm", 1000)):
        data = write_depths(tmp_path / f"data_{name}", metre)
        train_dense(tmp_path / name, f"--data {data} {flags}", **STOP)
        assert "Resuming at step 2" in train_dense(tmp_path / name, f"--data {data} {flags}").succeeded().output
    assert metrics(tmp_path / "mm", "loss") == pytest.approx(metrics(tmp_path / "m", "loss"), rel=1e-3)
    errors = [metrics(tmp_path / name, "eval/depth_RMSE")[4] for name in ("m", "mm")]
    assert errors[1] == pytest.approx(1000 * errors[0], rel=1e-3)
    images = torch.randn(1, 3, 32, 32)
    in_metres, in_millimetres = (ssl_models.load(tmp_path / name)(images)["depth"] for name in ("m", "mm"))
    torch.testing.assert_close(in_millimetres, 1000 * in_metres, rtol=1e-2, atol=5)


@pytest.mark.slow
def test_a_run_that_starts_from_another_predicts_the_same_depths_in_the_next_unit(train_dense, tmp_path):
    flags = f"--data {write_depths(tmp_path / 'data', 1)} {SHORT} --holdout-share 0.25"
    train_dense(tmp_path / "first", f"{flags} --tasks depth").succeeded()
    train_dense(tmp_path / "next", f"{flags} --tasks depth:unit=10 --weights {tmp_path / 'first'}").succeeded()
    at_the_end = metrics(tmp_path / "first", "eval/depth_RMSE")[4]
    assert metrics(tmp_path / "next", "eval/depth_RMSE")[0] == pytest.approx(at_the_end, rel=1e-3)


def in_colours(**colours):
    return Legend(
        tuple(LegendEntry(at, name, (red, 0, 0)) for at, (name, red) in enumerate(colours.items())), by_colour=True
    )


@pytest.mark.parametrize(
    ("now", "change"),
    [
        (in_colours(road=0, car=1, tree=2), None),
        (in_colours(road=0, car=2, tree=1), "car is now stored as another colour"),
        (in_colours(road=0, tree=1, car=2), "car has changed places with another"),
        (in_colours(road=0, car=1), "it had 3, and now has 2"),
    ],
)
def test_a_change_of_the_classes_is_named(now, change):
    assert _change_of_classes(in_colours(road=0, car=1, tree=2), now) == change


@pytest.mark.slow
def test_a_run_is_not_continued_with_another_table_of_classes(train_dense, tmp_path):
    data = write_dense(tmp_path / "data", 6)
    flags = f"--data {data} --tasks rooms:kind=classes {SHORT}"
    put(data / "classes.txt", "brick\nlawn\nsea\n")
    train_dense(tmp_path / "run", flags, **STOP)
    put(data / "classes.txt", "brick\nsea\nlawn\n")
    train_dense(tmp_path / "run", flags).refused("began with other classes", "lawn has changed places", "--weights")
    put(data / "classes.txt", "brick\nlawn\nsea\n")
    assert "Resuming at step 2" in train_dense(tmp_path / "run", flags).succeeded().output


def evaluate(weights, flags, file):
    return Forked("evaluate_multitask", ["--weights", weights, "--no-odsf", "--json", file, *flags.split()]).wait()


def test_copies_of_training_images_are_never_scored(dense, dense_run, tmp_path):
    data, file = write_dense(tmp_path / "data", 5), tmp_path / "scores.json"
    for number in range(3):
        save(
            data / f"images/{('cat', 'dog')[number % 2]}/{number:03}.jpg",
            picture(500 + number, 36 + number, 44 - number),
        )
    assert "2 training image(s)" in evaluate(dense_run / "best", f"--eval-data {data}", file).succeeded().output
    assert json.loads(file.read_text())["images"] == 3


def test_a_run_scores_no_image_whose_labels_its_starting_weights_learned(train_dense, dense, dense_run, tmp_path):
    other = write_dense(tmp_path / "other", 8, first_seed=300)
    mixed = write_dense(tmp_path / "mixed", 5)
    for number in range(3):
        save(
            mixed / f"images/{('cat', 'dog')[number % 2]}/{number:03}.jpg",
            picture(500 + number, 36 + number, 44 - number),
        )
    flags = f"--data {other} --eval-data {mixed} --max-steps 1 --weights {dense_run}"
    assert "2 of the 5 images to score on" in train_dense(tmp_path / "run", flags).succeeded().output
    assert metrics(tmp_path / "run", "eval/images") == {0: 3, 1: 3}


@pytest.mark.slow
def test_a_runs_own_training_images_are_refused_however_they_are_named(train_dense, tmp_path):
    run, file = tmp_path / "run", tmp_path / "scores.json"
    data = write_dense(tmp_path / "data", 6)
    train_dense(run, f"--data {data} {SHORT} --holdout-share 0").succeeded()
    evaluate(run, "", file).refused("trained on all its images", "--eval-data")
    copy = shutil.copytree(data, tmp_path / "copy")
    evaluate(run, f"--eval-data {copy}", file).refused("All 6 images to score on are training images")

    other = write_dense(tmp_path / "other", 6, first_seed=50)
    train_dense(tmp_path / "next", f"--data {other} {SHORT} --weights {run}").succeeded()
    evaluate(tmp_path / "next", f"--eval-data {copy}", file).refused("All 6 images to score on are training images")

    (run / "training_images.json").unlink()  # The run's data then tells.
    evaluate(run, f"--data {copy}", file).refused("All 6 images to score on are training images")

    alone = shutil.copy(run / "model.safetensors", tmp_path)
    evaluate(alone, f"--data {copy}", file).refused("may have been trained on", "--eval-data")


@pytest.mark.slow
def test_a_scene_is_predicted_at_the_scale_of_the_tiles_in_training(train_dense, tmp_path):
    data, run = write_dense(tmp_path / "data", 4, size=(128, 128)), tmp_path / "run"
    train_dense(run, f"--data {data} --tasks depth {SHORT} --tile-size 64 --canvas-size 32").succeeded()
    scene = save(tmp_path / "in/scene.png", picture(9, 64, 64))
    flags = ["--weights", run, "--data", scene, "--output-dir", tmp_path / "out"]
    Forked("predict_multitask", flags).wait().succeeded()

    network = ssl_models.load(run)
    assert network.preprocess(picture(9, 256, 128)).shape == (3, 64, 128)
    with torch.no_grad():
        small = network(network.preprocess(scene)[None])["depth"]
    wanted = torch.nn.functional.interpolate(small, (64, 64), mode="bilinear")[0, 0].clamp(min=0)
    np.testing.assert_allclose(np.load(tmp_path / "out/depth/scene.npy"), wanted, atol=0.02 * float(wanted.max()))


@pytest.mark.slow
def test_the_predictions_of_an_image_are_not_replaced_by_those_of_a_changed_one(dense_run, tmp_path):
    flags = ["--weights", dense_run, "--data", tmp_path / "in", "--output-dir", tmp_path / "out", "--no-pictures"]
    save(tmp_path / "in/a.png", picture(0))
    Forked("predict_multitask", flags).wait().succeeded()
    save(tmp_path / "in/a.png", picture(1))
    Forked("predict_multitask", flags).wait().refused("as it was before it changed", "remove them")
    for file in (tmp_path / "out").rglob("a.*"):
        file.unlink()
    Forked("predict_multitask", flags).wait().succeeded()
    assert Image.open(tmp_path / "out/rooms/a.png").size == (40, 36)
