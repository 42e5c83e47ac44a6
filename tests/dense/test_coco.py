"""COCO's JSON as programs write it: every object is drawn, or named in a refusal."""

import json
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as pycocotools_mask
from support.dense import classes_in, open_whole, put, save
from support.files import picture

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import read_npy
from ssl_models.dense.data.check import inspect_sample
from ssl_models.dense.labels.coco import _ImageFinder
from ssl_models.dense.labels.coco_masks import CocoMasks
from ssl_models.dense.labels.drawn_masks import Outlines

CAR = 1
PERSON = 2


def square(left, top, side=10):
    return [[left, top, left + side, top, left + side, top + side, left, top + side]]


def write_coco(folder, objects, file="instances.json", names=("0.png", "1.png"), side=32):
    """Each object is an image's id, a category and an outline."""
    for number, name in enumerate(names):
        save(folder / "images" / name, picture(number, 32, 32))
    document = {
        "images": [{"id": at, "file_name": name, "height": side, "width": side} for at, name in enumerate(names)],
        "annotations": [
            {"image_id": image, "category_id": category, "segmentation": outline}
            for image, category, outline in objects
        ],
        "categories": [{"id": CAR, "name": "car"}, {"id": PERSON, "name": "person"}],
    }
    put(folder / "annotations" / file, json.dumps(document))
    return folder


def pixels_of_classes(folder, index=0):
    return np.bincount(classes_in(open_whole(folder), index).astype(int).ravel(), minlength=3)[1:].tolist()


def masks_of(height, width, objects):
    return CocoMasks(Outlines(["a"], [json.dumps([height, width, objects])]))


def compressed(mask):
    return pycocotools_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()


def test_an_image_has_the_objects_of_all_files_that_describe_it(tmp_path):
    write_coco(tmp_path, [(0, CAR, square(2, 2))], "instances_cars.json")
    write_coco(tmp_path, [(1, PERSON, square(20, 20, 5))], "people.json", names=("1.png", "0.png"))
    assert pixels_of_classes(tmp_path) == [100, 25]


@pytest.mark.parametrize(
    "found",
    [
        (0.0, 1.0, square(2, 2)),
        ("0", "1", square(2, 2)),
        (0, CAR, square(2, 2)[0]),
        (0, CAR, [[2, 2], [12, 2], [12, 12], [2, 12]]),
        (0, CAR, [[[2, 2], [12, 2], [12, 12], [2, 12]]]),
    ],
    ids=["ids as floats", "ids as text", "one flat list", "pairs", "a list of pairs"],
)
def test_other_spellings_of_an_object(tmp_path, found):
    assert pixels_of_classes(write_coco(tmp_path, [found])) == [100, 0]


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ((7, CAR, square(2, 2)), "the image_id 7, which is not among its images"),
        ((0, 9, square(2, 2)), "the category 9"),
        ((1, PERSON, []), r"no polygon or run lengths, such as a person in 1\.png"),
        ((1, PERSON, [[2, 2, 9, 9]]), r"no polygon or run lengths, such as a person in 1\.png"),
    ],
)
def test_an_object_that_cannot_be_drawn_is_named(tmp_path, found, cause):
    with pytest.raises(UserError, match=cause):
        open_whole(write_coco(tmp_path, [(0, CAR, square(2, 2)), found]))


def test_an_image_with_a_box_alone_can_be_left_out(tmp_path):
    write_coco(tmp_path, [(0, CAR, square(2, 2)), (1, PERSON, [])])
    assert len(open_whole(tmp_path, exclude=("1.png",))) == 1


def test_missing_images_are_refused_only_where_others_stand_in_their_place(tmp_path):
    write_coco(tmp_path, [(0, CAR, square(2, 2)), (1, CAR, square(2, 2))])
    (tmp_path / "images/1.png").rename(tmp_path / "images/1 (copy).png")
    with pytest.raises(UserError, match=r"missing, such as 1\.png, while images such as .*copy"):
        open_whole(tmp_path)
    (tmp_path / "images/1 (copy).png").unlink()
    assert len(open_whole(tmp_path)) == 1


@pytest.mark.parametrize("counts", [compressed(np.eye(16)), compressed(np.eye(64)), [3, 4], "", "\x7f\x7f"])
def test_run_lengths_must_cover_their_image(counts):
    with pytest.raises(BrokenImage, match="run lengths"):
        masks_of(32, 32, [[CAR, {"size": [32, 32], "counts": counts}]]).read(0)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 0.0005, 0.05, 0.5, 0.999, 1]))
def test_run_lengths_give_the_mask_that_pycocotools_compressed(height, width, share):
    mask = np.random.default_rng(height).random((height, width)) < share
    outline = {"size": [height, width], "counts": compressed(mask)}
    np.testing.assert_equal(read_npy(masks_of(height, width, [[CAR, outline]]).read(0)), mask)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_no_object_is_drawn_as_a_mask_of_its_own():
    """Its cost would be that of the whole image. Each array of that size shows as a rise of the memory in use."""
    side = 1000

    def arrays_of_that_size(count):
        masks = masks_of(side, side, [[CAR, square(20 * at, 20 * at)] for at in range(count)])
        made = 0

        def on_line(frame, event, argument):
            nonlocal made, before
            now, peak = tracemalloc.get_traced_memory()
            made += peak - before >= side * side
            before = now
            tracemalloc.reset_peak()
            return on_line

        before = 0
        with traced(on_line):
            peak_bytes(lambda: masks.read(0))
        return made

    assert 0 < arrays_of_that_size(30) == arrays_of_that_size(1)


@contextmanager
def traced(on_line):
    earlier = sys.gettrace()
    sys.settrace(on_line)
    try:
        yield
    finally:
        sys.settrace(earlier)


def test_finding_an_image_takes_the_same_steps_however_often_its_name_repeats():
    def lines_run(count):
        finder = _ImageFinder([f"images/case{at}/image.png" for at in range(count)], range(count))
        events = []

        def on_line(frame, event, argument):
            events.append(event)
            return on_line

        with traced(on_line):
            found = finder.find("case1/image.png", "annotations/instances.json")
        assert found == [1]
        return len(events)

    assert lines_run(300) == lines_run(3)


@pytest.mark.slow
def test_the_largest_mask_is_checked_in_under_a_gigabyte(tmp_path):
    side = 16384
    write_coco(tmp_path, [(0, CAR, square(0, 0, side // 2))], names=("0.png",), side=side)
    findings = []
    assert peak_bytes(lambda: findings.append(inspect_sample(open_whole(tmp_path), None, 0))) < 10**9
    background, car = findings[0].more["segmentation"].class_pixels.values()
    assert car / (background + car) == pytest.approx(0.25, abs=1e-3)
