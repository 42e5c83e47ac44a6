import io
import logging
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.dense import TASKS, box, labels_of, open_for_training, save, write_dense, write_nyud, write_pascal
from support.files import encoded, picture
from torch.testing import assert_close

from ssl_models import Preprocessing, UserError
from ssl_models.core.randomness import hash_keys
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.dense.data import colour, derived_labels
from ssl_models.dense.data.cropping import SLOTS, Cropping
from ssl_models.dense.data.reader import DenseReader
from ssl_models.dense.data.sources import open_dense_source
from ssl_models.dense.data.views import DenseViews
from ssl_models.dense.labels.decoding import decode_label
from ssl_models.dense.labels.files import WrongLabel
from ssl_models.dense.tasks import parse_tasks

NAN = np.nan


@pytest.fixture(autouse=True)
def messages(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "ssl_models")
    return caplog


def opened(data, flags=f"--tasks {TASKS}"):
    return open_for_training(f"--data {data} {flags}")[0]


def maps(images, index):
    labels = images.sample(index, None, 999).labels
    parts = np.split(labels, np.cumsum([task.label_channels for task in images.tasks]), 2)
    return {task.name: part.squeeze() for task, part in zip(images.tasks, parts, strict=False)}


def as_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def decoded(task, values, dtype=np.uint8):
    values = np.array([values], dtype)
    content = as_npy(values) if values.dtype.kind in "fi" else encoded(Image.fromarray(values))
    return decode_label(*parse_tasks([task]), content, "x.png")[0].squeeze(-1 if values.ndim == 2 else ())


@pytest.mark.parametrize(
    ("task", "values", "dtype", "wanted"),
    [
        ("a:classes=3", [0, 2, 255], np.uint8, [0, 2, NAN]),
        ("a:classes=3,first=1,ignore=0", [0, 1, 3], np.uint8, [NAN, 0, 2]),
        ("a:classes=300", [255, 299], np.uint16, [255, 299]),
        ("a:classes=3,ignore=-1", [-1, 2], np.int64, [NAN, 2]),
        ("a:classes=2", [0, 1], bool, [0, 1]),
        ("depth:scale=1/1000", [0, 255, 60000], np.uint16, [NAN, 0.255, 60]),
        ("depth", [NAN, np.inf, -1, 255], np.float32, [NAN, NAN, NAN, 255]),
        ("edges", [0, 255], np.uint8, [0, 1]),
        ("edges", [0, 1], np.uint8, [0, 1]),
        ("edges", [1, 51, 255], np.uint8, [1 / 255, 0.2, 1]),
        ("edges:ignore=255", [0, 1, 255], np.uint8, [0, 1, NAN]),
        ("edges:ignore=255", [0, 255], np.uint8, [0, NAN]),
        ("sal", [0, 127, 128], np.uint8, [0, 0, 1]),
        ("sal", [0, 65535], np.uint16, [0, 1]),
        (
            "normals",
            [[0, 0, 0], [128, 128, 128], [255, 127, 128]],
            np.uint8,
            [[NAN] * 3, [NAN] * 3, [1, -1 / 255, 1 / 255]],
        ),
        ("normals", [[0, 0, 0], [0, 0, 0.9]], np.float32, [[NAN] * 3, [0, 0, 1]]),
        ("normals:rescale=false", [[0, 0, 51, 255], [0, 0, 51, 0]], np.uint8, [[-1, -1, -0.6], [NAN] * 3]),
    ],
)
def test_labels_as_people_store_them(task, values, dtype, wanted):
    np.testing.assert_allclose(decoded(task, values, dtype), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "values", "dtype", "message"),
    [
        ("a:classes=3", [0, 3], np.uint8, "holds 3, but the classes are 0 to 2"),
        ("a:classes=3", [0.5], np.float32, "holds 0.5"),
        ("a:classes=3", [[0, 1, 2]], np.uint8, "in colour"),
        ("depth", [[0, 1, 2]], np.uint8, "in colour"),
        ("edges", [0, 1, 255], np.uint8, "add ignore=255"),
        ("edges:scale=1", [0, 255], np.uint8, "from 0 to 255"),
        ("normals", [0, 255], np.uint8, "x, y and z"),
    ],
)
def test_a_label_that_cannot_be_right_says_why(task, values, dtype, message):
    with pytest.raises(WrongLabel, match=message):
        decoded(task, values, dtype)


