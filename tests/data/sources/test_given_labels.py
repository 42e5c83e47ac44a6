"""Labels and splits are the ones that the user gave. The tables and shards come from their real producers."""

import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import release
from support.files import encoded, picture, write_images
from support.processes import Forked
from webdataset import TarWriter

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.sources.opening import open_train_and_evaluation, open_training_stream
from ssl_models.data.splits.identities import IdentityPairs

FILES = [encoded(picture(seed, 8, 8)) for seed in range(12)]


def opened(location, **settings):
    """For training and for evaluation: {an image's number: its class}."""

    def numbered(images):
        images = images if hasattr(images, "labels") else images.sample(99)
        return {
            FILES.index(images.read(at)): images.classes[x] if x >= 0 else None for at, x in enumerate(images.labels)
        }

    config = DataConfig(data=str(location), **settings)
    chosen = open_training_stream(config) if config.streaming else open_train_and_evaluation(config)
    return [x and numbered(x) for x in (chosen.train, chosen.evaluation)]


def put(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(FILES[number])
    return root


def parquet(file, numbers, labels=None):
    columns = {"image": [FILES[x] for x in numbers], "label": labels or [str(x % 2) for x in numbers]}
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).to_parquet(file)


def shard(file, samples):
    with TarWriter(str(file)) as writer:
        for number, sample in samples.items():
            writer.write({"__key__": f"{number:04}", **sample})


@given(
    st.sampled_from(["-1", "-1.0", "nan", "NA", "#N/A", "null", "None", "Unlabeled", ""]),
    st.sampled_from(["list", "metadata", "jsonl", "folders"]),
    st.lists(st.sampled_from(["cat", "0", "none", None]), min_size=2, max_size=6),
)
def test_no_label_is_no_class_in_any_source(word, source, labels):
    labels = [*labels, "dog", "fox"]
    written = [word if label is None else label for label in labels]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        folders = [x.replace("#N/A", "NA") or "-1" for x in written] if source == "folders" else ["all"] * len(labels)
        put(root, *(names := [f"{folder}/{number}.png" for number, folder in enumerate(folders)]))
        table = pd.DataFrame({"file_name": names, "label": written})
        if source == "jsonl":
            table.to_json(root / "metadata.jsonl", orient="records", lines=True)
        elif source != "folders":
            table.to_csv(root / f"{source}.csv", index=False, header=source == "metadata")
        assert opened(root / "list.csv" if source == "list" else root)[0] == dict(enumerate(labels))


def test_no_label_in_tables_and_shards_but_a_declared_class_stays(tmp_path):
    parquet(tmp_path / "text.parquet", range(4), ["a", "-1", "", "nan"])
    parquet(tmp_path / "floats.parquet", range(3), [1.0, np.nan, -1.0])
    shard(tmp_path / "a.tar", {x: {"png": FILES[x], "cls": label} for x, label in enumerate([1, -1, -1])})
    assert opened(tmp_path / "text.parquet")[0] == {0: "a", 1: None, 2: None, 3: None}
    assert opened(tmp_path / "floats.parquet")[0] == opened(tmp_path / "a.tar")[0] == {0: "1", 1: None, 2: None}
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["None", "crack"])})
    datasets.Dataset.from_dict({"image": FILES[:2], "label": [0, 1]}, features).to_parquet(tmp_path / "c.parquet")
    assert opened(tmp_path / "c.parquet")[0] == {0: "None", 1: "crack"}


def test_lists_in_a_folder_give_its_splits_and_unlabelled_images_are_nobody(tmp_path):
    put(tmp_path, *(f"files/{number}.png" for number in range(7)))
    (tmp_path / "train.txt").write_text("".join(f"files/{x}.png {label}\n" for x, label in enumerate([3, 3, -1, -1])))
    (tmp_path / "val.txt").write_text("files/4.png 3\nfiles/5.png -1\n")
    wanted = [{0: "3", 1: "3", 2: None, 3: None}, {4: "3", 5: None}]
    assert opened(tmp_path) == opened(tmp_path / "train.txt", eval_data=str(tmp_path / "val.txt")) == wanted
    assert len(IdentityPairs(open_train_and_evaluation(DataConfig(data=str(tmp_path))).train.labels, "disjoint")) == 1


