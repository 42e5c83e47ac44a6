"""Multi-task training and the dense probe read the same layouts, and pair each image with its own mask."""

import io

import datasets
import numpy as np
import pytest
from PIL import Image
from support.dense import open_for_training, save
from support.files import encoded
from support.processes import ROOT
from support.scripts import parse

from ssl_models.core.errors import UserError
from ssl_models.dense.labels.decoding import decode_label
from ssl_models.dense.probe.masks import open_masked, stored_mask
from ssl_models.dense.tasks import parse_tasks

NUMBERS = {"train": range(4), "val": range(4, 6)}
LONG = {"train": "training", "val": "validation"}


def by_the_probe(data, flags=""):
    config = parse(ROOT / "scripts/evaluate_backbone.py", f"--protocol dense --data {data} {flags}".split())
    return [[(x.read(at), stored_mask(x, at, (32, 64))) for at in range(len(x))] for x in open_masked(config)]


def by_the_trainer(data, source):
    flags = f"--data {data} --tasks rooms:classes=9,source={source}"
    found = open_for_training(flags)[0]
    return [
        [(x.read(at), x.sample(at, None, 64).labels[..., 0]) for at in range(len(x))]
        for x in (found.train, found.evaluation)
    ]


def image(number):
    return Image.new("RGB", (64, 32), (number, 0, 0))


def mask(number, step=1):
    """Its left half has the image's number."""
    return np.tile(np.where(np.arange(64) < 32, number, 8), (32, 1)).astype(np.uint8)[::step, ::step]


def write(folder, image_path, mask_path, step=1):
    for split, numbers in NUMBERS.items():
        for place, number in enumerate(numbers):
            names = {"split": split, "long": LONG[split], "number": number, "place": place, "half": place % 2}
            image_file, mask_file = (folder / path.format(**names) for path in (image_path, mask_path))
            for file in (image_file, mask_file):
                file.parent.mkdir(parents=True, exist_ok=True)
            image(number).save(image_file)
            if mask_file.suffix == ".npy":
                np.save(mask_file, mask(number, step).astype(np.float32))
            else:
                Image.fromarray(mask(number, step)).save(mask_file)


def check(splits, step=1):
    for pairs, numbers in zip(splits, NUMBERS.values(), strict=True):
        found = {Image.open(io.BytesIO(content)).getpixel((0, 0))[0]: values.tolist() for content, values in pairs}
        assert found == {number: mask(number, step).tolist() for number in numbers}


@pytest.mark.parametrize(
    ("image_path", "mask_path", "step"),
    [
        ("{split}/images/{place}.png", "{split}/masks/{place}.npy", 1),
        ("{split}/images/{place}.png", "{split}/masks/{place}.mask.png", 1),
        ("{split}/images/{place}.png", "{split}/masks/{place}.png", 2),
        ("images/{long}/ADE_{number}.png", "annotations/{long}/ADE_{number}.png", 1),
        ("{split}/images/{half}/{place}.png", "{split}/masks/{place}_GT.PNG", 1),
        ("{split}/images/{place}/a.png", "{split}/masks/{place}/a.png", 1),
        ("{split}/scans/{place}.png", "{split}/masks/{place}.png", 1),
        ("{split}/{place}.png", "{split}/masks/{place}.png", 1),
        ("images/{split}/{number}.png", "masks/{number}.png", 1),
    ],
)
def test_folders(tmp_path, image_path, mask_path, step):
    write(tmp_path, image_path, mask_path, step)
    check(by_the_probe(tmp_path), step)
    check(by_the_trainer(tmp_path, "annotations" if "annotations" in mask_path else "masks"))


def test_masks_in_another_place(tmp_path):
    write(tmp_path, "a/{split}/{place}.png", "b/{split}/{place}_label.npy")
    check(by_the_probe(tmp_path / "a", f"--masks {tmp_path}/b"))


def test_a_table_of_arrays(tmp_path):
    columns = datasets.Features({"scan": datasets.Image(), "mask": datasets.Array2D((32, 64), "uint8")})
    for split, numbers in NUMBERS.items():
        rows = {"scan": list(map(image, numbers)), "mask": list(map(mask, numbers))}
        datasets.Dataset.from_dict(rows, columns).to_parquet(tmp_path / f"{split}.parquet")
    check(by_the_probe(tmp_path))
    check(by_the_trainer(tmp_path, "mask"))


