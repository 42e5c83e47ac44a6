"""The work of a loader's workers for dense tasks: decode, choose the crop, pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.batches import ImageBatch
from ssl_models.data.randomness import hash_keys
from ssl_models.data.readers import BatchReader
from ssl_models.methods.multitask.data.crops import SLOTS, Crop, Cropping
from ssl_models.methods.multitask.data.dense_images import DenseImages, Sample
from ssl_models.methods.multitask.tasks import Task


@dataclass(frozen=True, kw_only=True)
class DenseBatch(ImageBatch):
    """Holds only the part of each image that its view needs."""

    labels: Tensor
    """(N, L) float32, a row for each pixel of `pixels`."""
    spans: Tensor
    """(B, 2, 5): each axis's `Span`, and the first source pixel that is here."""
    zooms: Tensor
    flipped: Tensor
    shapes: list[tuple[int, int]]
    """Each view's height and width before padding, on the host."""


class DenseReader(BatchReader):
    """For training, with `cropping`. Without, it gives whole images, and leaves out the broken ones."""

    def __init__(self, images: DenseImages, side: int, cropping: Cropping | None) -> None:
        super().__init__(images, side, replace=cropping is not None)
        self._dense, self._cropping, self._steering = images, cropping, _first_class_channel(images.tasks)
        self._crops: list[Crop] = []
        self._labels: list[np.ndarray] = []

    def read(self, index: int) -> Sample:
        return self._dense.sample(index, self.packer.side)

    def add(self, decoded: Sample, key: int) -> None:
        shape = decoded.image.height, decoded.image.width
        if self._cropping is None:
            return self.add_crop(decoded, Crop.whole(*shape))
        classes = None if self._steering is None else decoded.labels[..., self._steering]
        self.add_crop(
            decoded, self._cropping.draw(shape, classes, ((hash_keys(key, np.arange(SLOTS)) >> 10) / 2**53).tolist())
        )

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


def _first_class_channel(tasks: Sequence[Task]) -> int | None:
    starts = accumulate((task.label_channels for task in tasks), initial=0)
    return next((start for task, start in zip(tasks, starts, strict=False) if task.kind == "classes"), None)
