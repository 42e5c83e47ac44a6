"""Regressions from a pixel's own channels to its label. They see nothing of the pixels around it."""

import math
import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import Purpose, hash_keys, permutation
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.pixels.levels import array_of, in_0_to_255
from ssl_models.data.views.standardize import Standardize
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.tasks import Task

_MOST_IMAGES = 128
_MOST_PIXELS = 1 << 15
_MOST_LOGITS = 1 << 19
"""With many classes, a logistic regression learns from fewer pixels, so that it takes no longer."""
_MOST_ITERATIONS = 200


class Linear(NamedTuple):
    """A linear function of a pixel's channels, as JSON can hold it."""

    weight: list[list[float]]
    """(outputs, channels)."""
    bias: list[float]

    def __call__(self, images: Tensor) -> Tensor:
        """Return the (B, outputs, H, W) values for normalised (B, C, H, W) images."""
        weight, bias = (torch.tensor(numbers).to(images.device, non_blocking=True) for numbers in self)
        outputs = torch.nn.functional.linear(images.permute(0, 2, 3, 1).to(weight.dtype), weight, bias)
        return outputs.permute(0, 3, 1, 2)


def labelled_pixels(
    images: DenseImages, task: Task, preprocessing: Preprocessing, longest: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, channels) normalised inputs and the (N, label channels) labels of a fixed sample of pixels.

    Images with a side above `longest` are shrunk first.
    """
    of_task = images.for_task(task)
    labelled = images.maps[task].labelled_images()
    chosen = labelled[permutation(len(labelled), Purpose.SUBSET)[:_MOST_IMAGES]]
    pixels_per_image = math.ceil(_MOST_PIXELS / max(len(chosen), 1))
    standardize = Standardize(preprocessing)
    inputs = [np.zeros((0, preprocessing.channels))]
    labels = [np.zeros((0, task.label_channels))]
    for index in chosen.tolist():
        with suppress(BrokenImage):
            image, label = of_task.sample(index, preprocessing.reading, longest)
            positions = hash_keys(Purpose.SUBSET, index, np.arange(pixels_per_image)) % (image.height * image.width)
            rows, columns = np.divmod(positions, image.width)
            as_one_row = torch.from_numpy(array_of(image)[rows, columns]).T[None, :, None]  # (1, C, 1, N)
            inputs.append(standardize(in_0_to_255(as_one_row, torch.get_default_dtype()))[0, :, 0].T.numpy())
            labels.append(label[rows, columns])
    all_labels = np.concatenate(labels)
    is_known = ~np.isnan(all_labels).any(1)
    return np.concatenate(inputs)[is_known], all_labels[is_known]


def fit_logistic(
    inputs: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None
) -> tuple[list[int], Linear]:
    """Return the distinct ones of (N,) `classes`, and the logistic regression with a logit for each of them."""
    from sklearn.linear_model import LogisticRegression  # It takes a second to import.

    step = math.ceil(len(classes) * len(np.unique(classes)) / _MOST_LOGITS)
    present = np.unique(classes[::step]).astype(int).tolist()
    zeros = [0.0] * inputs.shape[1]
    if len(present) == 1:
        return present, Linear([zeros], [0.0])
    with warnings.catch_warnings(action="ignore"):  # A guess need not converge to the last digit.
        model = LogisticRegression(max_iter=_MOST_ITERATIONS)
        model.fit(inputs[::step], classes[::step], None if weights is None else weights[::step])
    if len(present) == 2:  # scikit-learn then gives only the second class's logit, against 0 for the first.
        return present, Linear([zeros, *model.coef_.tolist()], [0.0, *model.intercept_.tolist()])
    return present, Linear(model.coef_.tolist(), model.intercept_.tolist())


def fit_least_squares(inputs: np.ndarray, targets: np.ndarray) -> Linear:
    """Return the linear regression of (N, outputs) targets."""
    with_ones = np.column_stack([inputs, np.ones(len(inputs))])
    solution, *_ = np.linalg.lstsq(with_ones, targets)
    return Linear(solution[:-1].T.tolist(), solution[-1].tolist())
