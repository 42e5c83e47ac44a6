"""Ultralytics' format for segmentation, in the layouts of its own data sets and of Roboflow's exports."""

import numpy as np
import pytest
from PIL import Image
from support.dense import classes_in, open_splits, put, save
from support.files import picture

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.dense.data.check import has_dense_labels

LEFT_HALF = "1 0 0 0.49 0 0.49 1 0 1\n"
TOP_LEFT = "0 0 0 0.24 0 0.24 0.24 0 0.24\n"
ULTRALYTICS = "path: ../datasets/fruit\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: cherry\n  1: plum\n"
ROBOFLOW = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 2\nnames: ['cherry', 'plum']\n"


def write_yolo(folder, place="{kind}/{split}", description=ULTRALYTICS, splits=("train", "val")):
    """In each split, image 0 has two objects, 1 an empty text file, and 2 none."""
    for seed, split in enumerate(splits):
        images, labels = (folder / place.format(kind=kind, split=split) for kind in ("images", "labels"))
        for number in range(3):
            save(images / f"{number}.jpg", picture(3 * seed + number, 32, 16))
        put(labels / "0.txt", TOP_LEFT + LEFT_HALF)
        put(labels / "1.txt", "")
    if description is not None:
        put(folder / "data.yaml", description)
    return folder


def both_objects():
    mask = np.zeros((16, 32))
    mask[:, :16] = 2
    mask[:4, :8] = 1
    return mask


@pytest.mark.parametrize(
    ("layout", "location"),
    [
        ({}, ""),
        ({}, "data.yaml"),
        ({"place": "{split}/{kind}", "description": ROBOFLOW, "splits": ("train", "valid")}, ""),
    ],
    ids=["ultralytics", "its yaml file", "roboflow"],
)
def test_polygons_are_drawn_and_an_image_without_any_is_background(tmp_path, layout, location):
    splits = open_splits(write_yolo(tmp_path, **layout) / location)
    assert {name: len(images) for name, images in splits.items()} == {"train": 3, "val": 3}
    for images in splits.values():
        assert images.tasks[0].legend.names == ["background", "cherry", "plum"]
        np.testing.assert_equal(classes_in(images, 0), both_objects())
        assert not classes_in(images, 1).any()
        assert not classes_in(images, 2).any()


def test_without_a_yaml_file_the_folders_give_the_splits(tmp_path):
    write_yolo(tmp_path, description=None)
    assert open_splits(tmp_path)["val"].tasks[0].legend.names == ["background", "0", "1"]
    put(tmp_path / "classes.txt", "cherry\nplum\n")
    assert open_splits(tmp_path)["val"].tasks[0].legend.names == ["background", "cherry", "plum"]


def test_a_split_may_be_a_list_of_images(tmp_path):
    write_yolo(tmp_path, description="train: a.txt\nval: b.txt\nnames: [cherry, plum]\n")
    put(tmp_path / "a.txt", "./images/train/0.jpg\n/content/fruit/images/val/1.jpg\n")
    put(tmp_path / "b.txt", "./images/val/0.jpg\n")
    splits = open_splits(tmp_path)
    assert {name: len(images) for name, images in splits.items()} == {"train": 2, "val": 1}
    assert splits["train"].name(1).endswith("val/1.jpg")


def test_the_corners_are_those_of_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    picture(0, 16, 32).save(write_yolo(tmp_path) / "images/train/0.jpg", exif=exif)
    np.testing.assert_equal(classes_in(open_splits(tmp_path)["train"], 0), both_objects())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.2 0.2", r"a box and no polygon, such as that of .*1\.txt, line 2"),
        ("2 0 0 1 0 1 1", r"1\.txt, line 2, .* names only 2 classes"),
        ("1 0 0 30 0 30 12", "shares of the image's width and height"),
        ("1 0 0 1 0 1 1 0.9", "7 numbers follow its class"),
        ("1 0,1 0,1 0,5 0,1 0,5 0,5", "only numbers"),
    ],
)
def test_a_line_that_is_no_polygon_is_named(tmp_path, line, cause):
    put(write_yolo(tmp_path) / "labels/val/1.txt", f"{TOP_LEFT}{line}\n")
    with pytest.raises(UserError, match=cause):
        open_splits(tmp_path)


def test_an_image_whose_label_has_another_name_does_not_pass_for_background(tmp_path):
    put(write_yolo(tmp_path) / "labels/train/2_old.txt", LEFT_HALF)
    with pytest.raises(UserError, match=r"2_old\.txt is named like no image, while .*2\.jpg has no text file"):
        open_splits(tmp_path)


def test_a_set_for_detection_is_plain_images_unless_a_task_asks_for_masks(tmp_path):
    assert has_dense_labels(DataConfig(data=str(write_yolo(tmp_path))))
    for split in ("train", "val"):
        put(tmp_path / f"labels/{split}/0.txt", "1 0.5 0.5 0.2 0.2\n")
    assert not has_dense_labels(DataConfig(data=str(tmp_path)))
    with pytest.raises(UserError, match="has only boxes"):
        open_splits(tmp_path)
