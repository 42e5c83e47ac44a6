"""train_classifier.py from trained weights, end to end."""

import csv
import itertools
import json
import shutil
import signal

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.classes import CHANNELS, CLASSES, TUNING, tinted, write_tinted
from support.files import assert_same_run, metrics, picture, stored_state, write_images
from support.gpu import on_gpu
from support.processes import Forked
from support.rasters import write_tiff
from torch.testing import assert_close

import ssl_models


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def final_scores(run):
    return summary_of(run)["scores"]["last"]


def table(file):
    with file.open(newline="") as text:
        return list(csv.reader(text))


def test_the_run_delivers_a_classifier_that_labels_new_files(classifier_run, tmp_path):
    summary = summary_of(classifier_run)
    scores = summary["scores"]["last"]
    assert (summary["verdict"], scores["top1"], scores["images"], scores["is_optimistic"]) == ("learning", 100, 24, 0)
    assert scores["commonest_top1"] == pytest.approx(100 / 3)
    assert set(metrics(classifier_run, "eval/images").values()) == {12}  # The test images chose nothing.
    assert table(classifier_run / "confusion.csv")[1:] == [
        ["'=red", "8", "0", "0"],
        ["blue sky", "0", "8", "0"],
        ["green", "0", "0", "8"],
    ]
    assert table(classifier_run / "class_scores.csv")[3] == ["green", "8", "100.0", "100.0"]

    classifier = ssl_models.load(classifier_run)
    assert classifier.classes == list(CLASSES)
    images = torch.stack([classifier.preprocess(tinted(5000, name)) for name in CLASSES])
    assert classifier(images).argmax(1).tolist() == [0, 1, 2]
    assert_close(classifier.backbone(images), ssl_models.load(classifier_run / "backbone")(images))


@pytest.mark.parametrize("step", [4, 8])
def test_a_resumed_run_delivers_the_same_classifier(classify, classifier_run, tmp_path, step):
    classify(tmp_path / "stopped", TUNING, signal=[step, signal.SIGTERM])
    assert not (tmp_path / "stopped" / "summary.json").exists()
    classify(tmp_path / "stopped", TUNING).succeeded()
    assert_same_run(tmp_path / "stopped", classifier_run)
    assert summary_of(tmp_path / "stopped")["scores"] == summary_of(classifier_run)["scores"]


@pytest.mark.distributed
@pytest.mark.parametrize("flags", [TUNING, pytest.param("--epochs 0", marks=pytest.mark.slow)])
def test_two_processes_deliver_what_one_does(classify, tmp_path, flags):
    for processes in (1, 2):
        classify(tmp_path / str(processes), flags, processes=processes, float64=True).succeeded()
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in "12"), atol=1e-6, rtol=1e-6)
    assert final_scores(tmp_path / "2") == pytest.approx(final_scores(tmp_path / "1"))


def test_fine_tuning_that_does_harm_is_not_delivered(classify, twins_run, tmp_path):
    ruin = "--optimizer muon --learning-rate 0.9 --backbone-learning-rate 5 --trained-blocks all --crop-area 0.01 0.02"
    classify(tmp_path / "ruined", f"--max-steps 2 --warmup-epochs 0 {ruin}").succeeded()
    classify(tmp_path / "head", "--epochs 0").succeeded()
    assert summary_of(tmp_path / "ruined")["weights_step"] == 0
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("ruined", "head")))
    assert_close(*(load_file(run / "backbone" / "model.safetensors") for run in (tmp_path / "head", twins_run)))
    assert "already finished" in classify(tmp_path / "head", "--epochs 0").succeeded().output


def test_three_images_of_each_class_among_unlabelled_and_broken_files(classify, tmp_path):
    data = write_tinted(tmp_path / "data", 3)
    write_images(data, 5, classes=())
    write_images(data, 40, classes=("unlabelled",), first_seed=50)
    (data / "green" / "empty.png").touch()
    output = classify(tmp_path / "run", f"--data {data}").succeeded().output
    assert "45 images to learn from have no label" in output
    assert "empty.png" in output
    scores = final_scores(tmp_path / "run")
    assert (scores["top1"], scores["images"], scores["is_cross_validated"], scores["is_optimistic"]) == (100, 9, 1, 0)


