"""Segmentation data as it is downloaded or exported, with its real names, extra files and conventions of values."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from support.dense import open_for_training, put, save
from support.processes import ROOT
from support.scripts import parse

from ssl_models.core.errors import UserError
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.sources.label_names import match_labels
from ssl_models.dense.classes.legend import voc_colours
from ssl_models.dense.probe.masks import open_masked, stored_mask
from ssl_models.dense.scores.maps import as_file
from ssl_models.dense.tasks import Task

NAN = np.nan
COLOURS = np.uint8([[128, 64, 128], [0, 0, 192], [0, 0, 0], [64, 192, 0]])
CLASS_DICT = "name,r,g,b\nRoad,128, 64, 128\nSidewalk,0, 0, 192\nVoid,0, 0, 0\nWall,64, 192, 0\n"


def stripes(number, values):
    """(32, 64): a stripe for each of four values, turned by the image's number."""
    return np.tile(np.roll(values, number, 0).repeat(16, 0), (32, 1, *[1] * (np.ndim(values) - 1)))


def write(root, files, values, splits=("train", "val"), palette=False):
    """Images 0 to 3 and 4 to 5. `files` are an image's path, its mask's, and those of further masks."""
    for number in range(6):
        image, *masks = (root / x.format(split=splits[number > 3], n=number) for x in files)
        save(image, Image.new("RGB", (64, 32), (40 * number,) * 3))
        for at, file in enumerate(masks):
            mask = Image.fromarray(stripes(number + at, np.uint8(values)))
            if palette:
                mask.putpalette(voc_colours(np.arange(256)).tobytes())
            save(file, mask)
    return root


def opened(root, tasks="segmentation", flags=""):
    return open_for_training(f"--data {root} --tasks {tasks} {flags}")


def probed(root, flags=""):
    return open_masked(parse(ROOT / "scripts/evaluate_backbone.py", f"--protocol dense --data {root} {flags}".split()))


def number_of(images, index):
    return round(decode_as(images.read(index), None, 64)[0].getpixel((0, 0))[0] / 40)


def check(root, classes, tasks="segmentation"):
    """Training and the probe pair each image with its own mask, and the resolved settings read it the same."""
    data, config = opened(root, tasks)
    again, same = opened(root, " ".join(config.data.tasks))
    (task,) = data.train.tasks
    assert same.data.tasks == config.data.tasks
    assert (
        again.train.tasks[0].full_legend
        == task.full_legend
        == Task.from_json(json.loads(json.dumps(task.to_json()))).full_legend
    )
    for images, numbers in [(data.train, range(4)), (data.evaluation, range(4, 6)), (again.evaluation, range(4, 6))]:
        assert sorted(number_of(images, at) for at in range(len(images))) == list(numbers)
        for at in range(len(images)):
            np.testing.assert_equal(images.sample(at, None, 64).labels[..., 0], stripes(number_of(images, at), classes))
    if tasks == "segmentation" and task.table != "labels":
        stored = [255 if np.isnan(x) else task.full_legend.values[x] for x in classes]
        for masked in probed(root):
            for at in range(len(masked)):
                np.testing.assert_equal(stored_mask(masked, at, (32, 64)), stripes(number_of(masked, at), stored))
    return task


def test_camvid_as_segnet_has_it(tmp_path):
    write(tmp_path, ["{split}/0001TP_00{n}.png", "{split}annot/0001TP_00{n}.png"], [0, 3, 10, 11])
    for split, numbers in {"train": range(4), "val": range(4, 6)}.items():
        lines = (
            f"/SegNet/CamVid/{split}/0001TP_00{n}.png /SegNet/CamVid/{split}annot/0001TP_00{n}.png\n" for n in numbers
        )
        put(tmp_path / f"{split}.txt", "".join(lines))
    assert check(tmp_path, [0, 3, 10, NAN]).classes == 11
    check(tmp_path, [0, 3, 10, NAN], "segmentation:classes=11,ignore=11")
    assert check(tmp_path, [0, 3, 10, NAN], "segmentation:ignore=11").classes == 11
    assert check(tmp_path, [0, 3, 10, NAN], "segmentation:table=camvid").legend.names[3] == "road"


def kaggle_camvid(root):
    put(root / "CamVid/class_dict.csv", CLASS_DICT)
    return write(root, ["CamVid/{split}/0016E5_0{n}.png", "CamVid/{split}_labels/0016E5_0{n}_L.png"], COLOURS)


