"""Data as people have it."""

import io
import os
import shutil
import tarfile
import zipfile

import pytest
from support.files import encoded, picture, write_images

from ssl_models.core.errors import UserError
from ssl_models.core.settings.pretraining import MonitorConfig, PretrainingDataConfig
from ssl_models.data.formats.photos import SUFFIXES, BrokenImage
from ssl_models.data.loading.training_data import training_data
from ssl_models.data.sources.stream_order import start_of_pass
from ssl_models.data.splits.pretraining import open_and_divide


def opened(location, **settings):
    config = PretrainingDataConfig(data=str(location), **settings)
    return training_data(open_and_divide(config, MonitorConfig()), config, value_map=None)


def contents(images):
    return [(images.read(i), images.classes[label] if label >= 0 else None) for i, label in enumerate(images.labels)]


def touch(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(picture(seed)))
    return root


def names(images, root):
    return [os.path.relpath(images.name(index), root) for index in range(len(images))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("source") / "pets", 12)


@pytest.fixture(scope="module")
def expected(folder):
    return [(file.read_bytes(), file.parent.name) for file in sorted(folder.rglob("*.jpg"))]


def test_a_folder_of_classes(folder, expected):
    assert contents(opened(folder).train) == expected


def test_any_depth_and_letter_case_and_no_hidden_files(tmp_path):
    wanted = ["a.JPG", "b/c/d/e.Png", "b/f.jpeg", os.fsdecode(b"caf\xe9.jpg"), "g h/ü.webp"]
    touch(tmp_path, *wanted, "._a.jpg", ".cache/x.jpg", "__MACOSX/b/f.jpeg", "notes.txt", "stray.zip")
    os.mkfifo(tmp_path / "pipe.jpg")
    images = opened(tmp_path).train
    assert names(images, tmp_path) == wanted
    assert [label for _, label in contents(images)] == [None, "b", "b", None, "g h"]


@pytest.mark.parametrize("files", [("bullet_train_01.jpg", "test_tube/a.jpg", "val.jpg"), ("car/a.jpg", "train/a.jpg")])
def test_names_do_not_make_splits(tmp_path, files):
    data = opened(touch(tmp_path, *files))
    assert (len(data.train), data.evaluation) == (len(files), None)


@pytest.mark.parametrize(("train", "other"), [("train", "val"), ("Train", "TEST"), ("train2017", "val2017")])
def test_a_train_and_val_layout(tmp_path, train, other):
    touch(tmp_path, f"{train}/a/1.jpg", f"{train}/b/2.jpg", f"{train}/c/2.jpg", f"{other}/b/3.jpg", f"{other}/z/4.jpg")
    data = opened(tmp_path)
    assert (len(data.train), data.train.classes) == (3, ["a", "b", "c"])
    assert data.evaluation.labels_in(data.train.classes).tolist() == [1, -1]
    assert len(opened(tmp_path, split=other.lower()).train) == 2
    with pytest.raises(UserError, match=f"--split is 'dev'.*{train}"):
        opened(tmp_path, split="dev")


def test_links_are_followed_and_loops_are_not(tmp_path, folder):
    touch(tmp_path, "own/a.jpg")
    (tmp_path / "linked").symlink_to(folder / "cat")
    (tmp_path / "alias").symlink_to(tmp_path / "own")
    (tmp_path / "own" / "loop").symlink_to(tmp_path)
    (tmp_path / "own" / "b.jpg").symlink_to(folder / "dog" / "001.jpg")
    (tmp_path / "own" / "gone.jpg").symlink_to(tmp_path / "nowhere")
    images = opened(tmp_path).train
    assert (len(images), images.classes) == (9, ["linked", "own"])
    with pytest.raises(BrokenImage, match="No such file"):
        images.read(8)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_archive_is_its_folder(tmp_path, folder, expected, kind, wrapped):
    archive = shutil.make_archive(tmp_path / "pets", kind, *((folder.parent, "pets") if wrapped else (folder,)))
    data = opened(archive)
    assert contents(data.train) == expected
    assert data.fingerprints() == opened(folder).fingerprints()


