"""predict_classes.py, and a classifier's exports."""

import csv
import json
import shutil

import pytest
import timm
import torch
from support.classes import CLASSES, tinted, write_tinted
from support.processes import Forked
from support.transformers_models import save_transformers
from torch.testing import assert_close

import ssl_models
from ssl_models.methods.classifier.prediction_folder import read_predictions


@pytest.fixture
def predict(classifier_run, tmp_path):
    """Runs the script on nine new images in `tmp_path / "data"`, into `tmp_path / "out"`. Later flags win."""
    data = write_tinted(tmp_path / "data", 3, first_seed=3000)

    def run(extra="", **options):
        flags = ["--weights", classifier_run, "--data", data, "--output-dir", tmp_path / "out", "--num-workers", 0]
        return Forked("predict_classes", [*flags, *extra.split()], **options).wait()

    return run


def test_the_table_has_what_the_loaded_classifier_gives(predict, classifier_run, tmp_path):
    (tmp_path / "data" / "empty.jpg").touch()
    assert "empty.jpg" in predict("--probabilities").succeeded().output
    with (tmp_path / "out" / "predictions.csv").open() as text:
        cells = list(csv.DictReader(text))
    assert [row["class"] for row in cells] == ["'=red"] * 3 + ["blue sky"] * 3 + ["green"] * 3
    assert (tmp_path / "out" / "unreadable.csv").read_text().split() == ["file", str(tmp_path / "data" / "empty.jpg")]

    classifier = ssl_models.load(classifier_run)
    expected = classifier.probabilities(torch.stack([classifier.preprocess(row["file"]) for row in cells]))
    written = torch.tensor([[float(row[f"probability_{name}"]) for name in CLASSES] for row in cells])
    assert_close(written, expected, atol=1e-4, rtol=0)
    rows = ssl_models.predict(classifier_run, tmp_path / "data")
    assert rows[0] == {
        "file": cells[0]["file"],
        "class": "=red",
        "confidence": float(written[0].max().double().round(decimals=4)),
    }


def test_the_same_command_again_classifies_only_what_has_changed(predict, tmp_path):
    predict().succeeded()
    tinted(1, "green").save(tmp_path / "data" / "=red" / "000.png")
    assert "already holds 8 of the 9" in predict().succeeded().output
    assert read_predictions(tmp_path / "out")[0]["class"] == "green"


def test_an_edited_table_and_another_classifiers_folder_are_left_alone(predict, classify, tmp_path):
    predict().succeeded()
    classify(tmp_path / "other", "--epochs 0 --labels-per-class 3").succeeded()
    predict(f"--weights {tmp_path / 'other'}").refused("another classifier's predictions")
    file = tmp_path / "out" / "predictions.csv"
    edited = file.read_text().replace(",green,", ",teal,")
    file.write_text(edited)
    predict().refused("has been edited")
    assert file.read_text() == edited


@pytest.mark.distributed
def test_two_processes_write_the_table_of_one(predict, tmp_path):
    predict("--batch-size 4", processes=2).succeeded()
    predict(f"--output-dir {tmp_path / 'alone'}").succeeded()
    shared, alone = (read_predictions(tmp_path / name) for name in ("out", "alone"))
    assert shared == [{**row, "confidence": pytest.approx(row["confidence"], abs=2e-4)} for row in alone]


def test_a_backbone_is_refused_with_the_way_to_a_classifier(predict, twins_run, tmp_path):
    predict(f"--weights {twins_run}").refused("a backbone without classes", "train_classifier.py")
    assert not (tmp_path / "out").exists()


def export(run, name, folder, *flags):
    return Forked("export_weights", ["--weights", run, "--format", name, "--output-dir", folder, *flags]).wait()


@pytest.fixture(scope="module")
def vit_classifier(classify, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    save_transformers("dinov2", folder / "start")
    classify(folder / "run", f"--weights {folder / 'start'} --epochs 0").succeeded()
    return folder / "run"


def test_timm_opens_the_export_with_its_head_and_classes(vit_classifier, tmp_path):
    export(vit_classifier, "timm", tmp_path, "--no-check").succeeded()
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classifier = ssl_models.load(vit_classifier)
    image = tinted(4000, "green", "=red")
    assert model.pretrained_cfg["label_names"] == list(CLASSES)
    assert_close(
        model(transform(image)[None]).softmax(1),
        classifier.probabilities(classifier.preprocess(image)[None]),
        atol=0.01,
        rtol=0,
    )


@pytest.mark.slow
@pytest.mark.parametrize("crop", ["whole", "centre"])
@pytest.mark.parametrize("name", ["onnx", "timm", "transformers"])
def test_each_export_is_checked_from_a_raw_image_to_the_probabilities(vit_classifier, tmp_path, name, crop):
    assert "Checked in" in export(vit_classifier, name, tmp_path, "--crop", crop).succeeded().output
    record = json.loads((tmp_path / "export.json").read_text())
    assert (record["classes"], record["relative_error"] < 1e-4) == (list(CLASSES), True)


@pytest.mark.slow
def test_the_pipeline_gives_each_of_several_labels_its_own_probability(classify, colours, tmp_path):
    data = shutil.copytree(colours / "train" / "green", tmp_path / "data")
    rows = [f"{file.name},{('a', 'a|b', 'b')[number % 3]}" for number, file in enumerate(sorted(data.iterdir()))]
    (data / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    save_transformers("resnet", tmp_path / "start")
    classify(tmp_path / "run", f"--weights {tmp_path / 'start'} --data {data} --epochs 0").succeeded()
    assert "Checked in" in export(tmp_path / "run", "transformers", tmp_path / "export").succeeded().output


def test_an_export_never_drops_the_head_unasked(classifier_run, tmp_path):
    export(classifier_run, "torchvision", tmp_path).refused("no place for a head", "backbone/")