def test_camvid_in_colours(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    task = check(kaggle_camvid(tmp_path), [0, 1, NAN, 2])
    assert task.legend.names == ["Road", "Sidewalk", "Wall"]
    assert "3 classes, from CamVid/class_dict.csv, read by their colours" in caplog.text
    assert "Ignored: Void" in caplog.text
    assert check(tmp_path, [0, 1, 2, 3], "segmentation:classes=4").legend.names[2] == "Void"
    check(shutil.make_archive(str(tmp_path / "archive"), "zip", tmp_path, "CamVid"), [0, 1, NAN, 2])


def test_a_prediction_has_the_users_colours_and_numbers(tmp_path):
    (task,) = opened(kaggle_camvid(tmp_path))[0].train.tasks
    (tmp_path / "a.png").write_bytes(as_file(task, torch.tensor([[[0.0, 1, 2]]]), "a")[1])
    assert np.asarray(Image.open(tmp_path / "a.png")).tolist() == [[0, 1, 3]]
    assert np.asarray(Image.open(tmp_path / "a.png").convert("RGB")).tolist() == [COLOURS[[0, 1, 3]].tolist()]


def test_pascal_voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    files = [
        "JPEGImages/2007_00003{n}.jpg",
        "SegmentationClass/2007_00003{n}.png",
        "SegmentationObject/2007_00003{n}.png",
    ]
    write(root, files, [0, 15, 8, 255], palette=True)
    save(root / "JPEGImages/2012_004331.jpg", Image.new("RGB", (64, 32)))
    put(root / "Annotations/2007_000030.xml", "<annotation/>")
    for name, numbers in {"train": range(4), "val": range(4, 6), "trainval": range(6)}.items():
        put(root / f"ImageSets/Segmentation/{name}.txt", "".join(f"2007_00003{n}\n" for n in numbers))
        put(root / f"ImageSets/Main/{name}.txt", "2012_004331\n")
    task = check(tmp_path, [0, 15, 8, NAN])
    assert (task.classes, task.legend.names[15]) == (21, "person")


@pytest.mark.parametrize("wrappers", [("", ""), ("leftImg8bit_trainvaltest/", "gtFine_trainvaltest/")])
def test_cityscapes(tmp_path, wrappers):
    stem = "{split}/aachen/aachen_00000{n}_000019"
    masks = [f"{wrappers[1]}gtFine/{stem}_gtFine_{kind}.png" for kind in ("labelIds", "instanceIds", "color")]
    write(tmp_path, [f"{wrappers[0]}leftImg8bit/{stem}_leftImg8bit.png", *masks], [7, 26, 1, 33])
    put(tmp_path / f"{wrappers[1]}gtFine/train/aachen/aachen_000000_000019_gtFine_polygons.json", "{}")
    put(tmp_path / "license.txt", "Cityscapes")
    task = check(tmp_path, [0, 13, NAN, 18])
    assert (task.classes, task.legend.names[13]) == (19, "car")
    check(tmp_path, [0, 13, NAN, 18], "segmentation:classes=19")
    check(tmp_path, [7, 26, 1, 33], "segmentation:classes=34")


def test_ade20k(tmp_path):
    root = tmp_path / "ADEChallengeData2016"
    files = ["images/{split}/ADE_0000000{n}.jpg", "annotations/{split}/ADE_0000000{n}.png"]
    write(root, files, [0, 1, 2, 150], ("training", "validation"))
    names = ["wall", "building, edifice", *(f"thing {chr(97 + at % 26)}{at}" for at in range(148))]
    rows = "".join(f"{at}\t0.1576\t11664\t1172\t{name}\n" for at, name in enumerate(names, 1))
    put(root / "objectInfo150.txt", f"Idx\tRatio\tTrain\tVal\tName\n{rows}")
    put(root / "sceneCategories.txt", "".join(f"ADE_train_0000000{n} airport_terminal\n" for n in range(6)))
    assert check(tmp_path, [NAN, 0, 1, 149]).legend.names[:2] == names[:2]
    assert check(tmp_path, [0, 1, 2, 150], "segmentation:first=0").legend.names[0] == "background"


def test_roboflow_masks(tmp_path):
    write(
        tmp_path,
        ["{split}/f{n}_jpg.rf.a{n}c9.jpg", "{split}/f{n}_jpg.rf.a{n}c9_mask.png"],
        [0, 1, 2, 0],
        ("train", "valid"),
    )
    for split in ("train", "valid"):
        put(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, crack\n2, pothole")
    put(tmp_path / "README.roboflow.txt", "This dataset was exported via roboflow.com")
    assert check(tmp_path, [0, 1, 2, 0]).legend.names == ["background", "crack", "pothole"]


@pytest.mark.parametrize(
    "files",
    [
        ["{split}/{n}_sat.jpg", "{split}/{n}_mask.png"],
        ["{split}/{n}.jpg", "{split}/{n}.png"],
        ["{split}/{n}.png", "{split}/{n}-anything.png"],
        ["{split}/case{n}/image.png", "{split}/case{n}/mask.png"],
        ["{split}/images/{n}.png", "{split}/images/{n}_mask.png"],
        ["{split}/{n}.jpg", "{split}_masks/{n}_mask.png"],
        ["{split}_images/img_{n}.jpg", "{split}_masks/seg_{n}.png"],
        ["img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}_manual1.png"],
        ["{split}/Images/{n}.jpg", "{split}/Ground Truth/{n}_Segmentation.png"],
    ],
)
def test_kaggle_layouts(tmp_path, files):
    put(tmp_path / "class_dict.csv", CLASS_DICT)
    check(write(tmp_path, files, COLOURS), [0, 1, NAN, 2])


@pytest.mark.parametrize(
    ("names", "tasks"),
    [
        ("void a b c", "segmentation"),
        ("rest a b c", "segmentation:ignore=0"),
        ("a b c", "segmentation:first=1,ignore=0"),
    ],
)
def test_a_list_of_names_whose_classes_begin_at_1(tmp_path, names, tasks):
    put(
        write(tmp_path, ["{split}/images/{n}.jpg", "{split}/masks/{n}.png"], [0, 1, 2, 3]) / "classes.txt",
        names.replace(" ", "\n"),
    )
    assert check(tmp_path, [NAN, 0, 1, 2], tasks).legend.names == ["a", "b", "c"]


def test_a_split_without_masks_is_left_out(tmp_path):
    write(tmp_path, ["train/{n}.jpg", "train_masks/{n}_mask.png"], [0, 1, 0, 1])
    save(tmp_path / "test/9.jpg", Image.new("RGB", (64, 32)))
    data = opened(tmp_path)[0]
    assert (len(data.train), len(data.evaluation)) == (5, 1)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ([0, 1, 3, 255], [0, 1, 3, NAN]),
        ([1, 2, 3, 1], [0, 1, 2, 0]),
        ([0, 255, 0, 0], [0, 1, 0, 0]),
        ([0, 85, 170, 255], [0, 1, 2, 3]),
    ],
)
def test_without_a_table_the_labels_give_the_classes(tmp_path, values, classes):
    check(write(tmp_path, ["{split}/images/{n}.jpg", "{split}/masks/{n}.png"], values), classes)


