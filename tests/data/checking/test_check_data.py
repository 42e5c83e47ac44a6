import json
import shutil

import numpy as np
import pytest
from support.dense import TASKS, save, write_dense
from support.files import write_images
from support.processes import Forked
from support.videos import scenes, write_video


@pytest.mark.parametrize("workers", [0, 2])
def test_the_report_counts_everything_and_names_every_bad_file(tmp_path, workers):
    write_images(tmp_path / "data" / "train", 9)
    write_images(tmp_path / "data" / "val", 2)
    (tmp_path / "data" / "train" / "dog" / "empty.jpg").touch()
    (tmp_path / "data" / "val" / "cat" / "raw.cr2").touch()
    flags = ["--data", tmp_path / "data", "--num-workers", workers, "--json", tmp_path / "report.json"]
    output = Forked("check_data", flags).wait().refused("1 image(s) cannot be read").output
    assert "empty.jpg: it is empty" in output
    assert "1 .cr2 file(s)" in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["train"]["images"], report["train"]["classes"]) == (10, {"cat": 5, "dog": 5})
    assert (report["train"]["width"], report["train"]["height"]) == ([36, 38, 42], [40, 42, 44])
    assert (report["val"]["images"], report["val"]["broken"]) == (2, [])


def test_sound_data_passes(images):
    assert "64 images" in Forked("check_data", ["--data", images]).wait().succeeded().output


def report_on(folder, flags=""):
    result = Forked("check_data", f"--data {folder} --json {folder.parent}/report.json {flags}".split()).wait()
    return result, json.loads((folder.parent / "report.json").read_text())


def test_shared_and_ignored_files_and_a_split_of_one_class(tmp_path):
    write_images(tmp_path / "data/train", 4), write_images(tmp_path / "data/val", 1, ["dog"], first_seed=9)
    shutil.copy(tmp_path / "data/train/cat/000.jpg", tmp_path / "data/val/dog/copy.jpg")
    (tmp_path / "data/notes.docx").touch()
    result, report = report_on(tmp_path / "data")
    assert "1 are also in train" in result.succeeded().output
    same = {"file": f"{tmp_path}/data/val/dog/copy.jpg", "same_as": f"{tmp_path}/data/train/cat/000.jpg"}
    assert (report["val"]["shared"], report["val"]["classes"]) == ({"train": [same]}, {"dog": 2})
    assert "1 .docx" in report["val"]["notes"][0]


def test_dense_labels(tmp_path):
    data = write_dense(tmp_path / "data", 5, size=(8, 8))
    for number, file in enumerate(sorted(data.glob("rooms/*/*"))):
        save(file, np.full((8, 8), number, np.uint8))
    for file in data.glob("edges/*/*"):
        save(file, np.zeros((8, 8), np.uint8))
    (data / "depth/dog/001.png").write_bytes(b"x")
    result, report = report_on(data, f"--tasks {TASKS}")
    result.refused("1 image(s) cannot be read", "2 problem(s)")
    tasks = report["all"]["tasks"]
    assert (tasks["rooms"]["pixels"], tasks["depth"]["labels"]) == ({"0": 64, "1": 64, "2": 64}, 3)
    assert "holds 4, but the classes are 0 to 2" in tasks["rooms"]["wrong"][0]["reason"]
    assert "hold only 0" in tasks["edges"]["problems"][0]
    result, report = report_on(data)
    assert (set(report["all"]["tasks"]), "rooms in" in result.output) == ({"depth", "normals", "edges"}, True)


def test_videos(tmp_path):
    write_video(tmp_path / "data/train/a/1.mp4", scenes(0, 2))
    write_video(tmp_path / "data/train/b/2.mp4", scenes(9, 3))
    shutil.copytree(tmp_path / "data/train/a", tmp_path / "data/test/a")
    (tmp_path / "data/test/a/empty.mp4").touch()
    result, report = report_on(tmp_path / "data")
    result.refused("1 video(s) cannot be read")
    train = report["train"]
    assert (train["videos"], train["classes"], train["width"][0], train["length"][2]) == (2, {"a": 1, "b": 1}, 64, 2.8)
    assert len(report["test"]["shared"]["train"]) == 1


def test_a_class_named_mask_is_no_dense_label(tmp_path):
    result, report = report_on(write_images(tmp_path / "data", 4, ("mask", "no_mask")))
    assert (result.status, report["all"]["classes"]) == (0, {"mask": 2, "no_mask": 2})