def test_other_forms_of_one_label():
    (rooms, edges, normals), label = parse_tasks(["a:classes=3", "edges", "normals"]), box(0, 9, 0, 9)
    palette = Image.fromarray(label)
    palette.putpalette([255] * 3 + [0] * 3)
    for content in (encoded(palette), encoded(Image.fromarray(label).convert("RGBA")), as_npy(label[None])):
        assert np.array_equal(decode_label(rooms, content, "")[..., 0], label)
    assert np.array_equal(decode_label(edges, encoded(palette), "")[..., 0], 1 - label)
    assert decode_label(normals, as_npy(np.full((3, 6, 5), 0.6)), "").shape == (6, 5, 3)
    with pytest.raises(WrongLabel, match="JPEG"):
        decode_label(rooms, encoded(Image.fromarray(label), "JPEG"), "")
    for content in (
        b"",
        as_npy(label)[:200],
        as_npy(np.array([[{}]])),
        as_npy(label).replace(b"(40, 48), }   ", b"(40, 48000), }"),
    ):
        with pytest.raises(BrokenImage):
            decode_label(rooms, content, "")


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "set/{split}/{kind}"])
@pytest.mark.parametrize("packed", [False, True])
def test_folders_for_each_task(tmp_path, layout, packed):
    for seed, split in enumerate(["Train", "Train", "val"]):
        labels = labels_of(image := picture(seed))
        save(tmp_path / "images" / layout.format(split=split, kind="Images") / f"a.{seed}.JPG", image)
        save(tmp_path / "images" / layout.format(split=split, kind="Rooms") / f"A.{seed}_mask.png", labels["rooms"])
        if seed:
            save(tmp_path / "images" / layout.format(split=split, kind="z") / f"a.{seed}.npy", labels["depth"])
    place = (
        shutil.make_archive(tmp_path / "images" / "set", "zip", shutil.move(tmp_path / "images", tmp_path / "x"))
        if packed
        else tmp_path / "images"
    )
    data = opened(place, "--tasks rooms:classes=3 depth:source=z")
    assert (len(data.train), len(data.evaluation)) == (2, 1)
    assert np.isnan(maps(data.train, 0)["depth"]).all()
    assert np.array_equal(maps(data.evaluation, 0)["depth"], labels["depth"])
    assert np.array_equal(np.nan_to_num(maps(data.evaluation, 0)["rooms"], nan=255), labels["rooms"])


@pytest.mark.parametrize("form", ["images", "arrays"])
def test_a_table_equals_its_folder(tmp_path, form):
    import datasets

    rows = []
    for seed in range(3):
        labels = labels_of(image := picture(seed))
        for name, values in {"images": np.asarray(image), **labels}.items():
            if (name, seed) != ("depth", 1):
                save(tmp_path / "folder" / name / f"{seed}.png", values)
        rows.append({"Image": image, **{name: Image.fromarray(x) for name, x in labels.items()}, "index": seed})
        if form == "arrays":
            arrays = {"Image": np.asarray(image).transpose(2, 0, 1) / 255, "normals": labels["normals"] / 127.5 - 1}
            rows[-1] |= {name: x.tolist() for name, x in (labels | arrays).items()}
    rows[1]["depth"] = None
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "table.parquet")
    table, folder = (opened(tmp_path / name).train for name in ("table.parquet", "folder"))
    for index in range(3):
        assert table.sample(index, None, 99).image.tobytes() == folder.sample(index, None, 99).image.tobytes()
        np.testing.assert_allclose(
            table.sample(index, None, 99).labels, folder.sample(index, None, 99).labels, atol=1e-6
        )
    with pytest.raises(UserError, match=r"no column room.*Did you mean rooms"):
        opened(tmp_path / "table.parquet", "--tasks room:classes=3")


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda data: None, "", "--tasks depth edges normals rooms:kind=KIND"),
        (lambda data: None, "--tasks a:classes=3,source=room", "no folder room .*Did you mean rooms"),
        (lambda data: (data / "images").rename(data / "shots"), None, "folder named images"),
        (
            lambda data: (data / "rooms").rename(data / "x") and save(data / "rooms/q.png", box(0, 1, 0, 1)),
            None,
            "like no image",
        ),
        (lambda data: save(data / "rooms/cat/000.npy", box(0, 1, 0, 1)), None, "label one image"),
        (lambda data: save(data / "images/cat/000.png", picture(0)), None, "Several images"),
        (
            lambda data: save(data / "rooms/cat/000.png", box(0, 1, 0, 1)),
            None,
            r"000.png is 48x40 pixels, which is not the shape of .*000.jpg",
        ),
        (lambda data: None, "--tasks rooms:classes=2", r"rooms/cat/000.png holds 2"),
    ],
)
def test_mistakes_in_a_folder(tmp_path, change, flags, message):
    change(data := write_dense(tmp_path / "data", 3))
    with pytest.raises(UserError, match=message):
        opened(data, f"--tasks {TASKS}" if flags is None else flags)


