import json

import pytest
from support.files import write_images
from support.processes import Forked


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
