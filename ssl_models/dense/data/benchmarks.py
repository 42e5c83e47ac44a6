"""NYUD-v2 and PASCAL-Context, in the layout of the authors' archives. Nothing is written into them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.images import MISSING, plain_images
from ssl_models.data.sources.folders import FileStore
from ssl_models.dense.data import derived_labels
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.data.derived_labels import Derivation
from ssl_models.dense.tasks import BENCHMARKS, Task

BOUNDARIES = "boundaries"
"""The source of the edges that odsF is scored on, which are not those that a network is trained on."""

_SPLIT_LISTS = {"nyud": "gt_sets", "pascalcontext": "ImageSets/Context"}
_IMAGES = {"nyud": "images/{}.png", "pascalcontext": "JPEGImages/{}.jpg"}
_LABEL_MAP = "pascal-context/trainval/{}.mat"
_LABELS: dict[str, dict[str, tuple[str, ...] | Derivation]] = {
    "nyud": {
        "semseg": ("segmentation/{}.png",),
        "normals": ("normals/{}.png",),
        "edge": ("edge/{}.png",),
        "depth": ("depth/{}.npy",),
        BOUNDARIES: Derivation(derived_labels.nyud_boundaries, ("edge_mat/{}.mat",)),
    },
    "pascalcontext": {
        "semseg": ("semseg/VOC12/{}.png", "semseg/pascal-context/{}.png"),
        "human_parts": Derivation(derived_labels.pascal_parts, ("human_parts/{}.mat",)),
        "normals": Derivation(
            derived_labels.pascal_normals,
            ("normals_distill/{}.png", _LABEL_MAP, "json/context_classes.json", "json/nyu_classes.json"),
        ),
        "edge": Derivation(derived_labels.pascal_edges, (_LABEL_MAP,)),
        "sal": ("sal_distill/{}.png",),
        BOUNDARIES: Derivation(derived_labels.pascal_boundaries, (_LABEL_MAP,)),
    },
}
"""Each benchmark's sources. A label is the first of some files that exists, with {} for the id, or is derived."""


def find_benchmark(location: Path, wanted: str | None) -> "BenchmarkFolder | None":
    """Return the benchmark whose own folder `location` is, or whose archive was unpacked there.

    `wanted` is the name that --dataset gave, and it is an error if that benchmark is not there.
    """
    folders = [
        BenchmarkFolder(name, folder)
        for name, benchmark in BENCHMARKS.items()
        for folder in (location, location / benchmark.folder)
        if wanted in (None, name) and (folder / _SPLIT_LISTS[name]).is_dir()
    ]
    if wanted is not None and not folders:
        raise UserError(
            f"--dataset is {wanted}, but {location} has no {BENCHMARKS[wanted].folder}/{_SPLIT_LISTS[wanted]}. "
            "Give the folder that the archive was unpacked in as --data."
        )
    if len({folder.name for folder in folders}) > 1:
        raise UserError(f"{location} holds both benchmarks. Choose with --dataset {' or '.join(BENCHMARKS)}.")
    return folders[0] if folders else None


class BenchmarkFolder:
    """A `DenseSource` of one benchmark's unpacked archive."""

    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self.sources = list(_LABELS[name])
        self._root = root

    def splits(self, tasks: Sequence[Task]) -> dict[str, partial[DenseImages]]:
        """Return a function for each split that opens its images with the labels of these tasks."""
        folder = self._root / _SPLIT_LISTS[self.name]
        lists = {split: folder / f"{split}.txt" for split in ("train", "val")}
        splits = {split: partial(self._open_split, file, tasks) for split, file in lists.items() if file.is_file()}
        if not splits:
            raise UserError(f"{folder} has neither train.txt nor val.txt. Unpack the archive again.")
        return splits

    def _open_split(self, list_file: Path, tasks: Sequence[Task]) -> DenseImages:
        image_ids = _read_ids(list_file)
        paths = [self._first_existing([_IMAGES[self.name]], image_id, list_file) for image_id in image_ids]
        images = plain_images(FileStore(self._root, paths), np.arange(len(image_ids)))
        maps = {task: self._label_files(task, image_ids, list_file) for task in tasks}
        return DenseImages.of(images, maps, str(list_file))

    def _label_files(self, task: Task, image_ids: Sequence[str], list_file: Path) -> LabelFiles:
        rows = np.arange(len(image_ids))
        origin = _LABELS[self.name][task.source]
        if not isinstance(origin, Derivation):
            paths = [self._first_existing(origin, image_id, list_file) for image_id in image_ids]
            return LabelFiles.at(FileStore(self._root, paths), rows)

        inputs = [
            [self._root / self._first_existing([pattern], image_id, list_file) for pattern in origin.inputs]
            for image_id in image_ids
        ]
        store = FileStore(self._root, derived_labels.cached_label_files(origin, inputs))
        has_label = store.byte_sizes(rows) > 0
        return LabelFiles.at(store, np.where(has_label, rows, MISSING))

    def _first_existing(self, patterns: Sequence[str], image_id: str, list_file: Path) -> str:
        """Return the first of the patterns, filled in with an image's id, that is a file."""
        paths = [pattern.format(image_id) for pattern in patterns]
        for path in paths:
            if (self._root / path).is_file():
                return path
        raise UserError(
            f"{self._root / paths[-1]} is missing, and {list_file.name} lists {image_id!r}. "
            "Unpack the archive again, or leave out the task that needs it."
        )


def _read_ids(list_file: Path) -> list[str]:
    try:
        image_ids = decode_text(list_file.read_bytes()).split()
    except (OSError, UnicodeError) as error:
        raise UserError(f"{list_file} cannot be read as UTF-8 text, with one id on each line: {error}") from None
    if not image_ids:
        raise UserError(f"{list_file} lists no image.")
    return image_ids
