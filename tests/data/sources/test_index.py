"""Every source becomes one index. Written and read back, it gives the same run."""

import csv
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dense import TASKS, open_for_training, save, write_dense
from support.files import assert_same_run, encoded, picture
from support.methods import METHODS, Trainer
from support.processes import ROOT
from support.rasters import DICOM
from support.scripts import module_of, parse

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.core.settings.pretraining import MonitorConfig, PretrainingDataConfig
from ssl_models.data.loading.training_data import training_data
from ssl_models.data.sources.opening import open_train_and_evaluation, open_training_stream
from ssl_models.data.splits.pretraining import open_and_divide

FILES = [encoded(picture(seed, 8, 8)) for seed in range(48)]
CHECK = ROOT / "scripts/check_data.py"


def put(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(FILES[number])
    return root


def opened(location, **flags):
    """For training and for evaluation: {an image's number: its class}."""

    def numbered(images):
        images = images if hasattr(images, "labels") else images.sample(99)
        classes = [*images.classes, None]
        return {FILES.index(images.read(at)): classes[label] for at, label in enumerate(images.labels)}

    config = DataConfig(data=str(location), **flags)
    chosen = open_training_stream(config) if config.streaming else open_train_and_evaluation(config)
    return [part and numbered(part) for part in (chosen.train, chosen.evaluation)]


def write_index(data, file, *flags):
    module_of(CHECK).main(parse(CHECK, list(map(str, ["--data", data, "--index", file, "--num-workers", 0, *flags]))))
    return file


def run_of(location, **flags):
    """All that a pretraining run takes from its data."""
    config = PretrainingDataConfig(data=str(location), holdout_share=0.45, **flags)
    data = training_data(open_and_divide(config, MonitorConfig()), config, value_map=None)
    return data.fingerprints(), data.division.record["held_out"], data.train.classes


ODD_NAMES = ["cat", "=1+1", "-x", "a, b", '"q"', "#7", "é", "007", "it's", "a\\b", "two\nlines", " x", "~", "a;b"]


@settings(max_examples=15)
@given(
    classes=st.lists(st.sampled_from(ODD_NAMES), min_size=1, max_size=3, unique=True),
    group_size=st.sampled_from([None, 2, 4]),
    has_splits=st.booleans(),
    form=st.sampled_from(["folder", "zip", "tar", "parquet"]),
)
def test_an_index_that_is_written_and_read_back_gives_the_same_run(classes, group_size, has_splits, form):
    splits = ["val" if number % 5 == 0 else "train" for number in range(48)] if has_splits else [""] * 48
    groups = [f"g{number // group_size}" if group_size else "" for number in range(48)]
    labels = [classes[number // 4 % len(classes)] for number in range(48)]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        if form == "parquet":
            columns = {"image": FILES, "label": labels, "split": splits, "group": groups}
            datasets.Dataset.from_dict(columns).to_parquet(data / "all.parquet")
        else:
            put(data, *(Path(*parts, f"{at}.png") for at, parts in enumerate(zip(splits, labels, groups, strict=True))))
        if form in ("zip", "tar"):
            data = shutil.make_archive(data, form, data)
        index = write_index(data, Path(scratch, "index.csv"))
        assert run_of(index) == run_of(data)
        assert write_index(index, Path(scratch, "again.csv")).read_bytes() == index.read_bytes()
        with index.open(newline="") as file:
            assert not any(cell.startswith(("=", "-", "+", "@")) for row in csv.reader(file) for cell in row)


def test_an_edited_index_is_followed_and_never_replaced(tmp_path):
    data = put(tmp_path / "data", "a/0.png", "a/1.png", "b/2.png")
    index = write_index(data, tmp_path / "index.csv")
    assert index.read_text() == "path,label,split,group\ndata/a/0.png,a,,\ndata/a/1.png,a,,\ndata/b/2.png,b,,\n"
    index.write_text(
        "My data\nPath;Label;Split;Group\ndata/a/0.png;;train;\ndata\\a\\1.png;x;Train\ndata/b/2.png;x;test\n"
    )
    assert opened(index) == [{0: None, 1: "x"}, {2: "x"}]
    with pytest.raises(UserError, match="exists and holds something else"):
        write_index(data, index)


def dense_run_of(data, tasks):
    found = open_for_training(f"--data {data} --tasks {tasks}")[0]
    return found.fingerprints(), [task.legend for task in found.train.tasks]


@pytest.mark.parametrize("form", ["folder", "zip", "coco", "parquet"])
def test_the_same_with_dense_labels(tmp_path, form):
    data, tasks = write_dense(tmp_path / "data", 10), "rooms:kind=classes depth normals"
    (data / "classes.txt").write_text("floor\nwall\nsky\n")
    if form == "zip":
        data = shutil.make_archive(data, "zip", data)
    elif form == "coco":
        data, tasks = put(tmp_path / "coco", *(f"images/{number}.png" for number in range(6))), "segmentation"
        images = [{"id": at, "file_name": f"{at}.png", "height": 8, "width": 8} for at in range(6)]
        objects = [{"image_id": at, "category_id": 1, "segmentation": [[0, 0, 2 + at, 0, 3, 7]]} for at in range(6)]
        document = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "car"}]}
        (data / "instances.json").write_text(json.dumps(document))
    elif form == "parquet":
        masks = [encoded(picture(number, 8, 8).convert("L").point(lambda x: x // 128)) for number in range(10)]
        columns = {"image": FILES[:10], "mask": masks, "split": ["train", "test"] * 5}
        data, tasks = tmp_path / "all.parquet", "mask"
        datasets.Dataset.from_dict(columns).to_parquet(data)
    index = write_index(data, tmp_path / "index.csv", "--tasks", *tasks.split())
    assert dense_run_of(index, tasks) == dense_run_of(data, tasks)


@pytest.mark.slow
@pytest.mark.parametrize("method", [METHODS[0], METHODS[5]], ids=lambda method: method.name)
def test_the_weights_are_the_same(tmp_path, images, dense, method):
    data = images if method.pretrains else dense
    index = write_index(data, tmp_path / "index.csv", *([] if method.pretrains else ["--tasks", *TASKS.split()]))
    for name, location in {"direct": data, "indexed": index}.items():
        Trainer(method, location)(tmp_path / name, "--holdout-share 0.4").succeeded()
    assert_same_run(tmp_path / "direct", tmp_path / "indexed")


@pytest.mark.parametrize("form", ["folder", "zip", "list", "parquet"])
def test_a_name_pattern_and_exclusions_shape_any_source(tmp_path, form):
    names = ["x/rolled-in_1_tr.png", "x/crazing_2_tr.png", "y/crazing_3_te.png", "Drafts/4.png", "x/5_old.png"]
    data = put(tmp_path / "data", *names)
    if form == "zip":
        data = shutil.make_archive(data, "zip", data)
    elif form == "list":
        (data := data / "files.txt").write_text("\n".join(names))
    elif form == "parquet":
        cells = [{"bytes": content, "path": name} for content, name in zip(FILES, names, strict=False)]
        datasets.Dataset.from_dict({"image": cells}).to_parquet(data := tmp_path / "all.parquet")
    flags = {"name_pattern": r"(?P<label>[a-z-]+)_\d_(?P<split>t.)", "split": "tr", "eval_split": "te"}
    wanted = [{0: "rolled-in", 1: "crazing"}, {2: "crazing"}]
    assert opened(data, exclude=("drafts", "*_old.png"), **flags) == wanted
    with pytest.raises(UserError, match=r"does not match x/5_old\.png"):
        opened(data, exclude=("drafts",), **flags)
    with pytest.raises(UserError, match="--exclude draft matches no file"):
        opened(data, exclude=("draft",))


def test_an_exclusion_reaches_the_rows_of_every_split_of_a_table(tmp_path):
    (tmp_path / "data").mkdir()
    names = ("new.png", "old.png")
    for split, numbers in (("train", (0, 1)), ("test", (2, 3))):
        cells = [{"bytes": FILES[number], "path": name} for number, name in zip(numbers, names, strict=True)]
        datasets.Dataset.from_dict({"image": cells}).to_parquet(tmp_path / "data" / f"{split}.parquet")
    assert opened(tmp_path / "data", exclude=("old.png",)) == [{0: None}, {2: None}]


@pytest.mark.parametrize("pattern", ["(?P<label>", r"\d+", "(?P<class>.)"])
def test_a_pattern_must_parse_and_name_what_it_finds(pattern):
    with pytest.raises(UserError, match="--name-pattern"):
        DataConfig(name_pattern=pattern)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.jsonl", '{"file_name": "a/0.png", "label": 1}\n\n{"file_name": "b/1.png", "lab', "jsonl, line 3,"),
        ("metadata.csv", "file_name,label\na/0.png,1\nb/1.p", "csv, line 3, names no image: b/1.p"),
        ("metadata.csv", "file_name,label\n,1\nb/1.png,2\n", "line 2, names no image"),
        ("metadata.csv", "file_name,label\na/0.png,1\na/0.png,2\n", "the label 2, and it already has 1"),
        ("labels.csv", "file,label\nx.png,1\ny.png,2\n", "2 image.* that are not there, such as x.png"),
        ("metadata.csv", "file_name,label\n", "has no rows"),
        ("metadata.parquet", "PAR1", "not a whole Parquet file"),
        ("README.md", "---\nlicense: mit\nconfigs:\n- data_files: a\n---\n", "not as the Hub writes them"),
    ],
)
def test_a_damaged_table_is_named_and_the_folders_do_not_stand_in(tmp_path, name, text, message):
    (put(tmp_path, "a/0.png", "b/1.png") / name).write_text(text)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)
    assert opened(tmp_path, exclude=(name,))[0] == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    "text",
    [
        "id,label\nimg0,Cat\nimg1,cat\nimg2,dog\n",
        "file,label\nimg0.png,cat\nimg1.png,cat\nfile,label\nimg2.png,dog\nnot_downloaded.png,dog\nTotal,4\n",
    ],
)
def test_ordinary_tables_are_read(tmp_path, text):
    (put(tmp_path, "a/img0.png", "a/img1.png", "b/img2.png") / "labels.csv").write_text(text)
    assert opened(tmp_path)[0] == {0: "cat", 1: "cat", 2: "dog"}


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_split_column_keeps_test_rows_out_of_training(tmp_path, streaming):
    columns = {"image": FILES[:4], "label": [*"abab"], "split": ["train", "Train", "test", "test"]}
    datasets.Dataset.from_dict(columns).class_encode_column("split").to_parquet(tmp_path / "all.parquet")
    assert opened(tmp_path, streaming=streaming)[0] == {0: "a", 1: "b"}
    assert opened(tmp_path, streaming=streaming, eval_split="test")[1] == {2: "a", 3: "b"}


