"""The work of a loader's workers for dense tasks: decode, choose the crop, pack."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_models.core.randomness import hash_keys
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.pixels.levels import Levels, array_of
from ssl_models.dense.data.dense_images import DenseImages, Sample
from ssl_models.dense.tasks import Task

SLOTS = 24
"""The random numbers that a crop takes."""
_REDRAWS = 10


class CropSpan(NamedTuple):
    """One axis of a view: `source` pixels become `zoomed`, and the view is `length` of those from `offset` on."""

    source: int
    zoomed: int
    offset: int
    length: int

    def nearest(self) -> np.ndarray:
        """The source of each of the view's pixels, rounded down as OpenCV does."""
        return np.arange(self.offset, self.offset + self.length) * self.source // self.zoomed

    def needed(self) -> tuple[int, int]:
        """The source pixels that interpolation may touch."""
        start, end = (place * self.source // self.zoomed for place in (self.offset, self.offset + self.length))
        return max(start - 1, 0), min(end + 2, self.source)


class Crop(NamedTuple):
    rows: CropSpan
    columns: CropSpan
    zoom: float = 1.0
    flipped: bool = False

    @classmethod
    def whole(cls, height: int, width: int) -> "Crop":
        return cls(CropSpan(height, height, 0, height), CropSpan(width, width, 0, width))


@dataclass(frozen=True, kw_only=True)
class Cropping:
    size: tuple[int, int]
    zoom_range: tuple[float, float]
    flip_probability: float
    largest_class_share: float
    vertical_flip_probability: float = 0
    turn_probability: float = 0
    is_y_up: bool = False
    """Of the normals."""
    partners: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each task with a left and a right class, the class that each of its classes is in a mirror image."""

    def with_sides_swapped(self, labels: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        """Return (H, W, L) labels with the classes that a mirror image of them has."""
        if not self.partners:
            return labels
        labels = labels.copy()
        channel = 0
        for task in tasks:
            if task.name in self.partners:
                classes = labels[..., channel]
                is_known = ~np.isnan(classes)
                classes[is_known] = np.take(self.partners[task.name], classes[is_known].astype(np.intp))
            channel += task.label_channels
        return labels

    def reorient(self, sample: Sample, tasks: Sequence[Task], numbers: Sequence[float]) -> Sample:
        """The whole sample, flipped top to bottom and turned as three draws from 0..1 say."""
        is_upended = numbers[0] < self.vertical_flip_probability
        turns = (numbers[1] < self.turn_probability) * (1 if numbers[2] < 0.5 else -1)  # To the left.
        if not is_upended and not turns:
            return sample
        pixels, labels = (
            np.rot90(x[::-1] if is_upended else x, turns) for x in (array_of(sample.image), sample.labels)
        )
        labels, sign = labels.copy(), turns if self.is_y_up else -turns
        for x in _first_channels(tasks, "normals"):
            labels[..., x + 1] *= -1 if is_upended else 1
            if turns:
                labels[..., x : x + 2] = labels[..., [x + 1, x]] * (-sign, sign)
        if is_upended:  # That is a mirror image too, turned by a half.
            labels = self.with_sides_swapped(labels, tasks)
        image = Levels(pixels) if isinstance(sample.image, Levels) else Image.fromarray(pixels)
        return sample._replace(image=image, labels=labels)

    def draw(self, shape: tuple[int, int], classes: np.ndarray | None, numbers: Sequence[float]) -> Crop:
        """`numbers` are SLOTS draws from 0..1. A crop that one of `classes`, (H, W), dominates is drawn again."""
        zoom = self.zoom_range[0] + numbers[0] * (self.zoom_range[1] - self.zoom_range[0])
        for attempt in range(_REDRAWS + 1):
            rows, columns = (
                _span(shape[axis], zoom, self.size[axis], numbers[2 + 2 * attempt + axis]) for axis in (0, 1)
            )
            is_whole = (rows.length, columns.length) == (rows.zoomed, columns.zoomed)
            if classes is None or is_whole or self._is_mixed(classes[rows.nearest()][:, columns.nearest()]):
                break
        return Crop(rows, columns, zoom, numbers[1] < self.flip_probability)

    def _is_mixed(self, classes: np.ndarray) -> bool:
        if self.largest_class_share == 1:
            return True
        counts = np.bincount(classes[~np.isnan(classes)].astype(np.intp), minlength=1)
        return bool(counts.max() < self.largest_class_share * counts.sum())


def _span(source: int, zoom: float, size: int, number: float) -> CropSpan:
    zoomed = max(1, int(source * zoom))
    length = min(zoomed, size)
    return CropSpan(source, zoomed, int(number * (zoomed - length + 1)), length)


@dataclass(frozen=True, kw_only=True)
class DenseBatch(ImageBatch):
    """Holds only the part of each image that its view needs."""

    labels: Tensor
    """(N, L) float32, a row for each pixel of `pixels`."""
    spans: Tensor
    """(B, 2, 5): each axis's `CropSpan`, and the first source pixel that is here."""
    zooms: Tensor
    flipped: Tensor
    shapes: list[tuple[int, int]]
    """Each view's height and width before padding, on the host."""


class DenseReader(BatchReader):
    """For training, with `cropping`. Without, it gives whole images, and leaves out the broken ones."""

    def __init__(self, images: DenseImages, side: int, cropping: Cropping | None) -> None:
        super().__init__(images, side, replace=cropping is not None)
        self._dense, self._cropping, self._steering = (
            images,
            cropping,
            next(_first_channels(images.tasks, "classes"), None),
        )
        self._crops: list[Crop] = []
        self._labels: list[np.ndarray] = []

    def read(self, index: int) -> Sample:
        return self._dense.sample(index, self.packer.side)

    def add(self, decoded: Sample, key: int) -> None:
        if self._cropping is None:
            return self.add_crop(decoded, Crop.whole(decoded.image.height, decoded.image.width))
        numbers = ((hash_keys(key, np.arange(SLOTS + 3)) >> 10) / 2**53).tolist()
        decoded = self._cropping.reorient(decoded, self._dense.tasks, numbers[SLOTS:])
        classes = None if self._steering is None else decoded.labels[..., self._steering]
        crop = self._cropping.draw((decoded.image.height, decoded.image.width), classes, numbers)
        if crop.flipped:
            decoded = decoded._replace(labels=self._cropping.with_sides_swapped(decoded.labels, self._dense.tasks))
        self.add_crop(decoded, crop)

    def add_crop(self, sample: Sample, crop: Crop) -> None:
        (top, bottom), (left, right) = crop.rows.needed(), crop.columns.needed()
        self.packer.add(sample.image.crop((left, top, right, bottom)))
        self._labels.append(sample.labels[top:bottom, left:right].reshape(-1, sample.labels.shape[2]))
        self._crops.append(crop)

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> DenseBatch:
        crops, labels, self._crops, self._labels = self._crops, self._labels, [], []
        spans = [[[*span, span.needed()[0]] for span in (crop.rows, crop.columns)] for crop in crops]
        return DenseBatch(
            **vars(super().finish(keys, indices, broken)),
            labels=torch.from_numpy(np.concatenate(labels)) if labels else torch.zeros(0, 1),
            spans=torch.tensor(spans, dtype=torch.int64),
            zooms=torch.tensor([crop.zoom for crop in crops], dtype=torch.float32),
            flipped=torch.tensor([crop.flipped for crop in crops], dtype=torch.bool),
            shapes=[(crop.rows.length, crop.columns.length) for crop in crops],
        )


def _first_channels(tasks: Sequence[Task], kind: str) -> Iterator[int]:
    starts = accumulate((task.label_channels for task in tasks), initial=0)
    return (start for task, start in zip(tasks, starts, strict=False) if task.kind == kind)