def test_one_tar_for_each_class(tmp_path, folder, expected):
    for name in ("cat", "dog"):
        shutil.make_archive(tmp_path / name, "tar", folder / name)
    assert contents(opened(tmp_path).train) == expected


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_half_an_archive_is_refused(tmp_path, folder, kind):
    archive = shutil.make_archive(tmp_path / "pets", kind, folder)
    os.truncate(archive, os.path.getsize(archive) // 3)
    with pytest.raises(UserError, match="damaged or incomplete"):
        opened(archive)


def test_a_changed_byte_in_a_zip_breaks_that_image_alone(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jpg", b"first image")
        archive.writestr("b.jpg", b"second image")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"first", b"worst"))
    images = opened(tmp_path / "a.zip").train
    assert images.read(1) == b"second image"
    with pytest.raises(BrokenImage, match="CRC"):
        images.read(0)


@pytest.mark.parametrize(
    ("head", "line", "encoding"),
    [
        ("", "{path}\n", "utf-8"),
        ("", "{absolute}\r\n\r\n", "utf-8-sig"),
        ("", ".\\{windows}\r\n", "utf-16"),
        ("# made by find\n", "  ./{path} {label}  \n", "utf-8"),
        ("My pets\n\nPath;Label\n", "{path};{label};;\n;;;\n", "utf-8"),
        ("path,label,size\n", '"{path}","{label}",3/4\n', "utf-8"),
        (",Width,Class,File\n", '0,36,{label},"{path}"\n', "utf-8"),
        ("species; file\n", "{label}; {path}\n", "utf-8"),
        ("file;width;height\n", "{path};36;44\n", "utf-8"),
        ("Cats; dogs\n", "{path}\n", "utf-8"),
        ("path\tlabel\n", "{path}\t{label}\r", "utf-8"),
    ],
)
def test_a_list_as_people_save_it(tmp_path, folder, expected, head, line, encoding):
    shutil.copytree(folder, tmp_path / "my, pets")
    text = head
    for file in sorted(tmp_path.rglob("*.jpg"), reverse=True):
        path = str(file.relative_to(tmp_path))
        text += line.format(path=path, absolute=file, windows=path.replace("/", "\\"), label=file.parent.name)
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    assert contents(opened(tmp_path / "list.txt").train) == expected


def test_a_lists_labels_beat_its_folders_and_its_paths_may_start_here(tmp_path, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (tmp_path / "list.txt").write_text("cat/000.jpg 7\ncat/002.jpg 3\ndog/001.jpg\n")
    assert [label for _, label in contents(opened(tmp_path / "list.txt").train)] == ["7", "3", None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3,cat/000.jpg\n", "must start with an image's path"),
        ("path,label\n", "names no images"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\n', "quotation mark"),
    ],
)
def test_lists_that_cannot_be_read(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "list.csv")


def table(rows, image="image", label="label", typed=True):
    import datasets

    made = datasets.Dataset.from_dict({image: [content for content, _ in rows], label: [name for _, name in rows]})
    return (
        made.cast_column(image, datasets.Image()).cast_column(label, datasets.ClassLabel(names=["dog", "cat"]))
        if typed
        else made
    )


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"image": "scan", "label": "species"}, {}),
        ({"image": "IMG", "label": "identity", "typed": False}, {}),
        ({"image": "a", "label": "b", "typed": False}, {"image_column": "a", "label_column": "b"}),
    ],
)
def test_parquet_columns_are_found_by_type_name_or_flag(tmp_path, folder, expected, columns, settings):
    table(expected, **columns).to_parquet(tmp_path / "pets [1].parquet")
    data = opened(tmp_path / "pets [1].parquet", **settings)
    assert contents(data.train) == expected
    assert data.fingerprints() == opened(folder).fingerprints()


def test_parquet_shards_name_their_splits(tmp_path, expected):
    for name, rows in {
        "train-0-of-2": expected[:4],
        "train-1-of-2": expected[4:9],
        "test-0-of-1": expected[9:],
    }.items():
        table(rows).to_parquet(tmp_path / "data" / f"{name}.parquet")
    data = opened(tmp_path)
    assert (contents(data.train), contents(data.evaluation)) == (expected[:9], expected[9:])
    assert contents(opened(tmp_path / "data" / "train-*.parquet").train) == expected[:9]