def test_a_turned_photo_and_a_large_one_keep_their_labels(tmp_path):
    image, exif = picture(0, 400, 300), Image.Exif()
    exif[0x112] = 6
    (tmp_path / "images").mkdir()
    for name in "ab":
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "images" / f"{name}.jpg", exif=exif, quality=95)
        save(tmp_path / "depth" / f"{name}.npy", 1 + np.asarray(image)[..., 0].astype(np.float32))
    sample = opened(tmp_path, "--tasks depth").train.sample(0, None, 100)
    assert sample.labels.shape == (75, 100, 1)
    assert np.abs(sample.labels[..., 0] - np.asarray(sample.image)[..., 0]).mean() < 3


def test_nyud(tmp_path):
    folder = write_nyud(tmp_path)
    (folder / "gt_sets" / "val.txt").write_bytes(b"\xef\xbb\xbf0005\r\n\r\n0006 \r\n")
    data, labels = opened(tmp_path, ""), labels_of(picture(4, 56, 42))
    assert (len(data.train), len(data.evaluation), data.cropping.size) == (4, 2, (448, 576))
    found, unknown = maps(data.evaluation, 0), labels["rooms"] == 255
    assert unknown.any()
    np.testing.assert_array_equal(found["semseg"], np.choose(labels["rooms"].clip(max=3), [0, 16, 39, NAN]))
    np.testing.assert_array_equal(found["edge"], labels["edges"] / 255)
    np.testing.assert_allclose(found["normals"], 2 * (labels["normals"] / 255) - 1, atol=1e-6)
    np.testing.assert_allclose(found["depth"], np.where(unknown, NAN, labels["depth"] / 1000), rtol=1e-6)
    truth = derived_labels.nyud_boundaries(folder / "edge_mat" / "0005.mat")
    assert set(truth.nonzero()[1]) <= {19, 20}
    assert (truth[2:-2].sum(1) == 255).all()

    shutil.rmtree(folder / "normals")
    assert [task.name for task in opened(folder, "--tasks Depth").train.tasks] == ["depth"]
    with pytest.raises(UserError, match=r"normals/0001.png is missing"):
        opened(folder, "")


def test_pascal_context_is_prepared_once_and_outside_its_folder(tmp_path, messages):
    folder = write_pascal(tmp_path / "data", count=40)
    before = sorted(folder.rglob("*"))
    data = opened(folder.parent, "")
    assert (len(data.train), data.cropping.size, sorted(folder.rglob("*"))) == (38, (512, 512), before)
    people, nobody = maps(data.train, 0), maps(data.train, 1)
    parts = box(0, 8, 0, 8) + 2 * box(8, 20, 0, 8) + 4 * box(24, 26, 4, 12) + 6 * box(30, 34, 4, 12)
    np.testing.assert_array_equal(people["human_parts"], np.where(box(16, 24, 4, 12), 3, parts))
    assert np.isnan(nobody["human_parts"]).all()
    assert [x["semseg"][[0, 25], 0].tolist() for x in (people, nobody)] == [[20, 0], [7, 0]]
    assert np.isnan(people["semseg"][-1]).all()
    np.testing.assert_array_equal(people["sal"], box(10, 30, 10, 30))
    wanted = 2 * (labels_of(picture(0, 48, 40))["normals"] / 255) - 1
    np.testing.assert_allclose(
        people["normals"], np.where((box(0, 40, 0, 12) | box(0, 40, 24, 36))[..., None], wanted, NAN), atol=1e-6
    )
    assert people["edge"][20].sum() == 3

    messages.clear()
    assert len(opened(folder, "--tasks human_parts").train) == 19
    assert "Preparing" not in messages.text
    shutil.copy(folder / "human_parts" / "2008_000000.mat", folder / "human_parts" / "2008_000001.mat")
    assert len(opened(folder, "--tasks human_parts").train) == 20
    assert "Preparing 1 label" in messages.text
    (folder / "human_parts" / "2008_000002.mat").write_text("cut short")
    with pytest.raises(UserError, match=r"2008_000002\.mat"):
        opened(folder, "")


def test_both_benchmarks_under_one_root(tmp_path):
    write_nyud(tmp_path), write_pascal(tmp_path)
    with pytest.raises(UserError, match="Choose with --dataset"):
        open_dense_source(str(tmp_path), "--data", None, DataConfig())
    assert open_dense_source(str(tmp_path), "--data", "nyud", DataConfig()).name == "nyud"


