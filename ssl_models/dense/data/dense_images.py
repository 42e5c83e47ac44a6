"""A set of images with their label files, and what each label means for its task, with NaN where it is unknown."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.fingerprints import earlier_dense_fingerprint
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING, UNLABELLED, Images, Rows, Store, plain_images
from ssl_models.data.pixels.levels import Decoded
from ssl_models.data.sources.tiles import TileStore, scene_shapes, tiled
from ssl_models.data.splits.fingerprints import fingerprint, migrated_fingerprint
from ssl_models.dense.labels.drawn_masks import as_stored
from ssl_models.dense.labels.files import Label, WrongLabel, check_shape, nearest_places, read_classes, read_label
from ssl_models.dense.labels.tiles import LabelTiles
from ssl_models.dense.tasks import Task

log = logging.getLogger(__name__)

_ABOUT_UNIT = (0.5, 1.5)


class Sample(NamedTuple):
    image: Decoded
    labels: np.ndarray
    """(H, W, L) float32: the channels of one task after another."""


@dataclass(frozen=True)
class LabelFiles:
    files: Images
    places: Rows
    """For each image, an index into `files`, or MISSING."""

    @classmethod
    def at(cls, store: Store, rows: Rows) -> "LabelFiles":
        """`rows` of the store, one for each image, or MISSING."""
        present = rows != MISSING
        return cls(plain_images(store, rows[present]), np.where(present, present.cumsum() - 1, MISSING))

    def take(self, indices: Rows) -> "LabelFiles":
        return self.at(self.files.store, np.append(self.files.rows, MISSING)[self.places[indices]])


@dataclass(frozen=True, eq=False)
class DenseImages(Images):
    maps: Mapping[Task, LabelFiles]

    @classmethod
    def of(cls, images: Images, maps: Mapping[Task, LabelFiles], location: str) -> "DenseImages":
        """Those of `images` that have a label."""
        whole = cls(images.store, images.rows, np.full(len(images), UNLABELLED), [], maps, groups=images.groups)
        labelled = np.flatnonzero(np.any([files.places != MISSING for files in maps.values()], 0))
        if not len(labelled):
            raise UserError(f"No image of {location} has a label. That of images/a.jpg is TASK/a.png or TASK/a.npy.")
        if len(labelled) < len(images):
            log.info(f"{len(images) - len(labelled):,} image(s) of {location} have no label at all, and are left out.")
        return whole.take(labelled)

    @property
    def tasks(self) -> tuple[Task, ...]:
        return tuple(self.maps)

    def with_tasks(self, tasks: Sequence[Task]) -> Self:
        """The same labels, for tasks that stand for its own in their order."""
        return replace(self, maps=dict(zip(tasks, self.maps.values(), strict=True)))

    def take(self, indices: Rows) -> Self:
        return replace(super().take(indices), maps={task: x.take(indices) for task, x in self.maps.items()})

    def in_memory(self, copies: int) -> Self:
        maps = {task: replace(x, files=x.files.in_memory(copies)) for task, x in self.maps.items()}
        return replace(super().in_memory(copies), maps=maps)

    def tiled(self, size: int) -> "DenseImages":
        """The labels are cut with their images. All processes call it."""
        tiles, maps = tiled(replace(plain_images(self.store, self.rows), groups=self.groups), size), {}
        store = tiles.store
        assert isinstance(store, TileStore)
        for task, labels in self.maps.items():
            labelled = np.flatnonzero(labels.places != MISSING)
            files = labels.files.take(labels.places[labelled])
            shapes, wanted = scene_shapes(files, size), store.shapes[labelled]
            if len(wrong := np.flatnonzero((shapes != wanted).any(1) & shapes.all(1) & wanted.all(1))):
                raise UserError(
                    f"{files.name(wrong[0])} has another size than {self.name(labelled[wrong[0]])}. "
                    "With --tile-size, a label must have the size of its image."
                )
            has_label = (labels.places != MISSING).repeat(store.counts)
            is_in_colour = task.legend is not None and task.legend.by_colour
            label_tiles = (TileStore if is_in_colour else LabelTiles)(files, size, wanted)
            maps[task] = LabelFiles.at(label_tiles, np.where(has_label, has_label.cumsum() - 1, MISSING))
        return DenseImages(store, tiles.rows, tiles.labels, [], maps)

    def fingerprint(self, stored: str | None = None) -> str:
        """Cover the images, their label files, and which class each stored number or colour stands for."""
        digest = hashlib.sha256(fingerprint(self).encode())
        for task, labels in self.maps.items():
            digest.update(labels.places.tobytes() + fingerprint(as_stored(labels.files)).encode())
            if task.legend is not None:
                keys, classes = task.legend.lookup
                digest.update(json.dumps([keys.tolist(), classes.tolist(), task.legend.names]).encode())
        current = digest.hexdigest()
        if stored in (None, current):
            return current
        of_tasks = [(labels.places, migrated_fingerprint(labels.files)) for labels in self.maps.values()]
        return stored if stored == earlier_dense_fingerprint(migrated_fingerprint(self), of_tasks) else current

    def sample(self, index: int, longest: int) -> Sample:
        """With no side above `longest`. Raises `BrokenImage`, or a `UserError` for a label that cannot be right."""
        image, (width, height) = self.decode(index, longest, exact=True)
        labels = np.full((image.height, image.width, sum(x.label_channels for x in self.maps)), np.nan, np.float32)
        first = 0
        for task, files in self.maps.items():
            if files.places[index] != MISSING:
                label = self.label(task, index, (height, width))
                if label.shape[:2] != labels.shape[:2]:
                    rows = nearest_places(label.shape[0], image.height)
                    label = label[rows][:, nearest_places(label.shape[1], image.width)]
                labels[..., first : first + task.label_channels] = label
            first += task.label_channels
        return Sample(image, labels)

    def label(self, task: Task, index: int, size: tuple[int, int]) -> np.ndarray:
        """At its own size, for an image of that height and width."""
        files, place = self.maps[task].files, self.maps[task].places[index]
        try:
            content = files.read(place)
        except BrokenImage as error:
            raise BrokenImage(f"its label {files.name(place)}: {error}") from None
        try:
            label = decode_label(task, content, files.name(place))
            check_shape(label.shape[:2], size, self.name(index))
        except WrongLabel as error:
            raise UserError(f"The {task.name} label {files.name(place)} {error}.") from None
        return label


def decode_label(task: Task, content: bytes, name: str) -> np.ndarray:
    """A file that cannot be read raises `BrokenImage`, and one that does not suit the task `WrongLabel`."""
    if task.kind == "normals":
        return _normals(task, read_label(content, name, "colours").values)
    if task.legend is not None:
        return read_classes(task.legend, content, name, task.ignore)[..., None]
    if task.has_classes:
        return _classes(task, read_label(content, name))[..., None]
    label = read_label(content, name, "levels")
    return (_depth(task, label) if task.kind == "depth" else _shares(task, label))[..., None]


def _unknown(task: Task, label: Label, values: np.ndarray) -> np.ndarray:
    return label.has_no_data(values) | (False if task.ignore is None else values == task.ignore)


def _classes(task: Task, label: Label) -> np.ndarray:
    values = label.classes()
    classes = np.where(_unknown(task, label, values), np.float32("nan"), values.astype(np.float32) - task.first)
    if (wrong := (classes < 0) | (classes >= task.classes) | (np.floor(classes) < classes)).any():
        ignored = "nothing" if task.ignore is None else task.ignore
        raise WrongLabel(
            f"holds {values[wrong][0]:g}, but the classes are {task.first} to {task.first + task.classes - 1} "
            f"and {ignored} is ignored. Fix the file, or the task's classes, first or ignore"
        )
    return classes


def _depth(task: Task, label: Label) -> np.ndarray:
    values = label.grey()
    unknown = _unknown(task, label, values) | (values <= 0)
    if label.nodata is not None:
        unknown |= values == label.nodata
    return np.where(unknown, np.float32("nan"), values.astype(np.float32) * np.float32(task.scale or 1))


def _shares(task: Task, label: Label) -> np.ndarray:
    """Edges and saliency, from 0 to 1. Without a scale, a file's own values show whether 1 or white means "on"."""
    values = label.coverage()
    unknown = _unknown(task, label, values)
    known, scale = np.where(unknown, 0, values), task.scale
    if scale is None and task.kind == "saliency" and _numbers_objects(known):
        known, scale = known > 0, 1
    elif scale is None:
        white = 1 if known.max() <= 1 else 65535 if values.dtype == np.uint16 and known.max() > 255 else 255
        if white == 255 and (known == 1).any() and not ((known > 1) & (known < 255)).any():
            raise WrongLabel("holds both 1 and 255. If 255 marks unlabelled pixels, add ignore=255 to the task")
        scale = 1 / white
    shares = (known * np.float64(scale)).astype(np.float32)
    if shares.min() < 0 or shares.max() > 1.001:
        raise WrongLabel(f"holds values from {known.min():g} to {known.max():g}. Give the task a scale or ignore value")
    shares = (shares > 0.5).astype(np.float32) if task.kind == "saliency" else shares.clip(max=1)
    shares[unknown] = np.nan
    return shares


