"""Scored images beside their labels and predictions: a few for TensorBoard, or those that a network gets most wrong."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from ssl_models.core.distributed import gather_json
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.views.random_views import Standardize
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.scores.drawing import caption, comparison, legend, stacked
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.scores.metrics import image_error
from ssl_models.dense.scores.passes import Predicted
from ssl_models.dense.tasks import Task

_NAME_LENGTH = 70


def example_sheets(
    found: Iterable[Predicted], tasks: Sequence[Task], preprocessing: Preprocessing, captions: Mapping[int, str] = {}
) -> dict[Task, Image.Image]:
    """For each task, a row of input, label and prediction for each image, in the images' order."""
    rows: dict[Task, dict[int, Image.Image]] = defaultdict(dict)
    maps: dict[Task, list[Tensor]] = defaultdict(list)
    for batch in found:
        for member, index in enumerate(batch.indices):
            image = Standardize(preprocessing).undo(batch.unpadded(batch.view.images, member).cpu()).float()
            for task in tasks:
                truth = batch.unpadded(batch.view.labels[task.name], member).cpu()
                predicted = as_map(task, batch.unpadded(batch.outputs[task.name], member))
                row = comparison(task, image, truth, predicted)
                rows[task][index] = stacked([caption(captions[index], row.width), row]) if captions else row
                maps[task] += [truth, predicted] * task.has_classes
    ordered = {task: [own[index] for index in sorted(own)] for task, own in rows.items()}
    return {task: stacked([*own, *legend(task, maps[task], own[0].width)]) for task, own in ordered.items()}


class WorstImages:
    """Notes each image's error. All processes call `add` with their own images, and then `gather`."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._errors: dict[Task, list[tuple[int, Tensor]]] = {task: [] for task in tasks}

    def add(self, found: Predicted) -> None:
        for task, errors in self._errors.items():
            outputs, labels = found.outputs[task.name].split(1), found.view.labels[task.name].split(1)
            errors += [(at, image_error(task, *maps)) for at, *maps in zip(found.indices, outputs, labels, strict=True)]

    def gather(self, count: int) -> dict[Task, list[tuple[int, float]]]:
        """For each task, the indices and errors of the `count` worst, the very worst first."""
        worst = {}
        for task, errors in self._errors.items():
            own = [(index, float(error)) for index, error in errors if error.isfinite()]
            pooled = [(index, error) for part in gather_json(own) for index, error in part]
            worst[task] = sorted(pooled, key=lambda x: (-x[1], x[0]))[:count]
        return {task: own for task, own in worst.items() if own}


def worst_sheet(
    task: Task,
    worst: Sequence[tuple[int, float]],
    images: DenseImages,
    predict: Callable[..., Iterable[Predicted]],
    preprocessing: Preprocessing,
) -> Image.Image:
    """`predict` is `predictions`, with all but its images given."""
    shown = images.take(np.array([index for index, _ in worst]))
    is_mask = task.has_classes or task.kind == "saliency"
    errors = (f"{error:.1%} of the pixels are wrong" if is_mask else f"error {error:.3g}" for _, error in worst)
    captions = {
        at: f"{shown.name(at)[-_NAME_LENGTH:]}: {text}. Input, label, prediction." for at, text in enumerate(errors)
    }
    return example_sheets(predict(images=shown, shared=False), [task], preprocessing, captions)[task]