def test_a_split_column_and_a_chosen_label_column(tmp_path):
    put(tmp_path, "0.png", "1.png", "2.png")
    columns = {"Split": ["train", "Train", "valid"], "path": ["0.png", "1.png", "2.png"], "breed": [*"aba"], "age": 3}
    pd.DataFrame(columns).to_csv(tmp_path / "all.csv", sep=";")
    assert opened(tmp_path / "all.csv", label_column="breed") == [{0: "a", 1: "b"}, {2: "a"}]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_metadata_files_give_the_labels_that_datasets_reads(tmp_path, kind):
    put(tmp_path / "set", *(f"{split}/part{x % 2}/{x}.png" for split in ("train", "test") for x in range(4)))
    for split in ("train", "test"):
        table = pd.DataFrame({"label": [*"aabb"], "file_name": [f"part{x % 2}/{x}.png" for x in range(4)], "n": 1})
        options = {"orient": "records", "lines": True} if kind == "jsonl" else {"index": False}
        getattr(table, f"to_{kind.removesuffix('l')}")(tmp_path / "set" / split / f"metadata.{kind}", **options)
    theirs = datasets.load_dataset("imagefolder", data_dir=tmp_path / "set").cast_column(
        "image", datasets.Image(decode=False)
    )
    wanted = [
        {FILES.index(Path(x["image"]["path"]).read_bytes()): x["label"] for x in theirs[split]} for split in theirs
    ]
    assert (
        opened(tmp_path / "set") == wanted == opened(shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "set"))
    )


def test_captions_are_no_classes_and_kaggles_bare_names_are_found(tmp_path, caplog):
    caplog.set_level("INFO")
    put(tmp_path / "a", "cat/0.png", "dog/1.png")
    (tmp_path / "a/metadata.csv").write_text("file_name,text\ncat/0.png,a cat\ndog/1.png,a dog\n")
    assert opened(tmp_path / "a")[0] == {0: "cat", 1: "dog"}
    assert "--label-column chooses one of: text" in caplog.text
    put(tmp_path / "b", "train_images/0.png", "train_images/1.png", "test_images/2.png")
    (tmp_path / "b/train.csv").write_text("image_id,label\n0.png,4\n1.png,2\n")
    assert opened(tmp_path / "b") == [{0: "4", 1: "2"}, {2: None}]


@pytest.mark.parametrize("last", ["val/dog/2.png", "val/dog/monday/2.png"])
def test_one_class_to_score_on(tmp_path, last):
    put(tmp_path, "train/cat/0.png", "train/dog/1.png", last)
    for data, other in (
        (tmp_path, None),
        (tmp_path / "train", tmp_path / "val"),
        (tmp_path / "train", tmp_path / "val/dog"),
    ):
        _, train, held = open_train_and_evaluation(DataConfig(data=str(data), eval_data=other and str(other)))
        assert held.labels_in(train.classes).tolist() == [1]


def test_a_data_set_that_is_named_like_a_class_labels_nothing(tmp_path):
    put(tmp_path / "cat", "train/cat/0.png", "train/dog/1.png", "test/2.png")
    _, train, held = open_train_and_evaluation(DataConfig(data=str(tmp_path / "cat")))
    assert held.labels_in(train.classes).tolist() == [-1]


@pytest.mark.parametrize(
    ("train", "other"), [("train", "dev"), ("seg_train", "seg_test"), ("training_set", "test_set")]
)
def test_more_names_of_splits(tmp_path, train, other):
    assert opened(put(tmp_path, f"{train}/a/0.png", f"{train}/b/1.png", f"{other}/2.png")) == [
        {0: "a", 1: "b"},
        {2: None},
    ]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "sample",
    [
        lambda x: {"input.png": FILES[x], "output.cls": x % 3},
        lambda x: {"jpg" if x < 6 else "png": FILES[x], "cls": x % 3},
        lambda x: {"png" if x < 11 else "PNG": FILES[x], "json": {"label": x % 3, "more": None if x < 8 else [1]}},
    ],
    ids=["dotted", "mixed", "json"],
)
def test_webdataset(tmp_path, sample, streaming):
    for start in (0, 6):
        shard(tmp_path / f"shard-{start}.tar", {x: sample(x) for x in range(start, start + 6)})
    assert opened(tmp_path, streaming=streaming)[0] == {x: str(x % 3) for x in range(12)}