@pytest.mark.parametrize("has_json", [False, True])
def test_the_names_of_numbered_archives_are_no_classes(tmp_path, has_json):
    for shard in range(2):
        with tarfile.open(tmp_path / f"set{shard}.tar", "w") as tar, tempfile.TemporaryDirectory() as scratch:
            for number in range(4 * shard, 4 * shard + 4):
                stem = Path(scratch, f"c{number % 2}", str(number))
                save(stem.with_suffix(".png"), picture(number, 8, 8))
                if has_json:
                    stem.with_suffix(".json").write_text(json.dumps({"label": number % 3}))
            tar.add(scratch, ".")
    assert opened(tmp_path)[0] == {at: str(at % 3) if has_json else f"c{at % 2}" for at in range(8)}


@pytest.mark.parametrize("name", ["index.csv", "metadata.csv"])
def test_accents_and_letter_case_do_not_part_a_file_from_its_row_or_a_patient_from_herself(tmp_path, name):
    put(tmp_path, "caf\u00e9.png", "1.png")
    (tmp_path / name).write_text("path,label,split,group\ncafe\u0301.png,a,,Zoe\u0308\n1.png,b,,zo\u00eb\n")
    location = tmp_path / name if name == "index.csv" else tmp_path
    assert opened(location)[0] == {0: "a", 1: "b"}
    assert open_train_and_evaluation(DataConfig(data=str(location))).train.groups.codes.tolist() == [0, 0]


