"""A set of images with a label file for each task, and the samples that are decoded from them."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.fingerprints import earlier_dense_fingerprint
from ssl_models.core.preprocessing import ValueMap
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, UNLABELLED, Images, plain_images
from ssl_models.data.pixels.levels import Decoded, decode_as
from ssl_models.data.sources.tiles import TileStore, scene_shapes, tiled
from ssl_models.data.splits.fingerprints import fingerprint, migrated_fingerprint
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.labels.decoding import decode_label
from ssl_models.dense.labels.drawn_masks import as_stored
from ssl_models.dense.labels.files import WrongLabel, check_shape, nearest_pixels
from ssl_models.dense.labels.index import number_present
from ssl_models.dense.labels.tiles import LabelTiles
from ssl_models.dense.tasks import Task

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """A decoded image with the labels of all its tasks, at the same size."""

    image: Decoded
    labels: np.ndarray
    """(H, W, L) float32: the channels of one task after another, with NaN where a label is unknown."""


@dataclass(frozen=True)
class LabelFiles:
    """One task's label files for a set of images, of which some may have none."""

    files: Images
    file_indices: Rows
    """For each image, an index into `files`, or MISSING."""

    @classmethod
    def at(cls, store: Store, rows: Rows) -> "LabelFiles":
        """Return the labels in these `rows` of a store: one row for each image, or MISSING."""
        is_present = rows != MISSING
        return cls(plain_images(store, rows[is_present]), number_present(is_present))

    def labelled_images(self) -> Rows:
        """Return the indices of the images that have a label."""
        return np.flatnonzero(self.file_indices != MISSING)

    def has_label(self, image: int) -> bool:
        """Return whether the image with this index has a label."""
        return bool(self.file_indices[image] != MISSING)

    def read(self, image: int) -> bytes:
        """Return the content of an image's label file."""
        return self.files.read(self.file_indices[image])

    def name(self, image: int) -> str:
        """Return the name of an image's label file."""
        return self.files.name(self.file_indices[image])

    def take(self, images: Rows) -> "LabelFiles":
        """Return the labels of the images with these indices."""
        rows = np.append(self.files.rows, MISSING)  # MISSING, being -1, picks the last.
        return self.at(self.files.store, rows[self.file_indices[images]])


