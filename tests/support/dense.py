"""Small labelled data sets for dense tasks: a user's own, and the two benchmarks in their documented layouts."""

import json

import numpy as np
from PIL import Image
from scipy.io import savemat

from ssl_models.core.settings.data import DataConfig
from ssl_models.dense.data.sources import choose_tasks, open_dense_source
from ssl_models.methods.multitask.build import open_dense_data
from support.files import picture
from support.processes import ROOT
from support.scripts import parse

TASKS = "rooms:classes=3 depth:scale=0.001 normals edges"


def save(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".npy":
        np.save(file, values)
    else:
        (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(file)
    return file


def labels_of(image):
    """They follow from the colours, so a network can learn them."""
    rgb = np.asarray(image)
    classes = rgb.argmax(2).astype(np.uint8)
    vectors = rgb - 127.0 + [0, 0, 200]
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    edges = (classes != np.roll(classes, 1, 0)) | (classes != np.roll(classes, 1, 1))
    return {
        "rooms": np.where(rgb[..., 0] > 230, 255, classes).astype(np.uint8),
        "depth": 500 + 10 * rgb[..., 1].astype(np.uint16),
        "normals": (127.5 * (vectors + 1)).round().astype(np.uint8),
        "edges": edges * np.uint8(255),
    }


def write_dense(folder, count, first_seed=0, size=None):
    """images/cat and images/dog, and the same below each task's folder. Every fifth image has no depth."""
    for index in range(count):
        name = f"{('cat', 'dog')[index % 2]}/{index:03}"
        image = picture(first_seed + index, *(size or (36 + index % 7, 44 - index % 5)))
        save(folder / "images" / f"{name}.jpg", image)
        for task, label in labels_of(image).items():
            if task != "depth" or index % 5 != 4:
                save(folder / task / f"{name}.png", label)
    return folder


def _write_lists(folder, ids):
    folder.mkdir(parents=True)
    (folder / "train.txt").write_text("\n".join(ids[:-2]) + "\n")
    (folder / "val.txt").write_text("\n".join(ids[-2:]) + "\n")


def _cell(*items):
    cell = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        cell[0, index] = item
    return cell


def _structs(names, rows):
    array = np.zeros((1, len(rows)), [(name, object) for name in names])
    for index, row in enumerate(rows):
        array[0, index] = row
    return array if rows else np.zeros((0, 0))


def write_nyud(root, count=6):
    folder, ids = root / "NYUDv2", [f"{index:04}" for index in range(1, count + 1)]
    _write_lists(folder / "gt_sets", ids)
    (folder / "edge_mat").mkdir()
    for seed, name in enumerate(ids):
        labels = labels_of(image := picture(seed, 56, 42))
        save(folder / "images" / f"{name}.png", image)
        stored = np.choose(labels["rooms"].clip(max=3), [1, 17, 40, 0]).astype(np.uint8)
        save(folder / "segmentation" / f"{name}.png", stored)
        save(folder / "edge" / f"{name}.png", labels["edges"])
        save(folder / "normals" / f"{name}.png", labels["normals"])
        save(folder / "depth" / f"{name}.npy", np.where(stored == 0, 0, labels["depth"] / 1000).astype(np.float32))
        boundaries = np.zeros((42, 56), np.uint8)
        boundaries[:, 20] = 1
        truth = _cell({"Segmentation": stored, "Boundaries": boundaries})
        savemat(folder / "edge_mat" / f"{name}.mat", {"groundTruth": truth})
    return folder


def box(top, bottom, left, right):
    mask = np.zeros((40, 48), np.uint8)
    mask[top:bottom, left:right] = 1
    return mask


def write_pascal(root, count=6):
    """Regions of wall, sky, tvmonitor and unknown. The even images show two people, the second one's arm on top."""
    folder, ids = root / "PASCALContext", [f"2008_{index:06}" for index in range(count)]
    _write_lists(folder / "ImageSets" / "Context", ids)
    for name in ("json", "human_parts", "pascal-context/trainval"):
        (folder / name).mkdir(parents=True)
    context = {"unknown": 431, "wall": 440, "sky": 360, "tvmonitor": 427}
    (folder / "json" / "context_classes.json").write_text(json.dumps(context))
    (folder / "json" / "nyu_classes.json").write_text(json.dumps({"unknown": 0, "wall": 21, "television": 172}))
    for index, name in enumerate(ids):
        labels = labels_of(image := picture(index, 48, 40))
        save(folder / "JPEGImages" / f"{name}.jpg", image)
        save(folder / "normals_distill" / f"{name}.png", labels["normals"])
        save(folder / "sal_distill" / f"{name}.png", 127 + box(10, 30, 10, 30))
        regions = np.repeat([440, 360, 427, 431], 12)[None].repeat(40, 0).astype(np.uint16)
        savemat(folder / "pascal-context" / "trainval" / f"{name}.mat", {"LabelMap": regions})
        for source, value in [("pascal-context", 7), ("VOC12", 20)][: 1 + (index % 3 == 0)]:
            classes = Image.fromarray(value * box(0, 20, 0, 48) + 255 * box(38, 40, 0, 48))
            classes.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
            save(folder / "semseg" / source / f"{name}.png", classes)
        parts = [
            [("head", box(0, 8, 0, 8)), ("reye", box(2, 4, 2, 4)), ("torso", box(8, 20, 0, 8))],
            [("luarm", box(16, 24, 4, 12)), ("rhand", box(24, 26, 4, 12)), ("lfoot", box(30, 34, 4, 12))],
        ]
        objects = [("dog", 12, box(0, 9, 30, 40), _structs(("part_name", "mask"), [("head", box(0, 9, 30, 40))]))]
        objects += [("boat", 4, box(20, 30, 30, 40), _structs((), []))]
        if index % 2 == 0:
            objects += [("person", 15, box(0, 34, 0, 12), _structs(("part_name", "mask"), own)) for own in parts]
        anno = {"imname": name, "objects": _structs(("class", "class_ind", "mask", "parts"), objects)}
        savemat(folder / "human_parts" / f"{name}.mat", {"anno": anno})
    return folder


def put(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def write_masks(folder, masks, suffix=".png"):
    """masks/N, each with its own image in images/."""
    for number, mask in enumerate(masks):
        save(folder / "images" / f"{number}.png", picture(number, *mask.shape[1::-1]))
        save(folder / "masks" / f"{number}{suffix}", mask)
    return folder


def open_splits(location, tasks="segmentation", **settings):
    """Each split's images with their labels, by its name, as training and check_data open them."""
    source = open_dense_source(str(location), "--data", None, DataConfig(**settings))
    return {
        name: opener() for name, opener in source.splits(choose_tasks(tasks.split(), source, str(location))).items()
    }


def open_for_training(flags):
    """What train_multitask opens for these flags, and its settings. It starts from random weights, to stay offline."""
    return open_dense_data(parse(ROOT / "scripts/train_multitask.py", [*flags.split(), "--no-pretrained"]))


def open_whole(location, tasks="segmentation", **settings):
    """For data without splits."""
    (images,) = open_splits(location, tasks, **settings).values()
    return images


def classes_in(images, index):
    """(H, W): the first task's classes in one image, with NaN where they are unknown."""
    return images.sample(index, None, 4096).labels[..., 0]
