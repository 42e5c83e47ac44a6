"""Scored images beside their labels and predictions: a few for TensorBoard, or those that a network gets most wrong."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ssl_models.core.distributed import gather_json
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.views.standardize import Standardize
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.scores.drawing import caption, comparison, legend_rows, stack_vertically
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.scores.metrics import image_error
from ssl_models.dense.scores.predicted import Predicted
from ssl_models.dense.tasks import MASK_KINDS, Task

_MAX_NAME_LENGTH = 70


class ImageError(NamedTuple):
    """How wrong the prediction for one image is."""

    image_index: int
    error: float


def example_sheets(
    batches: Iterable[Predicted], tasks: Sequence[Task], preprocessing: Preprocessing, captions: Mapping[int, str] = {}
) -> dict[Task, Image.Image]:
    """Draw a sheet for each task, with a row of input, label and prediction for each image, in the images' order.

    `captions` is empty, or has a text for each image's index.
    """
    standardize = Standardize(preprocessing)
    rows: dict[Task, dict[int, Image.Image]] = defaultdict(dict)
    class_maps: dict[Task, list[Tensor]] = defaultdict(list)
    for batch in batches:
        for member, index in enumerate(batch.indices):
            image = standardize.undo(batch.unpadded(batch.view.images, member).cpu()).float()
            for task in tasks:
                truth = batch.unpadded(batch.view.labels[task.name], member).cpu()
                predicted = as_map(task, batch.unpadded(batch.outputs[task.name], member))
                row = comparison(task, image, truth, predicted)
                if captions:
                    row = stack_vertically([caption(captions[index], row.width), row])
                rows[task][index] = row
                if task.has_classes:
                    class_maps[task] += [truth, predicted]

    sheets = {}
    for task, row_by_index in rows.items():
        ordered = [row_by_index[index] for index in sorted(row_by_index)]
        legend = legend_rows(task, class_maps[task], ordered[0].width)
        sheets[task] = stack_vertically([*ordered, *legend])
    return sheets


class WorstImages:
    """Finds the images with the largest errors. All processes call `add` with their own images, and then `gather`."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._errors: dict[Task, list[tuple[int, Tensor]]] = {task: [] for task in tasks}

    def add(self, batch: Predicted) -> None:
        """Note the error of each image of a batch, without reading it from the device."""
        for task, errors in self._errors.items():
            for index, output, label in batch.each_image(task):
                errors.append((index, image_error(task, output, label)))

    def gather(self, count: int) -> dict[Task, list[ImageError]]:
        """Return the `count` worst images of each task that has any, the very worst first."""
        worst = {}
        for task, errors in self._errors.items():
            local_errors = [(index, float(error)) for index, error in errors if error.isfinite()]
            pooled = [ImageError(*pair) for pairs in gather_json(local_errors) for pair in pairs]
            pooled.sort(key=lambda image: (-image.error, image.image_index))
            if pooled[:count]:
                worst[task] = pooled[:count]
        return worst


def error_text(task: Task, error: float) -> str:
    """Put an `image_error` into words."""
    return f"{error:.1%} of the pixels are wrong" if task.kind in MASK_KINDS else f"error {error:.3g}"


def worst_sheet(
    task: Task,
    worst: Sequence[ImageError],
    images: DenseImages,
    predict: Callable[..., Iterable[Predicted]],
    preprocessing: Preprocessing,
) -> Image.Image:
    """Draw the `worst` of `images` with their names and errors. `predict` is `predictions`, bound but for images."""
    shown = images.take(np.array([image.image_index for image in worst]))
    captions = {}
    for position, (_, error) in enumerate(worst):
        name = shown.name(position)[-_MAX_NAME_LENGTH:]
        captions[position] = f"{name}: {error_text(task, error)}. Input, label, prediction."
    return example_sheets(predict(images=shown, sharded=False), [task], preprocessing, captions)[task]
