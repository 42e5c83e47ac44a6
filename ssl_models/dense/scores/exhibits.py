"""What the report of a dense run shows: training views, confusions of classes, and the worst predictions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import numpy as np
import torch

from ssl_models.core.page import Html, page_names, picture
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import Purpose, hash_keys, permutation
from ssl_models.data.loading.loader import load_batches
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.reader import DenseReader
from ssl_models.dense.data.sources import DenseData
from ssl_models.dense.data.views import DenseViews
from ssl_models.dense.scores.examples import ImageError, error_text, example_sheets
from ssl_models.dense.scores.maps import as_colours
from ssl_models.dense.scores.predicted import Predicted
from ssl_models.dense.tasks import Task
from ssl_models.evaluation.pictures import as_grid
from ssl_models.training.scoring.exhibits import Exhibit

_VIEWS_SHOWN = 6


def views_exhibit(data: DenseData, preprocessing: Preprocessing) -> Exhibit:
    """Return a few training crops, above each task's labels for them."""
    train = data.train
    indices = permutation(len(train), Purpose.SUBSET)[:_VIEWS_SHOWN]
    reader = DenseReader(train, data.value_map, data.canvas_size, data.cropping)
    request = (indices, hash_keys(Purpose.VIEWS, indices))
    views = DenseViews(train.tasks, preprocessing, data.cropping.size)
    with closing(load_batches(reader, [request], 0, torch.device("cpu"))) as batches:
        images, labels = views(next(batches))
    rows = [views.standardize.undo(images).float()]
    rows += [torch.stack([as_colours(task, label) for label in labels[task.name]]) for task in train.tasks]
    names = ", ".join(task.name for task in train.tasks)
    caption = f"Crops before their changes of colour, and below them their labels: {names}. Beige is unlabelled."
    explanation = "Check that the labels lie on what they name, and that the crops still show enough of it."
    return Exhibit("What the network saw", explanation, picture(as_grid(torch.cat(rows), len(images)), caption))


def worst_exhibit(
    task: Task,
    worst: Sequence[ImageError],
    images: DenseImages,
    predict: Callable[..., Iterable[Predicted]],
    preprocessing: Preprocessing,
) -> Exhibit:
    """Return the `worst` of `images`, each beside its label and prediction. `predict` is as for `worst_sheet`."""
    names = page_names([images.name(index) for index, _ in worst])
    pictures = []
    for name, (index, error) in zip(names, worst, strict=True):
        shown = images.take(np.array([index])).for_task(task)
        sheet = example_sheets(predict(images=shown, sharded=False), [task], preprocessing)[task]
        pictures.append(picture(sheet, f"{name}: {error_text(task, error)}."))
    explanation = "Each row shows an input, its label and the prediction. Check whether the label is right."
    return Exhibit(f"The worst predictions of {task.name}", explanation, Html().join(pictures))