def test_img2datasets_folder(tmp_path):
    shard(tmp_path / "00000.tar", {x: {"jpg": FILES[x], "txt": "a caption", "json": {"url": "x"}} for x in range(3)})
    pd.DataFrame({"url": ["x"] * 3, "status": "success"}).to_parquet(tmp_path / "00000.parquet")
    assert opened(tmp_path)[0] == dict.fromkeys(range(3))


@pytest.mark.parametrize(
    "names",
    [
        lambda x: [f"{x}.xml"] * (x == 0) + [f"{x}.jpg"],
        lambda x: [f"a{x // 2}_jpg.rf.{x:032}.{end}" for end in ("jpg", "xml")],
        lambda x: [f"{('cat', 'dog')[x // 6]}.{x}.{end}" for end in ("jpg", "txt")],
    ],
    ids=["some sidecars", "roboflow", "numbers after a dot"],
)
def test_tars_that_are_no_webdataset(tmp_path, names):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, name in [(x, own) for x in range(12) for own in names(x)]:
            (info := tarfile.TarInfo(name)).size = len(FILES[number])
            tar.addfile(info, io.BytesIO(FILES[number]))
    assert opened(tmp_path / "a.tar")[0] == dict.fromkeys(range(12))


def test_a_downloaded_repository_follows_its_readme(tmp_path):
    configs = datasets.utils.metadata.MetadataConfigs()
    for first, name in ((0, "160px"), (6, "320px")):
        for at, split in enumerate(("train", "dev", "unlabeled")):
            parquet(tmp_path / f"{name}/{split}-00000-of-00001.parquet", [first + 2 * at, first + 2 * at + 1])
        configs[name] = {"data_files": [{"split": x, "path": f"{name}/{x}-*"} for x in ("train", "dev", "unlabeled")]}
    with pytest.raises(UserError, match=r"160px, 320px .* each hold a training split"):
        opened(tmp_path)
    assert opened(tmp_path / "160px", split="unlabeled") == [{4: "0", 5: "1"}, {2: "0", 3: "1"}]

    def write_card():
        configs.to_dataset_card_data(card := datasets.utils.metadata.DatasetCardData())
        (tmp_path / "README.md").write_text(f"---\n{card.to_yaml()}\n---\n# Pets\n")

    write_card()
    with pytest.raises(UserError, match="configurations 160px, 320px"):
        opened(tmp_path)
    assert opened(f"{tmp_path}:160px") == [{0: "0", 1: "1"}, {2: "0", 3: "1"}]
    configs["320px"]["default"] = True
    write_card()
    assert opened(tmp_path) == [{6: "0", 7: "1"}, {8: "0", 9: "1"}]


@pytest.mark.parametrize("location", ["someone/pets@v1.0:small", "someone/pets:small@v1.0"])
def test_a_hub_id_with_a_revision(location, monkeypatch):
    def hub(name, configuration, revision, streaming):
        assert (name, configuration, revision) == ("someone/pets", "small", "v1.0")
        return {"train": datasets.Dataset.from_dict({"image": FILES[:1]})}

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert opened(location)[0] == {0: None}


def test_scoring_counts_the_files_in_both_splits_and_prints_no_top5_for_two_classes(tmp_path):
    write_images(tmp_path / "data/train", 6), write_images(tmp_path / "data/val", 4, first_seed=50)
    shutil.copy(tmp_path / "data/train/cat/000.jpg", tmp_path / "data/val/cat/copy.jpg")
    flags = f"--weights {release.STORED}/clove/backbone --data {tmp_path}/data --protocol quick_probe --epochs 2"
    output = Forked("evaluate_backbone", f"{flags} --json {tmp_path}/a.json".split()).wait().succeeded().output
    scores = json.loads((tmp_path / "a.json").read_text())
    assert "1 of the 5 images to score on are also among those to learn from" in output
    assert (scores["shared_images"], scores["images"], scores["probe_top5"], "top5" in output) == (1, 4, 100, False)
