"""A set of images, each with the label files that it has."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from ssl_models.data.decode import MAX_PIXELS, BrokenImage, decode, prepare
from ssl_models.data.images import MISSING, UNLABELLED, Images, Rows, Store, plain_images
from ssl_models.data.labels import WrongLabel, check_shape
from ssl_models.errors import UserError
from ssl_models.methods.multitask.data.labels import decode_label
from ssl_models.methods.multitask.tasks import Task

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    image: Image.Image
    labels: np.ndarray
    """(H, W, L) float32: the channels of one task after another."""
    stretched: bool = False
    """Whether a label was stored at another size than the image."""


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
        whole = cls(images.store, images.rows, np.full(len(images), UNLABELLED), [], maps)
        labelled = np.flatnonzero(np.any([files.places != MISSING for files in maps.values()], 0))
        if not len(labelled):
            raise UserError(f"No image of {location} has a label. That of images/a.jpg is TASK/a.png or TASK/a.npy.")
        if len(labelled) < len(images):
            log.info(f"{len(images) - len(labelled):,} image(s) of {location} have no label at all, and are left out.")
        return whole.take(labelled)

    @property
    def tasks(self) -> tuple[Task, ...]:
        return tuple(self.maps)

    def take(self, indices: Rows) -> Self:
        return replace(super().take(indices), maps={task: x.take(indices) for task, x in self.maps.items()})

    def in_memory(self, copies: int) -> Self:
        maps = {task: replace(x, files=x.files.in_memory(copies)) for task, x in self.maps.items()}
        return replace(super().in_memory(copies), maps=maps)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(super().fingerprint().encode())
        for files in self.maps.values():
            digest.update(files.places.tobytes() + files.files.fingerprint().encode())
        return digest.hexdigest()

    def sample(self, index: int, longest: int) -> Sample:
        """With no side above `longest`. Raises `BrokenImage`, or a `UserError` for a label that cannot be right."""
        whole = decode(self.read(index), MAX_PIXELS)[0]
        image = prepare(whole, longest)
        labels = np.full((image.height, image.width, sum(x.label_channels for x in self.maps)), np.nan, np.float32)
        first, stretched = 0, False
        for task, files in self.maps.items():
            if files.places[index] != MISSING:
                label = self._label(task, index, (whole.height, whole.width))
                stretched |= label.shape[:2] != (whole.height, whole.width)
                if label.shape[:2] != labels.shape[:2]:
                    label = label[_nearest(len(label), image.height)][:, _nearest(label.shape[1], image.width)]
                labels[..., first : first + task.label_channels] = label
            first += task.label_channels
        return Sample(image, labels, stretched)

    def _label(self, task: Task, index: int, size: tuple[int, int]) -> np.ndarray:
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


def _nearest(length: int, shrunk: int) -> Rows:
    return (2 * np.arange(shrunk) + 1) * length // (2 * shrunk)