def test_lists_of_names_give_the_splits(tmp_path):
    write(tmp_path, "JPEGImages/2007_{number}.png", "masks/2007_{number}.png")
    for folder, splits in {"Segmentation": NUMBERS, "Main": {"train": range(1), "val": range(1, 6)}}.items():
        (tmp_path / "ImageSets" / folder).mkdir(parents=True)
        for split, numbers in {**splits, "trainval": range(6)}.items():
            (tmp_path / "ImageSets" / folder / f"{split}.txt").write_text(
                "".join(f"2007_{x}\r\n" for x in numbers), "utf-8-sig"
            )
    check(by_the_probe(tmp_path))
    check(by_the_trainer(tmp_path, "masks"))


def test_masks_that_each_have_their_own_palette_are_refused(tmp_path):
    write(tmp_path, "{split}/images/{number}.png", "{split}/masks/{number}.png")
    for file in tmp_path.glob("*/masks/*"):
        colours = np.uint8(np.asarray(Image.open(file))[..., None] * [30, 20, 10] % 70)
        colours[:, -1] = 255 * (int(file.stem) % 2)
        Image.fromarray(colours).convert("P", palette=Image.Palette.ADAPTIVE).save(file)
    for read in (by_the_probe, lambda data: by_the_trainer(data, "masks")):
        with pytest.raises(UserError, match="classes would differ between files"):
            read(tmp_path)


OBJECT = np.tile(np.arange(64) < 20, (32, 1))


def with_alpha(*colour):
    return Image.fromarray(
        np.dstack([*(np.broadcast_to(x, OBJECT.shape) for x in colour), 255 * OBJECT]).astype(np.uint8)
    )


@pytest.mark.parametrize(
    "label",
    [
        with_alpha(255, 255, 255),
        with_alpha(0, 0, 0),
        with_alpha(200, 0, np.arange(64)),
        with_alpha(255),
        with_alpha(255, 255, 255).quantize(),
        Image.fromarray(np.uint8(2 * OBJECT)),
        Image.fromarray(np.uint8(OBJECT * (1 + np.arange(32)[:, None] // 8))),
        Image.fromarray(np.uint16(10 * OBJECT)),
    ],
    ids=["white", "black", "cut out", "grey", "palette", "second object", "four objects", "16 bits"],
)
def test_an_object_as_opacity_or_as_numbered_instances(label):
    (task,) = parse_tasks(["saliency"])
    assert np.array_equal(decode_label(task, encoded(label), "a")[..., 0], OBJECT)


def test_a_faint_map_of_chances_is_no_object():
    faint = Image.fromarray(np.tile(np.arange(64, dtype=np.uint8), (32, 1)))
    assert not decode_label(*parse_tasks(["saliency"]), encoded(faint), "a").any()


def test_constant_labels_are_refused_but_one_rare_object_is_enough(tmp_path):
    for number in range(40):
        save(tmp_path / f"images/{number}.png", image(number))
        save(tmp_path / f"masks/{number}.png", np.uint8(255 * OBJECT))
    flags = f"--data {tmp_path} --tasks masks:classes=2,ignore=255"
    with pytest.raises(UserError, match=r"ignored 255.* hold only 0.*kind=saliency"):
        open_for_training(flags)
    save(tmp_path / "masks/17.png", np.uint8(OBJECT))
    assert len(open_for_training(flags)[0].train) == 32


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["images/a.png", "masks/a.exr"], r"holds \.exr files"),
        (["images/a.png", "masks/a.mat"], r"holds \.mat files"),
        (["train2017/a.png", "val2017/b.png", "annotations/instances_train2017.json"], "is not COCO's JSON"),
    ],
)
def test_labels_that_cannot_be_read_are_named_as_such(tmp_path, files, cause):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encoded(image(0)))
    with pytest.raises(UserError, match=cause):
        by_the_trainer(tmp_path, "masks")


def test_a_table_of_dense_labels_keeps_the_bands_and_depth_of_its_image_arrays(tmp_path):
    columns = datasets.Features(
        {"image": datasets.Array3D((32, 64, 5), "uint16"), "mask": datasets.Array2D((32, 64), "uint8")}
    )
    scans = np.random.default_rng(0).integers(0, 4000, (4, 32, 64, 5), np.uint16)
    datasets.Dataset.from_dict({"image": scans, "mask": list(map(mask, range(4)))}, columns).to_parquet(
        tmp_path / "a.parquet"
    )
    flags = f"--data {tmp_path} --tasks mask:classes=9"
    images = open_for_training(flags)[0].train
    assert np.array_equal(np.load(io.BytesIO(images.read(2))), scans[2])