def test_dicom_files_alone_pass_the_check(tmp_path):
    for number in range(2):
        (file := tmp_path / f"data/study{number}/1").parent.mkdir(parents=True)
        shutil.copy(DICOM / "CT_small.dcm", file)
    assert (
        len(
            open_train_and_evaluation(
                DataConfig(data=str(write_index(tmp_path / "data", tmp_path / "index.csv")))
            ).train
        )
        == 2
    )


def test_splits_inside_the_classes(tmp_path):
    put(tmp_path, "cat/train/0.png", "dog/train/1.png", "cat/test/2.png", "dog/test/3.png")
    assert opened(tmp_path) == [{0: "cat", 1: "dog"}, {2: "cat", 3: "dog"}]


@pytest.mark.parametrize(
    ("image", "other", "is_mask", "count"),
    [
        ("{kind}/Imgs/{at}.jpg", "{kind}/Imgs/{at}.png", True, 6),
        ("{kind}/{at}.jpg", "{kind}/{at}_mask.png", True, 6),
        ("images/{at}.png", "masks/{at}.png", True, 6),
        ("train/{at}.jpg", "trainannot/{at}.png", True, 6),
        ("images/{at}.png", "depth/{at}.png", False, 6),
        ("{kind}/{at}.jpg", "{kind}/{at}.png", False, 12),
        ("no_mask/{at}.png", "mask/{at}.png", False, 12),
    ],
)
def test_masks_are_no_photos(tmp_path, image, other, is_mask, count):
    for at in range(6):
        save(tmp_path / image.format(kind="ab"[at % 2], at=at), picture(at))
        mask = np.uint8(255 * (np.arange(40) < 5 + at))[None].repeat(36, 0)
        save(tmp_path / other.format(kind="ab"[at % 2], at=at), mask if is_mask else picture(10 + at))
    assert len(open_train_and_evaluation(DataConfig(data=str(tmp_path))).train) == count