def test_a_wrong_label_is_the_one_most_doubted(classify, tmp_path):
    data = write_tinted(tmp_path / "data", 10)
    tinted(99, "green").save(data / "blue sky" / "wrong.png")
    classify(tmp_path / "run", f"--data {data} --epochs 0").succeeded()
    _, (file, label, _, predicted, _) = table(tmp_path / "run" / "doubtful_labels.csv")
    assert (file, label, predicted) == (str(data / "blue sky" / "wrong.png"), "blue sky", "green")


def test_scores_on_the_images_that_chose_the_epoch_are_called_optimistic(classify, colours, tmp_path):
    output = classify(tmp_path, f"--data {colours / 'train'} --epochs 1 --no-refit-head").succeeded().output
    assert "the scores are optimistic" in output
    assert final_scores(tmp_path)["is_optimistic"] == 1


SETS = [names for count in range(4) for names in itertools.combinations(CHANNELS, count)] * 8


def write_label_sets(folder, form):
    """Return the flags for 64 images that have every set of the classes, with their labels in this `form`."""
    folder.mkdir()
    for number, names in enumerate(SETS):
        tinted(number, *names).save(folder / f"{number:02}.png")
    files = [f"{number:02}.png" for number in range(len(SETS))]
    if form == "parquet":
        features = {"image": datasets.Image(), "tags": datasets.List(datasets.ClassLabel(names=list(CHANNELS)))}
        columns = {"image": [{"bytes": (folder / file).read_bytes()} for file in files], "tags": [*map(list, SETS)]}
        datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(folder.with_suffix(".parquet"))
        return f"--data {folder}.parquet --label-column tags"
    if form == "jsonl":
        records = [json.dumps({"file_name": file, "tags": names}) for file, names in zip(files, SETS, strict=True)]
        (folder / "metadata.jsonl").write_text("\n".join(records))
        return f"--data {folder} --label-column tags"
    with (folder / "metadata.csv").open("w", newline="") as text:
        rows = [(file, ";".join(names) or ";") for file, names in zip(files, SETS, strict=True)]
        csv.writer(text, delimiter=form).writerows([("file_name", "labels"), *rows])
    return f"--data {folder}"


@pytest.mark.parametrize("form", [",", *(pytest.param(x, marks=pytest.mark.slow) for x in (";", "jsonl", "parquet"))])
def test_several_labels_for_an_image(classify, tmp_path, form):
    classify(tmp_path / "run", f"{write_label_sets(tmp_path / 'data', form)} --epochs 2 --batch-size 16").succeeded()
    assert final_scores(tmp_path / "run")["mAP"] > 95
    predicted = [row["class"] for row in ssl_models.predict(tmp_path / "run", tmp_path / "data")]
    assert np.mean([text == ";".join(sorted(names)) for text, names in zip(predicted, SETS, strict=True)]) > 0.9


def test_a_class_that_only_a_fifth_band_shows(classify, tmp_path):
    for number in range(24):
        bands = np.random.default_rng(number).integers(1000, 2000, (32, 32, 5)).astype(np.uint16)
        bands[..., 4] += np.uint16(3000 * (number % 2))
        write_tiff(tmp_path / "data" / ("dry", "wet")[number % 2] / f"{number:02}.tif", bands)
    classify(tmp_path / "run", f"--data {tmp_path / 'data'} --bands 1 2 3 4 5").succeeded()
    rows = ssl_models.predict(tmp_path / "run", tmp_path / "data")
    assert [row["class"] for row in rows] == ["dry"] * 12 + ["wet"] * 12


def test_a_child_trains_on_the_images_that_its_parent_has_spoilt_for_validation(classify, classifier_run, tmp_path):
    assert "Data: 60 images" in classify(tmp_path, f"--weights {classifier_run} --epochs 0").succeeded().output


def test_a_child_is_not_scored_on_what_its_parent_learned(classify, classifier_run, colours, tmp_path):
    flags = f"--weights {classifier_run} --data {colours / 'test'} --eval-data {colours / 'train'} --epochs 0"
    output = classify(tmp_path, flags).succeeded().output
    assert "60 of the 60 images to score on" in output
    assert final_scores(tmp_path)["is_cross_validated"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ("linear_published", "--learning-rate 0.01875"),
        ("finetune_published", "--learning-rate 0.03125 --backbone-learning-rate 0.0003125"),
    ],
)
def test_a_published_recipe_trains_as_its_protocol_does(classify, twins_run, colours, tmp_path, recipe, rates):
    shared = f"--config {recipe} --epochs 2 --batch-size 16"
    classify(tmp_path / "recipe", f"{shared} {rates}").succeeded()
    flags = ["--weights", twins_run, "--data", colours, "--output-dir", tmp_path / "protocol", *shared.split()]
    Forked("evaluate_backbone", flags).wait().succeeded()
    assert_close(stored_state(tmp_path / "recipe"), stored_state(tmp_path / "protocol"))


