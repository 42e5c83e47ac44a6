"""What the values of masks mean, as scientific programs store them, in training and in the dense probe alike."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.dense import classes_in, open_whole, put, save, write_masks
from support.files import picture
from support.rasters import write_tiff

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import build
from ssl_models.data.pixels.levels import decode_as
from ssl_models.dense.labels.files import WrongLabel, check_shape
from ssl_models.dense.probe.masks import ignored_value, open_masked, stored_mask
from ssl_models.evaluation.config import EvaluationConfig

NAN = np.nan


def stripes(values, dtype=np.uint8):
    return np.array([values], dtype).repeat(8, 1).repeat(16, 0)


def probed(folder, **settings):
    """The dense probe's first mask, with NaN for the pixels that it ignores."""
    other = folder.with_name("other")
    shutil.copytree(folder, other, dirs_exist_ok=True)
    for seed, file in enumerate(sorted(other.glob("images/*")), 100):
        save(file, picture(seed, *Image.open(file).size))
    config = build(EvaluationConfig, {"protocol": "dense", "data": str(folder), "eval_data": str(other), **settings})
    train, _ = open_masked(config)
    mask = stored_mask(train, 0, decode_as(train.read(0), None, 4096)[1][::-1])
    return np.where(mask == ignored_value(train.tasks[0]), NAN, mask)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("stored", "options", "wanted"),
    [
        (stripes([0, 1, 2], np.float64), {}, [0, 1, 2]),
        (stripes([0, 1, NAN], np.float32), {"compression": "zlib"}, [0, 1, NAN]),
        (stripes([0, 1, -1], np.int16), {"tile": (16, 16)}, [0, 1, NAN]),
        (stripes([0, 1, -9999], np.int32), {}, [0, 1, NAN]),
        (stripes([0, 1, 2], np.int64), {}, [0, 1, 2]),
        (stripes([0, 1, 15]), {"nodata": 15}, [0, 1, NAN]),
        (stripes([0, 1, 65535], np.uint16), {"nodata": 65535}, [0, 1, NAN]),
        (stripes([0, 1, 1], bool), {}, [0, 1, 1]),
        (stripes([0, 1, 2]), {"photometric": "miniswhite"}, [0, 1, 2]),
        (stripes([0, 1, 2], np.uint16), {"photometric": "miniswhite"}, [0, 1, 2]),
    ],
)
def test_tiff_masks_of_any_type(data, stored, options, wanted):
    for number in range(2):
        save(data / f"images/{number}.png", picture(number, 24, 16))
        write_tiff(data / f"masks/{number}.tif", stored, **options)
    images = open_whole(data)
    np.testing.assert_equal(classes_in(images, 0), stripes(wanted, float))
    np.testing.assert_equal(classes_in(images.tiled(16), 1), stripes(wanted, float)[:, 8:])
    np.testing.assert_equal(probed(data), stripes(wanted, float))


def test_black_and_white_are_two_classes_unless_white_is_declared_unlabelled(data):
    write_masks(data, [stripes([0, 255, 255])] * 2)
    for tasks in ("segmentation", "segmentation:classes=2"):
        np.testing.assert_equal(classes_in(open_whole(data, tasks), 0), stripes([0, 1, 1]))
    np.testing.assert_equal(probed(data), stripes([0, 255, 255]))
    np.testing.assert_equal(probed(data, ignore_value=255), stripes([0, NAN, NAN], float))
    put(data / "classes.txt", "membrane\ncell\n")
    images = open_whole(data)
    assert images.tasks[0].legend.names == ["membrane", "cell"]
    np.testing.assert_equal(classes_in(images, 0), stripes([0, 1, 1]))


def test_among_values_that_are_spread_out_white_is_a_class_unless_it_is_declared_unlabelled(data):
    write_masks(data, [stripes([0, 128, 255])] * 2)
    np.testing.assert_equal(probed(data), stripes([0, 128, 255]))
    np.testing.assert_equal(probed(data, ignore_value=255), stripes([0, 128, NAN], float))
    np.testing.assert_equal(classes_in(open_whole(data, "segmentation:ignore=255"), 0), stripes([0, 1, NAN], float))


def shrunk_discs(*values):
    """A mask that was resized smoothly."""
    image = Image.new("L", (256, 256))
    for at, value in enumerate(values):
        ImageDraw.Draw(image).circle((64 + 120 * at, 128), 55, value)
    return np.asarray(image.resize((64, 64), Image.Resampling.BILINEAR))


def test_the_soft_edges_of_one_object_go_to_the_nearer_class(data):
    mask = shrunk_discs(255)
    images = open_whole(write_masks(data, [mask, np.zeros_like(mask)]))
    assert len(np.unique(mask)) > 20
    assert images.tasks[0].classes == 2
    np.testing.assert_equal(classes_in(images, 0), mask > 127)
    np.testing.assert_equal(probed(data), 255 * (mask > 127))


def test_the_soft_edges_of_several_classes_are_refused(data):
    write_masks(data, [shrunk_discs(100, 200)] * 2)
    for read in (open_whole, probed):
        with pytest.raises(UserError, match="Resize them by the nearest neighbour"):
            read(data)


def test_of_two_sensors_the_chosen_one_finds_its_labels(data):
    for number in range(2):
        for sensor in ("S1", "S2"):
            write_tiff(data / f"{sensor}/Spain_{number}_{sensor}Hand.tif", stripes([number, 500, 900], np.int16))
        write_tiff(data / f"Labels/Spain_{number}_LabelHand.tif", stripes([number, 1, -1], np.int16))
    with pytest.raises(UserError, match="Add --image-column s1 or --image-column s2"):
        open_whole(data)
    images = open_whole(data, image_column="s2")
    assert images.name(1).endswith("Spain_1_S2Hand.tif")
    np.testing.assert_equal(images.label(images.tasks[0], 1, (16, 24))[..., 0], stripes([1, 1, NAN], float))


@pytest.mark.parametrize("label", [(375, 1242), (374, 1242), (187, 621), (188, 621), (94, 311), (750, 2484)])
def test_a_label_may_be_a_scaled_copy_of_its_image(data, label):
    save(data / "images/0.png", Image.new("L", (1242, 375)))
    save(data / "masks/0.png", np.uint8(np.arange(label[1]) >= label[1] / 2)[None].repeat(label[0], 0))
    assert classes_in(open_whole(data), 0).mean() == pytest.approx(0.5, abs=0.003)


@pytest.mark.parametrize("label", [(352, 1216), (370, 1242), (384, 1248), (1242, 375)])
def test_a_label_that_was_cropped_padded_or_turned_is_refused(label):
    with pytest.raises(WrongLabel, match=r"not the shape of its image a\.png, 1242x375"):
        check_shape(label, (375, 1242), "a.png")