def viewed(data, count=16):
    indices = np.arange(count) % len(data.train)
    batch = DenseReader(data.train, data.value_map, 999, data.cropping)[indices, hash_keys(np.arange(count))]
    views = DenseViews(data.train.tasks, Preprocessing(image_size=32), data.cropping.size)
    view = views(batch)
    return batch, view._replace(images=255 * views.standardize.undo(view.images))


def test_zoom_divides_depth_flips_negate_x_and_a_nan_is_masked(tmp_path, monkeypatch):
    monkeypatch.setattr("ssl_models.methods.multitask.build.check_labels", lambda *_: None)  # These are constant.
    depth = np.full((40, 48), 3, np.float32)
    depth[20, 20] = NAN
    for name in "ab":
        save(tmp_path / "images" / f"{name}.png", picture(0, 48, 40))
        save(tmp_path / "depth" / f"{name}.npy", depth)
        save(tmp_path / "normals" / f"{name}.npy", np.full((40, 48, 3), [0.6, 0.8, 0], np.float32))
    batch, view = viewed(opened(tmp_path, "--tasks depth normals --zoom-range 1.5 1.5 --image-size 64"))
    assert view.labels["depth"].nan_to_num(-1).unique().tolist() == [-1, 2]
    assert view.labels["depth"][:, :, 2:62].isnan().flatten(1).sum(1).tolist() == [4] * 16
    assert 3 < batch.flipped.sum() < 13
    assert_close(view.labels["normals"][:, :2, 30, 30], torch.tensor([[0.6, 0.8], [-0.6, 0.8]])[batch.flipped.long()])


def test_image_and_labels_move_together(tmp_path):
    for seed in range(4):
        save(tmp_path / "images" / f"{seed}.png", image := picture(seed, 90 + 20 * seed, 150 - 30 * seed))
        save(tmp_path / "edges" / f"{seed}.png", np.asarray(image)[..., 0])
    _, view = viewed(opened(tmp_path, "--tasks edges:scale=1/255 --image-size 64 96"))
    differences = (view.images[:, :1] - 255 * view.labels["edges"]).abs()
    assert differences.nan_to_num(0).max() < 30
    assert 0 < differences.nanmean() < 5
    assert differences.isnan().any()


def test_a_crop_is_drawn_again_while_one_class_fills_it():
    classes, numbers = np.zeros((32, 400), np.float32), np.random.default_rng(0).random((200, SLOTS)).tolist()
    classes[:, 200:] = np.arange(200) % 2

    def mixed_share(limit):
        cropping = Cropping(size=(32, 32), zoom_range=(1, 1), flip_probability=0, largest_class_share=limit)
        return np.mean([cropping.draw((32, 400), classes, draws).columns.offset > 184 for draws in numbers])

    assert 0.4 < mixed_share(1) < 0.6 < 0.99 < mixed_share(0.75)


def test_hsv_is_opencvs():
    """Values of OpenCV's 8-bit conversion."""
    rgb = torch.tensor([[255, 0, 0], [10, 200, 90], [40, 30, 220], [77, 77, 77], [250, 3, 130]]).view(1, 1, 5, 3)
    hsv = [[0, 255, 255], [73, 242, 200], [122, 220, 220], [0, 0, 77], [165, 252, 250]]
    assert torch.cat(colour.to_hsv(rgb), 3).flatten(0, 2).tolist() == hsv


@given(st.integers(0, 10_000))
def test_colour_changes_stay_in_range_and_none_is_nearly_the_identity(seed):
    generator = torch.Generator().manual_seed(seed)
    images, numbers = torch.randint(256, (4, 5, 5, 3), generator=generator).int(), torch.rand(4, 9, generator=generator)
    changed = colour.distort(images, numbers, 1)
    assert 0 <= changed.min() <= changed.max() <= 255
    assert (changed != images).float().mean() > 0.5
    assert (colour.distort(images, numbers, 0) - images).abs().max() <= 5


@pytest.mark.parametrize(
    ("slot", "wanted"), [(0, [116, 76, 36]), (1, [125, 75, 25]), (2, [100, 50, 0]), (3, [100, 84, 20])]
)
def test_each_colour_change(slot, wanted):
    numbers = torch.tensor([[0.9] * 4 + [0.75] * 5])
    numbers[0, slot] = 0
    assert colour.distort(torch.tensor([100, 60, 20]).view(1, 1, 1, 3), numbers, 0.5).flatten().tolist() == wanted
