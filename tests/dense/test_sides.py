"""A mirror image of a left arm is a right arm."""

from dataclasses import replace

import numpy as np
import pytest
from support.dense import put, write_masks

from ssl_models import Preprocessing, UserError
from ssl_models.core.randomness import hash_keys
from ssl_models.core.settings.fields import build
from ssl_models.dense.classes.legend import Legend, LegendEntry
from ssl_models.dense.classes.sides import find_sides
from ssl_models.dense.data.reader import DenseReader
from ssl_models.dense.data.views import DenseViews
from ssl_models.dense.tasks import parse_tasks
from ssl_models.methods.multitask.build import open_dense_data
from ssl_models.methods.multitask.config import MultiTaskConfig


def sides_of(names):
    (task,) = parse_tasks([f"body:classes={len(names)}"])
    return find_sides([replace(task, legend=Legend(tuple(LegendEntry(at, name) for at, name in enumerate(names))))])


@pytest.mark.parametrize(
    "pair",
    [
        ("left_arm", "right_arm"),
        ("Left-shoe", "Right-shoe"),
        ("l_eye", "r_eye"),
        ("kidney (L)", "kidney (R)"),
        ("upperLeftLeg", "upperRightLeg"),
        ("lefthand", "righthand"),
    ],
)
def test_names_that_differ_in_their_side_are_partners(pair):
    assert sides_of([pair[0], "torso", pair[1]]) == ({"body": (2, 1, 0)}, [])


@pytest.mark.parametrize(
    ("names", "unpaired"),
    [
        (["background", "left ventricle"], ["left ventricle"]),
        (["leye", "reye"], ["leye", "reye"]),
        (["traffic light", "bright sky", "upright piano", "cleft"], []),
    ],
)
def test_a_side_without_a_certain_partner_is_not_swapped(names, unpaired):
    assert sides_of(names) == ({}, unpaired)


def opened(folder, names, **settings):
    """Class 1 lies at the left of each image, and class 2 at the right."""
    mask = np.uint8([[1, 0, 0, 2]]).repeat(8, 1).repeat(32, 0)
    mask[:4] = 255
    put(write_masks(folder, [mask] * 2) / "classes.txt", "\n".join(names))
    usual = {"data": str(folder), "tasks": ["segmentation"], "zoom_range": [1, 1], "holdout_share": 0}
    return open_dense_data(
        build(MultiTaskConfig, usual | {"output_dir": str(folder / "run"), "pretrained": False} | settings)
    )


def first_view(data):
    """(H, W) classes."""
    batch = DenseReader(data.train, data.value_map, data.canvas_size, data.cropping)[
        np.arange(1), hash_keys(np.arange(1))
    ]
    views = DenseViews(data.train.tasks, Preprocessing(image_size=32), data.cropping.size)
    return views(batch).labels["segmentation"][0, 0]


def test_after_a_flip_the_left_class_is_still_on_the_left(tmp_path):
    names = ["torso", "left_arm", "right_arm"]
    assert first_view(opened(tmp_path, names, flip_probability=1)[0])[16, [0, 16, 31]].tolist() == [1, 0, 2]
    kept = first_view(opened(tmp_path, names, flip_probability=1, swap_sides=False)[0])
    assert kept[16, [0, 16, 31]].tolist() == [2, 0, 1]


def test_a_flip_from_top_to_bottom_is_a_mirror_too_and_two_flips_are_none(tmp_path):
    names = ["torso", "left_arm", "right_arm"]
    upended = first_view(opened(tmp_path, names, flip_probability=0, vertical_flip_probability=1)[0])
    turned = first_view(opened(tmp_path, names, flip_probability=1, vertical_flip_probability=1)[0])
    for view in (upended, turned):
        assert view[-1].isnan().all()
        assert view[16, [0, 16, 31]].tolist() == [2, 0, 1]


def test_a_side_without_a_partner_is_never_mirrored(tmp_path):
    assert opened(tmp_path, ["wall", "door", "window"])[1].views.flip_probability == 0.5
    names = ["background", "left ventricle", "myocardium"]
    assert opened(tmp_path, names)[0].cropping.flip_probability == 0
    with pytest.raises(UserError, match=r"left ventricle .*--flip-probability 0, or --no-swap-sides"):
        opened(tmp_path, names, flip_probability=0.5)
