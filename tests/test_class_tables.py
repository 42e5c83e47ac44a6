"""Tables of classes, as annotation tools and spreadsheets save them."""

import pytest

from ssl_models.data.class_tables import UNNUMBERED, NoTable, read_class_table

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
    ],
)
def test_what_is_no_table_says_why(text, cause):
    with pytest.raises(NoTable, match=cause):
        read_class_table(text.encode(), "a.csv")