def test_a_saved_data_set(tmp_path, expected):
    import datasets

    datasets.DatasetDict(train=table(expected[:9]), validation=table(expected[9:])).save_to_disk(tmp_path)
    data = opened(tmp_path)
    assert (contents(data.train), contents(data.evaluation)) == (expected[:9], expected[9:])
    assert contents(opened(tmp_path / "train").train) == expected[:9]


def test_webdataset_shards(tmp_path, expected):
    for shard in range(2):
        with tarfile.open(tmp_path / f"pets-{shard:03}.tar", "w") as tar:
            for index, (content, _) in enumerate(expected[6 * shard : 6 * shard + 6]):
                for ending, data in {"jpg": content, "cls": str(shard).encode()}.items():
                    info = tarfile.TarInfo(f"{shard}{index}.{ending}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    numbered = [(content, str(int(name == "dog"))) for content, name in expected]
    assert contents(opened(tmp_path).train) == contents(opened(tmp_path / "pets-{000..001}.tar").train) == numbered
    assert sorted(contents(opened(tmp_path, streaming=True).train)) == sorted(numbered)


@pytest.mark.parametrize("processes", [2, 5])
def test_a_streams_processes_share_a_pass_and_skip_what_is_held_out(tmp_path, expected, processes):
    table(expected).save_to_disk(tmp_path)
    data = opened(tmp_path, streaming=True)
    data.stream.hold_out(data.train.take([0]))
    held_out, passes = data.train.read(0), []
    for rank in range(processes):
        passes.append(list(data.stream.one_pass([5], rank, processes, start_of_pass(0))))
    assert all(passes)
    assert sorted(content for share in passes for _, content, _ in share) == sorted(
        {x for x, _ in expected} - {held_out}
    )


def test_a_hub_id_with_a_configuration_and_a_split(expected, monkeypatch):
    import datasets

    def hub(name, configuration, revision, streaming):
        assert (name, configuration, streaming) == ("someone/pets", "small", False)
        return datasets.DatasetDict(train=table(expected[:9]), extra=table(expected[9:]))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert contents(opened("someone/pets:small", split="extra").train) == expected[9:]


def test_table_mistakes(tmp_path, expected, folder):
    table(expected, "a", "b", typed=False).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:500])
    for location, settings, message in [
        (tmp_path / "a.parquet", {}, "--image-column: a, b"),
        (tmp_path / "a.parquet", {"image_column": "c"}, "--image-column is 'c'"),
        (tmp_path / "b.parquet", {}, "Could not open"),
        ("someone/absent", {}, "no file or folder here"),
        (folder, {"label_column": "b"}, "--label-column"),
        (folder, {"streaming": True}, "--streaming"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(location, **settings)


def test_cached_images_outlive_their_files(tmp_path, folder, expected):
    data = opened(shutil.copytree(folder, tmp_path / "copy"), cache_in_memory=True)
    assert data.fingerprints() == opened(folder).fingerprints()
    shutil.rmtree(tmp_path / "copy")
    assert contents(data.train) == expected


def test_held_out_images_are_never_trained_on(images):
    data = opened(images, holdout_share=0.4)
    train, held_out = (set(names(part, images)) for part in (data.train, data.evaluation))
    assert (data.samples, len(train), len(held_out), len(train | held_out)) == (64, 38, 26, 64)


@pytest.mark.skipif("heic" in SUFFIXES, reason="pillow-heif is installed")
def test_unreadable_formats_are_counted_and_the_remedy_named(tmp_path, caplog):
    with pytest.raises(UserError, match=r"2 \.heic .*pip install pillow-heif"):
        opened(touch(tmp_path, "a.HEIC", "b.heic"))
    caplog.set_level("INFO")
    opened(touch(tmp_path, "c.jpg", "d.nef"))
    assert "2 .heic file(s)" in caplog.text
    assert "1 .nef file(s)" in caplog.text
