"""Groups, subsets and pickled arrays, as people really save them."""

import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest

from ssl_models.core.errors import UserError
from ssl_models.data.images import Images
from ssl_models.data.stores import MemoryStore
from ssl_models.evaluation.protocols.classes import listed_in, share_of_each_class
from ssl_models.evaluation.protocols.identity_groups import read_groups
from ssl_models.weights.pickles import read_numpy_pickle

PEOPLE = ["Ana_Díaz", "Bo_Li", "007", "Nobody"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "Name,Ethnicity\nAna_Díaz,x y\nBo_Li,z\n007,z\nOther,w\n",
        "Faces, by group\r\n\r\nage;ETHNICITY ; name\r\n;;\r\n3;x y;ana di\u0301az\r\n7;z;Bo Li\r\n9;Z;7\r\n",
        'Other\tw\n"Ana_Díaz"\t"x y"\t\nBo_Li\tz\n007\tz\n007\tz',
        "sep=,\rperson, site\rAna_Díaz, x y\rBo_Li, z\r007, z\rNobody,",
    ],
)
def test_groups_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "g.csv").write_bytes(text.encode(encoding))
    assert read_groups(tmp_path / "g.csv", PEOPLE) == ["x y", "z", "z", None]


def test_row_numbers_are_not_taken_for_numbered_identities(tmp_path):
    (tmp_path / "g.csv").write_text(",identity,group\n0,2,a\n1,1,b\n2,5,c\n")
    assert read_groups(tmp_path / "g.csv", ["0", "1", "2"]) == [None, "b", "a"]


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        (b"name,site,age\nBo_Li,z,3", None, "--group-column: name, site, age"),
        (b"name,site\nBo_Li,z", "age", "no column 'age'"),
        (b"Bo_Li,z\nBo_Li,y", None, "both z and y"),
        (b"name,group\nSomeone,z", None, "none of the identities"),
        (b"", None, "none of the identities"),
        ("Ana_Díaz,x".encode("cp1252"), None, "CSV UTF-8"),
    ],
)
def test_groups_that_are_unclear(tmp_path, content, column, message):
    (tmp_path / "g.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_groups(tmp_path / "g.csv", PEOPLE, column)


def named(names):
    return Images.with_class_names(
        MemoryStore(names, lambda _: b""), np.arange(len(names)), [x.split("/")[1] for x in names]
    )


def test_shares_are_balanced_and_nested():
    images = named([f"/{kind}/{at}" for kind, count in {"a": 300, "b": 100, "c": 4}.items() for at in range(count)])
    one, ten = (share_of_each_class(images, percent, seed=0) for percent in (1, 10))
    assert (np.bincount(one.labels).tolist(), np.bincount(ten.labels).tolist()) == ([3, 1, 1], [30, 10, 1])
    assert set(one.rows) < set(ten.rows) != set(share_of_each_class(images, 10, seed=1).rows)


def test_a_listed_subset(tmp_path):
    images, file = named(["/a/1.JPEG", "/a/2.JPEG", "/b/2.JPEG", "/b/3.JPEG"]), tmp_path / "1percent.txt"
    file.write_text("3.JPEG\r\n\r\na\\2.JPEG\r\n", encoding="utf-8-sig")
    assert listed_in(images, file).rows.tolist() == [1, 3]
    for text, message in {"2.JPEG": "several images", "4.JPEG": "lacks"}.items():
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            listed_in(images, file)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays(tmp_path, protocol):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = OrderedDict(plain=grid, by_columns=grid.T, swapped=grid.astype(">f8"), count=np.array(3))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays, protocol))
    assert {name: x.tolist() for name, x in read_numpy_pickle(tmp_path / "a.pkl").items()} == {
        name: x.tolist() for name, x in arrays.items()
    }


def test_python_2s_byte_strings(tmp_path):
    """What Python 2 writes for {"w": np.float32([1.5])}: every string is bytes."""
    (tmp_path / "a.pkl").write_bytes(
        b"\x80\x02}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01\x85"
        b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x04\x00\x00\xc0?tbs."
    )
    assert read_numpy_pickle(tmp_path / "a.pkl")["w"].tolist() == [1.5]


def test_a_pickle_that_holds_anything_else_is_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in ({"w": Trap()}, {"w": np.array([None])}, [np.zeros(1)]):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(UserError, match="nothing in it was run"):
            read_numpy_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()
