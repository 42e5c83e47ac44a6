"""Tables of classes, as annotation tools and spreadsheets save them."""

import json

import numpy as np
import pytest
from support.dense import classes_in, open_whole, put, write_masks

from ssl_models.core.errors import UserError
from ssl_models.dense.classes.cells import UNNUMBERED, NoTable
from ssl_models.dense.classes.tables import read_class_table

RED, BLUE = (255, 0, 0), (0, 16, 255)


@pytest.mark.parametrize(
    ("name", "text", "values", "has_colours"),
    [
        (
            "a.csv",
            "\ufeffMy 2 classes;;;\r\n\r\nNAME;Red;Green;Blue\r\ntraffic light;255;0;0\r\n;;;\r\nsky;0;16;255\r\n",
            None,
            True,
        ),
        ("a.csv", "name,r,g,b\ntraffic light,255.0,0.0,0.0\nsky,0.0,16.0,255.0\n", None, True),
        ("a.txt", "255.0 0.0 0.0 traffic light\n0.0 16.0 255.0 sky\n", None, True),
        ("a.json", '{"traffic light": [255.0, 0.0, 0.0], "sky": [0.0, 16.0, 255.0]}', None, True),
        ("a.csv", ",id,name\n0,3,traffic light\n1,7,sky\n", [3, 7], False),
        ("a.csv", "b,g,r,name\n0,0,255,traffic light\n255,16,0,sky\n", None, True),
        ("a.csv", 'id,name,color\n3,traffic light,"(255, 0, 0)"\n7.0,sky,"(0, 16, 255)"\n', [3, 7], True),
        ("a.csv", "class,color,count\ntraffic light,#FF0000,30\nsky,#0010ff,7\n", None, True),
        ("a.csv", "3,traffic light,255,0,0\n7,sky,0,16,255\n", [3, 7], True),
        ("a.csv", "Label,Name\n3,traffic light\n7,sky\n", [3, 7], False),
        ("labelmap.txt", "# label:color_rgb:parts:actions\ntraffic light:255,0,0::\nsky:0,16,255::\n", None, True),
        ("a.txt", "255 0 0\ttraffic light\n0 16 255\t\tsky\n", None, True),
        ("a.txt", "255 0 0 traffic light\n0 16 255\tsky\n", None, True),
        ("a.txt", "traffic light\nsky\n", None, False),
        ("a.csv", "My classes\nName\ntraffic light\nsky\n", None, False),
        ("a.csv", "Classes,\n3.0E+00,traffic light\n7,sky\n", [3, 7], False),
        ("a.txt", "3: traffic light\n7: sky\n", [3, 7], False),
        ("a.json", '{"3": "traffic light",\n\t"7": "sky"}', [3, 7], False),
        ("a.json", '{"traffic light": 3, "sky": 7}', [3, 7], False),
        ("a.json", '{"traffic light": [255, 0, 0], "sky": [0, 16, 255]}', None, True),
        (
            "a.json",
            '{"classes": [{"shape": "polygon", "title": "traffic light", "color": "#FF0000"}, '
            '{"title": "sky", "color": "#0010FF"}]}',
            None,
            True,
        ),
        ("a.yaml", "nc: 2\nnames: [traffic light, sky]\n", None, False),
    ],
)
def test_tables_of_classes(name, text, values, has_colours):
    expected = zip(
        values or [UNNUMBERED] * 2, ["traffic light", "sky"], [RED, BLUE] if has_colours else [None] * 2, strict=True
    )
    assert list(read_class_table(text.encode(), name)) == list(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,r,g,b\na,0,0,300\nb,1,1,1", "'300'"),
        ("a.jpg,cat\nb.jpg,dog", "lists images"),
        ("1,a\n1,b", "twice"),
        ("name,r,g,b\na,n/a,0,0\nb,1,1,1\nc,2,2,2", "'n/a'"),
        ("", "fewer than two"),
        ("Pixel Value,Class\nn/a,background\n1,crack\n2,pothole", "'n/a'"),
        ("background:NaN,0,0::\ncar:255,0,0::\nsky:0,16,255::", "'background, NaN,0,0' has no number or colour"),
        ("category_id\n2\n0\n1", "holds no names"),
        ("klasse,name\n2,forest\n0,urban\n1,water", "whether 'klasse' holds the numbers"),
        ("id,train_id,name\n7,0,road\n8,1,path\n11,2,wall", "whether 'id' or 'train id' holds the numbers"),
        ("2,30,forest\n0,7,urban", "several numbers"),
    ],
)
def test_what_is_no_table_says_why(text, cause):
    with pytest.raises(NoTable, match=cause):
        read_class_table(text.encode(), "a.csv")