def test_each_wrong_file_is_named(tmp_path, caplog):
    caplog.set_level("INFO")
    labels = kaggle_camvid(tmp_path) / "CamVid/train_labels"
    save(labels / "0016E5_09_L.png", stripes(0, COLOURS))
    save(labels / "0016E5_01_L.png", stripes(1, COLOURS)[::2, ::2])
    opened(tmp_path)
    assert "named like no image, such as " + str(labels / "0016E5_09_L.png") in caplog.text
    assert "0016E5_01_L.png is 32x16 pixels, and its image 64x32" in caplog.text
    save(labels / "0016E5_01_L.png", stripes(1, COLOURS)[:, :32])
    with pytest.raises(UserError, match=r"0016E5_01_L\.png is 32x32 pixels"):
        opened(tmp_path)
    save(labels / "0016E5_01_L.png", stripes(1, COLOURS + np.uint8([[0], [0], [0], [1]])))
    with pytest.raises(UserError, match=r"0016E5_01_L\.png has the colour \(65, 193, 1\)"):
        opened(tmp_path)


def test_what_is_ambiguous_names_the_choices(tmp_path):
    write(tmp_path, ["{split}/images/{n}.jpg", "{split}/masks_a/{n}.png", "{split}/masks_b/{n}.png"], COLOURS)
    with pytest.raises(UserError, match="segmentation:source=masks_a or segmentation:source=masks_b"):
        opened(tmp_path)
    with pytest.raises(UserError, match="--mask-column: masks_a, masks_b"):
        probed(tmp_path)
    with pytest.raises(UserError, match="no table gives the colours' classes"):
        opened(tmp_path, "a:source=masks_a,kind=classes")
    put(tmp_path / "class_dict.csv", CLASS_DICT)
    put(tmp_path / "label_colors.txt", "0 0 192\tA\n128 64 128\tB\n0 0 0\tC\n64 192 0\tD\n")
    with pytest.raises(UserError, match=r"a:table=class_dict\.csv or label_colors\.txt"):
        opened(tmp_path, "a:source=masks_a,kind=classes")
    check(tmp_path, [1, 0, 2, 3], "a:source=masks_a,table=label_colors.txt")
    train, _ = probed(tmp_path, "--mask-column masks_b --class-table label_colors.txt")
    assert train.tasks[0].legend.names == list("ABCD")