def one_class(data):
    write_images(data, 6, classes=("cat",))
    write_images(data, 2, classes=())


def no_labels(data):
    write_images(data, 6, classes=())


def class_only_in_validation(data):
    write_images(data / "train", 6)
    write_images(data / "val", 6, classes=("cat", "eel"), first_seed=50)


def image_listed_twice(data):
    write_images(data, 4, classes=())
    (data / "list.csv").write_text("path,label\n000.jpg,cat\n001.jpg,dog\n000.jpg,dog\n")
    return data / "list.csv"


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (one_class, ["only one class", "--label-column"]),
        (no_labels, ["has no labels", "--name-pattern"]),
        (class_only_in_validation, ["such as eel", "--exclude eel"]),
        (image_listed_twice, ["000.jpg is listed twice", "cat;dog"]),
    ],
)
def test_labels_that_cannot_be_learned_get_a_message(classify, tmp_path, write, words):
    data = write(tmp_path / "data") or tmp_path / "data"
    classify(tmp_path / "run", f"--data {data}").refused(*words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--epochs 0 --learning-rate 1e-4", ["--learning-rate has no effect"]),
        ("--weights facebook/dinov2-small --backbone resnet18", ["needs its own --weights"]),
        ("--learning-rate 0.3", ["too high for AdamW"]),
    ],
)
def test_settings_that_would_mislead_are_refused(classify, tmp_path, flags, words):
    classify(tmp_path, flags).refused(*words)


def test_a_test_split_without_labels_is_left_alone(classify, colours, tmp_path):
    shutil.copytree(colours / "train", tmp_path / "data" / "train")
    (tmp_path / "data" / "test").mkdir()
    picture(7).save(tmp_path / "data" / "test" / "0.png")
    assert "has no labels" in classify(tmp_path / "run", f"--data {tmp_path / 'data'} --epochs 0").succeeded().output
    assert final_scores(tmp_path / "run")["images"] == 60


def test_a_student_of_a_classifier_predicts_its_classes(classifier_run, colours, tmp_path):
    unlabelled = tmp_path / "unlabelled"
    unlabelled.mkdir()
    for number in range(48):
        tinted(2000 + number, CLASSES[number % 3]).save(unlabelled / f"{number}.png")
    flags = "--backbone test_resnet --image-size 32 --batch-size 16 --epochs 15 --jitter-probability 0 --cache-teacher "
    flags += f"--greyscale-probability 0 --teacher {classifier_run} --data {unlabelled} --eval-data {colours / 'test'}"
    Forked("distill", [*flags.split(), "--output-dir", tmp_path / "student"]).wait().succeeded()
    scores = final_scores(tmp_path / "student")
    assert (scores["class_match"], scores["top1"], scores["teacher_top1"]) == (100, 100, 100)
    student, teacher = (ssl_models.predict(run, colours / "test") for run in (tmp_path / "student", classifier_run))
    assert [row["class"] for row in student] == [row["class"] for row in teacher]
    records = [(run / "training_images.json").read_text() for run in (tmp_path / "student", classifier_run)]
    assert records[0] == records[1]


@pytest.mark.slow
@pytest.mark.gpu
def test_the_head_is_fitted_and_predicts_on_a_gpu(twins_run, colours, tmp_path):
    flags = ["--weights", twins_run, "--data", colours, "--epochs", 1, "--output-dir", tmp_path / "run"]
    on_gpu("train_classifier", flags).succeeded()
    assert final_scores(tmp_path / "run")["top1"] == 100
    flags = ["--weights", tmp_path / "run", "--data", colours / "test", "--output-dir", tmp_path / "out"]
    on_gpu("predict_classes", flags).succeeded()
    assert [row[1].lstrip("'") for row in table(tmp_path / "out" / "predictions.csv")[1::8]] == list(CLASSES)