@pytest.mark.parametrize("heading", ["category_id", "class_index", "code", "ClassID", "grey level", "Nr."])
def test_a_column_of_numbers_gives_the_classes_under_any_usual_heading(heading):
    table = read_class_table(f"{heading},name\n2,forest\n0,urban\n1,water\n".encode(), "classes.csv")
    assert {entry.name: entry.value for entry in table} == {"urban": 0, "water": 1, "forest": 2}


@pytest.mark.parametrize(
    "names",
    [
        ["background", "Grade 1", "Grade 2", "Grade 3"],
        ["background", "text", "title", "list", "table", "figure"],
        ["background", "bottle", "label", "name", "cap"],
        ["background", "tooth(11)", "tooth [12]", "tooth (21)"],
        ["background", "car", "speed limit 30", "speed limit 50"],
        ["wall", "building, edifice", "sky", "floor"],
        ["background", "#1", "#2"],
    ],
    ids=lambda names: names[-1],
)
@pytest.mark.parametrize("form", ["classes.txt", "classes.csv", "classes.json"])
def test_every_name_is_kept_as_it_is_written(form, names):
    texts = {
        "classes.txt": "\n".join(names),
        "classes.csv": "id,name\n" + "".join(f'{number},"{name}"\n' for number, name in enumerate(names)),
        "classes.json": json.dumps(names),
    }
    assert [entry.name for entry in read_class_table(texts[form].encode(), form)] == names


def test_accents_in_either_spelling_give_one_name():
    composed, apart = (read_class_table(f"road\n{name}".encode(), "classes.txt") for name in ("caf\xe9", "cafe\u0301"))
    assert composed == apart


def three_classes(folder):
    return write_masks(folder, [np.uint8([[0, 1, 2, 2]]).repeat(4, 0)] * 2)


def test_labelmes_list_begins_at_minus_one(tmp_path):
    put(three_classes(tmp_path) / "labels.txt", "__ignore__\n_background_\ncat\ndog\n")
    images = open_whole(tmp_path)
    assert images.tasks[0].legend.names == ["_background_", "cat", "dog"]
    assert classes_in(images, 0)[0].tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("klasse,name\n2,forest\n0,urban\n1,water\n", "cannot be read: it does not say whether 'klasse'"),
        ("id,name\n0,urban\n1,water\n", "does not fit: .* holds 2 "),
    ],
)
def test_a_table_among_the_data_is_never_passed_over(tmp_path, text, cause):
    put(three_classes(tmp_path) / "classes.csv", text)
    for tasks in ("segmentation", "segmentation:classes=3"):
        with pytest.raises(UserError, match=r"classes\.csv .*segmentation:table=none"):
            open_whole(tmp_path, tasks)
    with pytest.raises(UserError, match=cause):
        open_whole(tmp_path)
    assert open_whole(tmp_path, "segmentation:table=none").tasks[0].classes == 3


def test_files_that_are_only_named_like_tables_are_left_alone(tmp_path):
    put(three_classes(tmp_path) / "labels.csv", "file,label\n0.png,cat\n1.png,dog\n")
    put(tmp_path / "class_weights.txt", "0.2\n1.5\n3.1\n")
    assert open_whole(tmp_path).tasks[0].classes == 3


def test_a_zero_that_the_table_lacks_is_a_question(tmp_path):
    put(three_classes(tmp_path) / "classes.csv", "id,name\n1,cat\n2,dog\n")
    with pytest.raises(UserError, match=r"first=0 to learn it as a background, or segmentation:first=1"):
        open_whole(tmp_path)
    np.testing.assert_equal(classes_in(open_whole(tmp_path, "segmentation:first=0"), 0)[0], [0, 1, 2, 2])
    np.testing.assert_equal(classes_in(open_whole(tmp_path, "segmentation:first=1"), 0)[0], [np.nan, 0, 1, 1])
