"""A volume's predictions as NIfTI files with its shape and affine. They are made slice by slice."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ssl_models.data.images import Images, plain_images
from ssl_models.data.stores import Rows
from ssl_models.data.volumes.names import slice_name
from ssl_models.data.volumes.nifti import write_like
from ssl_models.data.volumes.opened import OpenedVolume, slice_file
from ssl_models.dense.tasks import MASK_KINDS, Task

PredictSlice = Callable[[Images, int], tuple[Image.Image, Mapping[Task, Tensor]]]
"""From some slices and an index to that slice's picture, and each task's map as `as_map` gives it."""


class PredictedVolume(NamedTuple):
    """Each task's .nii.gz file, and the picture and maps of one slice to draw."""

    files: dict[Task, bytes]
    picture: Image.Image
    maps: Mapping[Task, Tensor]


def predict_volume(opened: OpenedVolume, name: str, tasks: Sequence[Task], predict: PredictSlice) -> PredictedVolume:
    """Predict every slice. The one to draw has the most foreground, or is the middle one."""
    count = len(opened.slices)
    slices = plain_images(_SlicesInMemory(opened, name), np.arange(count))
    stacks: dict[Task, list[np.ndarray]] = {task: [] for task in tasks}
    drawn = None
    for index in range(count):
        picture, maps = predict(slices, index)
        for task in tasks:
            stacks[task].append(_stored_values(task, maps[task]))
        foreground = sum(int(stacks[task][-1].round().astype(bool).sum()) for task in tasks if task.kind in MASK_KINDS)
        merit = (foreground, -abs(index - count // 2))
        if drawn is None or merit > drawn[0]:
            drawn = (merit, picture, maps)

    files = {}
    for task in tasks:
        values = opened.cut.as_stored(np.stack(stacks.pop(task)), opened.volume)
        files[task] = write_like(values, opened.volume, is_mask=task.has_classes)
    assert drawn is not None
    _, picture, maps = drawn
    return PredictedVolume(files, picture, maps)


def volume_path(task: Task, name: str) -> str:
    """Return where the prediction for a volume of that name lies, below the predictions' folder."""
    return f"{task.name}/{name}.nii.gz"


def _stored_values(task: Task, values: Tensor) -> np.ndarray:
    """Return a (1 or 3, H, W) map as (H, W) or (H, W, 3): classes as the numbers that the labels store, else floats."""
    if not task.has_classes:
        return values.permute(1, 2, 0).squeeze(2).numpy()
    numbers = task.full_legend.values
    return numbers.astype(np.min_scalar_type(numbers.max()))[values[0].long().numpy()]


class _SlicesInMemory:
    """A `Store` of one volume's slices, which leaves no copy of them on the disk."""

    def __init__(self, opened: OpenedVolume, name: str) -> None:
        self._opened = opened
        self._name = name

    def read(self, row: int) -> bytes:
        return slice_file(self._opened.slices, row, self._opened.facts)

    def name(self, row: int) -> str:
        return slice_name(self._name, row)

    def byte_sizes(self, rows: Rows) -> Rows:
        return np.array([len(self.read(row)) for row in rows], np.int64)
