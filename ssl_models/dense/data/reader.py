"""The work of a loader's workers for dense tasks: decode each sample, choose its crop, and pack a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.randomness import hash_keys
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.readers import BatchReader
from ssl_models.dense.data.cropping import (
    ORIENTATION_SLOTS,
    SLOTS,
    Crop,
    Cropping,
    first_channels,
)
from ssl_models.dense.data.dense_images import DenseImages, Sample
from ssl_models.dense.tasks import Task


@dataclass(frozen=True, kw_only=True)
class DenseBatch(ImageBatch):
    """A batch of images with their labels, which holds only the part of each that its view needs."""

    labels: Tensor
    """(N, L) float32, with a row for each pixel of `pixels`."""
    spans: Tensor
    """(B, 2, 6): for each axis, the fields of its `CropSpan`, and the first source pixel that is in the batch."""
    zooms: Tensor
    """(B,) float32."""
    flipped: Tensor
    """(B,) whether each view is mirrored left to right."""
    shapes: list[tuple[int, int]]
    """Each view's height and width before padding, on the host."""


class DenseReader(BatchReader):
    """Reads random crops for training. Without `cropping` it gives whole images, and leaves out the broken ones."""

    def __init__(self, images: DenseImages, value_map: ValueMap | None, side: int, cropping: Cropping | None) -> None:
        super().__init__(images, value_map, side, replace=cropping is not None)
        self._dense_images = images
        self._cropping = cropping
        self._class_channel = _first_class_channel(images.tasks)
        self._crops: list[Crop] = []
        self._labels: list[np.ndarray] = []

    def read(self, index: int) -> Sample:
        """Decode an image and its labels."""
        return self._dense_images.sample(index, self.packer.value_map, self.packer.side)

    def add(self, decoded: Sample, key: int) -> None:
        """Add a sample to the batch, with the crop that its random `key` gives."""
        cropping = self._cropping
        if cropping is None:
            self.add_crop(decoded, Crop.whole(decoded.image.height, decoded.image.width))
            return
        tasks = self._dense_images.tasks
        numbers = _uniform_draws(key, SLOTS + ORIENTATION_SLOTS)
        image, labels = cropping.reorient(decoded, tasks, numbers[SLOTS:])
        classes = None if self._class_channel is None else labels[..., self._class_channel]
        crop = cropping.draw((image.height, image.width), classes, numbers[:SLOTS])
        if crop.flipped:
            labels = cropping.with_sides_swapped(labels, tasks)
        self.add_crop(Sample(image, labels), crop)

    def add_crop(self, sample: Sample, crop: Crop) -> None:
        """Add the pixels and labels that a crop needs to the batch."""
        top, bottom = crop.rows.needed()
        left, right = crop.columns.needed()
        self.packer.add(sample.image.crop((left, top, right, bottom)))
        self._labels.append(sample.labels[top:bottom, left:right].reshape(-1, sample.labels.shape[2]))
        self._crops.append(crop)

    def finish(self, keys: list[int], indices: list[int], broken: dict[str, str]) -> DenseBatch:
        """Return the batch of the samples that were added, and begin a new one."""
        crops = self._crops
        labels = self._labels
        self._crops = []
        self._labels = []
        spans = [[[*span, span.needed()[0]] for span in (crop.rows, crop.columns)] for crop in crops]
        return DenseBatch(
            **vars(super().finish(keys, indices, broken)),
            labels=torch.from_numpy(np.concatenate(labels)) if labels else torch.zeros(0, 1),
            spans=torch.tensor(spans, dtype=torch.int64),
            zooms=torch.tensor([crop.zoom for crop in crops], dtype=torch.float32),
            flipped=torch.tensor([crop.flipped for crop in crops], dtype=torch.bool),
            shapes=[(crop.rows.length, crop.columns.length) for crop in crops],
        )


def _first_class_channel(tasks: Sequence[Task]) -> int | None:
    """Return the channel of the first task of the kind `classes`, by which crops of a single class are avoided."""
    for task, channel in zip(tasks, first_channels(tasks), strict=True):
        if task.kind == "classes":
            return channel
    return None


def _uniform_draws(key: int, count: int) -> list[float]:
    """Return `count` numbers from 0 to 1 that depend on `key` alone."""
    top_bits = hash_keys(key, np.arange(count)) >> 10  # Of a hash's 63 bits, a float holds 53.
    return (top_bits / 2**53).tolist()