def _numbers_objects(values: np.ndarray) -> bool:
    """An instance mask has flat regions of numbers below white, where a faint map of chances has slopes."""
    top = values.max()
    if top < 2 or top in (255, 65535) or (values != values.round()).any() or not (top < 128 or (values == 1).any()):
        return False
    inside = (values[:, 1:] > 0) & (values[:, :-1] > 0)
    return bool(5 * (inside & (values[:, 1:] != values[:, :-1])).sum() <= inside.sum())


def _normals(task: Task, values: np.ndarray) -> np.ndarray:
    if values.shape[2] not in (3, 4):
        raise WrongLabel(f"has {values.shape[2]} channel(s), and normals need x, y and z")
    vectors: np.ndarray = values[..., :3].astype(np.float32)
    if values.dtype.kind == "u":
        vectors = 2 * vectors / np.iinfo(values.dtype).max - 1
    lengths = np.sqrt(np.einsum("hwc,hwc->hw", vectors, vectors))
    known = (lengths > _ABOUT_UNIT[0]) & (lengths < _ABOUT_UNIT[1]) if task.rescale else lengths > 0
    if values.shape[2] == 4:
        known &= values[..., 3] > 0
    return vectors / np.where(known, lengths if task.rescale else np.float32(1), np.float32("nan"))[..., None]