@pytest.mark.parametrize(
    ("others", "message", "glob"),
    [
        ("{at}.nef", "12 .nef file.* cannot be read", "*.nef"),
        ("{at}.dcm", r"12 .dcm file.* --exclude '\*.dcm', and for the second --exclude '\*.png'", "*.dcm"),
        ("train-{at}.parquet", r"far more in files such as train-0.parquet", "*.parquet"),
    ],
)
def test_a_source_with_two_readings_is_refused_with_both(tmp_path, others, message, glob):
    put(tmp_path, "preview.png", "logo.png")
    for at in range(12):
        (tmp_path / others.format(at=at)).write_bytes(bytes(5000))
    with pytest.raises(UserError, match=message):
        opened(tmp_path)
    assert opened(tmp_path, exclude=(glob,))[0] == {0: None, 1: None}


def test_two_folders_of_the_same_scenes_need_a_choice(tmp_path):
    for folder, ending in {"S1": "S1Hand", "S2": "S2Hand", "Labels": "LabelHand"}.items():
        save(tmp_path / folder / f"Spain_737_{ending}.png", picture(0).convert("L").point(lambda x: x // 128))
    flags = f"--data {tmp_path} --tasks segmentation --batch-size 2"
    with pytest.raises(UserError, match="--image-column s1 or --image-column s2"):
        open_for_training(flags)
    found = open_for_training(f"{flags} --image-column S2")[0].train
    assert (len(found), Path(found.name(0)).name) == (1, "Spain_737_S2Hand.png")
