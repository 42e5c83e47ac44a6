"""Multi-task training and the dense probe read the same layouts, and pair each image with its own mask."""

import io

import datasets
import numpy as np
import pytest
from PIL import Image
from support.processes import ROOT
from support.scripts import parse

from ssl_models.evaluation.masks import open_masked
from ssl_models.methods.multitask.build import open_dense_data

NUMBERS = {"train": range(4), "val": range(4, 6)}
LONG = {"train": "training", "val": "validation"}


def by_the_probe(data, flags=""):
    config = parse(ROOT / "scripts/evaluate_backbone.py", f"--protocol dense --data {data} {flags}".split())
    return [[(x.images.read(at), x.mask(at, (32, 64))) for at in range(len(x.images))] for x in open_masked(config)]


def by_the_trainer(data, source):
    flags = f"--data {data} --tasks rooms:classes=9,source={source}"
    found = open_dense_data(parse(ROOT / "scripts/train_multitask.py", flags.split()))[0]
    return [
        [(x.read(at), x.sample(at, 64).labels[..., 0]) for at in range(len(x))] for x in (found.train, found.evaluation)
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