def test_other_data_must_number_the_classes_alike(tmp_path):
    for name, table in {"a": "cat\ndog\nsky\n", "b": "dog\ncat\nsky\n"}.items():
        put(write(tmp_path / name, ["images/{n}.jpg", "masks/{n}.png"], [0, 1, 2, 0]) / "classes.txt", table)
    with pytest.raises(UserError, match="stores cat as 1, and not as 0"):
        opened(tmp_path / "a", flags=f"--eval-data {tmp_path}/b")


def coco_document(numbers, categories, name):
    blob = np.asfortranarray(np.random.default_rng(0).random((32, 64)) < 0.3, np.uint8)
    runs = coco_masks.encode(blob * np.uint8(np.arange(64) >= 48))
    outlines = [
        [[2.5, 3, 30.2, 4.4, 20, 28.9], [1, 20, 6, 20, 6, 30, 1, 30]],
        [[15, 8, 20, 8, 20, 14, 15, 14]],
        {"size": [32, 64], "counts": runs["counts"].decode()},
        {"size": [32, 64], "counts": [32 * 36 + 3, 40, 32 * 28 - 43]},
    ]
    ids = [x["id"] for x in categories[-2:]]
    objects = [(n, at) for n in numbers for at in reversed(range(n % 5))]
    return {
        "info": {"year": 2017},
        "images": [{"id": 100 + n, "file_name": name.format(n=n), "height": 32, "width": 64} for n in numbers],
        "annotations": [
            {
                "id": 10 * n + at,
                "image_id": 100 + n,
                "category_id": ids[at % 2],
                "segmentation": outlines[at],
                "iscrowd": int(at == 3),
            }
            for n, at in objects
        ],
        "categories": categories,
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("image", "labels", "splits", "categories"),
    [
        (
            "{split}2017/00000{n}.jpg",
            "annotations/instances_{split}2017.json",
            ("train", "val"),
            [(1, "person", "person"), (13, "stop sign", "outdoor")],
        ),
        (
            "{split}/a{n}.rf.jpg",
            "{split}/_annotations.coco.json",
            ("train", "valid"),
            [(0, "pets", "none"), (1, "person", "pets"), (2, "stop sign", "pets")],
        ),
        ("images/{n}.jpg", "{split}.json", ("train", "test"), [(0, "person", ""), (1, "stop sign", "")]),
    ],
)
def test_coco_masks_equal_those_of_pycocotools(tmp_path, image, labels, splits, categories):
    write(tmp_path, [image], [], splits)
    put(tmp_path / "annotations/captions_train2017.json", '{"images": [], "annotations": []}')
    categories = [dict(zip(("id", "name", "supercategory"), x, strict=True)) for x in categories]
    for split, numbers in zip(splits, (range(4), range(4, 6)), strict=True):
        put(
            tmp_path / labels.format(split=split),
            json.dumps(coco_document(numbers, categories, image.rpartition("/")[2])),
        )
    data = opened(tmp_path)[0]
    names = data.train.tasks[0].legend.names
    assert names == ["background", "person", "stop sign"]
    assert (len(data.train), len(data.evaluation)) == (4, 2) == tuple(len(x) for x in probed(tmp_path))
    for split, images in zip(splits, (data.train, data.evaluation), strict=True):
        theirs = COCO(tmp_path / labels.format(split=split))
        for at in range(len(images)):
            expected = np.zeros((32, 64))
            for one in sorted(
                theirs.imgToAnns[100 + number_of(images, at)], key=lambda x: -int(theirs.annToMask(x).sum())
            ):
                expected[theirs.annToMask(one) > 0] = names.index(theirs.cats[one["category_id"]]["name"])
            np.testing.assert_equal(images.sample(at, None, 64).labels[..., 0], expected)


AFFIX = st.sampled_from(["", "_l", "-sat", "_gtfine_labelids", ".seg", "mask", "_leftimg8bit"])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 999), min_size=3, max_size=12, unique=True), AFFIX, AFFIX, st.randoms())
def test_any_constant_endings_pair_each_image_with_its_own_label(numbers, of_images, of_labels, random):
    shuffled = random.sample(numbers, len(numbers))
    places = match_labels([(f"a_{x}{of_images}",) for x in numbers], [(f"a_{x}{of_labels}",) for x in shuffled], str)
    assert [shuffled[at] for at in places] == numbers