@dataclass(frozen=True, eq=False)
class DenseImages(Images):
    """Images with dense labels. Training, evaluation and the dense probe all read them through this class."""

    maps: Mapping[Task, LabelFiles]
    """Each task's label files, in the order of the tasks."""

    @classmethod
    def of(cls, images: Images, maps: Mapping[Task, LabelFiles], location: str) -> "DenseImages":
        """Return those of `images` that have a label for at least one task. `location` is for messages."""
        has_label = [labels.file_indices != MISSING for labels in maps.values()]
        labelled = np.flatnonzero(np.any(has_label, 0))
        if not len(labelled):
            raise UserError(f"No image of {location} has a label. That of images/a.jpg is TASK/a.png or TASK/a.npy.")
        if len(labelled) < len(images):
            log.info(f"{len(images) - len(labelled):,} image(s) of {location} have no label at all, and are left out.")
        no_classes = np.full(len(images), UNLABELLED)
        return cls(images.store, images.rows, no_classes, [], maps, groups=images.groups).take(labelled)

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks, in the order of their channels in a sample."""
        return tuple(self.maps)

    def with_tasks(self, tasks: Sequence[Task]) -> Self:
        """Return the same images and label files, with each task replaced by the one at its position in `tasks`."""
        return replace(self, maps=dict(zip(tasks, self.maps.values(), strict=True)))

    def for_task(self, task: Task) -> Self:
        """Return the same images with the labels of one task alone."""
        return replace(self, maps={task: self.maps[task]})

    def take(self, indices: Rows) -> Self:
        """Return the images with these indices, and their labels."""
        maps = {task: labels.take(indices) for task, labels in self.maps.items()}
        return replace(super().take(indices), maps=maps)

    def in_memory(self, copies: int) -> Self:
        """Return the same images and labels, read once. `copies` processes on this machine do the same."""
        maps = {task: replace(labels, files=labels.files.in_memory(copies)) for task, labels in self.maps.items()}
        return replace(super().in_memory(copies), maps=maps)

    def tiled(self, size: int) -> "DenseImages":
        """Return the images cut into tiles of that side, with their labels cut alike. All processes call it."""
        scenes = replace(plain_images(self.store, self.rows), groups=self.groups)
        tiles = tiled(scenes, size)
        assert isinstance(tiles.store, TileStore)
        maps = {task: self._label_tiles(task, tiles.store, size) for task in self.maps}
        return DenseImages(tiles.store, tiles.rows, tiles.labels, [], maps)

    def fingerprint(self, value_map: ValueMap | None, stored: str | None = None) -> str:
        """Return a digest of the images, their label files, and the class that each number or colour stands for.

        `value_map` is the mapping by which the images are decoded.
        If `stored` is an earlier release's digest of the same data, that is returned.
        """
        digest = hashlib.sha256(fingerprint(self, value_map).encode())
        for task, labels in self.maps.items():
            of_labels = fingerprint(as_stored(labels.files), value_map=None)
            digest.update(labels.file_indices.tobytes() + of_labels.encode())
            if task.legend is not None:
                keys, classes = task.legend.lookup
                digest.update(json.dumps([keys.tolist(), classes.tolist(), task.legend.names]).encode())
        current = digest.hexdigest()
        if stored in (None, current):
            return current
        of_tasks = [
            (labels.file_indices, migrated_fingerprint(labels.files, value_map=None)) for labels in self.maps.values()
        ]
        return (
            stored if stored == earlier_dense_fingerprint(migrated_fingerprint(self, value_map), of_tasks) else current
        )

    def sample(self, index: int, value_map: ValueMap | None, longest: int) -> Sample:
        """Decode an image by `value_map`, and its labels, with no side above `longest`.

        A file that cannot be read raises `BrokenImage`, and a label that cannot be right a `UserError`.
        """
        image, (stored_width, stored_height) = decode_as(self.read(index), value_map, longest, exact=True)
        channel_count = sum(task.label_channels for task in self.maps)
        labels = np.full((image.height, image.width, channel_count), np.nan, np.float32)
        first_channel = 0
        for task, files in self.maps.items():
            if files.has_label(index):
                label = self.label(task, index, (stored_height, stored_width))
                channels = slice(first_channel, first_channel + task.label_channels)
                labels[..., channels] = _resized(label, image.height, image.width)
            first_channel += task.label_channels
        return Sample(image, labels)

    def label(self, task: Task, index: int, size: tuple[int, int]) -> np.ndarray:
        """Decode one label at its own size, as (H, W, channels). `size` is its image's height and width."""
        files = self.maps[task]
        name = files.name(index)
        try:
            content = files.read(index)
        except BrokenImage as error:
            raise BrokenImage(f"its label {name}: {error}") from None
        try:
            label = decode_label(task, content, name)
            check_shape(label.shape[:2], size, self.name(index))
        except WrongLabel as error:
            raise UserError(f"The {task.name} label {name} {error}.") from None
        return label

    def _label_tiles(self, task: Task, image_tiles: TileStore, size: int) -> LabelFiles:
        """Return a task's label for each of the images' tiles."""
        labels = self.maps[task]
        labelled = labels.labelled_images()
        files = labels.files.take(labels.file_indices[labelled])
        label_shapes = scene_shapes(files, size)
        image_shapes = image_tiles.shapes[labelled]
        are_readable = label_shapes.all(1) & image_shapes.all(1)
        mismatches = np.flatnonzero((label_shapes != image_shapes).any(1) & are_readable)
        if len(mismatches):
            first = mismatches[0]
            raise UserError(
                f"{files.name(first)} has another size than {self.name(labelled[first])}. "
                "With --tile-size, a label must have the size of its image."
            )
        is_in_colour = task.legend is not None and task.legend.by_colour
        store_class = TileStore if is_in_colour else LabelTiles
        tile_has_label = (labels.file_indices != MISSING).repeat(image_tiles.counts)
        return LabelFiles.at(store_class(files, size, image_shapes), number_present(tile_has_label))


def _resized(label: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an (H, W, channels) label by the nearest neighbour."""
    if label.shape[:2] == (height, width):
        return label
    rows = nearest_pixels(label.shape[0], height)
    columns = nearest_pixels(label.shape[1], width)
    return label[rows][:, columns]
