"""NYUD-v2 and PASCAL-Context, in the layout of the authors' archives. Nothing is written into them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.images import MISSING, plain_images
from ssl_models.data.sources.folders import FileStore
from ssl_models.dense.data import derived_labels as made
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.tasks import BENCHMARKS, Task

BOUNDARIES = "boundaries"
"""The source of the edges that odsF is scored on, which are not those that a network is trained on."""

_LISTS = {"nyud": "gt_sets", "pascalcontext": "ImageSets/Context"}
_IMAGES = {"nyud": "images/{}.png", "pascalcontext": "JPEGImages/{}.jpg"}
_LABEL_MAP = "pascal-context/trainval/{}.mat"
_LABELS: dict[str, dict[str, tuple[str, ...] | made.Derived]] = {
    "nyud": {
        "semseg": ("segmentation/{}.png",),
        "normals": ("normals/{}.png",),
        "edge": ("edge/{}.png",),
        "depth": ("depth/{}.npy",),
        BOUNDARIES: made.Derived(made.nyud_boundaries, ("edge_mat/{}.mat",)),
    },
    "pascalcontext": {
        "semseg": ("semseg/VOC12/{}.png", "semseg/pascal-context/{}.png"),
        "human_parts": made.Derived(made.pascal_parts, ("human_parts/{}.mat",)),
        "normals": made.Derived(
            made.pascal_normals,
            ("normals_distill/{}.png", _LABEL_MAP, "json/context_classes.json", "json/nyu_classes.json"),
        ),
        "edge": made.Derived(made.pascal_edges, (_LABEL_MAP,)),
        "sal": ("sal_distill/{}.png",),
        BOUNDARIES: made.Derived(made.pascal_boundaries, (_LABEL_MAP,)),
    },
}
"""A label is the first that exists of some files, or is derived."""


def find_benchmark(location: Path, wanted: str | None) -> "BenchmarkFolder | None":
    """`location` is a benchmark's own folder, or the one that its archive was unpacked in."""
    found = [
        BenchmarkFolder(name, folder)
        for name, benchmark in BENCHMARKS.items()
        for folder in (location, location / benchmark.folder)
        if wanted in (None, name) and (folder / _LISTS[name]).is_dir()
    ]
    if wanted is not None and not found:
        raise UserError(
            f"--dataset is {wanted}, but {location} has no {BENCHMARKS[wanted].folder}/{_LISTS[wanted]}. "
            "Give the folder that the archive was unpacked in as --data."
        )
    if len({folder.name for folder in found}) > 1:
        raise UserError(f"{location} holds both benchmarks. Choose with --dataset {' or '.join(BENCHMARKS)}.")
    return found[0] if found else None


class BenchmarkFolder:
    def __init__(self, name: str, root: Path) -> None:
        self.name, self._root, self.sources = name, root, list(_LABELS[name])

    def splits(self, tasks: Sequence[Task]) -> dict[str, partial[DenseImages]]:
        lists = {split: self._root / _LISTS[self.name] / f"{split}.txt" for split in ("train", "val")}
        if not any(file.is_file() for file in lists.values()):
            raise UserError(f"{lists['train'].parent} has neither train.txt nor val.txt. Unpack the archive again.")
        return {split: partial(self._select, file, tasks) for split, file in lists.items() if file.is_file()}

    def _select(self, file: Path, tasks: Sequence[Task]) -> DenseImages:
        try:
            ids = decode_text(file.read_bytes()).split()
        except (OSError, UnicodeError) as error:
            raise UserError(f"{file} cannot be read as UTF-8 text, with one id on each line: {error}") from None
        if not ids:
            raise UserError(f"{file} lists no image.")
        rows, maps = np.arange(len(ids)), {}
        images = FileStore(self._root, [self._existing([_IMAGES[self.name]], each, file) for each in ids])
        for task in tasks:
            how = _LABELS[self.name][task.source]
            if isinstance(how, made.Derived):
                inputs = [[self._root / self._existing([one], each, file) for one in how.inputs] for each in ids]
                store = FileStore(self._root, made.prepared(how, inputs))
                maps[task] = LabelFiles.at(store, np.where(store.byte_sizes(rows) > 0, rows, MISSING))
            else:
                store = FileStore(self._root, [self._existing(how, each, file) for each in ids])
                maps[task] = LabelFiles.at(store, rows)
        return DenseImages.of(plain_images(images, rows), maps, str(file))

    def _existing(self, patterns: Sequence[str], name: str, listed_in: Path) -> str:
        for pattern in patterns:
            if (self._root / pattern.format(name)).is_file():
                return pattern.format(name)
        raise UserError(
            f"{self._root / patterns[-1].format(name)} is missing, and {listed_in.name} lists {name!r}. "
            "Unpack the archive again, or leave out the task that needs it."
        )
